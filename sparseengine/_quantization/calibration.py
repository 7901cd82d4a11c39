"""Runs a model on examples, and records the range of each layer's input channels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._arguments import describe
from .._coords.offset_map import AnyOffsetMap
from .._torch.private import without_subclasses
from ..functional._gemm import Epilogue, WeightStandIn, convolve
from .layers import Candidate

# What an `Int8Weight` answers as a tensor does.
_PROBES = [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")]


class Observer(nn.Parameter, WeightStandIn):
    """A layer's weight during calibration. It also notices if other code computes with it."""

    grouped: Tensor
    is_read = False
    extremes: Tensor | None = None  # float32 [2, in]: each channel's least and greatest value.

    @classmethod
    def of(cls, candidate: Candidate) -> Observer:
        observer = cls(candidate.weight.data, requires_grad=False)
        observer.grouped = candidate.grouped
        return observer

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PROBES:
            for observer in _observers_in([args, kwargs]):
                observer.is_read = True
        with without_subclasses():
            return func(*args, **kwargs or {})

    def convolve(self, features: Tensor, offsets: AnyOffsetMap, *rest: Any) -> Tensor:
        bias, *epilogue = rest
        out = convolve(features, self.grouped, bias, offsets, None, Epilogue(*epilogue))
        if len(features):
            seen = torch.stack([features.amin(0), features.amax(0)]).detach().float()
            if self.extremes is not None:
                seen = torch.stack(torch.cat([seen, self.extremes]).aminmax(dim=0))
            self.extremes = seen
        return out

    def centre(self) -> Tensor:
        return self.grouped[len(self.grouped) // 2, :, 0]

    def as_float(self) -> Tensor:
        return self.detach()


def _observers_in(value: Any) -> Iterator[Observer]:
    if isinstance(value, Observer):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _observers_in(part)


def _each_input(inputs: Any) -> Iterator[Any]:
    if isinstance(inputs, Mapping | str):
        raise TypeError(
            f"calibration_inputs must be an iterable of inputs, got {describe(inputs)}; "
            "put a single input in a list, or pass saved weights as state_dict="
        )
    try:
        return iter([inputs] if isinstance(inputs, Tensor) else inputs)
    except TypeError:
        return iter([inputs])  # Such as a sparse tensor or a field.


def _run(model: nn.Module, example: Any, number: int) -> None:
    is_several = isinstance(example, tuple) and not hasattr(example, "_fields")
    try:
        with torch.no_grad():
            model(*(example if is_several else [example]))
    except (TypeError, ValueError, AttributeError) as error:
        given = f"a tuple of {len(example)} arguments" if is_several else describe(example)
        if isinstance(example, list):  # As a DataLoader makes of tuples.
            given += ", as one argument; for several, pass map(tuple, inputs)"
        raise (ValueError if isinstance(error, ValueError) else TypeError)(
            f"the model fails on calibration input {number} ({given}): {error}"
        ) from error


class Observation(NamedTuple):
    is_read: bool
    extremes: Tensor | None


def observe(model: nn.Module, layers: Sequence[Candidate], inputs: Any) -> list[Observation]:
    """What each layer sees as the model runs on all of `inputs`. The model is of no use after."""
    observers, number = [Observer.of(layer) for layer in layers], -1
    for layer, observer in zip(layers, observers, strict=True):
        layer.put(observer)
        observer.is_read = False  # Registering a parameter looks at it.
    for number, example in enumerate(_each_input(inputs)):
        _run(model, example, number)
        for layer, observer in zip(layers, observers, strict=True):
            if observer.extremes is not None and not observer.extremes.isfinite().all():
                raise ValueError(
                    f"with calibration input {number}, NaN or infinite values reach the layer of "
                    f"{layer.name!r}; check that input's features, and the weights before the layer"
                )
    if number < 0:
        raise ValueError("calibration_inputs is empty; quantize needs at least one typical input")
    # A model may also have assigned a weight of its own.
    return [
        Observation(
            seen.is_read or getattr(layer.layer, layer.attribute) is not seen, seen.extremes
        )
        for layer, seen in zip(layers, observers, strict=True)
    ]
