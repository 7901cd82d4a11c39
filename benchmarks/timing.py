"""How benchmarks time work and print it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence


def best_seconds(run: Callable[[], object], budget: float = 0.5) -> float:
    """After one warm-up, the best of as many runs as fit in the budget, and at least one."""
    run()
    times: list[float] = []
    while not times or sum(times) < budget:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def print_row(cells: Sequence[object], widths: Sequence[int]) -> None:
    """One row of a Markdown table."""
    print(
        "| " + " | ".join(f"{cell!s:<{n}}" for cell, n in zip(cells, widths, strict=True)) + " |",
        flush=True,
    )


def print_header(names: Sequence[str], first_width: int) -> list[int]:
    widths = [first_width, *(max(len(name), 8) for name in names[1:])]
    print_row(names, widths)
    print_row(["-" * width for width in widths], widths)
    return widths
