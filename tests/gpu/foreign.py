"""A device that is not the CPU, though its tensors keep their values there.

Like a GPU, it refuses to mix its tensors with the CPU's, so it finds a forgotten `device=` without
a card. It has no compiled module, and so takes the portable back end and maps built on the host.
"""

import contextlib
import functools

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
KIND = "foreign"
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class ForeignTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.layout != torch.strided:
            pytest.skip("the made-up device has only dense tensors")
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=f"{KIND}:0",
            )
        tensor.on_host = values
        return tensor

    def __repr__(self):
        return f"foreign {self.on_host}"

    def tolist(self):
        return self.on_host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def check_unmixed(operation, args, kwargs):
    """As CUDA does, it lets through copies, indices and single numbers from the host."""
    if operation.overloadpacket in INDEXING and isinstance(args[0], ForeignTensor):
        args = args[:1] + args[2:]
    for leaf in tree_leaves((args, kwargs)) if operation.overloadpacket is not aten.copy_ else ():
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.ndim:
            raise RuntimeError(f"{operation} got tensors on both {KIND} and the CPU")


def run(operation, args, kwargs):
    given = {id(t.on_host): t for t in tree_leaves((args, kwargs)) if isinstance(t, ForeignTensor)}
    if given:
        check_unmixed(operation, args, kwargs)
    stays = bool(given)
    if kwargs.get("device") is not None:
        stays = torch.device(kwargs["device"]).type == KIND
        kwargs = kwargs | {"device": torch.device("cpu")} if stays else kwargs
    if operation.overloadpacket is aten.copy_:
        stays = isinstance(args[0], ForeignTensor)
    args, kwargs = tree_map_only(ForeignTensor, lambda t: t.on_host, (args, kwargs))
    result = operation(*args, **kwargs)
    if not stays:
        return result
    return tree_map_only(
        torch.Tensor, lambda t: given[id(t)] if id(t) in given else ForeignTensor(t), result
    )


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if kwargs and "device" in kwargs:
            return run(operation, args, kwargs)
        return operation(*args, **kwargs or {})


def as_index(part):
    if isinstance(part, list | np.ndarray):
        return torch.as_tensor(part, dtype=None if len(part) else torch.int64)
    return part


class FromPython(TorchFunctionMode):
    """Tensors made from Python's lists and numbers pass the dispatcher's modes by."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in SUBSCRIPTS and isinstance(args[0], ForeignTensor):
            tensor, index, *values = args
            index = tuple(map(as_index, index if isinstance(index, tuple) else [index]))
            values = [v if torch.is_tensor(v) else tensor.new_full((), v) for v in values]
            return function(tensor, index, *values)
        if function is torch.Tensor.new_tensor:
            kwargs = {"dtype": args[0].dtype, "device": args[0].device} | kwargs
            function, args = torch.tensor, args[1:]
        if function not in (torch.tensor, torch.as_tensor) or kwargs.get("device") is None:
            return function(*args, **kwargs)
        device, tracked = kwargs.pop("device"), kwargs.pop("requires_grad", False)
        tensor = function(*args, **kwargs).to(device)
        return tensor.requires_grad_() if tracked else tensor


@functools.cache
def register():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(KIND)
    getattr(torch, KIND).get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library  # It acts for as long as the cache holds it.


@contextlib.contextmanager
def foreign_device():
    register()
    # Autograd has no thread for this device.
    with Factories(), FromPython(), torch.autograd.set_multithreading_enabled(False):
        yield torch.device(KIND, 0)
