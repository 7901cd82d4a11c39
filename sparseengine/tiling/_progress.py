"""Progress reports on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

__all__ = ["Progress", "reporter"]

Progress = Callable[[str, int, int | None], None]  # stage, points done, points in all

_SECONDS_BETWEEN_LINES = 5.0


def reporter(progress: bool | Progress) -> Progress:
    if callable(progress):
        return progress
    printed_at = time.monotonic()

    def report(stage: str, done: int, total: int | None) -> None:
        nonlocal printed_at
        if progress and (done == total or time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES):
            printed_at = time.monotonic()
            share = f" of {total:,} ({done / total:.0%})" if total else ""
            print(f"{stage}: {done:,}{share} points", file=sys.stderr, flush=True)

    return report
