"""What a layer costs before it does any work. On a GPU, this is all that a small layer costs."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from functools import partial

import torch

import sparseengine as se
from sparseengine.compat import minkowski as ME
from sparseengine.compat.spconv import pytorch as spconv

from .timing import print_header, print_row

ROWS, CHANNELS = 8, 16
_CALLS, _ROUNDS = 200, 100


def layers() -> dict[str, Callable[[], object]]:
    """A kernel of size 3 on a line of sites, and torch's dense layer on the same line."""
    features = torch.randn(ROWS, CHANNELS)
    sites = torch.zeros(ROWS, 4, dtype=torch.int32)
    sites[:, 1] = torch.arange(ROWS)
    sizes = CHANNELS, CHANNELS, 3
    return {
        "torch.nn.Conv1d": partial(torch.nn.Conv1d(*sizes, padding=1), features.T[None].clone()),
        "native": partial(se.nn.Conv(*sizes), se.SparseTensor(features, sites)),
        "MinkowskiEngine layer": partial(
            ME.MinkowskiConvolution(*sizes, bias=True, dimension=3),
            ME.SparseTensor(features, sites),
        ),
        "spconv layer": partial(
            spconv.SubMConv3d(*sizes, indice_key="same"),
            spconv.SparseConvTensor(features, sites, [ROWS, 1, 1], 1),
        ),
    }


@torch.no_grad()
def report() -> None:
    calls, threads = layers(), torch.get_num_threads()
    torch.set_num_threads(1)  # More threads would only slow torch's layer down.
    # In turn, so that noise falls on all alike.
    rounds = [
        [timeit.timeit(call, number=_CALLS) for call in calls.values()] for _ in range(_ROUNDS)
    ]
    best = [min(times) / _CALLS for times in zip(*rounds, strict=True)]
    torch.set_num_threads(threads)
    widths = print_header([f"{CHANNELS} channels, {ROWS} rows", "us per call", "of Conv1d"], 24)
    for name, seconds in zip(calls, best, strict=True):
        print_row([name, f"{seconds * 1e6:.1f}", f"{seconds / best[0]:.2f}x"], widths)
