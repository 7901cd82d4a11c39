"""Sends a program's requests for CUDA to the CPU, by replacing the functions that take them.

A `TorchFunctionMode` would be shorter, but it reaches neither other threads nor the backward pass,
and it slows every access to a tensor. This module imports only torch, because a child process runs
it at the end of `import torch`, when the rest of the package may be half imported.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import numbers
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

_OTHER_FACTORIES = [
    "empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like",
    "normal", "range", "from_file",
]  # fmt: skip
_METHODS = [
    "new",
    "new_empty",
    "new_empty_strided",
    "new_full",
    "new_ones",
    "new_tensor",
    "new_zeros",
]
_TYPES = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]
_COUNTERS = ["memory_allocated", "memory_cached", "memory_reserved"]
_IDLE = [
    "empty_cache", "init", "ipc_collect", "reset_accumulated_memory_stats",
    "reset_max_memory_allocated", "reset_max_memory_cached", "reset_peak_memory_stats",
    "set_device", "set_stream", "set_per_process_memory_fraction", "synchronize",
]  # fmt: skip


def _host(value: Any) -> Any:
    """The CPU's for a CUDA device, tensor type or distributed back end; anything else as it is."""
    if isinstance(value, str):
        if "nccl" in value.lower():
            return "gloo"
        is_device = value.partition(":")[0] == "cuda"
        return "cpu" if is_device else value.replace("torch.cuda.", "torch.")
    is_cuda = isinstance(value, torch.device) and value.type == "cuda"
    is_cuda |= isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return torch.device("cpu") if is_cuda else value


def _redirect(owner: Any, name: str, position: int | None = None, keyword: str = "device") -> None:
    """Wraps a function that takes a device by `keyword`, or also at `position`."""
    original = getattr(owner, name)

    @functools.wraps(original, assigned=["__name__", "__doc__"])
    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        if position is not None and position < len(args):
            args = (*args[:position], _host(args[position]), *args[position + 1 :])
        if keyword in kwargs:
            kwargs[keyword] = _host(kwargs[keyword])
        kwargs.pop("pin_memory", None)
        kwargs.pop("device_id", None)
        return original(*args, **kwargs)

    if not isinstance(owner, type):  # As pickle and TorchScript identify a function.
        on_cpu.__module__, on_cpu.__qualname__ = owner.__name__, name
        if operator := _find_builtin(original):
            _register_builtin(on_cpu, operator)
    setattr(owner, name, on_cpu)


def _constant(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _stay(self: Any, *_: Any, **__: Any) -> Any:
    return self


def _cuda(
    self: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    return self.cpu(memory_format=memory_format)


def _redirect_tensors() -> None:
    # This set is cached, and `with torch.device(...)` needs the originals in it.
    factories = {function.__name__: function for function in _device_constructors()}
    for owner in (torch, torch.fft):
        for name, function in factories.items():
            if getattr(owner, name.removeprefix("fft_"), None) is function:
                _redirect(owner, name.removeprefix("fft_"))
    for name in _OTHER_FACTORIES:
        _redirect(torch, name)
    for name in _METHODS:
        _redirect(torch.Tensor, name)
    _redirect(torch.Tensor, "to", 1)
    _redirect(torch.nn.Module, "to", 1)
    _redirect(torch.Tensor, "type", 1, "dtype")
    _redirect(torch, "set_default_tensor_type", 0, "t")
    _redirect(DeviceContext, "__init__", 1)
    _replace(torch.Tensor, cuda=_cuda, pin_memory=_stay, record_stream=_constant(None))
    torch.nn.UninitializedParameter._allowed_methods.append(torch.Tensor.to)  # type: ignore[attr-defined]
    _replace(torch.cuda, **{f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _TYPES})


def _redirect_generators() -> None:
    original = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, original)

    class Generator(original, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return original(_host(device))

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"
    _replace(torch, Generator=Generator)


def _redirect_files() -> None:
    def restore(storage: Any, location: str) -> Any:
        return storage if location.startswith("cuda") else None

    # Lower numbers come first, and torch's own for CUDA has 20.
    torch.serialization.register_package(15, _constant(None), restore)
    _replace(torch.UntypedStorage, cuda=_stay)
    _replace(torch.TypedStorage, cuda=_stay)
    load_script = torch.jit.load

    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load_script(f, _host(map_location or "cpu"), *args, **kwargs)

    _replace(torch.jit, load=load)


def _redirect_distributed() -> None:
    parallel, norm = torch.nn.parallel.DistributedDataParallel, torch.nn.SyncBatchNorm
    wrap, synchronized = parallel.__init__, norm.forward

    def without_devices(
        self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        wrap(self, module, None, None, *args, **kwargs)

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        """torch's own refuses the CPU even in a group of one process."""
        is_grouped = torch.distributed.is_initialized()
        if is_grouped and torch.distributed.get_world_size(self.process_group) == 1:
            return super(norm, self).forward(input)
        return synchronized(self, input)

    _redirect(torch.distributed, "init_process_group", 0, "backend")
    _redirect(torch.distributed, "new_group", 2, "backend")
    _replace(parallel, __init__=without_devices, _passing_sync_batchnorm_handle=_constant(None))
    _replace(norm, forward=forward)


class _Nothing(contextlib.nullcontext[None]):
    """A context that would choose a device or a stream."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


class _Stream(_Nothing):
    synchronize = wait_stream = wait_event = _constant(None)
    query = _constant(True)
    cuda_stream = 0

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event


class _Event(_Stream):
    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: _Event) -> float:
        return (end_event.seconds - self.seconds) * 1000

    wait = _constant(None)


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:  # One saved on a GPU does not fit.
        torch.set_rng_state(new_state)


def _redirect_runtime() -> None:
    counters = [*_COUNTERS, *(f"max_{name}" for name in _COUNTERS)]
    # A function for each name, because the compiler looks up their rules by identity.
    _replace(torch.cuda, **{name: _constant(None) for name in _IDLE})
    _replace(torch.cuda, **{name: _constant(0) for name in [*counters, "current_device"]})
    _replace(
        torch.cuda.nvtx, **{name: _constant(0) for name in ["mark", "range_pop", "range_push"]}
    )
    _replace(
        torch.cuda,
        is_available=_constant(False),
        device_count=_constant(1),  # Programs divide by it, and start a worker for each.
        get_device_name=_constant("CPU"),
        get_device_capability=_constant((0, 0)),
        get_device_properties=_constant(
            SimpleNamespace(name="CPU", major=0, minor=0, total_memory=0)
        ),
        mem_get_info=_constant((0, 0)),
        memory_stats=lambda device=None: collections.defaultdict(int),
        initial_seed=lambda: torch.initial_seed(),
        memory_summary=_constant(""),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=_set_rng_state,
        device=_Nothing,
        stream=_constant(_Nothing()),
        Stream=_Stream,
        Event=_Event,
        current_stream=_constant(_Stream()),
        default_stream=_constant(_Stream()),
    )


def _replace(owner: Any, **members: Any) -> None:
    for name, member in members.items():
        setattr(owner, name, member)


def is_enabled() -> bool:
    return torch.Tensor.cuda is _cuda


def enable() -> None:
    """For the rest of the process."""
    if is_enabled():
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # No request that is missed here reaches a card.
    _redirect_tensors()
    _redirect_generators()
    _redirect_files()
    _redirect_runtime()
    if torch.distributed.is_available():
        _redirect_distributed()
