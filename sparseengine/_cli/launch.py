"""The device, and the other processes when torchrun started this one."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ..segmentation._processes import Processes

_PATIENCE = datetime.timedelta(days=14)  # a process waits while the others finish their files


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} is not available: {error}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def launched(backend: str = "gloo") -> Iterator[Processes]:
    # Clusters set WORLD_SIZE for other reasons too; torchrun also says where to meet.
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_PORT" not in os.environ:
        yield Processes(None)
        return
    dist.init_process_group(backend, timeout=_PATIENCE)
    processes = Processes(dist.group.WORLD)
    try:
        yield processes
    finally:
        processes.group = None
        dist.destroy_process_group()
