"""Patch and window attention, against a masked softmax over all pairs of rows."""

import random

import pytest
import torch

import sparseengine as se
from core.cases import assert_agrees, assert_near, key_of, random_sites, random_tensor
from sparseengine import functional as F
from sparseengine.functional import _attention


def masked_attention(qkv, heads, allowed, scale=None, table=None, cells=None):
    query, key, value = qkv.view(len(qkv), 3, heads, -1).permute(1, 2, 0, 3)
    scores = query @ key.mT * (query.shape[2] ** -0.5 if scale is None else scale)
    if table is not None:
        reach = table.shape[1] // 2
        for axis, along in enumerate(cells.T):
            offsets = (along[:, None] - along).clamp(-reach, reach)
            scores = scores + table[axis, reach + offsets].permute(2, 0, 1)
    return (scores.masked_fill(~allowed, -torch.inf).softmax(2) @ value).transpose(0, 1).flatten(1)


def patch_mask(x, size, curve):
    order, batch = F.serialize(x, curve)[0].tolist(), x.coordinates[:, 0].tolist()
    allowed = torch.zeros(len(x), len(x), dtype=torch.bool)
    for item in set(batch):
        rows = [row for row in order if batch[row] == item]
        for place, row in enumerate(rows):
            allowed[row, rows[: (place // size + 1) * size][-size:]] = True
    return allowed


def window_mask(x, size, shift):
    rows = x.coordinates.cpu().long()
    windows = (rows[:, 1:] // torch.tensor(x.stride) - torch.tensor(shift)) // torch.tensor(size)
    return (windows[:, None] == windows).all(2) & (rows[:, None, 0] == rows[:, 0])


@pytest.mark.parametrize("kind", ["patches", "windows"])
@pytest.mark.parametrize("seed", range(12))
def test_attention_is_a_masked_softmax(device, kind, seed, monkeypatch):
    rng = random.Random(seed)
    ndim, heads, scale = rng.choice([1, 2, 3, 4]), rng.choice([1, 3]), rng.choice([None, 0.3])
    stride = (rng.choice([1, 2]),) * ndim
    sites = random_sites(rng, ndim, rng.choice([3, 90, 200]), stride, batch_size=rng.choice([0, 7]))
    key = key_of(sites, ndim, device, stride=stride)
    x = se.SparseTensor(torch.ones(len(key), 1, device=device), key)
    if kind == "patches":
        arguments = rng.choice([1, 4, 11, 1000]), rng.choice(["z", "hilbert-trans"])
        attend, allowed = F.patch_attention, patch_mask(x, *arguments)
    else:
        arguments = [rng.choices(options, k=ndim) for options in ([1, 2, 5, 16], [0, 1, -3, 18])]
        attend, allowed = F.window_attention, window_mask(x, *arguments)
    if seed % 4 == 3:
        monkeypatch.setattr(_attention, "MOST_GROUPS", 2)
    cells = x.coordinates[:, 1:].cpu().long() // stride[0]
    assert_agrees(
        lambda qkv, table=None: (
            (
                attend(x.with_features(qkv), heads, *arguments, scale=scale, position_bias=table)
            ).features
        ),
        lambda qkv, table=None: masked_attention(qkv, heads, allowed, scale, table, cells),
        [(len(x), 3 * heads * 4), (ndim, 5, heads)][: 1 + seed % 2],
        device,
    )


both = pytest.mark.parametrize("attend", [F.patch_attention, F.window_attention])


@both
def test_gradcheck(device, attend):
    x = random_tensor(device, 6, rows=12, dtype=torch.float64)
    inputs = x.features.requires_grad_(), torch.randn(3, 3, 2).double().to(device).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda qkv, table: attend(x.with_features(qkv), 2, 4, position_bias=table).features,
        inputs,
        fast_mode=True,
    )


@both
def test_a_nan_stays_in_its_batch_item(device, attend):
    x = random_tensor(device, 3, rows=150, batch_size=6)
    for item in (0, 5):
        is_item = x.coordinates[:, 0] == item
        out = attend(x.with_features(x.features.masked_fill(is_item[:, None], torch.nan)), 1, 40)
        assert torch.equal(out.features[:, 0].isnan(), is_item)


def test_one_crowded_window_does_not_pad_the_others(monkeypatch):
    lengths, slots = [400, *range(1, 100)], []
    sites = [(0, 512 * window + i) for window, count in enumerate(lengths) for i in range(count)]
    x = se.SparseTensor(torch.ones(len(sites), 3), torch.tensor(sites))

    def record(query, *_, **__):
        slots.append(query.numel())
        return query

    monkeypatch.setattr(_attention, "scaled_dot_product_attention", record)
    F.window_attention(x, 1, 512)
    assert len(x) <= sum(slots) < 1.25 * len(x) and len(slots) < 30


@pytest.mark.parametrize("make", [se.nn.PatchAttention, se.nn.WindowAttention])
def test_a_layer_that_spans_everything_is_torch_s(device, make):
    x = random_tensor(device, 8, batch_size=1, placement="positive")
    layer, dense = make(8, 2, 100, dropout=0.5).eval(), torch.nn.MultiheadAttention(8, 2)
    dense.load_state_dict({k.replace("qkv.", "in_proj_"): v for k, v in layer.state_dict().items()})
    expected = dense(*[x.features.cpu()] * 3)[0]
    assert_near(layer.to(device)(x).features, expected)
    assert not torch.allclose(layer.train()(x).features.cpu(), expected, atol=1e-3)


@pytest.mark.parametrize("make", [se.nn.PatchAttention, se.nn.WindowAttention])
def test_no_rows_give_every_parameter_a_gradient(device, make):
    layer = make(4, 2, 3, position_range=2).to(device)
    out = layer(random_tensor(device, 4)[99:])
    out.features.sum().backward()
    assert out.shape == (0, 4) and all(p.grad is not None for p in layer.parameters())


@both
def test_a_layout_made_in_inference_mode_serves_training(attend):
    x = random_tensor("cpu", 6)
    with torch.inference_mode():
        expected = attend(x, 2, 3).features
    found = attend(x.with_features(x.features.requires_grad_()), 2, 3).features
    found.sum().backward()
    assert_near(found, expected)


@both
@pytest.mark.parametrize(
    ("message", "arguments", "options"),
    [
        ("6 channels, which are not .* each of 4 heads", (4, 2), {}),
        ("size must be from 1", (2, 0), {}),
        ("dropout_p must be from 0 to 1", (2, 2), {"dropout_p": 2}),
        (
            r"\[3 axes, an odd .* 2 heads\].*\[3, 4, 2\]",
            (2, 2),
            {"position_bias": torch.ones(3, 4, 2)},
        ),
    ],
)
def test_mistakes_are_named(attend, message, arguments, options):
    with pytest.raises(ValueError, match=message):
        attend(random_tensor("cpu", 6), *arguments, **options)
