"""Seeded inputs, and the comparison of an operation with its reference."""

import contextlib
import math
import mmap
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle
import sparseengine as se

# Well inside int32, so that kernels and strides still fit, but too far apart for 64-bit keys.
FAR = 2**31 - 4096
TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}


def random_sites(rng, ndim, rows=60, stride=None, placement=None, batch_size=None):
    """Distinct sites, close enough to be neighbours, sorted or shuffled. A batch item may be empty.

    They lie "near" the origin on both sides, at "positive" places, or in clumps "far" apart.
    """
    stride = stride or (1,) * ndim
    placement = placement or rng.choice(["near", "near", "positive", "far"])
    items = range(batch_size) if batch_size else rng.choice([[0], [0, 1], [0, 2]])
    clumps = [[0] * ndim]
    if placement == "far":
        clumps = [[-FAR] * ndim, [FAR] * ndim, [rng.choice([-FAR, 0, FAR]) for _ in range(ndim)]]
    side = max(2, math.ceil((2 * rows / len(items) / len(clumps)) ** (1 / ndim)))
    low = 0 if placement == "positive" else -(side // 2)
    sites = set()
    for _ in range(rows):
        axes = zip(rng.choice(clumps), stride, strict=True)
        sites.add((rng.choice(items), *((c // s + low + rng.randrange(side)) * s for c, s in axes)))
    ordered = sorted(sites)
    return ordered if rng.random() < 0.4 else rng.sample(ordered, len(ordered))


def coordinates(sites, ndim, device=None):
    return torch.tensor(sites, dtype=torch.int64, device=device).view(-1, 1 + ndim)


def key_of(sites, ndim, device, **frame):
    return se.CoordinateManager().insert(coordinates(sites, ndim, device), **frame)[0]


def sites_of(x):
    return [tuple(row) for row in x.coordinates.tolist()]


def random_tensor(device, channels=3, ndim=3, rows=60, seed=0, dtype=torch.float32, **options):
    options = {"placement": "near", "batch_size": 2} | options
    sites = random_sites(random.Random(seed), ndim, rows, **options)
    features = torch.randn(len(sites), channels, generator=torch.Generator().manual_seed(seed))
    return se.SparseTensor(
        features.to(device, dtype), key_of(sites, ndim, device, stride=options.get("stride") or 1)
    )


def sparse(values, device, **options):
    """From {site without batch index: value}; a 1D site may be a number."""
    sites = [(0, *site) if isinstance(site, tuple) else (0, site) for site in values]
    features = torch.tensor([[float(value)] for value in values.values()], device=device)
    return se.SparseTensor(features.requires_grad_(), torch.tensor(sites, device=device), **options)


def values_of(x):
    """The reverse of `sparse`."""
    sites = [site[1:] if x.ndim > 1 else site[1] for site in sites_of(x)]
    return dict(zip(sites, x.features.flatten().tolist(), strict=True))


def random_layer(rng, ndim, rule, transposed):
    """The oracle's layer, and the arguments that describe it to the package."""
    active = rng.sample(range(ndim), min(ndim, 3))  # Keeps the volume small in many dimensions.

    def per_axis(options, otherwise):
        return tuple(rng.choice(options) if axis in active else otherwise for axis in range(ndim))

    sizes = per_axis([1, 2, 3, 3, 4, 5] if ndim < 3 else [1, 2, 3, 3], 1)
    stride = (
        (1,) * ndim if rule == "same" else rng.choice([sizes, *[per_axis([1, 2, 2, 3], 1)] * 3])
    )
    kernel, kernel_size = sizes, sizes
    form = rng.choice(["cube", "cube", "cube", "cross", "hybrid", "list"])
    if form == "cross":
        kernel, kernel_size = oracle.hybrid(sizes, ["cross"] * ndim), se.KernelShape.cross(sizes)
    elif form == "hybrid":
        kinds = [rng.choice(["cube", "cross"]) for _ in range(ndim)]
        kernel, kernel_size = oracle.hybrid(sizes, kinds), se.KernelShape.hybrid(sizes, kinds)
    elif form == "list":
        kernel = list(dict.fromkeys(per_axis(range(-2, 3), 0) for _ in range(6)))
        kernel_size = se.KernelShape(kernel)
    dilation = per_axis([1, 1, 1, 1, 2, 3], 1)
    padding = per_axis([0, 1, 2] if rule == "window" else [0], 0)
    extra = tuple(rng.randrange(s) if rule == "window" and transposed else 0 for s in stride)
    arguments = dict(kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation)
    return oracle.Layer(kernel, stride, dilation, padding, extra, rule, transposed), arguments


def assert_near(actual, expected, dtype=None):
    """Within the precision of `dtype`, measured against the largest expected value."""
    scale = max(float(expected.detach().abs().max()), 1) if expected.numel() else 1
    tolerance = TOLERANCES[dtype or actual.dtype] * scale
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().cpu().double(), rtol=0, atol=tolerance
    )


def gradients(output, inputs, weights):
    """Zeros for an input that the output does not depend on."""
    if not output.requires_grad:
        return [torch.zeros_like(value) for value in inputs]
    return torch.autograd.grad(output, inputs, weights.to(output), materialize_grads=True)


def assert_agrees(operation, reference, inputs, device, dtype=torch.float64):
    """The output and every gradient. An input is a tensor, or the shape of a random one."""
    inputs = [v if isinstance(v, torch.Tensor) else torch.randn(v).double() for v in inputs]
    given = [value.detach().to(device, dtype).requires_grad_() for value in inputs]
    exact = [value.detach().cpu().double().requires_grad_() for value in given]
    actual, expected = operation(*given), reference(*exact)
    assert actual.dtype == dtype and actual.device == given[0].device
    assert_near(actual, expected)
    weights = torch.randn(expected.shape).to(dtype)
    for found, wanted in zip(
        gradients(actual, given, weights), gradients(expected, exact, weights), strict=True
    ):
        assert_near(found, wanted)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def collate_and_apply(network, samples):
    """A `collate_fn` that a spawned worker can import."""
    batch = se.collate(samples)
    with torch.no_grad():
        return batch, network(batch)


def memory_used(resident):
    """Bytes of this process in memory, or else of its address space. Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[resident]) * mmap.PAGESIZE


measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs Linux and the ordinary allocator",
)


def run_python(code):
    """In a fresh interpreter, so that a crash, a hang or a memory cap stays there."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return result
