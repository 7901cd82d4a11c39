"""How benchmarks time work and print it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence


def best_seconds(run: Callable[[], object], budget: float = 0.5, warm_up: bool = True) -> float:
    """The best of as many runs as fit in the budget, and at least one."""
    if warm_up:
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


def print_comparison(
    name: str,
    runs: Sequence[Callable[[], object]],
    widths: Sequence[int],
    budget: float,
    rounds: int = 1,
) -> None:
    """A row with the best milliseconds of two runs, and the second over the first."""
    # In turn, so that noise falls on both alike.
    times = [[best_seconds(run, budget) for run in runs] for _ in range(rounds)]
    ours, theirs = map(min, zip(*times, strict=True))
    print_row([name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.1f}"], widths)


def print_header(names: Sequence[str], first_width: int) -> list[int]:
    widths = [first_width, *(max(len(name), 8) for name in names[1:])]
    print_row(names, widths)
    print_row(["-" * width for width in widths], widths)
    return widths
