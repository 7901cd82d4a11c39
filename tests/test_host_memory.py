"""Large host outputs come from a cache of blocks. That must never show in a result."""

import gc
import multiprocessing
import random
import time

import pytest
import torch

import sparseengine as se
from sparseengine._backends import native

MB = 1 << 20


def block(megabytes):
    return native.empty((int(megabytes * MB),), torch.uint8, torch.device("cpu"))


def wait_until_nothing_is_kept():
    gc.collect()
    deadline = time.monotonic() + 60
    while native.host.block_usage()[1] and time.monotonic() < deadline:
        time.sleep(0.05)
    assert native.host.block_usage()[1] == 0


def test_the_cache_is_bounded_by_the_peak_and_empties_itself():
    block(1)
    wait_until_nothing_is_kept()
    before = native.host.block_usage()[0]
    for size in (40, 3, 17, 29, 5, 39, 8, 21):
        block(size)
        used, kept = native.host.block_usage()
        assert used == before
        assert kept <= 40 * MB
    wait_until_nothing_is_kept()


def test_a_block_is_reused_only_after_its_last_view():
    first = block(37).fill_(7)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = block(37).fill_(9)
    assert second.data_ptr() != address
    assert (view == 7).all()
    del view
    assert block(37).data_ptr() == address


def large_output():
    line = torch.arange(40_000)
    x = se.SparseTensor(torch.ones(40_000, 1), torch.stack([line * 0, line], 1))
    weight = torch.ones(1, 1, 16, requires_grad=True)
    return se.functional.conv(x, weight, kernel_size=1).features, weight


def test_outputs_behave_as_ordinary_tensors(tmp_path):
    out, weight = large_output()
    out.mul_(2).relu_().sum().backward()
    assert weight.grad.eq(80_000).all()
    torch.save(out, tmp_path / "out.pt")
    assert torch.equal(torch.load(tmp_path / "out.pt"), out)
    assert out.detach().share_memory_().eq(2).all()


def check_in_child(inherited):
    torch.set_num_threads(1)
    assert large_output()[0].eq(1).all()
    assert inherited.eq(3).all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_its_tensors_and_can_allocate():
    inherited = block(3).fill_(3)
    large_output()
    child = multiprocessing.get_context("fork").Process(
        target=check_in_child, args=[inherited], daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_blocks_never_share_pages_while_sizes_keep_changing():
    rng, live = random.Random(0), {}
    for turn in range(300):
        slot = rng.randrange(6)
        if slot in live:
            tensor, mark = live.pop(slot)
            assert tensor.min() == tensor.max() == mark
            del tensor
        live[slot] = block(rng.uniform(1, 14)).fill_(turn % 251), turn % 251
