"""What operations need while `export_onnx` records a model.

Tensors then have no values, and row counts are symbols. A check that would read either becomes a
node of the graph, and fails when the file runs.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

DOMAIN, VERSION = "sparseengine", 1

# A dtype and a shape. None, as the first size, is a row count that only the node knows.
Result = tuple[torch.dtype, Sequence[int | None]]


class _State(threading.local):
    insert: Callable[..., Any] | None = None


_state = _State()


def is_recording() -> bool:
    return not is_dynamo_compiling() and _state.insert is not None


@contextlib.contextmanager
def recording(insert: Callable[..., Any] | None) -> Iterator[None]:
    """`insert` takes the place of the function that makes coordinate sets; None pauses."""
    outer, _state.insert = _state.insert, insert
    try:
        yield
    finally:
        _state.insert = outer


def recorded_insert(*arguments: Any) -> Any:
    assert _state.insert is not None
    return _state.insert(*arguments)


def _symbolic(
    name: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], results: Any
) -> Sequence[Tensor]:
    dtypes, shapes = zip(*results, strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{name}", inputs, dict(attributes), dtypes=dtypes, shapes=shapes, version=VERSION
    )


def node(
    name: str, inputs: Sequence[Tensor | None], *results: Result, **attributes: Any
) -> Sequence[Tensor]:
    """Records a node. `deploy/_onnx/lowering.py` lists them."""
    new = [index for index, (_, shape) in enumerate(results) if shape and shape[0] is None]
    if not new:
        return _symbolic(name, inputs, attributes, results)
    # A shape can name only a symbol that exists, so the results get theirs from a second node.
    unsized = [(dtype, [0] * len(shape)) for dtype, shape in results]
    outputs = _symbolic(name, inputs, attributes, unsized)
    rows = as_size(_symbolic("Rows", [outputs[new[0]]], {}, [(torch.int64, [])])[0])
    sized = [(dtype, [rows if n is None else n for n in shape]) for dtype, shape in results]
    return _symbolic("Sized", outputs, {}, sized)


def as_size(scalar: Tensor) -> Any:
    """The value of an integer scalar that is not negative, as a symbol."""
    size = scalar.long().item()
    torch._check(size >= 0)
    return size


def as_scalar(size: int) -> Tensor:
    return torch.full((), size, dtype=torch.int64)


def required(value: Tensor, holds: Tensor, message: str) -> Tensor:
    """`value`, or an error unless all of `holds` is true. Only using it keeps the check."""
    return node("Require", [value, holds], (value.dtype, value.shape), message=message)[0]


def with_rows(value: Tensor, rows: int, message: str) -> Tensor:
    """`value`, or an error unless it has that many rows."""
    if torch.fx.experimental.symbolic_shapes.statically_known_true(value.shape[0] == rows):
        return value
    holds = as_scalar(value.shape[0]) == as_scalar(rows)
    return node(
        "Require", [value, holds], (value.dtype, [rows, *value.shape[1:]]), message=message
    )[0]


def item_count(indices: Tensor) -> int:
    """The largest index plus one, and at least 0. It also works outside a recording."""
    last = torch.cat([indices, indices.new_full((1,), -1)]).amax(0)
    return as_size(last.long() + 1) if is_recording() else int(last) + 1
