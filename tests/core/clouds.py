"""Batches of clouds for the searches among points, and their distances by brute force."""

import torch

import sparseengine as se

KINDS = ["random", "lattice", "survey", "outliers", "one spot", "half"]


def batch_of(kind, sizes, ndim=3, seed=0):
    """A field whose items have these sizes, with its rows shuffled."""
    generator = torch.Generator().manual_seed(seed)
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes, dtype=torch.int64))
    batch = batch[torch.randperm(len(batch), generator=generator)]
    noise = torch.randn(len(batch), ndim, generator=generator, dtype=torch.float64)
    scales = 10 ** (torch.rand(len(batch), 1, generator=generator) * 12 - 3)
    points = {
        "random": (noise * 2).float(),
        "lattice": (noise * 2).long() + 2**40,  # Full of ties and duplicates.
        "survey": noise * 2 + 6_500_000,  # float32 would round these to half a metre.
        "outliers": noise * scales,
        "one spot": torch.ones_like(noise),
        "half": (noise * 2).half(),
    }[kind]
    return se.TensorField(noise, points, batch, batch_size=len(sizes))


def squared_distances(queries, field):
    """float64 [queries, rows], and infinite between batch items."""
    total = torch.zeros(len(queries), len(field), dtype=torch.float64)
    for a, b in zip(queries.points.double().T, field.points.double().T, strict=True):
        total += (a[:, None] - b).square()
    return total.masked_fill_(queries.batch[:, None] != field.batch, torch.inf)
