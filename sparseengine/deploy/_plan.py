"""Separates a network's work on coordinates from its work on features."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import choice, describe
from .._frame import Bounds, Cells
from .._stored import load_state, save_state
from .._traced.breaks import untraced
from ..functional._operands import check_sparse
from ..functional._sites import _geometry
from ..kernel_shape import KernelShape
from ..tensor import SparseTensor
from ._keys import PlannedKey
from ._steps import INPUT, KINDS, Builder, Step, question


def _plain(value: Any) -> Any:
    """With each sparse tensor replaced by its features."""
    if isinstance(value, SparseTensor):
        return value.features
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_plain(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _tuples(value: Any) -> Any:
    """Undoes the writing of JSON."""
    if isinstance(value, dict):
        return KernelShape(value["offsets"])
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class _Planned(nn.Module):
    def __init__(self, model: nn.Module, plan: MapPlan) -> None:
        super().__init__()
        self.model, self._plan = model, plan
        self.training = model.training

    def forward(self, features: Tensor, maps: dict[str, Tensor], *args: Any) -> Any:
        if not isinstance(maps, Mapping):
            raise TypeError(f"maps must be the result of MapPlan.build, got {describe(maps)}")
        x = SparseTensor(features, PlannedKey(self._plan, maps, INPUT))
        return _plain(self.model(x, *args))


class MapPlan:
    """The kernel maps that `model(x, *args)` needs, learnt from one call that changes no state.

    `build` makes those maps for any scan, as plain tensors, and `wrap` gives a module that takes
    them. That module does no work on coordinates, so it compiles and exports as one graph.

    >>> model = se.nn.Conv(1, 4, kernel_size=2, stride=2, ndim=1)
    >>> x = se.SparseTensor(torch.ones(3, 1), torch.tensor([[0, 0], [0, 1], [0, 7]]))
    >>> plan = MapPlan(model, x)
    >>> torch.equal(plan.wrap(model)(x.features, plan.build(x)), model(x).features)
    True
    """

    def __init__(self, model: nn.Module, x: SparseTensor, *args: Any) -> None:
        check_sparse(x, "MapPlan")
        wrapped = self.wrap(model)
        self._steps: list[Step] = []
        self._answers: dict[str, str] = {}
        self._grids: dict[str, tuple[Cells, Bounds | None]] = {INPUT: (x.stride, x.bounds)}
        self._learning: Builder | None = Builder(x.key)
        buffers = {name: buffer.clone() for name, buffer in wrapped.named_buffers()}
        inputs = x.features.clone(), self._learning.maps, *args
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.features.is_cuda else []):
            torch.func.functional_call(wrapped, buffers, inputs)
        self._learning = None

    def _answer(self, step: Step) -> str:
        asked = question(step)
        if asked not in self._answers:
            if self._learning is None:
                raise ValueError(
                    "the model needs a map that it did not need when the plan was made; make a "
                    "plan of this model, in this mode"
                )
            self._steps.append(step)
            answer = self._answers[asked] = self._learning.answer(step)
            if step.kind == "sites":
                key = self._learning.keys[answer]
                self._grids[answer] = key.stride, key.bounds
        return self._answers[asked]

    @untraced
    def build(self, x: SparseTensor) -> dict[str, Tensor]:
        """The maps for the sites of `x`, which has the stride and the bounds of the example.

        The tensors are int32 or int64, on the device of `x`, and must not be written to.
        """
        check_sparse(x, "MapPlan.build")
        stride, bounds = self._grids[INPUT]
        if (x.stride, x.bounds) != (stride, bounds):
            raise ValueError(
                f"the plan is for stride {stride} and bounds {bounds}, "
                f"got stride {x.stride} and bounds {x.bounds}"
            )
        # Training cannot save inference tensors.
        with torch.inference_mode(False):
            builder = Builder(x.key)
            for step in self._steps:
                if builder.answer(step) != self._answers[question(step)]:
                    raise ValueError("these sites do not derive from each other as in the plan")
        return builder.maps

    def wrap(self, model: nn.Module) -> nn.Module:
        """A module that shares the model, and is called as `module(features, maps, *args)`.

        It returns what the model does, with each sparse tensor replaced by its features.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, got {describe(model)}")
        return _Planned(model, self)

    def to_json(self) -> str:
        """The plan as text, to store beside an exported program."""
        steps = [[*step, self._answers[question(step)]] for step in self._steps]
        return json.dumps(
            save_state(grids=self._grids, steps=steps),
            default=lambda shape: {"offsets": shape.offsets.tolist()},
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> MapPlan:
        """Undoes `to_json`; the model is not needed."""
        plan = cls.__new__(cls)
        plan._steps, plan._answers, plan._learning = [], {}, None
        try:
            grids, steps = load_state(json.loads(text), "MapPlan", "grids", "steps")
            plan._grids = {name: _tuples(grids[name]) for name in (INPUT, *grids)}
            for kind, source, target, layer, answer in _tuples(steps):
                step = Step(choice(kind, "a stored step", KINDS), source, target, layer)
                if source not in grids or (target is not None and target not in grids):
                    raise KeyError(f"{source} or {target}")
                if kind not in ("coordinates", "items"):
                    _geometry(*layer)
                plan._steps.append(step)
                plan._answers[question(step)] = answer
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"the stored MapPlan is damaged: {error!r}") from None
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        return MapPlan.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"MapPlan(sets={len(self._grids)}, steps={len(self._steps)})"
