"""A kernel map as plain tensors."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._backends.maps import OffsetMap, RowMap, Side
from .checks import check, check_range

NAMES = "inputs", "outputs", "starts", "input_order", "output_order"


# Not a NamedTuple, whose properties older compilers cannot trace.
class Pairs:
    """Offset k joins input_order[inputs[p]] to output_order[outputs[p]], for each p from starts[k]
    to starts[k + 1]. Within an offset, `inputs` and `outputs` both rise."""

    def __init__(
        self,
        inputs: Tensor,
        outputs: Tensor,
        starts: Tensor,
        input_order: Tensor,
        output_order: Tensor,
    ) -> None:
        self.inputs, self.outputs, self.starts = inputs, outputs, starts
        self.input_order, self.output_order = input_order, output_order

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.inputs, self.outputs, self.starts, self.input_order, self.output_order

    @property
    def volume(self) -> int:
        return self.starts.shape[0] - 1

    def reverse(self) -> Pairs:
        return Pairs(self.outputs, self.inputs, self.starts, self.output_order, self.input_order)

    def row_map(self) -> RowMap:
        return RowMap(
            self.input_order.index_select(0, self.inputs),
            self.output_order.index_select(0, self.outputs),
            self.input_order.shape[0],
            self.output_order.shape[0],
        )

    def table(self) -> Tensor:
        """int32 [volume, output rows]: the input row at each offset, or -1."""
        rows: Any = self.row_map()
        places = torch.arange(self.inputs.shape[0], device=self.inputs.device)
        offsets = torch.searchsorted(self.starts, places, right=True) - 1
        table = self.inputs.new_full((self.volume, rows.target_rows), -1)
        return table.index_put_((offsets, rows.targets), rows.sources)


def order_of(side: Side, device: torch.device) -> Tensor:
    if side.order is None:
        return torch.arange(side.rows, dtype=torch.int32, device=device)
    # An object of its own: a tracer takes a tensor that it meets twice for one input.
    return side.order.detach()


def pairs_of(offsets: OffsetMap) -> Pairs:
    """Shares the map's own storage."""

    def build() -> tuple[Tensor, ...]:
        inputs, outputs, starts = offsets.ranked_pairs()[:3]
        count = int(starts[-1])
        return (
            inputs[:count].detach(),
            outputs[:count].detach(),
            starts.detach(),
            order_of(offsets.input, offsets.device),
            order_of(offsets.output, offsets.device),
        )

    return Pairs(*offsets.view("plain", build))


def check_shapes(pairs: Pairs, like: Tensor) -> None:
    for name in ("inputs", "input_order", "output_order"):
        check(getattr(pairs, name), name, [None], like, torch.int32)
    check(pairs.outputs, "outputs", pairs.inputs.shape, like, torch.int32)
    check(pairs.starts, "starts", [None], like, torch.int64)


def _check_values(pairs: Pairs) -> None:
    starts, count = pairs.starts.tolist(), pairs.inputs.shape[0]
    if len(starts) < 2 or starts[0] != 0 or starts[-1] != count or starts != sorted(starts):
        raise ValueError(f"starts must rise from 0 to the number of pairs, {count}")
    for side, ranks, order in (
        ("input", pairs.inputs, pairs.input_order),
        ("output", pairs.outputs, pairs.output_order),
    ):
        rows = order.shape[0]
        check_range(ranks, f"{side}s", 0, rows)
        check_range(order, f"{side}_order", 0, rows)
        if rows and int(order.bincount().max()) > 1:
            raise ValueError(f"{side}_order must hold each row once")
        steps = ranks.new_ones(count + 1)
        torch.sub(ranks[1:], ranks[:-1], out=steps[1:-1])
        if int(steps.index_fill_(0, pairs.starts, 1).min()) < 1:
            raise ValueError(f"{side}s must rise within each offset")


class _Given:
    """Stands for a native map."""

    def __init__(self, pairs: Pairs) -> None:
        self.given = pairs
        self.views: dict[Any, Any] = {}

    def attach(self, _: object) -> dict[Any, Any]:
        return self.views

    def is_symmetric(self) -> bool:
        return False  # Not known, and False only forgoes a shortcut.

    def pairs(self) -> tuple[Tensor, ...]:
        return self.given.tensors()[:3]

    def table(self, reversed: bool) -> Tensor:
        return (self.given.reverse() if reversed else self.given).table()


def _checked_map(pairs: Pairs) -> OffsetMap:
    check_shapes(pairs, pairs.starts)
    # Aliases, so that remembering the map does not keep the caller's tensors alive.
    own = Pairs(*(tensor.detach().contiguous() for tensor in pairs.tensors()))
    _check_values(own)
    sides = (Side(order.shape[0], order) for order in own.tensors()[3:])
    given: Any = _Given(own)
    return OffsetMap(given, own.volume, next(sides), next(sides), own.starts.device)


# By `starts`: the other tensors, their versions and the map, which many layers and steps share.
_REMEMBERED = WeakIdKeyDictionary()


def offset_map_of(pairs: Pairs) -> OffsetMap:
    """The form that back ends take. It is checked again only when a tensor has changed."""
    if any(
        tensor.is_inference() for tensor in pairs.tensors()
    ):  # These do not count their changes.
        return _checked_map(pairs)
    if known := _REMEMBERED.get(pairs.starts):
        stamps, offsets = known
        for facing in (pairs, pairs.reverse()):
            if all(
                ref() is tensor and version == tensor._version
                for tensor, (ref, version) in zip(facing.tensors(), stamps, strict=True)
            ):
                return offsets if facing is pairs else offsets.reverse()
    offsets = _checked_map(pairs)
    _REMEMBERED[pairs.starts] = [(weakref.ref(t), t._version) for t in pairs.tensors()], offsets
    return offsets
