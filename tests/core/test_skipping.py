"""Skipping zeros changes the speed of a convolution, and nothing else."""

import pytest
import torch

import oracle
import sparseengine as se
from core.cases import gradients, key_of, threads
from core.test_kernels import scene, whole_numbers
from sparseengine import functional as F
from work import native_work

# Groups, then the channels of each: one slice and several, one panel and several, and padding.
CHANNELS = [(1, 16, 64), (1, 96, 96), (1, 71, 45), (1, 200, 160), (2, 40, 48)]
ROWS = [400, 1500]  # Weights are packed slice by slice, and all at once.


def convolved(sites, features, weight, grad, groups=1):
    """The output, and the gradients of the features and the weight."""
    inputs = [value.clone().requires_grad_() for value in (features, weight)]
    x = se.SparseTensor(inputs[0], key_of(sites, 3, "cpu"))
    out = F.conv(x, inputs[1], kernel_size=2, groups=groups).features
    return [out.detach(), *gradients(out, inputs, grad)]


def by_oracle(pairs, features, weight, grad, groups=1):
    inputs = [value.double().requires_grad_() for value in (features, weight)]
    out = oracle.conv(*inputs, None, pairs, len(grad), groups)
    return [out.detach(), *gradients(out, inputs, grad.double())]


def operands(rows, groups, depth, width, draw):
    """Features and gradient are four fifths zeros, with some rows and channels all zero."""
    features, grad = (draw(rows, groups * n) for n in (depth, width))
    for values in (features, grad):
        values *= torch.rand(values.shape) < 0.2
        values[::7] = values[:, 3] = 0
    return features, draw(8, depth, groups * width), grad


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_each_pass_skips_if_its_input_has_zeros(instruction_set, channels, rows):
    sites, _, pairs = scene(rows, 2, 1)
    features, weight, grad = operands(len(sites), *channels, torch.randn)

    def steps(features, grad):
        with native_work() as work:
            convolved(sites, features, weight, grad, channels[0])
        return work.steps

    dense = steps(features + 1, grad + 1)
    assert steps(features, grad + 1) - dense == 2 * len(pairs)  # Forward, and the weight gradient.


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [*((rows, torch.float32) for rows in ROWS), (400, torch.float16), (400, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_sums_are_exact(instruction_set, channels, rows, dtype):
    sites, _, pairs = scene(rows, 2, 1)
    given = [value.to(dtype) for value in operands(len(sites), *channels, whole_numbers)]
    wanted = [value.to(dtype) for value in by_oracle(pairs, *given, channels[0])]
    torch.testing.assert_close(convolved(sites, *given, channels[0]), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_rounding_depends_on_neither_the_choice_nor_the_threads(instruction_set, channels, rows):
    sites, _, _ = scene(rows, 2, 1)
    features, weight, grad = (v * 2**-40 for v in operands(len(sites), *channels, torch.randn))
    # This value rules out skipping, though its products all round to zero.
    dense = [torch.where(values == 0, 2**-125, values) for values in (features, grad)]
    wanted = convolved(sites, dense[0], weight, dense[1], channels[0])
    for count in (1, 3):
        with threads(count):
            found = convolved(sites, features, weight, grad, channels[0])
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["features", "weight", "grad"])
def test_zero_times_a_value_that_is_not_finite_is_nan(instruction_set, place, bad, rows):
    sites, _, pairs = scene(rows, 2, 1)
    given = [value.float() for value in operands(len(sites), 1, 96, 96, whole_numbers)]
    given[["features", "weight", "grad"].index(place)].view(-1, 96)[99, 70] = bad
    wanted = [value.float() for value in by_oracle(pairs, *given)]
    assert any(value.isnan().any() for value in wanted)
    torch.testing.assert_close(convolved(sites, *given), wanted, rtol=0, atol=0, equal_nan=True)
