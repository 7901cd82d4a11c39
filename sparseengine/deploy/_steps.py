"""What a network asks of its coordinates, and how a scan answers.

Sets and maps have names. A step asks about the set `source`, and its answer is a name:

- "sites": the output set of a layer; `target` names given sites, if any.
- "pairs": the kernel map of a layer from `source` to `target`.
- "cells": as "pairs", but one parent per row if the layer allows.
- "coordinates", "items": the set's coordinates, or only their batch indices.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._traced.pairs import order_of, pairs_of
from ..functional._sites import _geometry, offset_map, output_key, row_map
from ..kernel_shape import KernelShape
from ..key import CoordinateKey

INPUT = "sites0"
KINDS = ("sites", "pairs", "cells", "coordinates", "items")


class Step(NamedTuple):
    kind: str
    source: str
    target: str | None = None
    layer: tuple[Any, ...] = ()  # The `arguments` of its Geometry.


def question(step: Step) -> str:
    """The step as text, which any tracer can look up."""
    layer = [part._bytes if isinstance(part, KernelShape) else part for part in step.layer]
    return f"{step.kind} {step.source} {step.target} {layer}"


class Builder:
    """Answers steps on one scan, and collects the tensors that they need."""

    def __init__(self, key: CoordinateKey) -> None:
        self.keys: dict[str, CoordinateKey] = {}
        self.maps: dict[str, Tensor] = {}
        self._map_names: dict[Any, str] = {}
        self._set_name(key)

    def _set_name(self, key: CoordinateKey) -> str:
        for name, known in self.keys.items():
            if known == key:
                return name
        name = f"sites{len(self.keys)}"
        self.keys[name] = key
        self.maps[f"{name}_order"] = order_of(key._state.side, key.device)
        return name

    def answer(self, step: Step) -> str:
        key = self.keys[step.source]
        if step.kind == "coordinates":
            self.maps[f"{step.source}_coordinates"] = key._coordinates.clone()
            return step.source
        if step.kind == "items":
            self.maps[f"{step.source}_items"] = key._coordinates[:, 0].clone()
            self.maps[f"{step.source}_batch"] = torch.arange(key.batch_size, device=key.device)
            return step.source
        layer = _geometry(*step.layer)
        target: Any = None if step.target is None else self.keys[step.target]
        if step.kind == "sites":
            return self._set_name(output_key(key, layer, target))
        # A transposed layer shares the map of the layer that it undoes.
        fine, coarse = (target, key) if layer.transposed else (key, target)
        forward = layer._replace(transposed=False)
        kind = "cells" if step.kind == "cells" and layer.tiles else "pairs"
        identity = kind, fine, coarse, layer.shape
        if identity not in self._map_names:
            name = self._map_names[identity] = f"{kind}{len(self._map_names)}"
            if kind == "cells":
                parents: Any = row_map(fine, coarse, forward).targets
                self.maps[name] = parents.detach()
            else:
                offsets: Any = offset_map(fine, coarse, forward)
                for part, tensor in zip(
                    ("inputs", "outputs", "starts"), pairs_of(offsets).tensors(), strict=False
                ):
                    self.maps[f"{name}_{part}"] = tensor
        return self._map_names[identity]
