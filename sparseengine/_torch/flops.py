"""Tells `FlopCounterMode` what our operators cost.

torch's counter imports Triton, so it is never imported here: the formulas are handed over once
the user has loaded it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .tracing import dispatch_modes

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[Any, Callable[..., int]] = {}


def add_formula(operator: Any, flops: Callable[..., int]) -> None:
    """`flops` takes the operator's arguments."""
    _formulas[operator.overloadpacket] = lambda *args, out_val, **kwargs: flops(*args, **kwargs)
    publish_formulas()


def publish_formulas() -> None:
    """For counters that are made from now on."""
    getattr(sys.modules.get(_COUNTER), "flop_registry", {}).update(_formulas)


def is_counting() -> bool:
    """Whether a counter is active. It then has the formulas, even if it was made before."""
    found = False
    for mode in dispatch_modes():
        if type(mode).__module__ == _COUNTER:
            counter: Any = getattr(mode, "counter", mode)
            registry = counter.flop_registry
            registry.update(_formulas | registry)  # The user's own formulas stay.
            found = True
    return found
