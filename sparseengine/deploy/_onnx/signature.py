"""A model's arguments and results as named tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._arguments import describe, int32_coordinates
from .._inputs import TENSOR_PARTS, Parts

_FEW_ROWS = 16  # A tensor as short as this is more likely a setting than a scan.


def _parts(value: object) -> Parts | None:
    return next((parts for cls, parts in TENSOR_PARTS.items() if isinstance(value, cls)), None)


def _mapped(value: Any, name: str, leaf: Callable[[Any, str], Any]) -> Any:
    """The same containers, with `leaf(item, its name)` for each item."""
    if isinstance(value, Mapping):
        return {key: _mapped(item, f"{name}_{key}", leaf) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return leaf(value, name)
    fields = getattr(value, "_fields", None)
    named = zip(fields or range(len(value)), value, strict=True)
    items = [_mapped(item, f"{name}_{key}", leaf) for key, item in named]
    return type(value)(*items) if fields else type(value)(items)


def _add(tensors: dict[str, Tensor], name: str, tensor: Tensor) -> None:
    if name in tensors:
        raise ValueError(f"two tensors would both be named {name!r} in the file")
    tensors[name] = tensor


class Signature:
    """The example's tensors are the inputs of the file. All else about it is constant."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._arguments = example if type(example) is tuple else (example,)
        parameters = inspect.signature(model.forward).parameters.values()
        named = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._names = named + [f"input_{i}" for i in range(len(named), len(self._arguments))]
        self.is_one_sparse_tensor = len(self._arguments) == 1 and bool(_parts(self._arguments[0]))
        self.inputs: dict[str, Tensor] = {}
        self._each(self._collect)
        if not self.inputs:
            raise TypeError(
                "the example must be a native, MinkowskiEngine or spconv sparse tensor, a field or "
                f"a tensor, or a tuple of the model's arguments; got {describe(example)}"
            )

    def _each(self, leaf: Callable[[Any, str], Any]) -> list[Any]:
        return [
            _mapped(x, name, leaf) for x, name in zip(self._arguments, self._names, strict=False)
        ]

    def _part_name(self, name: str, part: str) -> str:
        return part if self.is_one_sparse_tensor else f"{name}_{part}"

    def _collect(self, value: Any, name: str) -> None:
        if parts := _parts(value):
            for part, tensor in parts.split(value).items():
                is_sites = part == "coordinates" and not tensor.is_floating_point()
                tensor = int32_coordinates(tensor) if is_sites else tensor
                _add(self.inputs, self._part_name(name, part), tensor.detach().cpu())
        elif isinstance(value, Tensor):
            _add(self.inputs, name, value.detach().cpu())

    def arguments(self, inputs: Mapping[str, Tensor]) -> list[Any]:
        """The model's arguments, with these tensors in place of the example's."""

        def rebuilt(value: Any, name: str) -> Any:
            if parts := _parts(value):
                return parts.join(
                    value, *[inputs[self._part_name(name, p)] for p in parts.attributes]
                )
            return inputs[name] if isinstance(value, Tensor) else value

        return self._each(rebuilt)

    def other_inputs(self) -> dict[str, Tensor]:
        """Fewer rows, in another order. A lone sparse tensor gains batch items too."""
        inputs = {}
        for name, tensor in self.inputs.items():
            count = tensor.shape[0] if tensor.ndim else 0
            # Tensors of one length keep their rows together.
            rows = torch.randperm(count, generator=torch.Generator().manual_seed(count))
            if self.is_one_sparse_tensor:
                inputs[name] = tensor[rows[: count - count // 6]]
                if name in ("coordinates", "batch") and count:
                    batch = inputs[name] if name == "batch" else inputs[name][:, 0]
                    batch[count // 2 :] += batch.max() + 1
            else:
                inputs[name] = tensor[rows[: count - count // 3]] if count > _FEW_ROWS else tensor
        return inputs


def named_outputs(result: Any) -> dict[str, Tensor]:
    outputs: dict[str, Tensor] = {}

    def collect(value: Any, name: str) -> None:
        if parts := _parts(value):
            for part, tensor in parts.split(value).items():
                if part in ("features", "coordinates"):
                    _add(outputs, f"{name}_{part}", tensor)
        elif isinstance(value, Tensor):
            _add(outputs, name, value)
        elif value is not None:
            raise TypeError(
                f"an exported model must return tensors, but {name} is {describe(value)}"
            )

    _mapped(result, "output", collect)
    if not outputs:
        raise TypeError("the model returned no tensor")
    return outputs
