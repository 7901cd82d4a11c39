"""Operations that users write themselves, on public names alone."""

import pytest
import torch

import sparseengine as se
from core.cases import assert_agrees, assert_near, random_tensor
from sparseengine.functional import gather_reduce


class NeighbourhoodAttention(torch.autograd.Function):
    """Each output attends to the inputs under the kernel; operands are [rows, heads, width]."""

    @staticmethod
    def forward(ctx, queries, keys, values, kernel_map):
        inputs, outputs, _ = kernel_map.pairs()
        scores = (queries[outputs] * keys[inputs]).sum(-1).exp()
        ones = scores.new_ones(len(keys), scores.shape[1])
        shares = scores / gather_reduce(ones, kernel_map, weights=scores)[outputs]
        out = mix(values, kernel_map, shares)
        ctx.save_for_backward(queries, keys, values, shares, out)
        ctx.kernel_map = kernel_map
        return out

    @staticmethod
    def backward(ctx, grad):
        queries, keys, values, shares, out = ctx.saved_tensors
        forward, reverse = ctx.kernel_map, ctx.kernel_map.reverse()
        inputs, outputs, _ = forward.pairs()
        slopes = shares * (grad[outputs] * (values[inputs] - out[outputs])).sum(-1)
        return (
            mix(keys, forward, slopes),
            mix(queries, reverse, slopes),
            mix(grad, reverse, shares),
            None,
        )


def mix(rows, kernel_map, weights):
    return gather_reduce(rows.flatten(1), kernel_map, weights=weights).unflatten(1, rows.shape[1:])


@pytest.mark.parametrize("ndim", [2, 3, 4])
def test_neighbourhood_attention_is_masked_dense_attention(device, ndim):
    x = random_tensor(device, ndim=ndim)
    kernel_map, sites = x.manager.kernel_map(x.key, x.key, 3), x.coordinates.cpu()
    gaps = (sites[:, None] - sites).abs()
    mask = (gaps[..., 0] == 0) & (gaps <= 1).all(-1)

    def dense(*operands):
        by_head = (operand.transpose(0, 1) for operand in operands)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, attn_mask=mask, scale=1).transpose(0, 1)

    assert_agrees(
        lambda *operands: NeighbourhoodAttention.apply(*operands, kernel_map),
        dense,
        [(len(x), 2, 3)] * 3,
        device,
    )


def require_float32(*tensors):
    """As a hand-written float32 kernel would."""
    if any(tensor.dtype != torch.float32 for tensor in tensors):
        raise TypeError("float32 only")


class EmbeddingGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, indices):
        require_float32(table)
        ctx.save_for_backward(indices)
        ctx.shape = table.shape
        return table[indices]

    @staticmethod
    def backward(ctx, grad):
        require_float32(grad)
        return grad.new_zeros(ctx.shape).index_add_(0, *ctx.saved_tensors, grad), None


class CausalProduct(torch.autograd.Function):
    """out[i] = queries[i] @ the sum over j <= i of outer(keys[j], values[j])"""

    @staticmethod
    def forward(ctx, queries, keys, values):
        memory = (keys[:, :, None] @ values[:, None]).cumsum(0)
        require_float32(queries, memory)
        ctx.save_for_backward(queries, keys, values, memory)
        return (queries[:, None] @ memory)[:, 0]

    @staticmethod
    def backward(ctx, grad):
        queries, keys, values, memory = ctx.saved_tensors
        later = (queries[:, :, None] @ grad[:, None]).flip(0).cumsum(0).flip(0)
        return (
            (memory @ grad[..., None])[..., 0],
            (later @ values[..., None])[..., 0],
            (keys[:, None] @ later)[:, 0],
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["gather", "causal"])
def test_float_function_runs_a_function_in_float32(device, kind, dtype):
    indices = torch.randint(20, (50,), device=device)
    apply, reference, count, extra = {
        "gather": (EmbeddingGather.apply, lambda table: table[indices], 1, [indices]),
        "causal": (CausalProduct.apply, lambda q, k, v: (q @ k.T).tril() @ v, 3, []),
    }[kind]
    inputs = [torch.randn(20, 4).to(device, dtype).requires_grad_() for _ in range(count)]
    exact = [value.detach().double().requires_grad_() for value in inputs]
    with torch.autocast(device.type, dtype):
        with pytest.raises(TypeError, match="float32 only"):
            apply(*inputs, *extra)
        out = se.amp.float_function(apply)(*inputs, *extra)
        assert torch.is_autocast_enabled(device.type)
    expected = reference(*exact)
    assert out.dtype == torch.float32
    assert_near(out, expected)
    (out.square().sum() + expected.square().sum()).backward()
    for ours, theirs in zip(inputs, exact, strict=True):
        assert_near(ours.grad, theirs.grad)


def test_float_function_widens_nested_and_sparse_arguments_under_autocast_only(device):
    @se.amp.float_function
    def dtypes(x, *, more):
        return [value.dtype for value in (x, *more["list"])]

    x = random_tensor(device, dtype=torch.bfloat16)
    more = {"list": [se.TensorField(x.features, x.centers()), x.centers(), x.coordinates]}
    assert dtypes(x, more=more) == [torch.bfloat16, torch.bfloat16, torch.float64, torch.int32]
    with torch.autocast(device.type, torch.bfloat16):
        assert dtypes(x, more=more) == [torch.float32, torch.float32, torch.float64, torch.int32]
