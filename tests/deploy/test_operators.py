"""The registered feature operators, and kernel maps as arguments of traced functions."""

import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves

import sparseengine as se
import sparseengine.functional as F
from deploy.networks import Counting, scan
from sparseengine.deploy import dynamic_rows

ops = torch.ops.sparseengine


def strided_map(x):
    return x.manager.kernel_map(x.key, x.manager.stride(x.key, 2), 3)


def cases(dtype=torch.float64):
    """Valid arguments, by a name that begins with the operator's."""

    def values(*shape, dtype=dtype, grad=True):
        return torch.randn(shape, dtype=dtype, requires_grad=grad)

    def indices(*numbers):
        return torch.tensor(numbers, dtype=torch.int32)

    def statistics(segments):
        return [values(segments, 4, dtype=torch.float64) for _ in range(3)]

    # Two offsets, from four rows to three.
    pairs = (
        indices(0, 2, 3, 1, 2),
        indices(0, 1, 2, 0, 2),
        torch.tensor([0, 3, 5]),
        indices(2, 0, 3, 1),
        indices(1, 2, 0),
    )
    rows, items = (indices(0, 3, -1, 1, 2), indices(2, 2, 0, -1, 0)), indices(1, 0, 1, 1)
    wide = torch.promote_types(dtype, torch.float32)
    narrow = torch.float32 if dtype == torch.float64 else dtype
    x, fixed = values(4, 4), values(4, 4, grad=False)
    winners = ops.gather_max(fixed, *rows, 3)[1]
    norm = (torch.rand(4, 3, dtype=wide) + 0.5).requires_grad_()
    constants = [s.detach() for s in statistics(3)]
    return {
        "gather_gemm": (x, values(2, 4, 1, 3), None, None, None, *pairs),
        "gather_gemm-fused": (x, values(2, 2, 2, 3), values(6), values(3, 6), 0.1, *pairs),
        "gather_gemm-norm": (
            x,
            values(2, 4, 1, 3),
            values(3),
            values(3, 3),
            0.0,
            *pairs,
            norm,
            0.5,
        ),
        "quantized_gemm": (
            values(4, 4, dtype=narrow, grad=False),
            torch.randint(-64, 64, (2, 2, 2, 3), dtype=torch.int8),
            torch.rand(4) * 50,
            128,
            torch.rand(6),
            values(6, dtype=narrow, grad=False),
            torch.rand(4, 6) + 0.5,
            0.5,
            values(3, 6, dtype=narrow, grad=False),
            0.1,
            *pairs,
        ),
        "weight_gradient": (x, values(3, 6), 2, *pairs),
        "gather_sum": (x, values(5, 2, dtype=wide), *rows, 3, True),
        "gather_sum-items": (x, None, None, items, 3, False),
        "gather_sum-copy": (x, None, rows[0], None, 5, True),
        "pair_dot": (x, values(3, 4), *rows, 2),
        "gather_max": (x, *rows, 3),
        "gather_max_backward": (values(3, 4, grad=False), winners, *rows, 4),
        "moments": (x, None, 1),
        "moments-items": (x, items, 3),
        "normalize": (x, *statistics(1), None, None, False),
        "normalize-items": (x, *statistics(3), values(4, 4), items, True),
        "normalize_backward": (fixed + 1, fixed - 1, fixed, constants[0], items),
        "normalize_input_backward": (
            fixed + 1,
            fixed - 1,
            fixed,
            *constants,
            constants[0],
            items,
            True,
        ),
        "scale_rows": (x, values(3, 4), items),
    }


def operator(case):
    return getattr(ops, case.partition("-")[0]).default


CASES = list(cases())


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_opcheck(case):
    torch.library.opcheck(operator(case), cases(torch.float32)[case])
    torch.library.opcheck(operator(case), cases(torch.bfloat16)[case], test_utils="test_faketensor")


@pytest.mark.parametrize("case", [c for c in CASES if "backward" not in c and "quantized" not in c])
def test_gradients(case):
    arguments = cases()[case]
    assert torch.autograd.gradcheck(operator(case), arguments)
    if case.startswith(("gather_max", "normalize")):
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.gradgradcheck(operator(case), arguments)
    else:
        assert torch.autograd.gradgradcheck(operator(case), arguments, fast_mode=True)


@pytest.mark.parametrize("case", CASES)
def test_strided_arguments_give_the_same(case):
    arguments = cases()[case]
    strided = [
        torch.stack([a, a], -1)[..., 0] if isinstance(a, torch.Tensor) else a for a in arguments
    ]
    torch.testing.assert_close(operator(case)(*strided), operator(case)(*arguments))


def spoiled(value):
    if isinstance(value, torch.Tensor):
        yield from (value[None], value.to(torch.int16), value.to("meta"), value.sum())
        if not value.is_floating_point() and value.ndim == 1:
            yield from (value + 2**30, value - 2**30)
    elif type(value) is int:
        yield from (-1, 2**40)


@pytest.mark.parametrize("case", CASES)
def test_wrong_arguments_raise(case):
    arguments = cases()[case]
    for place, value in enumerate(arguments):
        for wrong in spoiled(value):
            if case == "moments" and place == 0 and wrong.is_meta:
                continue  # Its only tensor.
            with pytest.raises((ValueError, TypeError)):
                operator(case)(*arguments[:place], wrong, *arguments[place + 1 :])


def test_a_map_is_checked_again_once_it_changes():
    for part, value, message in [
        (5, 2, "inputs must rise"),
        (6, 1, "outputs must rise"),
        (7, 1, "starts must rise"),
        (8, 1, "input_order must hold each row once"),
        (9, 0, "output_order must hold each row once"),
    ]:
        arguments = cases()["gather_gemm"]
        ops.gather_gemm(*arguments)
        arguments[part][0] = value
        with pytest.raises(ValueError, match=message):
            ops.gather_gemm(*arguments)


def test_operators_keep_no_map_alive():
    arguments = cases()["gather_gemm"]
    ops.gather_gemm(*arguments).sum().backward()
    references = [weakref.ref(tensor) for tensor in arguments[5:]]
    del arguments
    gc.collect()
    assert not any(reference() is not None for reference in references)


class Attention(torch.nn.Module):
    """Uses all that a kernel map offers."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(27, 3, 3, dtype=torch.float64))

    def forward(self, features, kernel_map):
        coarse = F.gather_gemm(features, self.weight, kernel_map)
        inputs, outputs, _ = kernel_map.pairs()
        scores = (features[inputs] * coarse[outputs]).sum(1).sigmoid()
        coarse = F.gather_reduce(features, kernel_map, "mean", scores)
        coarse = coarse * (kernel_map.table() >= 0).sum(1, keepdim=True)
        return F.gather_reduce(coarse, kernel_map.reverse(), "max")


@pytest.mark.devices("shuffled")
@pytest.mark.slow
def test_kernel_maps_are_arguments_of_whole_graphs(device):
    model, backend, file = Attention(), Counting(), io.BytesIO()
    # The example maps a set to itself, which must not become part of the program.
    example = scan(0, 200)
    inputs = example.features, example.manager.kernel_map(example.key, example.key, 3)
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_rows(inputs), strict=False)
    torch.export.save(program, file)
    file.seek(0)
    for run in (
        torch.compile(model, backend=backend, fullgraph=True, dynamic=True),
        torch.export.load(file).module(),
    ):
        for rows in (150, 260):
            x = scan(rows, rows)
            features, kernel_map = x.features.requires_grad_(), strided_map(x)
            results = [f(features, kernel_map) for f in (run, model)]
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), features) for y in results))
    assert len(backend.graphs) == 1


@pytest.mark.devices("cpu", "portable", "triton")
def test_a_kernel_map_can_be_pickled(device):
    x = scan(0, 80)
    original = strided_map(x)
    restored = pickle.loads(pickle.dumps(original))
    torch.testing.assert_close(tree_leaves(restored), tree_leaves(original))
    model = Attention()
    assert torch.equal(model(x.features, restored), model(x.features, original))


@pytest.mark.slow
def test_eager_use_needs_neither_the_compiler_nor_the_operators():
    script = """
import sys, torch, sparseengine as se
assert torch.ops.sparseengine.gather_gemm
x = se.SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0]]))
y = se.models.MinkUNet(3, 2, "small")(x).features
y.sum().backward()
assert type(y.grad_fn).__name__ == "GatherGemmBackward"
assert "torch._dynamo" not in sys.modules
assert "sparseengine.io" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=se.__path__[0] + "/..")
