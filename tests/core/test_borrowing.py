"""A plain tensor and a subclass reach the kernels by different ways, with the same checks."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor

from sparseengine._backends import native

Wrap = Callable[[Tensor], Tensor]


class Subclass(Tensor):
    pass


@pytest.fixture(params=["plain", "parameter", "subclass"])
def wrap(request: pytest.FixtureRequest) -> Wrap:
    return {
        "plain": lambda tensor: tensor,
        "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
        "subclass": lambda tensor: tensor.as_subclass(Subclass),
    }[request.param]


def column_means(x: Tensor, channels: int = 2) -> list[float]:
    out = torch.empty(2, 1, channels, dtype=torch.float64)
    native.host.moments(x, None, None, out)
    return out[0, 0].tolist()


def test_views_are_read_from_their_own_start(wrap: Wrap) -> None:
    values = torch.arange(8.0).view(4, 2)
    assert column_means(wrap(values[2:])) == [5, 6]
    assert column_means(wrap(values.double()[1::4])) == [2, 3]
    assert column_means(wrap(values[:0])) == [0, 0]


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (torch.ones(2, 4).T, ValueError, "contiguous"),
        (torch.ones(1, 2).expand(4, 2), ValueError, "contiguous"),
        (torch.ones(4, 2, device="meta"), ValueError, "on meta"),
        (torch.ones([1] * 9), ValueError, "more than 8 axes"),
        (torch.ones(4, 2, dtype=torch.int16), TypeError, "int16"),
        (torch.ones(4, 2, dtype=torch.complex64), TypeError, "complex64"),
        *[
            (torch.ones(4, 2, dtype=getattr(torch, name)), ValueError, f"got {name}$")
            for name in ("bool", "uint8", "int8", "int32", "int64")
        ],
    ],
)
def test_unusable_tensors_are_refused(
    wrap: Wrap, tensor: Tensor, error: type[Exception], message: str
) -> None:
    with pytest.raises(error, match=message):
        column_means(wrap(tensor))


def test_a_freed_storage_is_refused(wrap: Wrap) -> None:
    tensor = wrap(torch.ones(4, 2))
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory of its own"):
        column_means(tensor)


def test_a_tensor_without_strides_is_refused() -> None:
    with pytest.raises(ValueError, match="contiguous"):
        column_means(torch.ones(4, 2).to_sparse())
