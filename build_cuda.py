"""Compiles `sparseengine._C_cuda` for setup.py: every source outside a `cpu` folder, by nvcc."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OLDEST = 75
FLAGS = [
    "-std=c++17",
    "--extended-lambda",
    "--expt-relaxed-constexpr",
    "--fmad=false",  # As on the host, so that geometry rounds the same way on both.
    "-Werror=cross-execution-space-call",
    "-Xfatbin=-compress-all",
    "-Xcompiler=-fPIC,-O1,-fvisibility=hidden,-ffp-contract=off",
]
# The names that TORCH_CUDA_ARCH_LIST may hold in place of numbers.
FAMILIES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}


class CudaBuildError(Exception):
    pass


def run(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CudaBuildError(f"{command[0]} cannot be run: {error}") from error
    if done.returncode:
        output = (done.stdout + done.stderr).strip()
        raise CudaBuildError(f"{Path(command[0]).name} failed: {output[:4000]}")
    return done.stdout


def find_nvcc() -> str:
    if named := os.environ.get("CUDACXX"):
        return named
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    for name in [
        *(f"{home}/bin/nvcc" for home in homes if home),
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]:
        if found := shutil.which(name):
            return found
    raise CudaBuildError("nvcc was not found; put it on PATH or set CUDA_HOME")


def visible_cards() -> list[int]:
    try:
        listed = run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except CudaBuildError:
        return []
    return [int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", listed, re.M)]


def listed_targets(listed: str) -> list[str]:
    """The -gencode values for a TORCH_CUDA_ARCH_LIST, less the cards that are too old."""
    for family, numbers in FAMILIES.items():
        listed = listed.replace(family, numbers)
    targets = []
    for entry in listed.replace(";", " ").split():
        if not (parts := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
            raise CudaBuildError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write 8.6 or 9.0+PTX")
        number = int(parts[1] + parts[2])
        if number >= OLDEST:
            name = f"{number}{parts[3]}"
            ptx = f",compute_{name}" if parts[4] else ""
            targets.append(f"arch=compute_{name},code=[sm_{name}{ptx}]")
    if not targets:
        raise CudaBuildError(f"{listed.strip()} is older than 7.5, the oldest supported card")
    return list(dict.fromkeys(targets))


def choose_targets(listed: str, cards: list[int], known: list[int]) -> list[str]:
    """For the list if there is one, else the visible cards, else all that this nvcc knows.

    The list "all" asks for the last, whatever cards are visible.
    """
    if listed.strip() not in ("", "native", "all"):
        return listed_targets(listed)
    if cards and listed.strip() != "all":
        # A card that is newer than nvcc runs the PTX of an earlier one.
        nearest = {max((n for n in known if n <= card), default=card) for card in cards}
        return listed_targets(" ".join(f"{n // 10}.{n % 10}+PTX" for n in sorted(nearest)))
    # Machine code runs on later cards of the same major version, except on Jetsons. Nothing here
    # needs a newer instruction set, so one pass of the slow front end feeds them all.
    usable = sorted(n for n in known if n >= OLDEST)
    if platform.machine() != "aarch64":
        usable = [n for n in usable if n == OLDEST or n % 10 == 0]
    codes = "".join(f"sm_{n}," for n in usable)
    return [f"arch=compute_{OLDEST},code=[{codes}compute_{OLDEST}]"]


def write_if_changed(path: Path, text: str) -> Path:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def build(target: Path, temp: Path, include_dirs: list[str], jobs: int, force: bool) -> str:
    """Returns what was built, in words."""
    nvcc = find_nvcc()
    release = re.search(r"release (\d+)\.(\d+)", run(nvcc, "--version"))
    if not release or int(release[1]) < 12:
        raise CudaBuildError(f"{nvcc} is not from CUDA 12 or later")
    known = [int(n) for n in re.findall(r"sm_(\d+)\b", run(nvcc, "--list-gpu-code"))]
    targets = choose_targets(os.environ.get("TORCH_CUDA_ARCH_LIST", ""), visible_cards(), known)
    architectures = [f"-gencode={value}" for value in targets]
    compiler = [f"-ccbin={os.environ['CUDAHOSTCXX']}"] if os.environ.get("CUDAHOSTCXX") else []
    includes = [f"-I{path}" for path in (*include_dirs, sysconfig.get_path("include"))]
    command = [nvcc, *compiler, *FLAGS, *architectures, *includes]
    folder = temp / f"cuda-{hashlib.sha256(repr((command, release[0])).encode()).hexdigest()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)

    host_only = {"cpu", "onnx"}
    files = [path for path in sorted(Path("csrc").rglob("*.*")) if not host_only & {*path.parts}]
    headers = [path for path in files if path.suffix in (".h", ".cuh")]
    sources = [path for path in files if path.suffix in (".cpp", ".cu")]
    # pybind11 costs nvcc more than any kernel does, so all that includes it is one unit.
    bindings = [path for path in sources if path.parent.name == "bindings"]
    lines = "".join(f'#include "{path.relative_to("csrc")}"\n' for path in bindings)
    units = {write_if_changed(folder / "all_bindings.cu", lines): bindings}
    units.update({path: [] for path in sources if path not in bindings})

    def compile_one(source: Path) -> Path:
        built = folder / f"{'_'.join(source.parts[-2:])}.o"
        changed = max(path.stat().st_mtime for path in (source, *units[source], *headers))
        if force or not built.exists() or built.stat().st_mtime <= changed:
            run(*command, "-x", "cu", "-c", source, "-o", built)
        return built

    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(compile_one, units))
    # With one exported symbol, neither torch's CUDA runtime nor the CPU module can clash with it.
    exports = write_if_changed(folder / "exports", "{ global: PyInit__C_cuda; local: *; };\n")
    link = ["-shared", "-cudart=static", f"-Xlinker=--version-script={exports}", "-ldl"]
    libraries = f"-L{Path(shutil.which(nvcc) or nvcc).resolve().parent.parent / 'lib'}"
    target.parent.mkdir(parents=True, exist_ok=True)
    run(nvcc, *compiler, *architectures, *objects, *link, libraries, "-o", target)
    codes = ",".join(value.partition("code=")[2].strip("[]") for value in targets)
    return f"built by nvcc {release[1]}.{release[2]} for {codes.replace(',', ', ')}"
