"""The flash_attn stand-in against attention written out for one query at a time."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from sparseengine.compat import flash_attn as fa

OPTIONS = [
    {},
    {"softmax_scale": 0.3, "deterministic": True},
    {"causal": True},
    {"window_size": (1, 2)},
    {"window_size": (-1, 1)},
    {"window_size": (2, 3), "causal": True},
    {"alibi_slopes": torch.tensor([0.1, 0.2, 0.3, 0.4])},
    {"alibi_slopes": torch.linspace(0, 1, 20).view(5, 4), "causal": True},
]


def one_sequence(q, k, v, number, options):
    left, right = options.get("window_size", (-1, -1))
    right = 0 if options.get("causal") else right
    slopes = options.get("alibi_slopes", torch.zeros(4)).expand(5, 4)[number]
    out = q * 0 + (k.sum() + v.sum()) * 0
    for i, head in itertools.product(range(len(q)), range(4)):
        own, shared = i + len(k) - len(q), head // (4 // k.shape[1])
        seen = [j for j in range(len(k)) if not (0 <= left < own - j or 0 <= right < j - own)]
        scores = k[seen, shared] @ q[i, head] * options.get("softmax_scale", q.shape[2] ** -0.5)
        scores = scores - slopes[head].double() * (torch.tensor(seen) - own).abs()
        out[i, head] = scores.softmax(0) @ v[seen, shared]
    return out


def check(function, inputs, want, options, device):
    moved = {name: o.to(device) if torch.is_tensor(o) else o for name, o in options.items()}
    got, weights = function(*(x.to(device) for x in inputs), **moved), torch.randn_like(want)
    assert got.is_contiguous()
    gradients = [torch.autograd.grad(y, inputs, weights) for y in (got.cpu(), want)]
    assert_close([got.cpu(), gradients[0]], [want, gradients[1]], rtol=1e-5, atol=1e-6)


def random(*shape):
    return torch.randn(*shape, 8, dtype=torch.float64, requires_grad=True)


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize(("queries", "keys", "heads"), [(4, 4, 4), (2, 5, 2), (5, 2, 1), (2, 0, 4)])
def test_batches(device, options, queries, keys, heads):
    inputs = random(5, queries, 4), random(5, keys, heads), random(5, keys, heads)
    want = torch.stack([one_sequence(*(x[b] for x in inputs), b, options) for b in range(5)])
    check(fa.flash_attn_func, inputs, want, options, device)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_sequences_of_different_lengths(device, options):
    queries, keys = [3, 0, 5, 3, 1], [4, 2, 2, 4, 0]
    q, k, v = random(sum(queries), 4), random(sum(keys), 2), random(sum(keys), 2)
    parts = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    want = torch.cat([one_sequence(*part, b, options) for b, part in enumerate(parts)])
    bounds = offsets(queries, device), offsets(keys, device), 5, 4

    def attend(*qkv, **options):
        return fa.flash_attn_varlen_func(*qkv, *bounds, **options)

    check(attend, (q, k, v), want, options, device)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_packed_forms_in_half_types(dtype):
    qkv, bounds = torch.randn(2, 6, 3, 4, 8).to(dtype), offsets([6, 6])
    rows, rest = qkv.flatten(0, 1), (0.0, None, True)
    want = [one_sequence(*item.double().unbind(1), 0, {"causal": True}) for item in qkv]
    for got in (
        fa.flash_attn_qkvpacked_func(qkv, *rest),
        fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *rest),
        fa.flash_attn_varlen_qkvpacked_func(rows, bounds, 6, *rest),
        fa.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], bounds, bounds, 6, 6, *rest),
    ):
        assert_close(got.view(12, 4, 8), torch.cat(want).to(dtype))


def test_rows_in_no_sequence_give_zeros():
    qkv = torch.ones(3, 3, 1, 8)
    for lengths, want in (([2], [1, 1, 0]), ([], [0, 0, 0])):
        got = fa.flash_attn_varlen_qkvpacked_func(qkv, offsets(lengths), 2)
        assert got[:, 0, 0].tolist() == want


def test_dropout_keeps_the_mean():
    got = fa.flash_attn_qkvpacked_func(torch.ones(4000, 1, 3, 1, 1), dropout_p=0.5)
    assert got.unique().tolist() == [0, 2] and abs(got.mean() - 1) < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"softcap": 30.0}, "softcap"),
        ({"return_attn_probs": True}, "return_attn_probs"),
        ({"block_table": torch.zeros(1)}, "block_table"),
        ({"window_size": 3}, "window_size"),
        ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes must be \[2\]"),
        ({"max_seqlen": 2}, "is 2, but a sequence has 3"),
        ({"cu_seqlens": offsets([3, 2])}, "at most 4 rows"),
        ({"cu_seqlens": torch.tensor([1, 4])}, "from 0"),
        ({"cu_seqlens": torch.tensor([0.0, 4])}, "integers"),
        ({"qkv": torch.ones(4, 2, 3, 8)}, r"qkv must be \[..., 3"),
        ({"qkv": torch.ones(1, 4, 3, 2, 8)}, r"\[rows, heads, channels\]"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"qkv": torch.ones(4, 3, 2, 8), "cu_seqlens": offsets([1, 3]), "max_seqlen": 3}
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
        fa.flash_attn_varlen_qkvpacked_func(**arguments | changes)
