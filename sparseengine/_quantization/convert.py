"""Replaces the weights of a frozen copy by calibrated or by saved int8 ones."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._arguments import describe
from .._torch.copying import whole_copy
from ..fusion import fuse
from ..nn._int8 import Int8Weight
from .calibration import Observation, observe
from .layers import MIN_DEPTH, Candidate, candidates
from .rounding import blank, rounded

_Model = TypeVar("_Model", bound=nn.Module)


def _has_int8(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Weight) for module in model.modules())


def _frozen(model: _Model) -> tuple[_Model, list[Candidate]]:
    with torch.inference_mode(False):  # The copy must also work outside the caller's mode.
        frozen = fuse(model)
        return frozen, candidates(frozen)


def _observed(model: nn.Module, inputs: Any) -> list[Observation]:
    """On a copy of its own, since a model may keep state from call to call."""
    with torch.inference_mode(False):
        copy = whole_copy(model)
        copy.eval()
        layers = candidates(copy.requires_grad_(False))
    return observe(copy, layers, inputs)


def _round(model: nn.Module, layers: list[Candidate], observations: list[Observation]) -> None:
    lacks_range = False
    with torch.inference_mode(False):
        for layer, (is_read, extremes) in zip(layers, observations, strict=True):
            if is_read or not layer.weight.isfinite().all():
                continue
            if extremes is not None and extremes.any():
                layer.put(rounded(layer, extremes))
            else:
                lacks_range = True
    if _has_int8(model):
        if read := [
            layer.name for layer, seen in zip(layers, observations, strict=True) if seen.is_read
        ]:
            warnings.warn(
                f"these weights stay in floating point, as other code uses them: {', '.join(read)}",
                stacklevel=3,
            )
        return
    if lacks_range:
        raise ValueError(
            "the calibration inputs bring no nonzero value to any layer that could run in int8; "
            "pass typical inputs, with rows"
        )
    warnings.warn(
        f"the model stays in floating point: it has no sparse convolution with {MIN_DEPTH} or more "
        "input channels per group that applies a stored, finite weight as it is",
        stacklevel=3,
    )


def _restore(model: nn.Module, layers: list[Candidate], state_dict: Mapping[str, Tensor]) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict of tensors, got {describe(state_dict)}")
    with torch.inference_mode(False):
        for layer in layers:
            if f"{layer.name}.integers" in state_dict:
                layer.put(blank(layer))
    if layers and not _has_int8(model):
        raise ValueError(
            f"state_dict has no int8 weight of this model, such as '{layers[0].name}.integers'; "
            "load float weights into the model itself, and pass calibration_inputs"
        )
    model.load_state_dict(state_dict)


def quantize(
    model: _Model,
    calibration_inputs: Any = None,
    *,
    state_dict: Mapping[str, Tensor] | None = None,
) -> _Model:
    """A frozen copy of a model, as from `fuse`, whose sparse convolutions run in 8-bit integers.

    Weights get a scale for each output channel. Each layer rounds its input to 256 levels that
    cover at least 1.5 times what it saw in calibration, and clamps what lies beyond. Sums are
    exact, and the features between layers stay in floating point. The copy has no gradients.

    These layers stay in floating point: those with fewer than 16 input channels per group, or over
    100,000 weights per output channel; those that calibration never reached with a nonzero value;
    and those whose weight is parametrized, not finite, or read by other code during calibration.

    Args:
        model: Any module, of native, MinkowskiEngine or spconv layers, in float32, float16 or
            bfloat16. It is not changed. Layers that are in int8 already stay as they are.
        calibration_inputs: An iterable of typical inputs, on each of which a copy is called once.
            A tuple among them stands for several arguments. A single sparse tensor or field may be
            given as it is.
        state_dict: In place of `calibration_inputs`, the state dict of an earlier result. `model`
            then supplies only the architecture, the device and the dtype.

    Returns:
        A copy in eval mode, whose layers keep their classes. In an int8 layer, `weight` (or
        `kernel`) is a module with the integers and their scales.

    >>> model = se.nn.Conv(16, 4)
    >>> x = se.SparseTensor(torch.rand(2, 16), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]))
    >>> small = quantize(model, [x])
    >>> torch.allclose(small(x).features, model(x).features, atol=0.01)
    True
    >>> restored = quantize(se.nn.Conv(16, 4), state_dict=small.state_dict())
    >>> torch.equal(restored(x).features, small(x).features)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, got {type(model).__name__}")
    if (calibration_inputs is None) == (state_dict is None):
        raise TypeError("quantize takes either calibration_inputs or state_dict=")
    if state_dict is None:
        observations = _observed(model, calibration_inputs)
        frozen, layers = _frozen(model)
        _round(frozen, layers, observations)
    else:
        frozen, layers = _frozen(model)
        _restore(frozen, layers, state_dict)
    return frozen
