"""Norms and reductions read and write float16 and bfloat16, and round once, as torch rounds."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import sparseengine as se
from sparseengine import functional as F
from sparseengine._backends import compiled, dispatch, native
from sparseengine._coords.row_map import RowMap
from sparseengine._primitives.reduce import reduce_rows

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

WIDTHS = [1, 7, 16, 37, 150]


def assert_same(found: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def every_value(dtype: torch.dtype) -> Tensor:
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def in_rows(values: Tensor, width: int) -> Tensor:
    return torch.cat([values, values[: -len(values) % width]]).view(-1, width)


def one_to_one(rows: int) -> RowMap:
    return RowMap(torch.arange(rows, dtype=torch.int32), None, rows, rows)


def hard_to_round(dtype: torch.dtype) -> Tensor:
    """In float32: each value, each midpoint between two, and the floats next to those."""
    values = every_value(dtype).double()
    finite = values[values.isfinite()].unique()
    beyond = 2 * finite[-1:] - finite[-2:-1]
    steps = torch.cat([-beyond, finite, beyond])
    exact = torch.cat([values, (steps[1:] + steps[:-1]) / 2, steps * 3]).float()
    largest_nan = torch.tensor([2**31 - 1, -1], dtype=torch.int32).view(torch.float32)
    neighbours = [exact.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    return torch.cat([exact, *neighbours, largest_nan])


def check_every_value_is_read(dtype: torch.dtype) -> None:
    x = in_rows(every_value(dtype), 19)
    rows = one_to_one(len(x))
    assert_same(compiled.pair_dot(x, torch.ones_like(x), rows, 19), x.float())
    for reduce in ("sum", "max"):
        assert_same(reduce_rows(x, rows, reduce), x)
    assert_same(reduce_rows(x, rows, "sum", torch.ones(len(x), 19)), x)
    assert_same(F.batch_norm(x, torch.zeros(19), torch.ones(19), eps=0), x)


def check_rounding(dtype: torch.dtype) -> None:
    wanted = hard_to_round(dtype)
    for heads, width in ((1, 1), (19, 19)):
        weights = in_rows(wanted, heads)
        ones = torch.ones(len(weights), width, dtype=dtype)
        assert_same(reduce_rows(ones, one_to_one(len(ones)), "sum", weights), weights.to(dtype))
    zeros = torch.zeros_like(wanted)
    out = F.batch_norm(zeros[None].to(dtype), zeros, zeros + 1, bias=wanted)
    assert_same(out[0], wanted.to(dtype))


@pytest.mark.parametrize("check", [check_every_value_is_read, check_rounding])
def test_vector_conversions(
    instruction_set: None, check: Callable[[torch.dtype], None], dtype: torch.dtype
) -> None:
    check(dtype)


@pytest.mark.parametrize("check", [check_every_value_is_read, check_rounding])
def test_scalar_conversions(check: Callable[[torch.dtype], None], dtype: torch.dtype) -> None:
    with dispatch.simulated("shuffled"):
        check(dtype)


def crowded_map() -> tuple[RowMap, Tensor, Tensor]:
    """Target 0 has enough pairs to be summed in parts, and target 9 has none."""
    targets = torch.cat([torch.zeros(2500), torch.randint(1, 9, (100,))]).long()
    sources = torch.randint(0, 50, targets.shape)
    return RowMap(sources.int(), targets.int(), 50, 10), sources, targets


@pytest.mark.parametrize("width", WIDTHS)
def test_sums_and_their_gradients(instruction_set: None, width: int, dtype: torch.dtype) -> None:
    """Whole numbers, so the sums are exact in float32 and too large for the half types."""
    rows, sources, targets = crowded_map()
    values, grad = torch.randint(0, 9, (50, width)), torch.randint(0, 9, (10, width))
    for heads in {1, width}:
        factors = torch.randint(0, 4, (len(sources), heads))
        x, weights = values.to(dtype).requires_grad_(), factors.float().requires_grad_()
        out = reduce_rows(x, rows, "sum", weights)
        out.backward(grad.to(dtype))
        sums = torch.zeros_like(grad).index_add_(0, targets, values[sources] * factors)
        back = torch.zeros_like(values).index_add_(0, sources, grad[targets] * factors)
        dots = (values[sources] * grad[targets]).view(len(sources), heads, -1).sum(2)
        assert_same(out, sums.to(dtype))
        assert_same(x.grad, back.to(dtype))
        assert_same(weights.grad, dots.float())
    sums = torch.zeros_like(grad).index_add_(0, targets, values[sources])
    counts = targets.bincount(minlength=10).clamp(min=1)[:, None]
    assert_same(reduce_rows(values.to(dtype), rows, "mean"), (sums / counts).to(dtype))


@pytest.mark.parametrize("width", WIDTHS)
def test_maxima_and_their_gradients(instruction_set: None, width: int, dtype: torch.dtype) -> None:
    rows, sources, targets = crowded_map()
    values = torch.rand(50, width).argsort(0) - 60.0  # No ties.
    values[3, 0], values[4, -1], values[5] = torch.nan, torch.inf, -torch.inf
    x, wide = values.to(dtype).requires_grad_(), values.clone().requires_grad_()
    maxima = [wide[sources[targets == target]].max(0).values for target in range(9)]
    expected = torch.stack([*maxima, torch.zeros(width)])
    out, grad = reduce_rows(x, rows, "max"), torch.randint(1, 9, (10, width))
    out.backward(grad.to(dtype))
    expected.backward(grad.float())
    assert_same(out, expected.to(dtype))
    assert_same(x.grad, wide.grad.to(dtype))


def assert_rounded_once(found: Tensor, exact: Tensor) -> None:
    half_step = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), exact, rtol=half_step, atol=2e-5)


@pytest.mark.parametrize("width", WIDTHS)
def test_batch_norm_and_its_gradients(
    instruction_set: None, width: int, dtype: torch.dtype
) -> None:
    rows = [torch.randn(703, width).add(offset).to(dtype) for offset in (20, 0)]
    vectors = [torch.randn(width).to(dtype) for _ in range(2)]
    x, residual, weight, bias = given = [t.requires_grad_() for t in rows + vectors]
    exact = [t.detach().double().requires_grad_() for t in given]
    running = torch.zeros(width, dtype=dtype), torch.ones(width, dtype=dtype)
    exact_running = [t.double() for t in running]
    out = F.batch_norm(x, *running, weight, bias, True, residual=residual, relu=True)
    line = torch.nn.functional.batch_norm(exact[0], *exact_running, *exact[2:], True) + exact[1]
    grad = torch.randn_like(out)
    found = [out, *running, *torch.autograd.grad(out, given, grad)]
    gradients = torch.autograd.grad(line, exact, grad.double() * (out > 0))
    for pair in zip(found, [line.relu(), *exact_running, *gradients], strict=True):
        assert_rounded_once(*pair)


def test_instance_norm_of_mixed_items(instruction_set: None, dtype: torch.dtype) -> None:
    items = torch.randint(0, 3, (200,))
    x = torch.randn(200, 21).to(dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    out = F.instance_norm(se.SparseTensor(x, torch.stack([items, torch.arange(200)], 1))).features
    expected = torch.empty_like(exact)
    for item in range(3):
        part = exact[items == item]
        expected[items == item] = torch.nn.functional.batch_norm(part, None, None, training=True)
    grad = torch.randn_like(out)
    out.backward(grad)
    expected.backward(grad.double())
    assert_rounded_once(out, expected)
    assert_rounded_once(x.grad, exact.grad)


def test_rows_are_not_copied(monkeypatch: pytest.MonkeyPatch, dtype: torch.dtype) -> None:
    made, empty = [], native.empty

    def recorded(*arguments: object) -> Tensor:
        made.append(empty(*arguments))
        return made[-1].detach()

    monkeypatch.setattr(native, "empty", recorded)
    x = torch.randn(100, 8).to(dtype).requires_grad_()
    out = reduce_rows(F.batch_norm(x, None, None, training=True), one_to_one(100))
    out.backward(torch.ones_like(out))
    assert [tensor.dtype for tensor in made if len(tensor) == 100] == [dtype] * 4
