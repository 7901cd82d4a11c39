"""Keys that read a plan's tensors where other keys would ask a manager."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from .._backends.maps import RowMap
from .._frame import Bounds
from .._traced.pairs import Pairs
from ..functional._sites import Geometry
from ..key import CoordinateKey
from ._steps import Step

if TYPE_CHECKING:
    from ._plan import MapPlan


def _unplanned(what: str) -> NoReturn:
    raise NotImplementedError(
        f"a MapPlan cannot build beforehand {what}. It covers convolution, pooling, normalization, "
        "broadcast, to_dense and to_bev within bounds, and arithmetic on the same sites; do the "
        "rest before or after the planned model, or use torch.compile without a plan"
    )


class PlannedKey(CoordinateKey):
    """One of a plan's sets, during one call."""

    _live = False

    def __init__(self, plan: MapPlan, maps: dict[str, Tensor], name: str) -> None:
        self._plan, self._maps, self._name = plan, maps, name

    def _ask(self, kind: str, target: Any = None, layer: Geometry | None = None) -> str:
        if target is not None and not isinstance(target, PlannedKey):
            _unplanned("sites that do not come from the model's input")
        name = None if target is None else target._name
        return self._plan._answer(
            Step(kind, self._name, name, () if layer is None else layer.arguments)
        )

    def _tensor(self, name: str) -> Tensor:
        if name not in self._maps:
            raise ValueError(f"the maps lack {name!r}; build them with this model's plan")
        return self._maps[name]

    def _output(self, layer: Geometry, sites: Any) -> PlannedKey:
        given = None if sites is None or isinstance(sites, str) else getattr(sites, "key", sites)
        return PlannedKey(self._plan, self._maps, self._ask("sites", given, layer))

    def _named_pairs(self, name: str, output: Any, layer: Geometry) -> Pairs:
        inputs, outputs = self._tensor(f"{name}_inputs"), self._tensor(f"{name}_outputs")
        if layer.transposed:
            inputs, outputs = outputs, inputs
        return Pairs(inputs, outputs, self._tensor(f"{name}_starts"), self._order, output._order)

    def _pairs(self, output: CoordinateKey, layer: Geometry) -> Pairs:
        return self._named_pairs(self._ask("pairs", output, layer), output, layer)

    def _row_map(self, output: CoordinateKey, layer: Geometry) -> RowMap:
        name = self._ask("cells", output, layer)
        if name.startswith("pairs"):
            return self._named_pairs(name, output, layer).row_map()
        if layer.transposed:
            return RowMap(self._tensor(name), None, self._rows, output._rows)
        return RowMap(None, self._tensor(name), self._rows, output._rows)

    def _items(self) -> RowMap:
        return RowMap(
            None, self._tensor(f"{self._ask('items')}_items"), self._rows, self.batch_size
        )

    @property
    def _order(self) -> Tensor:
        return self._tensor(f"{self._name}_order")

    @property
    def _rows(self) -> int:
        return self._order.shape[0]

    @property
    def _coordinates(self) -> Tensor:
        return self._tensor(f"{self._ask('coordinates')}_coordinates")

    @property
    def batch_size(self) -> int:
        return self._tensor(f"{self._ask('items')}_batch").shape[0]

    @property
    def stride(self) -> tuple[int, ...]:
        return self._plan._grids[self._name][0]

    @property
    def ndim(self) -> int:
        return len(self.stride)

    @property
    def bounds(self) -> Bounds | None:
        return self._plan._grids[self._name][1]

    @property
    def device(self) -> torch.device:
        return self._order.device

    @property
    def _state(self) -> NoReturn:  # type: ignore[override]
        _unplanned("what this operation needs of its sites")

    _native = _state

    def __len__(self) -> int:
        return self._rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlannedKey) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"CoordinateKey({self._name} of a MapPlan, stride={self.stride})"
