"""The two kinds of map that feature kernels read. Their views are built at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from . import native

if TYPE_CHECKING:
    from .. import _C

_T = TypeVar("_T")


def cached(views: dict[Any, Any], name: object, build: Callable[[], _T]) -> _T:
    """Built outside inference mode, so that a later training step may save it for backward."""
    if name not in views:
        with torch.inference_mode(False), torch.no_grad():
            views.setdefault(name, build())
    return views[name]


class RowMap:
    """Pair p carries row sources[p] to row targets[p].

    Both are int32. None stands for p itself, and a negative row drops the pair.
    """

    __slots__ = ("_reversed", "_views", "source_rows", "sources", "target_rows", "targets")

    def __init__(
        self,
        sources: torch.Tensor | None,
        targets: torch.Tensor | None,
        source_rows: int,
        target_rows: int,
    ) -> None:
        self.sources, self.targets = sources, targets
        self.source_rows, self.target_rows = source_rows, target_rows
        self._views: dict[Any, Any] = {}
        self._reversed = False

    @property
    def pairs(self) -> int:
        return self.target_rows if self.targets is None else self.targets.shape[0]

    def reverse(self) -> RowMap:
        other = RowMap(self.targets, self.sources, self.target_rows, self.source_rows)
        other._views, other._reversed = self._views, not self._reversed
        return other

    def groups(self) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        """(starts, members): the pairs of target r are members[starts[r] : starts[r + 1]]."""
        targets = self.targets
        if targets is None:
            return None, None

        def build() -> tuple[torch.Tensor, torch.Tensor]:
            module, home = native.home_of(targets.device)
            starts, members = module.group_pairs(targets.to(home), self.target_rows)
            return starts.to(targets.device), members.to(targets.device)

        return cached(self._views, self._reversed, build)

    def counts(self, device: torch.device) -> torch.Tensor:
        """int64 [target_rows, 1]: how many pairs each target has."""
        starts, _ = self.groups()
        if starts is None:
            return torch.ones(self.target_rows, 1, dtype=torch.int64, device=device)
        return starts.diff()[:, None]


class RankedPairs(NamedTuple):
    """As csrc/coords/neighbours.h describes them; an order maps ranks to rows."""

    inputs: torch.Tensor
    outputs: torch.Tensor
    starts: torch.Tensor
    input_order: torch.Tensor | None
    output_order: torch.Tensor | None


class Side(NamedTuple):
    rows: int
    order: torch.Tensor | None


class OffsetMap:
    """One direction of a native kernel map. Within an offset, no row occurs twice on a side."""

    __slots__ = ("_native", "_views", "device", "input", "output", "reversed", "volume")

    def __init__(
        self,
        native_map: _C.KernelMap,
        volume: int,
        input: Side,
        output: Side,
        device: torch.device,
        reversed: bool = False,
    ) -> None:
        self._native = native_map
        self._views: dict[Any, Any] = native_map.attach({})
        self.volume, self.input, self.output = volume, input, output
        self.device, self.reversed = device, reversed

    def reverse(self) -> OffsetMap:
        return OffsetMap(
            self._native, self.volume, self.output, self.input, self.device, not self.reversed
        )

    def view(self, name: str, build: Callable[[], _T]) -> _T:
        """Something derived from this direction, kept for as long as the map is."""
        return cached(self._views, (name, self.reversed), build)

    def _oriented(self, first: _T, second: _T) -> tuple[_T, _T]:
        return (second, first) if self.reversed else (first, second)

    def ranked_pairs(self) -> RankedPairs:
        inputs, outputs, starts = cached(
            self._views, "ranked", lambda: [t.to(self.device) for t in self._native.pairs()]
        )
        return RankedPairs(
            *self._oriented(inputs, outputs), starts, self.input.order, self.output.order
        )

    def table(self) -> torch.Tensor:
        """int32 [volume, output rows]: the input row at each offset, or -1."""
        shape = self.volume, self.output.rows
        return self.view(
            "table", lambda: self._native.table(self.reversed).view(shape).to(self.device)
        )

    def row_map(self) -> RowMap:
        """The pairs as rows, offset after offset. On a GPU, dropped pairs may follow."""
        forward = self.reverse() if self.reversed else self

        def build() -> RowMap:
            pairs = forward.ranked_pairs()
            return RowMap(
                _rows_of(pairs.inputs, pairs.input_order),
                _rows_of(pairs.outputs, pairs.output_order),
                forward.input.rows,
                forward.output.rows,
            )

        rows = forward.view("rows", build)
        return rows.reverse() if self.reversed else rows


def _rows_of(ranks: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
    if order is None:
        return ranks
    return torch.where(ranks < 0, ranks, order.index_select(0, ranks.clamp(min=0)))
