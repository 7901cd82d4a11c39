"""An operator that waits for the device tells the compiler to leave it out of CUDA graphs."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import sparseengine as se
from deploy.networks import scan
from deploy.test_operators import cases, operator, ops
from gpu.waits import counted_waits
from ops.samples import CALLS
from ops.test_compile import Recorder
from sparseengine._backends import native


def calls_of_every_operator():
    calls = [(operator(case), arguments) for case, arguments in cases().items()]
    rows = torch.tensor([0, 1, 2])
    calls += [
        (ops.segments_by_index.default, (rows, 3, None)),
        (ops.segments_by_offsets.default, (rows, 2)),
        (ops.check_rows.default, (rows, 3, "input")),
    ]
    conv, x = se.nn.Conv(3, 2).double(), scan(0, 20)
    plan = se.deploy.MapPlan(conv, x)
    inputs = x.features, plan.build(x)
    program = torch.export.export(plan.wrap(conv), inputs, strict=False).module()
    for run in [lambda: program(*inputs), *(call_of(call) for call in CALLS.values())]:
        with Recorder() as recorder:
            run()
        calls += recorder.calls.items()
    return calls


def call_of(call):
    return lambda: call.results(call.prepared())


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch has no such tag")
@pytest.mark.devices("shuffled")
def test_the_operators_that_wait_have_the_tag(device):
    seen, waiting = set(), set()
    for op, arguments in calls_of_every_operator():
        unchecked = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
        with counted_waits() as waits:
            op(*unchecked)
        seen.add(op)
        if waits.total:
            waiting.add(op)
    registered = torch._C._dispatch_get_all_op_names()
    assert {op.name() for op in seen} == {n for n in registered if n.startswith("sparseengine::")}
    tagged = {op for op in seen if torch.Tag.cudagraph_unsafe in op.tags}
    assert tagged == (seen if native.LACKS_CUDA_MODULE else waiting)
