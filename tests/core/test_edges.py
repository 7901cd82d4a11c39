"""Kernel maps made of lists of edges."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import sparseengine as se
from core.clouds import batch_of
from deploy.networks import Counting
from sparseengine import functional as F
from sparseengine.deploy import dynamic_rows

# Input rows, output rows and edges.
SHAPES = [(7, 9, 12), (5, 5, 60), (40, 2, 1500), (1, 1, 3), (4, 3, 0), (0, 3, 0), (3, 0, 0)]
every_shape = pytest.mark.parametrize("shape", SHAPES)


def random_graph(shape, device="cpu"):
    *rows, count = shape
    ends = [torch.randint(max(side, 1), (count,)) for side in rows]
    return *ends, se.KernelMap.from_edges(*(end.to(device) for end in ends), *rows)


def values(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()


def reduced(terms, outputs, rows, reduce):
    spread, reduce = outputs[:, None].expand_as(terms), reduce.replace("max", "amax")
    out = terms.new_zeros(rows, terms.shape[1])
    return out.scatter_reduce(0, spread, terms, reduce, include_self=False)


def table_of(inputs, outputs, rows):
    lists = [inputs[outputs == row].tolist() for row in range(rows)]
    return [row + [-1] * (max(map(len, lists)) - len(row)) for row in lists]


@every_shape
def test_the_map_lists_its_edges_as_given(shape, device):
    inputs, outputs, graph = random_graph(shape, device)
    assert (graph.input_rows, graph.output_rows, graph.volume) == (*shape[:2], 1)
    assert graph.device == device
    assert_close(graph.pairs(), (inputs, outputs, torch.tensor([0, shape[2]])), check_device=False)
    assert_close(graph.reverse().pairs()[:2], (outputs, inputs), check_device=False)
    assert graph.table().tolist() == table_of(inputs, outputs, shape[1])
    assert graph.reverse().table().tolist() == table_of(outputs, inputs, shape[0])


@every_shape
@pytest.mark.parametrize(
    ("reduce", "heads"), [("sum", 0), ("mean", 0), ("max", 0), ("sum", 1), ("mean", 2)]
)
def test_reductions(shape, reduce, heads, device):
    inputs, outputs, graph = random_graph(shape)
    graph = tree_map(lambda leaf: leaf.to(device), graph)
    features, weights = values(shape[0], 4), values(shape[2], heads or 1)
    terms = features[inputs] * (weights.repeat_interleave(4 // heads, 1) if heads else 1)
    expected = reduced(terms, outputs, shape[1], reduce)
    moved = weights.to(device) if heads else None
    actual = F.gather_reduce(features.to(device), graph, reduce, moved).cpu()
    assert_close(actual, expected)
    leaves, grad = [features, weights][: 1 + bool(heads)], torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(out, leaves, grad) for out in (actual, expected)))


def test_gradients_of_both_orders(device):
    *_, graph = random_graph((4, 3, 9), device)

    def there_and_back(features, weights):
        pooled = F.gather_reduce(features, graph, "mean", weights)
        return F.gather_reduce(pooled, graph.reverse(), "sum", weights)

    leaves = values(4, 2, device=device), values(9, device=device)
    assert torch.autograd.gradcheck(there_and_back, leaves)
    assert torch.autograd.gradgradcheck(there_and_back, leaves, fast_mode=True)


def test_the_lists_are_copied_and_may_be_any_integers():
    both = torch.tensor([[2, 0], [1, 1]], dtype=torch.int32)
    graphs = [
        se.KernelMap.from_edges(*lists, 3, 2)
        for lists in (both, both.T.contiguous().T, both.byte(), both.numpy().astype(np.uint16))
    ]
    both.zero_()
    for graph in graphs:
        graph.pairs()[0].zero_()
        assert graph.table().tolist() == [[-1, -1], [2, 0]]
        assert repr(graph) == "KernelMap(edges=2, 3 -> 2 rows)"


def test_a_map_made_in_inference_mode_serves_training(device):
    with torch.inference_mode():
        *_, graph = random_graph((4, 3, 9), device)
    features = values(4, 1, device=device)
    F.gather_reduce(features, graph).sum().backward()
    assert features.grad.sum().item() == 9


def test_a_convolution_is_refused():
    with pytest.raises(ValueError, match=r"needs a kernel map with offsets.*use gather_reduce"):
        F.gather_gemm(torch.ones(4, 2), torch.ones(1, 2, 2), random_graph((4, 3, 9))[2])


@pytest.mark.parametrize(
    ("inputs", "outputs", "rows", "error", "message"),
    [
        ([0, 4], [0, 1], (4, 3), ValueError, r"inputs\[1\] is 4, but input_rows is 4"),
        ([0, 1], [-1, 1], (4, 3), ValueError, r"outputs\[0\] is -1, but output_rows is 3"),
        ([2**32], [0], (4, 3), ValueError, r"inputs\[0\] is 4294967296, but input_rows is 4"),
        ([0], [0], (1, 0), ValueError, "is 0, but output_rows is 0"),
        ([0, 1], [0], (4, 3), ValueError, r"got shapes \[2\] and \[1\]"),
        ([[0]], [[0]], (4, 3), ValueError, r"inputs must be integer \[edges\]"),
        ([0], [0.0], (4, 3), ValueError, r"outputs must be integer \[edges\]"),
        ([True], [0], (4, 3), ValueError, r"inputs must be integer \[edges\]"),
        ([0], [0], (-1, 3), ValueError, "input_rows must be from 0"),
        ([0], [0], (4, 2**31), ValueError, "output_rows must be from 0"),
        ([0], [0], (4, 3.0), TypeError, "output_rows must be an integer"),
    ],
)
def test_bad_input(inputs, outputs, rows, error, message, device):
    ends = (torch.tensor(side, device=device) for side in (inputs, outputs))
    with pytest.raises(error, match=message):
        se.KernelMap.from_edges(*ends, *rows)


def saved_and_loaded(graph):
    file = io.BytesIO()
    torch.save(graph, file)
    file.seek(0)
    return torch.load(file, weights_only=graph.device.type != "foreign")


@pytest.mark.parametrize(
    "again", [copy.deepcopy, saved_and_loaded, lambda graph: pickle.loads(pickle.dumps(graph))]
)
def test_storing(again, device):
    nearest = F.knn(batch_of("random", [4, 2]).to(device), 5)
    for graph in (random_graph((6, 4, 9), device)[2], nearest, nearest.reverse()):
        restored, features = again(graph), values(6, 2, device=device)
        assert_close(restored.pairs(), graph.pairs())
        assert torch.equal(restored.table(), graph.table())
        assert torch.equal(F.gather_reduce(features, restored), F.gather_reduce(features, graph))


def test_a_map_with_offsets_keeps_its_stored_format():
    x = se.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 0], [0, 1]]))
    state = x.manager.kernel_map(x.key, x.key, 3).__getstate__()
    assert state.pop("format") == 1
    assert list(state) == ["inputs", "outputs", "starts", "input_order", "output_order"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("inputs", torch.full((8,), 4, dtype=torch.int32), "is 4, but input_rows is 4"),
        ("outputs", torch.zeros(8, dtype=torch.int32), "more edges than the 2"),
        ("outputs", torch.zeros(7, dtype=torch.int32), r"outputs must be torch.int32 \[8\]"),
        ("input_side", torch.zeros(4, dtype=torch.int32), "input_side must be"),
        ("format", 3, "format version 3.*upgrade"),
    ],
)
def test_a_damaged_map_is_refused(name, value, message):
    state = F.knn(batch_of("random", [4]), 2).__getstate__() | {name: value}
    graph = object.__new__(se.KernelMap)
    with pytest.raises(ValueError, match=message):
        graph.__setstate__(state)
        graph.table()


def test_a_map_of_given_tensors_follows_their_changes():
    graph = se.KernelMap.from_edges(torch.tensor([0, 1]), torch.tensor([0, 0]), 2, 2)
    graph, features = tree_map(torch.clone, graph), torch.tensor([[1.0], [2.0]])
    assert F.gather_reduce(features, graph).tolist() == [[3], [0]]
    tree_leaves(graph)[1][0] = 1
    assert F.gather_reduce(features, graph).tolist() == [[2], [1]]


def test_shapes_follow_without_values():
    ends = torch.empty(2, 5, dtype=torch.int64, device="meta")
    graph = se.KernelMap.from_edges(*ends, 4, 3)
    assert F.gather_reduce(torch.empty(4, 2, device="meta"), graph).shape == (3, 2)


class Attention(torch.nn.Module):
    """Uses all that a map of edges offers."""

    def forward(self, features, graph):
        inputs, outputs, starts = graph.pairs()
        pooled = F.gather_reduce(features, graph, "max")
        scores = (features[inputs] * pooled[outputs]).sum(1).sigmoid()
        pooled = F.gather_reduce(features, graph, "mean", scores) / starts[1]
        return F.gather_reduce(pooled, graph.reverse()), graph.table()


def whole_graphs(model, example):
    backend, file = Counting(), io.BytesIO()
    shapes = dynamic_rows(example)
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=shapes, strict=False), file
    )
    file.seek(0)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    return backend, (compiled, torch.export.load(file).module())


def expect_the_same(run, model, features, *rest):
    results = run(features, *rest), model(features, *rest)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y[0].sum(), features) for y in results))


@pytest.mark.slow
@pytest.mark.parametrize("bounded", [True, False])
def test_maps_are_arguments_of_whole_graphs(bounded):
    def arguments(rows):
        graph = F.knn(batch_of("random", [rows, 2]), 5, batch_of("random", [rows // 2, 9], seed=1))
        return values(rows + 2, 3), graph if bounded else random_graph((rows + 2, 9, 3 * rows))[2]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        backend, runs = whole_graphs(Attention(), arguments(30))
        for run in runs:
            for rows in (40, 52):
                expect_the_same(run, Attention(), *arguments(rows))
    assert len(backend.graphs) == 1


class Neighbourhood(torch.nn.Module):
    def forward(self, features, inputs, outputs):
        graph = se.KernelMap.from_edges(inputs, outputs, features.shape[0], features.shape[0])
        return (F.gather_reduce(features, graph, "mean", graph.pairs()[0].cos()),)


@pytest.mark.slow
def test_maps_can_be_made_inside_whole_graphs():
    def arguments(rows):
        return values(rows, 3), *random_graph((rows, rows, 3 * rows))[:2]

    backend, runs = whole_graphs(Neighbourhood(), arguments(10))
    for run in runs:
        for rows in (20, 31):
            expect_the_same(run, Neighbourhood(), *arguments(rows))
        features, inputs, outputs = arguments(20)
        inputs[4] = -1
        with pytest.raises(ValueError, match=r"inputs\[4\] is -1, but input_rows is 20"):
            run(features, inputs, outputs)
    assert len(backend.graphs) == 1
    torch.library.opcheck(torch.ops.sparseengine.check_rows, (outputs, 20, "output"))
