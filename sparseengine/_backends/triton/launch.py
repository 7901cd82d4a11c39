"""How kernels are declared and started."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, but one compilation serves all values of the arguments annotated `int`.

    Triton would otherwise compile again for 1 and for multiples of 16.
    """
    sizes = [name for name, kind in inspect.get_annotations(function).items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


def launch(
    compiled: Any, grid: tuple[int, ...], first: torch.Tensor, *rest: Any, **named: Any
) -> None:
    """On the current stream of the device that holds `first`. Triton knows only the current one."""
    if not all(grid):
        return
    named["enable_fp_fusion"] = True  # The default differs between Triton versions.
    if first.is_cpu or first.get_device() == torch.cuda.current_device():
        compiled[grid](first, *rest, **named)
        return
    with torch.cuda.device(first.device):
        compiled[grid](first, *rest, **named)
