"""The two kinds of map that feature kernels read. Their views are built at first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from . import native, streams

if TYPE_CHECKING:
    from .. import _C

_T = TypeVar("_T")


def _cuda_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, RowMap):
        value = value.sources, value.targets
    if isinstance(value, tuple | list):
        for part in value:
            yield from _cuda_tensors(part)
    elif isinstance(value, torch.Tensor) and value.is_cuda:
        yield value


def cached(views: dict[Any, Any], name: object, build: Callable[[], _T]) -> _T:
    """Built outside inference mode, so that a later training step may save it for backward."""
    if name not in views:
        with torch.inference_mode(False), torch.no_grad():
            value = build()
        for tensor in _cuda_tensors(value):
            streams.claim(tensor)
        views.setdefault(name, value)
    if streams.seen:
        for tensor in _cuda_tensors(views[name]):
            streams.share(tensor)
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
        streams.share(self.sources)
        streams.share(targets)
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

    def shares(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """[pairs, 1]: each pair's part in the mean at its target."""

        def build() -> torch.Tensor:
            # The spare last entry serves the dropped pairs.
            counts = torch.nn.functional.pad(self.counts(device), (0, 0, 0, 1))
            shares = counts.clamp(min=1).to(dtype).reciprocal()
            return shares[:-1] if self.targets is None else shares[self.targets]

        return cached(self._views, (self._reversed, dtype), build)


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

    def is_symmetric(self) -> bool:
        """Whether the reverse is this same map with its offsets in the opposite order."""
        return self._native.is_symmetric()

    def ranked_pairs(self) -> RankedPairs:
        streams.share(self.input.order)
        streams.share(self.output.order)
        inputs, outputs, starts = cached(
            self._views, "ranked", lambda: [t.to(self.device) for t in self._native.pairs()]
        )
        return RankedPairs(
            *self._oriented(inputs, outputs), starts, self.input.order, self.output.order
        )

    def table(self) -> torch.Tensor:
        """int32 [volume, output rows]: the input row at each offset, or -1."""
        return self.view("table", self.build_table)

    def build_table(self) -> torch.Tensor:
        """As `table`, for a caller that keeps only something derived from it."""
        return self._native.table(self.reversed).view(self.volume, self.output.rows).to(self.device)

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
