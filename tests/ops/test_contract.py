"""What every op promises, whatever it computes."""

import copy
import inspect
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

from ops.samples import CALLS, make_calls, noise
from sparseengine import ops
from sparseengine._backends import native
from sparseengine.ops import _library

every_call = pytest.mark.parametrize("name", CALLS)
EMPTY_CALLS, LARGE_CALLS = make_calls(0), make_calls(300, channels=134)


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_every_function_has_a_call():
    functions = {name for name in ops.__all__ if inspect.isfunction(getattr(ops, name))}
    assert functions == {call.op for call in CALLS.values()}


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].differentiable])
def test_gradients_match_finite_differences(name, device):
    call = CALLS[name]
    arguments = call.prepared(device, torch.float64)

    def function(*inputs):
        changed = dict(zip(call.differentiable, inputs, strict=True))
        result = getattr(ops, call.op)(**arguments | changed)
        return result[0] if isinstance(result, tuple) else result

    inputs = [arguments[key] for key in call.differentiable]
    assert torch.autograd.gradcheck(function, inputs, eps=1e-7, fast_mode=True)


@every_call
def test_results_depend_on_neither_threads_nor_order(name):
    call, threads, runs = LARGE_CALLS[name], torch.get_num_threads(), []
    try:
        for count, shuffled in [(1, False), (3, False), (1, True)]:
            torch.set_num_threads(count)
            native.host.set_shuffled(shuffled)
            runs.append(call.results(call.prepared()))
    finally:
        torch.set_num_threads(threads)
        native.host.set_shuffled(False)
    assert_identical(runs[1], runs[0])
    assert_identical(runs[2], runs[0])


@every_call
def test_float32_agrees_with_float64_on_the_host(name, device):
    call = CALLS[name]
    actual = call.results(call.prepared(device))
    expected = call.results(call.prepared("cpu", torch.float64))
    assert all(tensor.device.type == device.type for tensor in actual)
    assert_close(actual, expected, check_dtype=False, check_device=False, rtol=1e-4, atol=1e-4)


@every_call
def test_strided_input(name, device):
    def strided(tensor):
        return torch.stack([tensor, tensor + 1], -1)[..., 0]

    call = CALLS[name]
    expected = call.results(call.prepared(device))
    assert_identical(call.results(call.prepared(device, convert=strided)), expected)
    assert all(tensor.is_contiguous() for tensor in expected[:1])


@every_call
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_input_is_computed_in_float32(name, dtype, device):
    def widen(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor

    call = CALLS[name]
    expected = call.results(call.prepared(device, dtype, widen))
    rounded = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in expected]
    assert_identical(call.results(call.prepared(device, dtype)), rounded)
    with torch.autocast(device.type, dtype):
        actual = call.results(call.prepared(device, dtype))
    outputs = len(actual) - len(call.differentiable)
    assert_identical(actual, expected[:outputs] + rounded[outputs:])


@every_call
def test_empty_input(name, device):
    call = EMPTY_CALLS[name]
    results = call.results(call.prepared(device))
    usual = CALLS[name].results(CALLS[name].prepared(device))
    assert results[0].numel() == 0
    assert [(x.ndim, x.dtype) for x in results] == [(x.ndim, x.dtype) for x in usual]
    assert not any(tensor.any() for tensor in results)


@every_call
def test_input_is_left_alone_and_output_may_be_changed(name):
    call = CALLS[name]
    arguments = call.prepared()
    result = getattr(ops, call.op)(**arguments)
    first = (result[0] if isinstance(result, tuple) else result).mul_(2)
    if call.differentiable:
        first.sum().backward()
    for key, original in call.prepared().items():
        if isinstance(original, torch.Tensor):
            assert torch.equal(arguments[key], original)


def test_a_device_without_kernels_uses_the_host_and_warns_once(monkeypatch):
    expected = [call.results(call.prepared()) for call in CALLS.values()]
    monkeypatch.setattr(native, "module_for", lambda device: None)
    _library._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_identical([call.results(call.prepared()) for call in CALLS.values()], expected)
    assert ["computes on the CPU" in str(warning.message) for warning in caught] == [True]


def test_a_second_derivative_is_refused():
    arguments = CALLS["carafe"].prepared()
    loss = ops.carafe(**arguments).square().sum()
    (grad,) = torch.autograd.grad(loss, arguments["masks"], create_graph=True)
    with pytest.raises(NotImplementedError, match="carafe has no second derivative"):
        grad.sum().backward()


MODULES = {
    "roi_align-max": (ops.RoIAlign(2, 1.0, 2, "max"), "input rois"),
    "roi_align_rotated": (ops.RoIAlignRotated(2, 0.8), "input rois"),
    "carafe": (ops.CARAFE(3, 2, 2), "features masks"),
    "voxelization": (ops.Voxelization([2, 2, 4], [0, 0, 0, 4, 4, 4], 2, 3), "points"),
    "dynamic_scatter": (ops.DynamicScatter([1] * 3, [0, 0, 0, 4, 4, 4], False), "feats coors"),
    "dynamic_scatter-mean": (ops.DynamicScatter([1] * 3, [0, 0, 0, 4, 4, 4], True), "feats coors"),
    "roiaware_pool3d-avg": (ops.RoIAwarePool3d((2, 1, 2), 4, "avg"), "rois pts pts_feature"),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_and_their_copies_equal_their_functions(name):
    (module, inputs), arguments = MODULES[name], CALLS[name].prepared()
    expected = getattr(ops, CALLS[name].op)(**arguments)
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_identical(each(*(arguments[key] for key in inputs.split())), expected)
        assert repr(each) == repr(module) and "=" in repr(each)


def test_channels_last_images_give_the_same_results():
    def channels_last(tensor):
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    few_rois = copy.deepcopy(CALLS["roi_align"])
    few_rois.arguments["input"] = noise(2, 3, 40, 40)
    for call in (few_rois, CALLS["roi_align"], CALLS["carafe"], CALLS["deform_sample_depthwise"]):
        actual = call.results(call.prepared(convert=channels_last))
        assert_identical(actual, call.results(call.prepared()))


@pytest.mark.slow
def test_importing_registers_nothing_outside_its_namespace_and_loads_no_compiler():
    program = """
import sys, torch
before = set(torch._C._dispatch_get_all_op_names())
from sparseengine import ops
added = set(torch._C._dispatch_get_all_op_names()) - before
assert {name.partition("::")[0] for name in added} == {"sparseengine"}, added
image = torch.ones(1, 1, 4, 4, requires_grad=True)
ops.roi_align(image, torch.tensor([[0.0, 0, 0, 4, 4]]), 2).sum().backward()
assert not {"torch._dynamo", "torchvision", "mmcv"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
