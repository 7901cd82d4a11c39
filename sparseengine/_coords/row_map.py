"""The map that a reduction reads: pairs of rows, without offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments import MAX_ROWS, check_range
from .._backends import native, streams
from .._recording import is_recording
from .._torch.tracing import is_traced
from .validation import Passed
from .views import cached

_RANGES = Passed[tuple[int, int]]()


def vouch_for_rows(indices: Tensor, low: int, end: int) -> None:
    """Spares `check_indices` its wait, for a tensor that lasts for one pass."""
    _RANGES.put([indices], (low, end), for_one_pass=True)


def _check_side(indices: Tensor | None, name: str, low: int, end: int) -> None:
    if indices is not None:
        known = _RANGES.get([indices])
        if known is None or known[0] < low or known[1] > end:
            check_range(indices, name, low, end)


def padded_groups(starts: Tensor, members: Tensor, width: int) -> Tensor:
    """[groups, width]: the first members of each group, then -1."""
    places = starts[:-1, None] + torch.arange(width, device=starts.device)
    spare = torch.cat([members, members.new_full((1,), -1)])
    return spare[places.where(places < starts[1:, None], -1)]


class RowMap:
    """Pair p carries row sources[p] to row targets[p].

    Both are int32. None stands for p itself, and a negative row drops the pair.
    `most_pairs` bounds the pairs of one source and of one target. With a low bound, a GPU skips the
    launches that split long groups. A wrong bound costs speed and rounding, and nothing else.
    """

    __slots__ = (
        "_reversed",
        "_views",
        "most_pairs",
        "source_rows",
        "sources",
        "target_rows",
        "targets",
    )

    def __init__(
        self,
        sources: Tensor | None,
        targets: Tensor | None,
        source_rows: int,
        target_rows: int,
        most_pairs: tuple[int, int] = (MAX_ROWS, MAX_ROWS),
    ) -> None:
        self.sources, self.targets = sources, targets
        self.source_rows, self.target_rows = source_rows, target_rows
        self.most_pairs = most_pairs
        self._views: dict[Any, Any] = {}
        self._reversed = False

    @property
    def pairs(self) -> int:
        return self.target_rows if self.targets is None else self.targets.shape[0]

    def tensors(self) -> tuple[Tensor | None, Tensor | None]:
        return self.sources, self.targets

    def reverse(self) -> RowMap:
        other = RowMap(self.targets, self.sources, self.target_rows, self.source_rows)
        other.most_pairs = self.most_pairs[1], self.most_pairs[0]
        other._views, other._reversed = self._views, not self._reversed
        return other

    def groups(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """(starts, members): the pairs of target r are members[starts[r] : starts[r + 1]]."""
        targets = self.targets
        streams.share(self.sources)
        streams.share(targets)
        if targets is None:
            return None, None

        def build() -> tuple[Tensor, Tensor]:
            module, home = native.home_of(targets.device)
            starts, members = module.group_pairs(targets.to(home), self.target_rows)
            return starts.to(targets.device), members.to(targets.device)

        return cached(self._views, self._reversed, build)

    def listed_groups(self) -> tuple[Tensor, Tensor]:
        """`groups` of a map that lists its targets."""
        starts, members = self.groups()
        assert starts is not None and members is not None
        return starts, members

    def set_starts(self, starts: Tensor) -> None:
        """Spares `groups` its sort, for a map with sorted targets and no dropped pairs."""
        members = torch.arange(self.pairs, dtype=torch.int32, device=starts.device)
        cached(self._views, self._reversed, lambda: (starts, members))

    def counts(self, device: torch.device) -> Tensor:
        """int64 [target_rows, 1]: how many pairs each target has."""
        if self.targets is not None and is_traced(self.targets):
            places = self.targets.long() + 1  # Dropped pairs count in a spare first row.
            totals = places.new_zeros(self.target_rows + 1)
            return totals.scatter_add(0, places, torch.ones_like(places))[1:, None]
        starts, _ = self.groups()
        if starts is None:
            return torch.ones(self.target_rows, 1, dtype=torch.int64, device=device)
        return starts.diff()[:, None]

    def listed(self) -> Tensor:
        """int64 [2, pairs]: the sources and targets of a map that has one entry per source row."""
        assert self.sources is None and self.targets is not None
        sources = (self.targets >= 0).nonzero()[:, 0]
        return torch.stack([sources, self.targets[sources].long()])

    def earliest(self, count: int) -> Tensor:
        """int32 [target_rows, count]: the first pairs of each target, then -1."""
        if count == 1 and self.targets is not None and is_recording():
            firsts = self.targets.new_full((self.target_rows + 1,), MAX_ROWS)
            pairs = torch.arange(self.pairs, dtype=torch.int32)
            firsts = firsts.scatter_reduce(0, self.targets.long() + 1, pairs, "amin")[1:, None]
            return firsts.where(firsts < MAX_ROWS, -1)
        return padded_groups(*self.listed_groups(), count)

    def check_indices(self, lowest: int = -1) -> None:
        """For a map that came from outside."""
        if not 0 <= self.target_rows <= MAX_ROWS:
            raise ValueError(
                f"the number of rows must be from 0 to {MAX_ROWS}, got {self.target_rows}"
            )
        _check_side(self.sources, "sources", lowest, self.source_rows)
        _check_side(self.targets, "targets", lowest, self.target_rows)
