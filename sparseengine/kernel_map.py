"""Which input row feeds which output row, at each offset."""

from __future__ import annotations

from typing import Any

import torch

from ._backends.maps import OffsetMap

__all__ = ["KernelMap"]


class KernelMap:
    """The pairs (input row, output row) with input site = output site + offset, for each offset.

    Get one from `CoordinateManager.kernel_map`, and apply it with `functional.gather_gemm` or
    `functional.gather_reduce`. Its views are built at first use and handed out as copies.
    """

    __slots__ = ("_offsets",)

    def __init__(self, offsets: OffsetMap) -> None:
        if not isinstance(offsets, OffsetMap):
            raise TypeError("kernel maps come from CoordinateManager.kernel_map")
        self._offsets = offsets

    @property
    def volume(self) -> int:
        return self._offsets.volume

    @property
    def input_rows(self) -> int:
        return self._offsets.input.rows

    @property
    def output_rows(self) -> int:
        return self._offsets.output.rows

    @property
    def device(self) -> torch.device:
        return self._offsets.device

    def reverse(self) -> KernelMap:
        """The same pairs in the same order, from the outputs to the inputs."""
        return KernelMap(self._offsets.reverse())

    def pairs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """int64 (inputs, outputs, starts); offset k has pairs starts[k] to starts[k + 1]."""
        rows, starts = self._offsets.row_map(), self._offsets.ranked_pairs().starts
        assert rows.sources is not None and rows.targets is not None
        count = self._pair_count()
        return rows.sources[:count].long(), rows.targets[:count].long(), starts.clone()

    def table(self) -> torch.Tensor:
        """int64 [output_rows, volume]: the input row at each offset, or -1."""
        return self._offsets.table().T.to(torch.int64, memory_format=torch.contiguous_format)

    def _pair_count(self) -> int:
        return self._offsets.view("count", lambda: int(self._offsets.ranked_pairs().starts[-1]))

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelMap:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a KernelMap cannot be pickled; store its keys and build it again")

    def __repr__(self) -> str:
        return f"KernelMap(volume={self.volume}, {self.input_rows} -> {self.output_rows} rows)"
