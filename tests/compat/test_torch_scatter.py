"""The torch_scatter stand-in against loops over single entries."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from sparseengine.compat import torch_scatter as ts

COMBINE = {
    "sum": sum,
    "mul": math.prod,
    "mean": lambda values: sum(values) / max(len(values), 1),
    "min": lambda values: min(values, default=0),
    "max": lambda values: max(values, default=0),
}
# The shape of src, the shape of the index, and dim.
LAYOUTS = [
    ((9,), (9,), -1),
    ((9, 3), (9,), 0),
    ((9, 3), (9, 1), -2),
    ((9, 3), (9, 3), 0),
    ((2, 9, 3), (9,), 1),
    ((2, 9, 3), (2, 9), 1),
    ((2, 3, 9), (2, 1, 9), -1),
    ((9, 2, 3), (9, 1, 3), 0),
    ((0, 3), (0,), 0),
    ((9, 0), (9,), 0),
    ((0, 9), (0, 9), 1),
]


def groups_of(src, index, dim, size):
    """For each place of the result, the places along dim and the values that go there."""
    dim %= src.ndim
    lead = dim if index.ndim == 1 else 0
    index = index.reshape((1,) * lead + index.shape + (1,) * (src.ndim - lead - index.ndim))
    index, shape = index.expand_as(src), (*src.shape[:dim], size, *src.shape[dim + 1 :])
    found = {place: {} for place in itertools.product(*map(range, shape))}
    for at in itertools.product(*map(range, src.shape)):
        found.get((*at[:dim], int(index[at]), *at[dim + 1 :]), {})[at[dim]] = src[at].item()
    return found.values(), shape


def expected(combine, src, index, dim, size=5):
    groups, shape = groups_of(src, index, dim, size)
    values = [combine(list(group.values())) for group in groups]
    return torch.tensor(values, dtype=torch.float64).view(shape)


def expected_places(reduce, src, index, dim, size=5):
    groups, shape = groups_of(src, index, dim, size)
    choose = {"min": min, "max": max}[reduce]
    places = [choose(group, key=group.get, default=src.shape[dim]) for group in groups]
    return torch.tensor(places, dtype=torch.int64).view(shape)


def sample(layout):
    """With ties, and a group 4 that is empty."""
    return torch.randint(-3, 4, layout[0]).double(), torch.randint(4, layout[1]), layout[2]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("reduce", COMBINE)
def test_scatter(device, layout, reduce):
    src, index, dim = sample(layout)
    arguments = src.to(device), index.to(device), dim, None, 5
    want, got = expected(COMBINE[reduce], src, index, dim), ts.scatter(*arguments, reduce)
    assert got.is_contiguous()
    assert_close(got.cpu(), want)
    got = getattr(ts, f"scatter_{reduce}")(*arguments)
    if reduce in ("min", "max"):
        got, places = got
        assert_close(places.cpu(), expected_places(reduce, src, index, dim))
    assert_close(got.cpu(), want)


@pytest.mark.parametrize("layout", LAYOUTS[1:7], ids=str)
@pytest.mark.parametrize("name", [*COMBINE, "softmax", "log_softmax", "logsumexp", "std"])
def test_gradients(layout, name):
    src = torch.randn(layout[0], dtype=torch.float64, requires_grad=True)
    index = (torch.arange(math.prod(layout[1])) // 2 % 2).view(layout[1])

    def function(src):
        result = getattr(ts, f"scatter_{name}")(src, index, layout[2])
        return result[0] if name in ("min", "max") else result

    assert torch.autograd.gradcheck(function, src, fast_mode=True)


def test_the_first_of_tied_maxima_gets_the_gradient_and_the_result_may_change_in_place():
    src = torch.tensor([1.0, 3, 3, -2], requires_grad=True)
    ts.scatter_max(src, torch.tensor([0, 0, 0, 1]))[0].relu_().sum().backward()
    assert src.grad.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("reduce", "want"),
    [
        ("sum", [6, 7, 2]),
        ("mul", [6, 10, 2]),
        ("mean", [3, 7, 2]),
        ("min", [1, 2, 2]),
        ("max", [3, 5, 2]),
    ],
)
def test_out_takes_part(device, reduce, want):
    src = torch.tensor([1.0, 5, 3], device=device, requires_grad=True)
    index, out = torch.tensor([0, 1, 0], device=device), torch.full((3,), 2.0, device=device)
    assert ts.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == want
    out.sum().backward()
    assert src.grad.any()


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [
        (torch.float32, -math.inf, math.inf),
        (torch.float32, torch.finfo(torch.float32).min, torch.finfo(torch.float32).max),
        (torch.float16, -65504, 65504),
        (torch.int64, -(2**63), 2**63 - 1),
    ],
)
def test_a_masked_group_is_empty(reduce, dtype, lowest, highest):
    mask = lowest if reduce == "max" else highest
    src, index = torch.tensor([mask, mask, 1], dtype=dtype), torch.tensor([0, 1, 1])
    values, places = getattr(ts, f"scatter_{reduce}")(src, index)
    assert (values.tolist(), places.tolist()) == ([0, 1], [3, 2])
    assert ts.scatter(src, index, reduce=reduce).tolist() == [0, 1]


def test_places_of_integers_that_floats_cannot_tell_apart(device):
    src = torch.tensor([0, 1, 1, 0], device=device) + 2**60
    values, places = ts.scatter_max(src, torch.tensor([0, 0, 0, 2], device=device))
    assert (values.tolist(), places.tolist()) == ([2**60 + 1, 0, 2**60], [1, 4, 3])


def test_places_mark_where_out_was_not_beaten():
    out = torch.tensor([3.0, 2, -1])
    _, places = ts.scatter_max(torch.tensor([1.0, 5, 3]), torch.tensor([0, 1, 0]), out=out)
    assert (out.tolist(), places.tolist()) == ([3, 5, -1], [3, 1, 3])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.half, torch.bfloat16])
def test_dtypes_are_kept(dtype):
    src, index = torch.tensor([-1, -2, 4]).to(dtype), torch.tensor([0, 0, 1], dtype=torch.int32)
    means = [ts.scatter_mean(src, index), ts.segment_mean_coo(src, index)]
    means.append(ts.segment_mean_csr(src, torch.tensor([0, 2, 3])))
    want = [-1.5] * 3 if dtype.is_floating_point else [-2, -1, -1]
    assert [(mean.dtype, mean[0].item()) for mean in means] == [(dtype, value) for value in want]
    assert_close(ts.scatter_add(src, index), torch.tensor([-3, 4]).to(dtype))


def test_masks_reduce_as_any():
    got = ts.scatter_add(torch.tensor([True, True, False]), torch.tensor([0, 0, 1]))
    assert_close(got, torch.tensor([True, False]))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_statistics(device, layout):
    src, index, dim = sample(layout)
    arguments = src.to(device), index.to(device), dim

    def log_total(values):
        return math.log(sum(map(math.exp, values))) if values else 0

    def deviation(values):
        return torch.tensor(values).std().item() if len(values) > 1 else 0

    logs = expected(log_total, src, index, dim)
    assert_close(ts.scatter_logsumexp(*arguments, dim_size=5).cpu(), logs)
    want = src - logs.gather(dim, ts.utils.broadcast(index, src, dim))
    assert_close(ts.scatter_log_softmax(*arguments).cpu(), want)
    assert_close(ts.scatter_softmax(*arguments).cpu(), want.exp())
    got = ts.scatter_std(*arguments, dim_size=5).cpu()
    assert_close(got, expected(deviation, src, index, dim), rtol=1e-5, atol=0)


def test_logsumexp_of_extremes_and_into_out():
    src, index = torch.tensor([1e4, 1e4, -math.inf, 0]), torch.tensor([0, 0, 1, 3])
    assert_close(ts.scatter_logsumexp(src, index), torch.tensor([1e4 + math.log(2), 0, 0, 0]))
    got = ts.scatter_logsumexp(src, index, out=torch.tensor([0.0, 5, 6, 0]))
    assert_close(got, torch.tensor([1e4 + math.log(2), 5, 6, math.log(2)]))


@pytest.mark.parametrize(
    ("shape", "indptr"),
    [
        ((7,), [0, 2, 2, 7]),
        ((7, 3), [1, 2, 5, 5]),
        ((2, 7, 3), [[0, 2, 2, 7]]),
        ((2, 7), [[0, 0, 3, 4], [2, 5, 6, 7]]),
        ((0, 2), [0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_segments(device, shape, indptr, reduce):
    src, indptr = torch.randint(-3, 4, shape).double(), torch.tensor(indptr)
    dim = indptr.ndim - 1
    index = (torch.arange(shape[dim])[:, None] >= indptr[..., None, :]).sum(-1) - 1
    want = expected(COMBINE[reduce], src, index, dim, 3)
    operands, out = (src.to(device), indptr.to(device)), torch.ones_like(want, device=device)
    assert_close(ts.segment_csr(*operands, reduce=reduce).cpu(), want)
    got = getattr(ts, f"segment_{reduce}_csr")(*operands, out)
    assert_close(out.cpu(), want)
    if reduce in ("min", "max"):
        assert_close(got[1].cpu(), expected_places(reduce, src, index, dim, 3))

    index = index.clamp(0, 2)
    want, operands = expected(COMBINE[reduce], src, index, dim, 3), (operands[0], index.to(device))
    assert_close(ts.segment_coo(*operands, dim_size=3, reduce=reduce).cpu(), want)
    got = getattr(ts, f"segment_{reduce}_coo")(*operands, dim_size=3)
    assert_close((got[0] if reduce in ("min", "max") else got).cpu(), want)


def test_gathers(device):
    src = torch.tensor([[1.0, 2, 3], [4, 5, 6]], device=device, requires_grad=True)
    indptr = torch.tensor([[0, 2, 2, 3], [0, 0, 1, 3]], device=device)
    index = torch.tensor([[0, 0, 2], [1, 2, 2]], device=device)
    for got in (ts.gather_csr(src, indptr), ts.gather_coo(src, index)):
        assert got.tolist() == [[1, 1, 3], [5, 6, 6]]
        assert torch.autograd.grad(got.sum(), src)[0].tolist() == [[2, 0, 1], [0, 1, 2]]
    out = torch.full((4, 3), 9.0, device=device)
    ts.gather_csr(src, torch.tensor([1, 1, 3], device=device), out)
    assert out[:, 0].tolist() == [9, 4, 4, 9]


ONES, INDEX = torch.ones(3, 2), torch.tensor([0, 2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.scatter(ONES, INDEX), r"shape \[3\] does not fit .* \[3, 2\] along dim=1"),
        (lambda: ts.scatter(ONES, INDEX, 2), "dim"),
        (lambda: ts.scatter(ONES, INDEX.float(), 0), "index must be a tensor of integers"),
        (lambda: ts.scatter(ONES, INDEX - 1, 0), "index.*-1"),
        (lambda: ts.scatter(ONES.T, INDEX.repeat(2, 1), dim_size=2), "index.*2"),
        (lambda: ts.scatter(ONES, INDEX, 0, reduce="median"), "median"),
        (lambda: ts.scatter(ONES, INDEX, 0, torch.ones(3, 1)), r"out must be .* \[3, 2\]"),
        (lambda: ts.scatter_softmax(INDEX, INDEX), "floating-point"),
        (lambda: ts.segment_csr(ONES, INDEX), "must not fall"),
        (lambda: ts.segment_csr(ONES, torch.tensor([0, 4])), "indptr.*4"),
        (lambda: ts.gather_csr(ONES, torch.tensor([0, 4])), "need 4 offsets"),
        (lambda: ts.gather_coo(ONES, INDEX + 1), "index.*3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
