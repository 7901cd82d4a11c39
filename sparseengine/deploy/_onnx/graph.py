"""Writes standard ONNX nodes as expressions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

OPSET = 18  # The first whose scatters take a maximum.
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE

_SERIAL_NUMBERS = itertools.count()

# Other operators give the type of their first input.
_RESULT_TYPES = dict.fromkeys(["Shape", "Size", "NonZero", "ArgMax"], INT64) | dict.fromkeys(
    ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"], BOOL
)
# Plain numbers among their inputs take the type of the values. Elsewhere they keep NumPy's.
_OF_ONE_TYPE = {
    "Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Clip", "Concat", "Range", "Where", "Equal",
    "Less", "LessOrEqual", "Greater", "GreaterOrEqual",
}  # fmt: skip


def _binary(operator: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        return self.graph.node(operator, *((other, self) if swapped else (self, other)))

    return apply


class Value:
    __array_ufunc__ = None  # Makes NumPy use the reflected operators.

    def __init__(self, graph: Graph, value: ir.Value) -> None:
        assert value.dtype is not None
        self.graph, self.value, self.dtype = graph, value, value.dtype

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", True)
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __mod__ = _binary("And"), _binary("Or"), _binary("Mod")
    equals = _binary("Equal")

    def __neg__(self) -> Value:
        return self.graph.Neg(self)

    def __invert__(self) -> Value:
        return self.graph.Not(self)

    def __getitem__(self, index: Any) -> Value:
        """Rows, by a number or a list. Negative ones count from the end."""
        return self.graph.Gather(self, index)

    def pick(self, index: Value) -> Value:
        """Entries of one list by another: several times as fast as indexing."""
        return self.graph.GatherElements(self, index)

    def to(self, dtype: ir.DataType) -> Value:
        return self if dtype == self.dtype else self.graph.Cast(self, to=int(dtype))

    def reshape(self, *sizes: Any) -> Value:
        return self.graph.Reshape(self, self.graph.sizes(*sizes), allowzero=int(-1 not in sizes))

    def unsqueeze(self, axis: int) -> Value:
        return self.graph.Unsqueeze(self, [axis])

    def size(self, axis: int = 0) -> Value:
        return self.graph.Shape(self)[axis]

    def part(self, start: Any, stop: Any = 2**62, axis: int = 0) -> Value:
        return self.graph.Slice(self, self.graph.sizes(start), self.graph.sizes(stop), [axis])

    def unbind(self, count: int) -> list[Value]:
        return [self[index] for index in range(count)]

    def array(self) -> np.ndarray | None:
        """The values, if they are constant."""
        tensor = ir.convenience.get_const_tensor(self.value)
        return None if tensor is None else tensor.numpy()

    def extent(self, axis: int) -> int:
        """A size that is known before the file runs."""
        size = None if self.value.shape is None else self.value.shape[axis]
        assert isinstance(size, int)
        return size


class Graph:
    """Collects nodes. `graph.Name(*inputs, **attributes)` adds the standard operator of that name.

    An input is a `Value`, None for one that is left out, or anything that makes an array.
    """

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return functools.partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        values = [x for x in inputs[operator == "Where" :] if isinstance(x, Value)]
        dtype = values[0].dtype if values else INT64
        if operator in _OF_ONE_TYPE:
            inputs = tuple(self.constant(x, dtype) for x in inputs)
        elif not isinstance(inputs[0], Value):
            inputs = self.constant(inputs[0]), *inputs[1:]
            dtype = inputs[0].dtype
        dtype = ir.DataType(attributes["to"]) if operator == "Cast" else dtype
        return self.outputs(operator, inputs, [_RESULT_TYPES.get(operator, dtype)], **attributes)[0]

    def outputs(
        self, operator: str, inputs: Sequence[Any], dtypes: Sequence[ir.DataType], **attributes: Any
    ) -> list[Value]:
        given = [None if x is None else self.constant(x).value for x in inputs]
        types, is_sequence = map(ir.TensorType, dtypes), operator.startswith("Sequence")
        results = [ir.Value(type=ir.SequenceType(kind) if is_sequence else kind) for kind in types]
        self.nodes.append(ir.node(operator, given, attributes, outputs=results))
        return [Value(self, result) for result in results]

    def constant(self, value: Any, dtype: ir.DataType | None = None) -> Any:
        if value is None or isinstance(value, Value):
            return value
        tensor = ir.Tensor(np.asarray(value, None if dtype is None else dtype.numpy()))
        return self.outputs("Constant", [], [tensor.dtype], value=tensor)[0]

    def sizes(self, *sizes: Any) -> Value:
        """An int64 list, from numbers and int64 scalars."""
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(sizes, INT64)
        return self.Concat(
            *[n.unsqueeze(0) if isinstance(n, Value) else [n] for n in sizes], axis=0
        )

    def full(self, sizes: Sequence[Any], value: float, dtype: ir.DataType) -> Value:
        fill = ir.Tensor(np.array([value], dtype.numpy()))
        return self.outputs("ConstantOfShape", [self.sizes(*sizes)], [dtype], value=fill)[0]

    def stack(self, values: Sequence[Value], axis: int = 0) -> Value:
        return self.Concat(*[value.unsqueeze(axis) for value in values], axis=axis)

    def split(self, value: Value, sizes: Any, count: int) -> list[Value]:
        return self.outputs("Split", [value, sizes], [value.dtype] * count)

    def sort(self, values: Value) -> list[Value]:
        """The rising values of a list, and where they were. Equal ones keep their order."""
        return self.outputs("TopK", [values, self.Shape(values)], [values.dtype, INT64], largest=0)

    def is_first(self, values: Value) -> Value:
        """Whether each of a sorted list of values from 0 up differs from the one before."""
        return ~values.equals(self.Concat([-1], values, axis=0).part(0, -1))

    def nonzero(self, mask: Value) -> Value:
        return self.NonZero(mask.reshape(-1))[0]

    def require(self, value: Value, holds: Value, message: str) -> Value:
        """`value`, or an error unless all of `holds` is true.

        ONNX has no assertion. So a failure indexes past the end of a list, in a node whose name,
        which the runtime prints, is the message.
        """
        faults = self.Size(self.nonzero(~holds))
        shape = self.Shape(value).unsqueeze(0)[faults]
        self.nodes[-1].name = message
        return self.Reshape(value, shape, allowzero=1)

    def repeat(
        self, count: Value, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Replaces the state by `step(round, *state)`, `count` times."""
        scalars = [ir.Value(type=ir.TensorType(t), shape=ir.Shape([])) for t in (INT64, BOOL)]
        inputs = [ir.Value(type=given.value.type) for given in state]
        outer, self.nodes = self.nodes, []
        index, goes_on, *before = (Value(self, x) for x in (*scalars, *inputs))
        results = self.Identity(goes_on), *step(index, *before)
        inner, self.nodes = self.nodes, outer
        # The body would number its values from 0, as the outer graph does; names must differ.
        for value in (*scalars, *inputs, *(out for node in inner for out in node.outputs)):
            value.name = f"step_{next(_SERIAL_NUMBERS)}"
        body = ir.Graph([*scalars, *inputs], [x.value for x in results], nodes=inner, name="step")
        final = self.outputs("Loop", [count, True, *state], [x.dtype for x in state], body=body)
        for result, given in zip(final, state, strict=True):
            result.value.type = given.value.type
        return final
