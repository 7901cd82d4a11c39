"""Coordinate sets that read a plan's tensors where live ones would ask the native manager."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from .._coords.geometry import Geometry
from .._coords.grid import Cells
from .._coords.pairs import Pairs
from .._coords.row_map import RowMap
from .._coords.sites import Sites
from ._steps import Step, Steps


def _unplanned(what: str) -> NoReturn:
    raise NotImplementedError(
        f"a MapPlan cannot build beforehand {what}. It covers convolution, pooling, normalization, "
        "broadcast, to_dense and to_bev within bounds, and arithmetic on the same sites; do the "
        "rest before or after the planned model, or use torch.compile without a plan"
    )


class PlannedSites:
    """Implements `Sites` for one of a plan's sets, during one call."""

    is_live = False

    def __init__(self, steps: Steps, maps: Mapping[str, Tensor], name: str) -> None:
        self._steps, self._maps, self._name = steps, maps, name
        self._order = self._tensor(f"{name}_order")
        self.stride, self.bounds = steps.grids[name]
        self.rows, self.device = self._order.shape[0], self._order.device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlannedSites) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    @property
    def batch_size(self) -> int:
        return self._tensor(f"{self._ask('items')}_batch").shape[0]

    def coordinates(self) -> Tensor:
        return self._tensor(f"{self._ask('coordinates')}_coordinates")

    def items(self) -> RowMap:
        return RowMap(None, self._tensor(f"{self._ask('items')}_items"), self.rows, self.batch_size)

    def output(self, layer: Geometry) -> Sites:
        return self._derived("sites", layer)

    def offset_map(self, output: Sites, layer: Geometry) -> Pairs:
        target = _planned(output)
        return self._pairs(self._ask("pairs", target._name, layer), target, layer)

    def row_map(self, output: Sites, layer: Geometry) -> RowMap:
        target = _planned(output)
        name = self._ask("cells", target._name, layer)
        if name.startswith("pairs"):
            return self._pairs(name, target, layer).row_map()
        if layer.transposed:
            return RowMap(self._tensor(name), None, self.rows, target.rows)
        return RowMap(None, self._tensor(name), self.rows, target.rows)

    def respaced(self, stride: Cells) -> Sites:
        return self._derived("respaced", stride)

    def item_origins(self) -> Sites:
        return self._derived("origins", ())

    def live(self) -> NoReturn:
        _unplanned("what this operation needs of its sites")

    def _ask(self, kind: str, target: str | None = None, settings: tuple[Any, ...] = ()) -> str:
        return self._steps.answer(Step(kind, self._name, target, settings))

    def _derived(self, kind: str, settings: tuple[Any, ...]) -> PlannedSites:
        return PlannedSites(self._steps, self._maps, self._ask(kind, None, settings))

    def _tensor(self, name: str) -> Tensor:
        if name not in self._maps:
            raise ValueError(f"the maps lack {name!r}; build them with this model's plan")
        return self._maps[name]

    def _pairs(self, name: str, target: PlannedSites, layer: Geometry) -> Pairs:
        inputs, outputs = self._tensor(f"{name}_inputs"), self._tensor(f"{name}_outputs")
        if layer.transposed:
            inputs, outputs = outputs, inputs
        return Pairs(inputs, outputs, self._tensor(f"{name}_starts"), self._order, target._order)


def _planned(sites: Sites) -> PlannedSites:
    if not isinstance(sites, PlannedSites):
        _unplanned("sites that do not come from the model's input")
    return sites
