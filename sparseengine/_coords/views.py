"""Caches the tensors that are derived from a coordinate set or a map."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from .._backends import streams
from .._recording import is_recording

_T = TypeVar("_T")


def _cuda_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _cuda_tensors(part)
    elif hasattr(value, "tensors"):  # A map.
        yield from _cuda_tensors(value.tensors())


def cached(views: dict[Any, Any], name: object, build: Callable[[], _T]) -> _T:
    """Built outside inference mode, so that a later training step may save it for backward.

    Within the capture of a CUDA graph, what is missing is built for each use and not kept.
    """
    if name not in views:
        if is_recording():
            return views.setdefault(name, build())
        with torch.inference_mode(False), torch.no_grad():
            value = build()
        if any(map(streams.is_unfilled, _cuda_tensors(value))):
            return value
        for tensor in _cuda_tensors(value):
            streams.claim(tensor)
        views.setdefault(name, value)
    if streams.seen:
        for tensor in _cuda_tensors(views[name]):
            streams.share(tensor)
    return views[name]
