"""Reuses the storages of large host outputs, which spares the next layer its page faults.

The storages are torch's own, because one over foreign memory cannot be resized. Torch does not say
when a storage falls out of use, so the cache keeps a reference to each and looks for those that
have no other. It takes no lock, as a signal handler or a finalizer may enter it at any point.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable

import torch

from .._torch.private import storage_users

IDLE_SECONDS = 2.0

_Advice = Callable[[int, int], None]  # Takes an address and a number of bytes.


class _Block:
    __slots__ = ("nbytes", "storage")

    def __init__(self, nbytes: int) -> None:
        self.storage = torch.UntypedStorage(nbytes, device="cpu")
        self.nbytes = nbytes

    def references(self) -> tuple[int, int]:
        """From tensors, and from Python."""
        return storage_users(self.storage), sys.getrefcount(self.storage)

    def is_as_made(self) -> bool:
        """False after `resize_`, `share_memory_` or `numpy`."""
        storage = self.storage
        return storage.nbytes() == self.nbytes and storage.resizable() and not storage.is_shared()


class OutputCache:
    """Blocks in use plus blocks kept never exceed the most that was in use at once."""

    def __init__(self, prepare: _Advice, discard: _Advice) -> None:
        """`prepare` gets the memory of each fresh block, and `discard` that of each evicted one."""
        self._prepare, self._discard = prepare, discard
        self._unused = _Block(0).references()
        self._start_afresh()
        atexit.register(self._stop_watcher)
        if hasattr(os, "register_at_fork"):
            # A child has no watcher, and writing to inherited pages would copy them first.
            os.register_at_fork(after_in_child=self._start_afresh)

    def take(self, nbytes: int) -> torch.UntypedStorage:
        """An uninitialised storage of exactly `nbytes`, which nothing else refers to."""
        self._last_taken = time.monotonic()
        block = self._reuse(nbytes) or self._allocate(nbytes)
        storage = block.storage  # This reference marks the block as used before others see it.
        self._blocks[block] = True
        if self._watcher is None:
            self._start_watcher()
        return storage

    def usage(self) -> tuple[int, int]:
        """The bytes in use, and the bytes kept for reuse."""
        kept = sum(block.nbytes for block in self._kept())
        return sum(block.nbytes for block in self._blocks.copy()) - kept, kept

    def _kept(self) -> list[_Block]:
        return [block for block in self._blocks.copy() if block.references() == self._unused]

    def _claim(self, block: _Block) -> bool:
        """Takes a kept block out of the cache. Another thread may have been quicker."""
        removed = self._blocks.pop(block, False)
        return removed and block.references() == self._unused and block.is_as_made()

    def _evict(self, block: _Block) -> None:
        if self._claim(block):
            self._discard(block.storage.data_ptr(), block.nbytes)

    def _reuse(self, nbytes: int) -> _Block | None:
        for block in reversed(self._blocks.copy()):
            if block.nbytes == nbytes and block.references() == self._unused and self._claim(block):
                return block
        return None

    def _allocate(self, nbytes: int) -> _Block:
        most_used = self._make_room(nbytes)
        try:
            block = _Block(nbytes)
        except RuntimeError:
            self._blocks.clear()
            block = _Block(nbytes)
        self._most_used = most_used
        self._prepare(block.storage.data_ptr(), nbytes)
        return block

    def _make_room(self, nbytes: int) -> int:
        """Drops the oldest kept blocks as the bound demands, and returns that bound."""
        kept = self._kept()
        total = nbytes + sum(block.nbytes for block in self._blocks.copy())
        most_used = max(self._most_used, total - sum(block.nbytes for block in kept))
        for block in kept:
            if total <= most_used:
                break
            self._evict(block)
            total -= block.nbytes
        return most_used

    def _start_afresh(self) -> None:
        self._exiting = threading.Event()
        self._forget()

    def _forget(self) -> None:
        """Frees the kept blocks, and leaves those in use to their tensors."""
        self._most_used = 0
        self._blocks: dict[_Block, bool] = {}  # Least recently taken first.
        self._watcher: threading.Thread | None = None

    def _start_watcher(self) -> None:
        watcher = self._watcher = threading.Thread(
            target=self._watch, name="sparseengine", daemon=True
        )
        try:
            watcher.start()
        except RuntimeError:
            self._forget()

    def _stop_watcher(self) -> None:
        """A daemon thread that is inside torch when the interpreter ends can abort the process."""
        watcher = self._watcher
        self._exiting.set()
        if watcher is not None and watcher.is_alive():
            watcher.join()

    def _watch(self) -> None:
        while (left := self._last_taken + IDLE_SECONDS - time.monotonic()) > 0:
            if self._exiting.wait(left):
                return
        for block in self._kept():
            self._evict(block)
        self._forget()
