"""The ops as torch.library operators."""

import inspect

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ops.samples import CALLS, make_calls
from sparseengine import ops


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "sparseengine":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _trace_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        yield


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", **{"fullgraph": True} | options)


@pytest.mark.slow
def test_every_operator_passes_opcheck():
    with Recorder() as recorder:
        for call in CALLS.values():
            call.results(call.prepared())
    members = [
        x for _, module in inspect.getmembers(ops, inspect.ismodule) for x in vars(module).values()
    ]
    assert set(recorder.calls) == {x for x in members if isinstance(x, torch._ops.OpOverload)}
    for op, arguments in recorder.calls.items():
        is_backward = op.name().endswith("_backward")
        leaves = [
            x.detach().requires_grad_(x.requires_grad and not is_backward)
            if isinstance(x, torch.Tensor)
            else x
            for x in arguments
        ]
        torch.library.opcheck(op, tuple(leaves))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_one_compiled_graph_gives_the_eager_results(name):
    call = CALLS[name]
    function = compiled(getattr(ops, call.op))
    assert_close(call.results(call.prepared(), function), call.results(call.prepared()))


def two_stages(boxes, scores, image):
    dets, _ = ops.nms(boxes, scores, 0.3)
    rois = torch.nn.functional.pad(dets[:, :4], (1, 0))
    return ops.roi_align(image, rois, 2).sum(0), ops.bbox_overlaps(dets[:, :4], boxes).sum(0)


def stage_inputs(count):
    calls = make_calls(count)
    arguments = calls["ml_nms"].prepared()
    return arguments["boxes"], arguments["scores"], calls["roi_align"].prepared()["input"].detach()


@pytest.mark.slow
def test_other_sizes_need_no_new_graph():
    function = compiled(two_stages, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (12, 31, 50):
            assert_close(function(*stage_inputs(count)), two_stages(*stage_inputs(count)))


def test_autocast_is_honoured_when_compiled():
    inputs = [tensor.bfloat16() for tensor in stage_inputs(12)]
    with torch.autocast("cpu"):
        assert_close(compiled(two_stages)(*inputs), two_stages(*inputs))


def test_export():
    class Model(torch.nn.Module):
        def forward(self, boxes, scores, image):
            return two_stages(boxes, scores, image)

    count = torch.export.Dim.DYNAMIC
    shapes = ({0: count}, {0: count}, None)
    program = torch.export.export(Model(), stage_inputs(12), dynamic_shapes=shapes)
    assert_close(program.module()(*stage_inputs(31)), two_stages(*stage_inputs(31)))


def test_meta_tensors_give_shapes():
    call = CALLS["roi_align"]
    actual, expected = call.results(call.prepared("meta")), call.results(call.prepared())
    assert [x.shape for x in actual] == [x.shape for x in expected]
