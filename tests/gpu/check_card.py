"""`make gpu-check`: builds, tests and times the GPU back end, offline and within eight minutes."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LOGS = Path("build/gpu-check")
DEADLINE = time.monotonic() + 470
BENCHMARK_SECONDS = 130  # Kept free, so that slow tests cannot crowd the figures out.
REPORT_SECONDS = 15  # Of those, what an interrupted pytest may take to list its failures.
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short"]


def stage(name, command, reserve=0, **environment):
    """Runs a command into its log. Returns its row of the table, and the log."""
    log, start = LOGS / f"{name}.log", time.monotonic()
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
                start_new_session=True,
            )
        except OSError as error:
            return (name, "FAILED", 0, str(error)), ""
        try:
            result = "FAILED" if process.wait(max(DEADLINE - reserve - start, 1)) else "passed"
        except subprocess.TimeoutExpired:
            result = "TOO SLOW"
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(reserve, REPORT_SECONDS))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    text = log.read_text(errors="replace").strip()
    if result != "passed":
        print(f"--- the end of {log}", *text.splitlines()[-25:], sep="\n")
    return (name, result, round(time.monotonic() - start), text.rpartition("\n")[2][:70]), text


def stages(benchmark_arguments):
    see_card = "import torch; print(torch.cuda.get_device_name(0), 'torch', torch.__version__)"
    yield stage("card", [sys.executable, "-c", see_card]), True
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    yield stage("build", build, SPARSEENGINE_CUDA="1", TORCH_CUDA_ARCH_LIST=""), True

    suite = [*PYTEST, "tests", "--device=cuda", "--device=cuda-stream"]
    if importlib.util.find_spec("xdist"):
        # The tests that compile most stand together, and would otherwise fall to one worker.
        suite += [f"-n={min(max((os.cpu_count() or 1) - 4, 1), 12)}", "--dist=worksteal"]
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", *PYTEST]
    sanitizer += ["--device=cuda", "tests/gpu/test_card.py", "-k=short_case"]
    with ThreadPoolExecutor() as pool:
        running = [
            pool.submit(stage, "suite", suite, BENCHMARK_SECONDS, OMP_NUM_THREADS="2"),
            # With torch's allocator, an access beyond a tensor would still be inside a valid block.
            pool.submit(
                stage, "sanitizer", sanitizer, BENCHMARK_SECONDS, PYTORCH_NO_CUDA_MEMORY_CACHING="1"
            ),
        ]
    yield from ((job.result(), False) for job in running)
    yield stage("benchmark", [sys.executable, "-m", "benchmarks.gpu", *benchmark_arguments]), False


def main():
    # A background job starts with SIGINT ignored, and its stages would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    LOGS.mkdir(parents=True, exist_ok=True)
    rows, figures = [], []
    for (row, text), needed_by_the_rest in stages(sys.argv[1:]):
        if row[0] == "benchmark":
            figures = [line for line in text.splitlines() if line.startswith("|")]
            row = (*row[:3], "below")
        rows.append(row)
        if needed_by_the_rest and row[1] != "passed":
            break
    print()
    for name, result, seconds, note in rows:
        print(f"{name:<11}{result:<10}{seconds:>4} s  {note}")
    print("", *figures, sep="\n")
    return any(row[1] != "passed" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
