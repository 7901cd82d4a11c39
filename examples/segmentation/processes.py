"""The device, and the other processes when torchrun started this one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_T = TypeVar("_T")


class Processes:
    def __init__(self, device: str) -> None:
        self.rank = int(os.environ.get("RANK", 0))
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.group: dist.ProcessGroup | None = None
        try:
            self.device = torch.device(device)
            if self.device.type == "cuda":
                local_rank = int(os.environ.get("LOCAL_RANK", 0))
                self.device = torch.device("cuda", self.device.index or local_rank)
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"--device {device} is not available: {error}") from error
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def __enter__(self) -> Processes:
        if self.count > 1:
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            self.group = dist.group.WORLD
        return self

    def __exit__(self, *_: object) -> None:
        if self.group is not None:
            self.group = None
            dist.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def say(self, message: str) -> None:
        if self.is_first:
            print(message, flush=True)

    def from_first(self, function: Callable[[], _T]) -> _T:
        """What `function` returns in the first process, which alone needs the files it reads."""
        box: list[Any] = [function() if self.is_first else None]
        if self.group is not None:
            dist.broadcast_object_list(box, src=0)
        return box[0]
