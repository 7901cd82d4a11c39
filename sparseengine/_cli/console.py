"""What a command says: warnings, errors and progress."""

from __future__ import annotations

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from ..tiling._progress import Progress

_INTERRUPTED = 130  # as shells report it
# Where each stage of labelling starts and ends, as shares of a file's time.
_STAGES = {"outlined": (0, 0.1), "read": (0.1, 0.2), "predicted": (0.2, 0.9), "written": (0.9, 1)}


def say(message: str) -> None:
    tqdm.write(message, sys.stdout)
    sys.stdout.flush()


def say_aside(message: str) -> None:
    tqdm.write(message, sys.stderr)


def explained(error: BaseException | str) -> str:
    """The message, with the flag for each keyword argument of a reader that it asks for."""
    flags = [f"--{name}" for name in ("columns", "decimal") if f"{name}=" in str(error)]
    return str(error) + (f" (on the command line, {' and '.join(flags)})" if flags else "")


@contextlib.contextmanager
def reporting(after_interruption: str) -> Iterator[None]:
    """Warnings as plain lines, and a user's mistake as one line with exit status 1."""

    def show(message: Warning | str, *_: Any) -> None:
        say_aside(f"warning: {explained(message)}")

    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows code page lacks most letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        warnings.simplefilter("default", UserWarning)
        try:
            yield
        except (OSError, ValueError, ImportError, MemoryError, UserWarning) as error:
            sys.exit(f"error: {explained(error) or type(error).__name__}")
        except KeyboardInterrupt:
            say_aside(f"interrupted{after_interruption}")
            sys.exit(_INTERRUPTED)


class BatchBar:
    """One bar for files of these `sizes`."""

    def __init__(self, description: str, sizes: list[int], shown: bool) -> None:
        self._sizes, self._files_done = [max(size, 1) for size in sizes], 0
        self._start = 0
        self._bar = tqdm(
            desc=description,
            total=sum(self._sizes),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            postfix=f"0/{len(sizes)} files",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            smoothing=0,
            disable=not (shown and sizes),
        )

    def _move_to(self, share: float) -> None:
        self._bar.update(self._start + int(share * self._sizes[self._files_done]) - self._bar.n)

    @contextlib.contextmanager
    def file(self) -> Iterator[Progress]:
        def report(stage: str, done: int, total: int | None) -> None:
            start, end = _STAGES[stage]
            self._move_to(start + (end - start) * min(1, done / (total or 1)))

        yield report
        self._bar.set_postfix_str(f"{self._files_done + 1}/{len(self._sizes)} files", refresh=False)
        self._move_to(1)
        self._start += self._sizes[self._files_done]
        self._files_done += 1

    def close(self) -> None:
        self._bar.close()
