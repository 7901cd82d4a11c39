"""Lets `torch.fx` record the making of a sparse tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.fx import Proxy


def recorded(target: Any, *args: Any, **kwargs: Any) -> Proxy | None:
    """The call as a node of the graph, if one of its arguments is being traced."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Proxy):
            named = {name: _plain(value) for name, value in kwargs.items()}
            return value.tracer.create_proxy(
                "call_function", target, tuple(map(_plain, args)), named
            )
    return None


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
