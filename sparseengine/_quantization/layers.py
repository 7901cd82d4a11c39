"""Finds the convolutions of a model that can run in int8."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._primitives.quantized import MAX_TERMS
from ..nn._int8 import QUANTIZABLE

MIN_DEPTH = 16  # Input channels per group. Narrower layers gain no speed, and lose the most.


class Candidate(NamedTuple):
    name: str  # Of the weight, as in the state dict.
    layer: nn.Module
    attribute: str
    weight: nn.Parameter
    grouped: Tensor  # The weight, viewed as [volume, in / groups, groups, out / groups].

    def put(self, weight: Any) -> None:
        if isinstance(weight, nn.Module):  # torch does not let it replace a parameter.
            delattr(self.layer, self.attribute)
        setattr(self.layer, self.attribute, weight)


def candidates(model: nn.Module) -> list[Candidate]:
    """A layer that the model holds under several names is listed under the first."""
    found = []
    layer: Any
    for path, layer in model.named_modules():
        attribute = next((n for kind, n in QUANTIZABLE.items() if isinstance(layer, kind)), "")
        # Parametrized, weight-normed and pruned layers compute their weight on each call.
        weight = dict(layer.named_parameters(recurse=False)).get(attribute)
        if type(weight) is not nn.Parameter:
            continue
        name, grouped = f"{path}.{attribute}".removeprefix("."), layer._grouped_weight()
        volume, depth = grouped.shape[:2]
        if depth < MIN_DEPTH or volume * depth > MAX_TERMS:
            continue
        if weight.dtype == torch.float64:
            raise TypeError(
                f"int8 layers do not run in float64, which {name} is in; quantize model.float()"
            )
        found.append(Candidate(name, layer, attribute, weight, grouped))
    return found
