"""A kernel map without offsets: a list of edges, in any order and of any degree."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import (
    INDEX_DTYPES,
    MAX_DENSE_ELEMENTS,
    MAX_ROWS,
    as_indices,
    check_device,
    check_tensor,
    describe,
    integer,
)
from .._backends import streams
from .._torch import library
from .._torch.tracing import is_fake, is_traced
from .row_map import RowMap, padded_groups
from .validation import Passed

EDGE_NAMES = "inputs", "outputs", "input_side", "output_side"

_PASSED = Passed[RowMap]()


class Edges:
    """Edge p joins row inputs[p] to row outputs[p]. It offers what `Pairs` does, as one offset.

    A side is a tensor without elements, because a traced graph can vary only the sizes of tensors.
    Its shape is [rows, the most edges of one row or 0 if no bound was set, 0].
    """

    volume = 1

    def __init__(
        self,
        inputs: Tensor,
        outputs: Tensor,
        input_side: Tensor,
        output_side: Tensor,
        trusted: RowMap | None = None,  # The same edges, if they need no check.
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.input_side, self.output_side = input_side, output_side
        self._trusted = trusted

    @property
    def count(self) -> int:
        return self.inputs.shape[0]

    @property
    def input_rows(self) -> int:
        return self.input_side.shape[0]

    @property
    def output_rows(self) -> int:
        return self.output_side.shape[0]

    @property
    def starts(self) -> Tensor:
        return torch.arange(2, device=self.inputs.device) * self.count

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.inputs, self.outputs, self.input_side, self.output_side

    def pairs(self) -> Edges:
        return self

    def reverse(self) -> Edges:
        rows = None if is_traced(self.inputs) or self._trusted is None else self._trusted.reverse()
        return Edges(self.outputs, self.inputs, self.output_side, self.input_side, rows)

    def row_map(self) -> RowMap:
        if is_traced(self.inputs):  # The operators check their indices.
            return RowMap(self.inputs, self.outputs, self.input_rows, self.output_rows)
        if self._trusted is not None:
            streams.share(self.inputs)
            streams.share(self.outputs)
            return self._trusted
        # Plain tensors may come from anywhere, so they are checked, and again if they change.
        if (rows := _PASSED.get(self.tensors())) is None:
            _PASSED.put(self.tensors(), rows := self._checked())
        return rows

    def table(self) -> Tensor:
        """int32 [columns, output rows]: the inputs of each output in their order, then -1."""
        device, rows = self.inputs.device, self.output_rows
        if is_traced(self.inputs):
            ordered, members = self.outputs.sort(stable=True)
            starts = torch.searchsorted(ordered, torch.arange(rows + 1, device=device).int())
        else:
            starts, members = self.row_map().listed_groups()
        columns = self.output_side.shape[1]
        if columns == 0:
            columns = starts.diff(prepend=starts[:1]).max().item()  # type: ignore[assignment]
        if not is_traced(self.inputs) and rows * columns > MAX_DENSE_ELEMENTS:
            raise ValueError(
                f"a table of {rows} rows with {columns} neighbours each exceeds the limit of "
                f"{MAX_DENSE_ELEMENTS} elements; use pairs()"
            )
        return padded_groups(starts, self.inputs.index_select(0, members), columns).T

    def check_shapes(self) -> None:
        check_tensor(self.inputs, "inputs", [None], self.inputs, torch.int32)
        check_tensor(self.outputs, "outputs", self.inputs.shape, self.inputs)
        for name in ("input_side", "output_side"):
            check_tensor(getattr(self, name), name, [None, None, 0], self.inputs)

    def _checked(self) -> RowMap:
        self.check_shapes()
        rows = edges_of(self.inputs, self.outputs, self.input_rows, self.output_rows).row_map()
        for side, name in ((rows.reverse(), "input_side"), (rows, "output_side")):
            bound = getattr(self, name).shape[1]
            if bound and bool((side.counts(self.inputs.device) > bound).any()):
                raise ValueError(f"a row has more edges than the {bound} that {name} allows")
        return rows


def _check_rows(indices: Tensor, rows: int, side: str) -> Tensor:
    """An int32 copy of the indices of one side, "input" or "output"."""
    if indices.ndim != 1 or indices.dtype not in INDEX_DTYPES:
        raise ValueError(f"{side}s must be integer [edges], got {describe(indices)}")
    if is_fake(indices):
        return indices.new_empty(indices.shape, dtype=torch.int32)
    integer(rows, f"{side}_rows", 0, MAX_ROWS)
    if integer(indices.shape[0], "the number of edges", 0, MAX_ROWS):
        least, most = torch.stack(indices.aminmax()).tolist()
        if least < 0 or most >= rows:
            wrong = least if least < 0 else most
            raise ValueError(
                f"{side}s[{int((indices == wrong).nonzero()[0])}] is {wrong}, but {side}_rows is "
                f"{rows}; an index must be at least 0 and less than that"
            )
    return indices.to(torch.int32, copy=True, memory_format=torch.contiguous_format)


_CHECK_ROWS = library.define(
    "check_rows", "(Tensor indices, SymInt rows, str side) -> Tensor", _check_rows, waits=True
)


def _side(like: Tensor, rows: int, bound: int = 0) -> Tensor:
    return like.new_empty((rows, bound, 0))


def _trusted(inputs: Tensor, outputs: Tensor, rows: RowMap, bound: int = 0) -> Edges:
    if inputs.is_cuda:
        streams.claim(inputs)
        streams.claim(outputs)
    sides = _side(inputs, rows.source_rows), _side(inputs, rows.target_rows, bound)
    return Edges(inputs, outputs, *sides, rows)


def edges_of(inputs: object, outputs: object, input_rows: int, output_rows: int) -> Edges:
    """Checks and copies a user's lists."""
    sources, targets = as_indices(inputs, "inputs"), as_indices(outputs, "outputs")
    check_device(targets, "outputs", sources.device, "the inputs are")
    if sources.shape != targets.shape:
        raise ValueError(
            "inputs and outputs must both be [edges], "
            f"got shapes {list(sources.shape)} and {list(targets.shape)}"
        )
    if is_traced(sources):
        sources = _CHECK_ROWS(sources, input_rows, "input")
        targets = _CHECK_ROWS(targets, output_rows, "output")
        return Edges(sources, targets, _side(sources, input_rows), _side(sources, output_rows))
    input_rows = integer(input_rows, "input_rows", 0, MAX_ROWS)
    output_rows = integer(output_rows, "output_rows", 0, MAX_ROWS)
    with torch.inference_mode(False):  # A later training step may save them for backward.
        sources = _check_rows(sources, input_rows, "input")
        targets = _check_rows(targets, output_rows, "output")
        return _trusted(sources, targets, RowMap(sources, targets, input_rows, output_rows))


def sorted_edges(
    found: tuple[Tensor, Tensor, Tensor], input_rows: int, bound: int | None, device: torch.device
) -> Edges:
    """From a search: the inputs, the outputs, which are sorted, and where each output starts.

    No output has more than `bound` edges.
    """
    with torch.inference_mode(False):
        inputs, outputs, starts = (part.to(device) for part in found)
        output_rows = starts.shape[0] - 1
        rows = RowMap(inputs, outputs, input_rows, output_rows, (output_rows, bound or input_rows))
        rows.set_starts(starts)
        return _trusted(inputs, outputs, rows, bound or 0)
