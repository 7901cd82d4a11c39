"""Segment reductions, against a loop over the segments."""

import math
import random

import pytest
import torch

from core.cases import assert_agrees, threads
from sparseengine import functional as F

LOOPS = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}
reductions = pytest.mark.parametrize("how", LOOPS)
everything = pytest.mark.parametrize("how", [*LOOPS, "softmax"])


def apply(how, values, index=None, **options):
    if how == "softmax":
        return F.segment_softmax(values, index, **options)
    return F.segment_reduce(values, index, how, **options)


def loop(how, values, index, count):
    out = values * 0 if how == "softmax" else values.new_zeros(count, *values.shape[1:])
    for segment in range(count):
        if (rows := index == segment).any():
            if how == "softmax":
                out[rows] = values[rows].softmax(0)
            else:
                out[segment] = LOOPS[how](values[rows], 0)
    return out


def random_case(seed):
    """Segment lengths, with empty and long ones among them, and the shape of a row."""
    rng = random.Random(seed)
    lengths = rng.choices([0, 0, 1, 2, 5, 40, 1300], k=rng.choice([0, 1, 6, 12]))
    return torch.tensor(lengths).long(), rng.choice([(), (1,), (3,), (2, 9), (67,), (140,), (0,)])


@everything
@pytest.mark.parametrize("seed", range(8))
def test_by_index(device, how, seed):
    lengths, shape = random_case(seed)
    index = torch.cat([torch.repeat_interleave(lengths), torch.full((seed % 3,), -1)])
    index, count = index[torch.randperm(len(index))], len(lengths)
    options = {"num_segments": count, "ignore_index": -1 if seed % 3 else None}
    assert_agrees(
        lambda values: apply(how, values, index.to(device), **options),
        lambda values: loop(how, values, index, count),
        [(len(index), *shape)],
        device,
    )


@everything
@pytest.mark.parametrize("seed", range(8, 12))
def test_by_offsets(device, how, seed):
    lengths, shape = random_case(seed)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    assert_agrees(
        lambda values: apply(how, values, offsets=offsets.to(device)),
        lambda values: loop(how, values, torch.repeat_interleave(lengths), len(lengths)),
        [(int(offsets[-1]), *shape)],
        device,
    )


@everything
def test_gradcheck(device, how):
    index = torch.tensor([3, 0, 3, 1, 3, 0], device=device)
    values = torch.randn(6, 2).double().to(device).requires_grad_()
    assert torch.autograd.gradcheck(lambda v: apply(how, v, index), values)


@pytest.mark.parametrize("how", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("length", [9, 2500])
def test_extremes_go_to_the_first_nan_or_the_first_of_equals(instruction_set, how, dtype, length):
    choices = torch.tensor([-math.inf, -1, 0, 2, math.inf, math.nan], dtype=dtype)
    picks = torch.randint(5, (length, 71))
    picks[:, :3], picks[length // 2 :, 3] = torch.tensor([0, 4, 2]), 5
    values = choices[picks].requires_grad_()
    found = F.segment_reduce(values, offsets=torch.tensor([0, 0, length]), reduce=how)
    expected, winners = getattr(values.detach(), how)(0)
    torch.testing.assert_close(
        found, torch.stack([torch.zeros_like(expected), expected]), equal_nan=True
    )
    (grad,) = torch.autograd.grad(found, values, torch.ones_like(found))
    assert torch.equal(grad, torch.zeros_like(grad).scatter_(0, winners[None], 1))


@everything
def test_results_and_gradients_repeat_on_any_number_of_threads(how):
    index = (torch.rand(150_001) ** 6 * 900).long()
    values = torch.randn(len(index), 3, requires_grad=True)
    runs = []
    for count in (1, 2, 5):
        with threads(count):
            out = apply(how, values, index)
            runs.append(torch.cat([out, *torch.autograd.grad(out, values, out.detach() + 1)]))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    if how == "sum":
        expected = torch.zeros(900, 3).double().index_add_(0, index, values.double())
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("how", ["sum", "min", "max"])
def test_integers_are_exact(device, how):
    index = torch.tensor([2, 255, 0, 2, 2], dtype=torch.uint8)
    for values in (torch.randint(2**58, (5, 2)), torch.tensor([100, 1, -7, 120, 90]).char()):
        found = F.segment_reduce(values.to(device), index.to(device), how, ignore_index=255)
        assert found.tolist() == loop(how, values.long(), index, 3).tolist()


def test_softmax_takes_huge_masked_and_ignored_scores(device):
    values = torch.tensor([1e30, -math.inf, 1e30, math.nan, -1e30], device=device)
    index = torch.tensor([0, 0, 0, -1, 2], device=device)
    shares = F.segment_softmax(values.requires_grad_(), index, ignore_index=-1)
    assert shares.tolist() == [0.5, 0, 0.5, 0, 1]
    assert torch.autograd.grad(shares[0], values)[0].tolist() == [0.25, 0, -0.25, 0, 0]


def test_changing_the_index_after_the_call_leaves_the_gradient_alone():
    values, index = torch.ones(2, requires_grad=True), torch.tensor([0, 1], dtype=torch.int32)
    out = F.segment_reduce(values, index)
    index.zero_()
    assert torch.autograd.grad(out[0], values)[0].tolist() == [1, 0]


@pytest.mark.slow
def test_one_compiled_graph_serves_any_sizes_and_still_checks():
    def attend(values, index, offsets):
        count = offsets.shape[0] - 1
        shares = F.segment_softmax(values, index, num_segments=count)
        return F.segment_reduce(values * shares, offsets=offsets, reduce="min")

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, (rows, count) in enumerate([(20, 4), (31, 6)]):
        values, index = torch.randn(rows, 3, requires_grad=True), torch.randint(count, (rows,))
        offsets = torch.tensor([*range(count), rows])
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outs = [run(values, index, offsets) for run in (compiled, attend)]
        torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), values)) for out in outs))
    with pytest.raises(ValueError, match="index -1 in row 0 is out of range for 6 segments"):
        compiled(values, index * 0 - 1, offsets)
    negative = torch.compile(
        lambda: F.segment_reduce(values, index, num_segments=-1), backend="eager"
    )
    with pytest.raises(Exception, match="num_segments must be from 0"):
        negative()


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("index 4 in row 1 is out of range for 4 segments", dict(index=[0, 4, 1], num_segments=4)),
        ("index -1 in row 2 .* pass ignore_index=-1", dict(index=[0, 1, -1])),
        ("index -2 in row 0", dict(index=[-2, 1, -1], ignore_index=-1)),
        (f"index {2**32} in row 0", dict(index=[2**32, 0, 0], num_segments=1)),
        (f"largest index must be .* got {2**40}", dict(index=[2**40, 0, 0])),
        ("index of 2 entries for 3 rows", dict(index=[0, 1])),
        ("index must be integers along one axis", dict(index=[0.0, 1, 2])),
        (r"offsets\[1\] is 2 and offsets\[2\] is 1", dict(offsets=[0, 2, 1, 3])),
        ("from 1 to 3, but must run from 0 to the 3 rows.*put a 0", dict(offsets=[1, 3])),
        ("from 0 to 4, but must run from 0 to the 3 rows", dict(offsets=[0, 4])),
        ("got 2 offsets, but .* num_segments is 2", dict(offsets=[0, 3], num_segments=2)),
        (r"got 0 offsets, but S segments need S \+ 1", dict(offsets=torch.arange(0))),
        ("either index or offsets", {}),
        ("either index or offsets", dict(index=[0, 0, 0], offsets=[0, 3])),
    ],
)
@pytest.mark.parametrize("how", ["sum", "softmax"])
def test_mistakes_are_named(how, message, arguments):
    given = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in arguments.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        apply(how, torch.ones(3, 2), **given)
