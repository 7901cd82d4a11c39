"""Which input row feeds which output row, at each offset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.compiler import is_compiling

from ._arguments import as_tensor
from ._coords.edges import EDGE_NAMES, Edges, edges_of
from ._coords.offset_map import AnyOffsetMap, OffsetMap, checked
from ._coords.pairs import NAMES, Pairs
from ._coords.row_map import RowMap
from ._stored import load_state, save_state
from ._torch.pytrees import register_tensors

__all__ = ["KernelMap"]

_EDGES_FORMAT = 2  # A map with offsets is still stored as version 1.


class KernelMap:
    """The pairs (input row, output row) with input site = output site + offset, for each offset.

    Get one from `CoordinateManager.kernel_map`, and apply it with `functional.gather_gemm` or
    `functional.gather_reduce`. It may be an argument of a compiled or exported function. `pairs`
    and `table` return copies.

    `from_edges`, `functional.knn` and `functional.radius_search` give a map of edges. It has no
    offsets, so its `volume` is 1 and `gather_gemm` refuses it.

    Args:
        offsets: The engine's internal form of the map. The constructor is not for direct use.
    """

    __slots__ = ("_map", "_pairs")

    def __init__(self, offsets: AnyOffsetMap | Edges) -> None:
        if not isinstance(offsets, (OffsetMap, Pairs, Edges)):
            raise TypeError(
                "kernel maps come from CoordinateManager.kernel_map or KernelMap.from_edges"
            )
        self._map = offsets
        self._pairs = offsets.pairs()  # Now, because a tracer can only read what is there.

    @staticmethod
    def from_edges(
        inputs: torch.Tensor, outputs: torch.Tensor, input_rows: int, output_rows: int
    ) -> KernelMap:
        """Make a map of any list of edges: in any order, with duplicates, and of any degree.

        Args:
            inputs: Integer [edges], the row that each edge reads. It is copied.
            outputs: Integer [edges], the row that each edge feeds. It is copied.
            input_rows: The number of input rows.
            output_rows: The number of output rows.

        Returns:
            A map whose `pairs()` are the edges as given, so that weights line up with them.

        >>> graph = KernelMap.from_edges(torch.tensor([2, 0, 1]), torch.tensor([0, 1, 0]), 3, 2)
        >>> se.functional.gather_reduce(torch.tensor([[1.0], [2.0], [4.0]]), graph).tolist()
        [[6.0], [1.0]]
        """
        return KernelMap(edges_of(inputs, outputs, input_rows, output_rows))

    @property
    def _offsets(self) -> AnyOffsetMap:
        if isinstance(self._map, Edges) or isinstance(self._pairs, Edges):
            raise ValueError(
                "a convolution needs a kernel map with offsets, and a map of edges or neighbours "
                "has none; use gather_reduce, with a linear layer before or after it"
            )
        return self._pairs if is_compiling() else checked(self._map)

    @property
    def _form(self) -> AnyOffsetMap | Edges:
        return self._pairs if isinstance(self._pairs, Edges) else self._offsets

    def _row_map(self) -> RowMap:
        return self._form.row_map()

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
        return KernelMap(self._form.reverse())

    def pairs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """int64 (inputs, outputs, starts); offset k has pairs starts[k] to starts[k + 1]."""
        rows, count = self._row_map(), self._pairs.count
        assert rows.sources is not None and rows.targets is not None
        return rows.sources[:count].long(), rows.targets[:count].long(), self._pairs.starts.clone()

    def table(self) -> torch.Tensor:
        """int64 [output_rows, volume]: the input row at each offset, or -1.

        For a map of edges, each row lists an output's inputs in the order of `pairs`, then -1. It
        has `k` or `max_neighbors` columns, or else as many as the fullest row needs.
        """
        return self._form.table().T.to(torch.int64, memory_format=torch.contiguous_format)

    def __deepcopy__(self, memo: dict[int, Any]) -> KernelMap:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Sending a tensor to another process moves its storage, so the map's own must stay behind.
        is_edges = isinstance(self._pairs, Edges)
        version, names = (_EDGES_FORMAT, EDGE_NAMES) if is_edges else (1, NAMES)
        return save_state(version, **{name: getattr(self._pairs, name).clone() for name in names})

    def __setstate__(self, state: object) -> None:
        (version,) = load_state(state, "KernelMap", "format", newest=_EDGES_FORMAT)
        names = EDGE_NAMES if version == _EDGES_FORMAT else NAMES
        parts = load_state(state, "KernelMap", *names, newest=_EDGES_FORMAT)
        self._map = self._pairs = _plain_form(as_tensor(part, "a stored map") for part in parts)
        if isinstance(self._pairs, Edges):
            self._pairs.check_shapes()

    def __repr__(self) -> str:
        size = (
            f"edges={self._pairs.count}"
            if isinstance(self._pairs, Edges)
            else f"volume={self.volume}"
        )
        return f"KernelMap({size}, {self.input_rows} -> {self.output_rows} rows)"


def _plain_form(tensors: Iterable[Any]) -> Pairs | Edges:
    parts = list(tensors)
    return Edges(*parts) if len(parts) == len(EDGE_NAMES) else Pairs(*parts)


register_tensors(KernelMap, lambda x: x._pairs.tensors(), lambda x: KernelMap(_plain_form(x)))
