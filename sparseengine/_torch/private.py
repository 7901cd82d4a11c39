"""State that torch keeps under private names, which a new release may change."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _all_modules
from torch.utils._python_dispatch import _disable_current_modes


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook sees this module's input, output or gradients."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _all_modules._global_forward_hooks
        or _all_modules._global_forward_pre_hooks
        or _all_modules._global_backward_hooks
        or _all_modules._global_backward_pre_hooks
    )


def children_by_name(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return module._modules


def keep_from_replicas(module: nn.Module, name: str) -> None:
    """For an attribute that is bound to this module, which `replicate` would hand to each copy."""
    vars(module)["_replicate_for_data_parallel"] = functools.partial(_replica_without, module, name)


def _replica_without(module: nn.Module, name: str) -> nn.Module:
    replica = nn.Module._replicate_for_data_parallel(module)
    del vars(replica)[name], vars(replica)["_replicate_for_data_parallel"]
    return replica


def in_forward_mode() -> bool:
    """Whether a tensor may carry a tangent, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0


def without_subclasses() -> AbstractContextManager[None]:
    """Inside, a tensor subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def without_modes() -> Iterator[None]:
    """Inside, tensors are real and no tracer sees them."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def write_count(tensor: Tensor) -> int:
    """How often the tensor was changed in place. Inference tensors keep no such count."""
    return tensor._version


def storage_owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


# Older releases have it only in their CUDA builds.
COUNTS_STORAGE_USERS = hasattr(torch._C, "_storage_Use_Count")


def storage_users(storage: torch.UntypedStorage) -> int:
    """Grows by one with each tensor on the storage."""
    return torch._C._storage_Use_Count(storage._cdata) if COUNTS_STORAGE_USERS else 0


def raw_stream(device_index: int) -> int:
    """The handle of the current CUDA stream, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)
