"""Checks that run under a cap on the address space; test_limits.py starts them."""

import contextlib
import resource

import pytest
import torch

import sparseengine as se
from core.cases import memory_used
from sparseengine import functional as F


@contextlib.contextmanager
def memory_cap(spare_bytes):
    torch.ones(2**20).sum()  # Starts the thread pool, whose runtime exits if it cannot.
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory_used(False) + spare_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def line(rows, ndim=1):
    sites = torch.zeros(rows, 1 + ndim, dtype=torch.int32)
    sites[:, 1] = torch.arange(rows) * 3
    return se.SparseTensor(torch.ones(rows, 1), sites)


def limits_are_refused_before_allocating():
    x = line(2**20)
    many = torch.zeros(1, 2, dtype=torch.int32).expand(2**31, 2)
    points = torch.zeros(1, 8, dtype=torch.int8).expand(2**23, 8)
    field, far = (
        se.TensorField(points, points),
        se.SparseTensor(x.features[:1], torch.tensor([[0, 10**6, 10**6]])),
    )
    refusals = [
        (2**31 - 2, lambda: se.SparseTensor(many, many)),
        (2**31 - 2, lambda: se.TensorField(many, many)),
        (2**31 - 2, lambda: F.splat(field)),
        (2**31 - 2, lambda: F.sum_pool(x, 2049, 1, sites="generative")),
        (2**36, lambda: F.sum_pool(x, 2**16 + 1, 1)),
        (2**36, lambda: F.sum_pool(x, 2**16 + 1, sites="window")),
        (2**36, far.to_dense),
        (2**36, far.to_bev),
        (2**20, lambda: se.nn.Conv(1, 1, 7, ndim=8)),
        (2**20, lambda: se.KernelShape.cross(2**20)),
        (2**24 - 1, lambda: se.SparseTensor(x.features[:1], torch.tensor([[2**24, 0]]))),
        (2**30, lambda: x.manager.stride(x.manager.stride(far.key, 2**30), 2)),
        (8, lambda: se.nn.Conv(1, 1, ndim=9)),
    ]
    with memory_cap(32 << 20):
        for limit, call in refusals:
            with pytest.raises(ValueError, match=rf"(to|limit is|limit of|and) {limit}\b"):
                call()


def running_out_of_memory_leaves_the_manager_usable():
    def work(x):
        grown = F.sum_pool(x, (9, 1, 1), 1, sites="generative")
        y = F.unpool(F.conv(grown, torch.ones(27, 1, 8), kernel_size=3, stride=2), 2)
        return y.coordinates, y.features

    failures, inputs = 0, [line(40_000, 3) for _ in range(5)]
    for step, x in enumerate(inputs):
        try:
            with memory_cap(step * 5 << 20):
                work(x)
        except (MemoryError, RuntimeError) as error:
            assert "alloc" in str(error)
            failures += 1
    expected = work(line(40_000, 3))
    assert failures and all(all(map(torch.equal, work(x), expected)) for x in inputs)
