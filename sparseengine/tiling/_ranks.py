"""The first rank of a process group hands out work, so only it needs the files."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

__all__ = ["Ranks"]


class _Stop(NamedTuple):
    result: Any
    failure: str | None


class _Failure(NamedTuple):
    report: str


class Ranks:
    """Applies `work` to items, one per rank at a time. A failure anywhere raises everywhere."""

    def __init__(self, work: Callable[[Any], Any], group: dist.ProcessGroup | None) -> None:
        self._work, self._group = work, group
        self.size = 1 if group is None else dist.get_world_size(group)

    def run(self, lead: Callable[[], Any]) -> Any:
        """Call `lead` on the first rank while the others serve its `map`; all get its result."""
        if self.size == 1:
            return lead()
        if dist.get_rank(self._group) > 0:
            return self._serve()
        try:
            result = lead()
        except Exception as error:
            self._scatter([_Stop(None, f"{type(error).__name__}: {error}")] * self.size)
            raise
        self._scatter([None] + [_Stop(result, None)] * (self.size - 1))
        return result

    def map(self, items: Sequence[Any]) -> list[Any]:
        """The results for at most `size` items. With none, this keeps the ranks from timing out."""
        if self.size == 1:
            return [self._work(item) for item in items]
        self._scatter([None, *items[1:], *[None] * self.size][: self.size])
        try:
            own = [self._work(item) for item in items[:1]]
        finally:
            others = self._gather(None)[1 : len(items)]
        for rank, result in enumerate(others, 1):
            if isinstance(result, _Failure):
                raise RuntimeError(f"rank {rank} failed:\n{result.report}")
        return own + others

    def _serve(self) -> Any:
        while not isinstance(item := self._scatter(None), _Stop):
            try:
                result = None if item is None else self._work(item)
            except Exception:
                result = _Failure(traceback.format_exc())
            self._gather(result)
        if item.failure:
            raise RuntimeError(f"tiled inference failed: {item.failure}")
        return item.result

    def _scatter(self, items: list[Any] | None) -> Any:
        received = [None]
        dist.scatter_object_list(received, items, group=self._group, group_src=0)
        return received[0]

    def _gather(self, result: Any) -> list[Any]:
        results = [None] * self.size if dist.get_rank(self._group) == 0 else None
        dist.gather_object(result, results, group=self._group, group_dst=0)
        return results or []
