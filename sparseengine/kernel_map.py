"""Which input row feeds which output row, at each offset."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling

from ._arguments import as_tensor
from ._coords.offset_map import AnyOffsetMap, OffsetMap, checked
from ._coords.pairs import NAMES, Pairs
from ._stored import load_state, save_state
from ._torch.pytrees import register_tensors

__all__ = ["KernelMap"]


class KernelMap:
    """The pairs (input row, output row) with input site = output site + offset, for each offset.

    Get one from `CoordinateManager.kernel_map`, and apply it with `functional.gather_gemm` or
    `functional.gather_reduce`. It may be an argument of a compiled or exported function. `pairs`
    and `table` return copies.

    Args:
        offsets: The engine's internal form of the map. The constructor is not for direct use.
    """

    __slots__ = ("_map", "_pairs")

    def __init__(self, offsets: AnyOffsetMap) -> None:
        if not isinstance(offsets, (OffsetMap, Pairs)):
            raise TypeError("kernel maps come from CoordinateManager.kernel_map")
        self._map = offsets
        self._pairs = offsets.pairs()  # Now, because a tracer can only read what is there.

    @property
    def _offsets(self) -> AnyOffsetMap:
        return self._pairs if is_compiling() else checked(self._map)

    @property
    def volume(self) -> int:
        return self._pairs.volume

    @property
    def input_rows(self) -> int:
        return self._pairs.input_rows

    @property
    def output_rows(self) -> int:
        return self._pairs.output_rows

    @property
    def device(self) -> torch.device:
        return self._pairs.inputs.device

    def reverse(self) -> KernelMap:
        """The same pairs in the same order, from the outputs to the inputs."""
        return KernelMap(self._offsets.reverse())

    def pairs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """int64 (inputs, outputs, starts); offset k has pairs starts[k] to starts[k + 1]."""
        rows, count = self._offsets.row_map(), self._pairs.count
        assert rows.sources is not None and rows.targets is not None
        return rows.sources[:count].long(), rows.targets[:count].long(), self._pairs.starts.clone()

    def table(self) -> torch.Tensor:
        """int64 [output_rows, volume]: the input row at each offset, or -1."""
        return self._offsets.table().T.to(torch.int64, memory_format=torch.contiguous_format)

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelMap:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Sending a tensor to another process moves its storage, so the map's own must stay behind.
        return save_state(**{name: getattr(self._pairs, name).clone() for name in NAMES})

    def __setstate__(self, state: object) -> None:
        parts = load_state(state, "KernelMap", *NAMES)
        self._map = self._pairs = Pairs(*(as_tensor(part, "a stored map") for part in parts))

    def __repr__(self) -> str:
        return f"KernelMap(volume={self.volume}, {self.input_rows} -> {self.output_rows} rows)"


register_tensors(KernelMap, lambda x: x._pairs.tensors(), lambda leaves: KernelMap(Pairs(*leaves)))
