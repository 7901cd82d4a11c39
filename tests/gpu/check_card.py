"""Builds, tests and times the GPU back end, offline. Results are on disk as soon as they exist."""

import argparse
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.gpu.report import ROOT
from benchmarks.gpu.session import TIMING_STAGES, Session, parser_for
from benchmarks.gpu.stages import Stage, run_command

STAGES = {
    "build": ("build",),
    "tests": ("tests",),
    "sanitizer": ("memcheck", "racecheck"),
    **TIMING_STAGES,
}
PYTEST = [sys.executable, str(ROOT / "tests/gpu/serve_tests.py")]
SANITIZED = "tests/gpu/test_sanitized.py"
# The kernels in csrc whose threads share memory.
BLOCK_KERNELS = "for_each_block_kernel", "argsort_window"
COMPLAINT = r"^========= +(Invalid|Error|Race|Warning: Race|Barrier|Misaligned|Out.of)"


def build(session: Session, source: Path = ROOT) -> bool:
    """In place. If only the CUDA module fails, the rest is still checked, and a test says why."""
    # setuptools before 77, which torch often brings, refuses pyproject.toml. Compiling needs none
    # of that file, so it is done in a folder that lacks it.
    folder = source / "build/without-metadata"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("setup.py", "build_cuda.py", "build_zig.py", "csrc", "sparseengine"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(source / name)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    variables = {"SPARSEENGINE_CUDA": "", "TORCH_CUDA_ARCH_LIST": ""}
    output = run_command(
        session.report, "build", command, session.deadline, env=variables, cwd=folder
    )
    if output is not None:
        note = (source / "sparseengine/_cuda_build.txt").read_text(encoding="utf-8")
        session.report.data["machine"]["cuda_module"] = note.partition(":")[0]
    return output is not None


def sanitizer(tool: str, *options: str) -> list[str]:
    program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    common = ["--error-exitcode=1", "--print-limit=20", "--show-backtrace=device"]
    # A worker may find that the others have left it no task.
    return [program, f"--tool={tool}", "--require-cuda-init=no", *common, *options]


def checks(session: Session) -> list[Stage]:
    suite = [*PYTEST, "tests", "--device=cuda", "--device=cuda-stream"]
    cases = [*PYTEST, SANITIZED, "--device=cuda"]
    memcheck = [*sanitizer("memcheck", "--report-api-errors=no", "--padding=32"), *cases]
    filters = [f"--kernel-name=kns={name}" for name in BLOCK_KERNELS]
    racecheck = [*sanitizer("racecheck", *filters), *cases]
    if session.options.rehearse:
        suite = [*PYTEST, SANITIZED, "--device=shuffled"]
    threads = {"OMP_NUM_THREADS": "2"}
    # With torch's allocator, an access beyond a tensor would still be inside a valid block.
    uncached = {**threads, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return [
        Stage("tests", suite, "tests", session.workers(0.6), threads, 120),
        Stage("memcheck", memcheck, "sanitizer", session.workers(0.13), uncached, 120, COMPLAINT),
        Stage("racecheck", racecheck, "sanitizer", 1, threads, 120, COMPLAINT),
    ]


def options() -> argparse.Namespace:
    chosen = parser_for(__doc__, list(STAGES)).parse_args()
    if chosen.rehearse:  # It uses the module that is built, and a sanitizer needs a card.
        chosen.stages = [word for word in chosen.stages if word not in ("build", "sanitizer")]
    return chosen


def main() -> int:
    session = Session(options(), STAGES)
    if session.find_card() and ("build" not in session.names or build(session)):
        session.run(checks(session))
    return session.finish()


if __name__ == "__main__":
    sys.exit(main())
