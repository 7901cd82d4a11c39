"""Limits, running out of memory, and memory that stays level."""

import gc
import itertools

import pytest
import torch

import sparseengine as se
from core.cases import measures_memory, memory_used, random_tensor, run_python, threads
from sparseengine import functional as F
from sparseengine import nn
from sparseengine._backends import native


@measures_memory
@pytest.mark.slow
def test_limits_and_exhausted_memory_under_a_cap():
    run_python(
        "from core import capped\n"
        "capped.running_out_of_memory_leaves_the_manager_usable()\n"
        "capped.limits_are_refused_before_allocating()"
    )


@measures_memory
@pytest.mark.slow
def test_wrong_arguments_and_damaged_pickles_neither_crash_nor_hang():
    run_python("from core import capped, fuzz\nwith capped.memory_cap(2**28): fuzz.main()")


def test_any_one_allocation_may_fail():
    def work(x):
        coarse = F.max_pool(F.sum_pool(x, 3, 1, sites="generative"), 2)
        y = F.unpool(F.prune(coarse, coarse.features[:, 0] > 0), 3, 2) + x
        return y.coordinates, y.features, F.global_avg_pool(y)

    expected = work(random_tensor("cpu"))
    for failing in itertools.count():
        x, calls = random_tensor("cpu"), itertools.count()

        def allocate(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise torch.OutOfMemoryError
            return native.allocate(*arguments)

        native.host.connect(allocate, None)
        try:
            work(x)
            break
        except torch.OutOfMemoryError:
            assert all(map(torch.equal, work(x), expected))
        finally:
            native.host.connect(native.allocate, None)
    assert failing > 10


def assert_levels_off(step, rounds, manager):
    """Without the collector's help. A step that leaked its tensors would add 16 MB or more."""
    levels = []
    gc.disable()
    try:
        with threads(1):
            for count in (rounds // 5, rounds - rounds // 5):
                for _ in range(count):
                    step()
                levels.append((manager.num_keys, manager.num_maps, memory_used(True)))
    finally:
        gc.enable()
    early, late = levels
    assert late[:2] == early[:2] and late[2] - early[2] < 8 << 20


@measures_memory
@pytest.mark.parametrize("kind", ["product", "quantize", "feedback"])
def test_memory_levels_off_over_1000_rounds(kind):
    a, b = (random_tensor("cpu", rows=2000, seed=seed) for seed in (0, 1))
    field, state = se.TensorField(a.features, a.centers()), [F.avg_pool(a, 2)]

    def feed_back():
        x = F.unpool(F.avg_pool(state[0], 2), 2, sites="generative") + F.avg_pool(a, 2)
        state[0] = F.prune_topk(x, torch.rand(len(x)), 1000) * 0.5

    steps = {
        "product": lambda: a * b,
        "quantize": lambda: field.voxelize(0.5, manager=a.manager).at(field),
        "feedback": feed_back,
    }
    assert_levels_off(steps[kind], 1000, a.manager)


@measures_memory
@pytest.mark.slow
def test_2000_training_steps_on_changing_scans():
    manager, losses = se.CoordinateManager(), []
    net = nn.Sequential(nn.ConvNorm(nn.Conv(1, 4, 3, 2)), nn.ConvTranspose(4, 1, 2, 2))
    optimizer = torch.optim.SGD(net.parameters(), 0.05)

    def step():
        points = torch.rand(400 + len(losses) % 300, 3)
        field = se.TensorField(points[:, 2:], points)
        out = net(field.voxelize(0.1, manager=manager)).at(field)
        loss = (out - field).features.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    assert_levels_off(step, 2000, manager)
    assert manager.num_keys == 0 and losses[-1] < losses[0] / 10
