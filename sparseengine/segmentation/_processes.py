"""The processes that share a job, or the one that does it alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


class Processes:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def from_all(self, value: _T) -> list[_T]:
        values: list[Any] = [value] * self.count
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, function: Callable[[], _T]) -> _T:
        """What `function` returns or raises in the first process, which alone needs its files."""
        result: Any = None
        try:
            result = function() if self.is_first else None
        except (OSError, ValueError) as error:
            result = error
        result = self.from_all(result)[0]
        if isinstance(result, Exception):
            raise result
        return result
