"""Builds this Python version's wheels for every platform, on Linux x86-64, and audits them."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TOOLCHAINS = ROOT / "build" / "toolchains"
VERSION = "{}.{}".format(*sys.version_info)
ABI = VERSION.replace(".", "")
GLIBC = 28
# LLVM's otool never takes a name for "archive(member)", and lacks the option that forbids that.
WITHOUT_DASH_M = """#!/bin/sh
for given; do shift; [ "$given" = -m ] || set -- "$@" "$given"; done
exec {program} "$@"
"""


class Platform(NamedTuple):
    tag: str
    conda: str
    zig: str | None  # None for the one that GCC builds.
    suffix: str  # Of a native module.


# glibc 2.28 and macOS 11 are what torch's own wheels need.
PLATFORMS = {
    "linux": Platform("linux_x86_64", "linux-64", None, f".cpython-{ABI}-x86_64-linux-gnu.so"),
    "arm": Platform(
        "linux_aarch64",
        "linux-aarch64",
        "aarch64-linux-gnu.2.28",
        f".cpython-{ABI}-aarch64-linux-gnu.so",
    ),
    "windows": Platform("win_amd64", "win-64", "x86_64-windows-gnu", f".cp{ABI}-win_amd64.pyd"),
    "macos": Platform(
        "macosx_11_0_arm64", "osx-arm64", "aarch64-macos.11.0", f".cpython-{ABI}-darwin.so"
    ),
}


def run(*command: str | Path, cwd: Path = ROOT, **variables: str) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For patchelf.
    subprocess.run(command, cwd=cwd, env=os.environ | {"PATH": path} | variables, check=True)


def conda_prefix(name: str, platform: str, *packages: str) -> Path:
    prefix = TOOLCHAINS / name
    if not (prefix / ".complete").exists():
        options = "--yes", "--quiet", "--channel", "conda-forge", "--platform", platform
        run("micromamba", "create", *options, "--prefix", prefix, *packages)
        (prefix / ".complete").touch()
    return prefix


def build_variables(platform: Platform) -> dict[str, str]:
    if platform.zig:
        python = conda_prefix(f"{platform.conda}-{VERSION}", platform.conda, f"python={VERSION}")
        return {
            "SPARSEENGINE_TARGET": platform.zig,
            "SPARSEENGINE_TARGET_PYTHON": str(python),
            "SPARSEENGINE_CUDA": "",
            "SETUPTOOLS_EXT_SUFFIX": platform.suffix,
        }
    # The kernels are tuned on GCC, and nvcc needs it. This one links against an old glibc.
    prefix = conda_prefix("gcc", platform.conda, "gxx_linux-64=12", "sysroot_linux-64=2.28")
    compiler = str(prefix / "bin" / "x86_64-conda-linux-gnu-g++")
    flags = "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
    return dict.fromkeys(["CC", "CXX", "CUDAHOSTCXX"], compiler) | {
        "LDSHARED": f"{compiler} -shared",
        "LDCXXSHARED": f"{compiler} -shared",
        "LDFLAGS": flags,
        "NVCC_APPEND_FLAGS": "-Xcompiler=-static-libstdc++,-static-libgcc",
        "SPARSEENGINE_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": "all",
    }


def audit(wheel: Path, platform: Platform, out: Path) -> None:
    """Fails unless the wheel needs only what its system has, and then puts it into `out`."""
    if platform.conda.startswith("linux"):
        # For another processor, auditwheel can only choose the policy itself.
        run("auditwheel", "repair", "--plat", "auto", "--wheel-dir", wheel.parent / "tagged", wheel)
        [tagged] = wheel.parent.glob("tagged/*.whl")
        if min(map(int, re.findall(r"manylinux_2_(\d+)", tagged.name))) > GLIBC:
            sys.exit(f"{tagged.name} needs a glibc newer than 2.{GLIBC}")
        shutil.copy(tagged, out)
        return
    if platform.conda == "win-64":
        run("delvewheel", "repair", "--wheel-dir", out, wheel)
        return
    tools = wheel.parent / "tools"  # delocate calls Apple's programs, which LLVM has too.
    tools.mkdir()
    for name in "otool", "lipo":
        found = sorted(Path("/usr/bin").glob(f"llvm-{name}*"))
        if not found:
            sys.exit(f"auditing the macOS wheel needs llvm-{name}; install Debian's llvm")
        (tools / name).write_text(WITHOUT_DASH_M.format(program=found[-1]))
        (tools / name).chmod(0o755)
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    options = "--require-archs", "arm64", "--require-target-macos-version", "11.0"
    run(Path(sys.executable).with_name("delocate-wheel"), *options, "-w", out, wheel, PATH=path)


def build_wheel(sdist: Path, platform: Platform, out: Path) -> None:
    # Always in one place, and with the last build's objects, so that Zig and nvcc can reuse them.
    source = ROOT / "build" / "wheels" / platform.tag / sdist.name.removesuffix(".tar.gz")
    for path in [*source.glob("*"), *source.glob("build/*")]:
        if path.is_dir() and path.name != "build" and not path.name.startswith("temp."):
            shutil.rmtree(path)
    shutil.unpack_archive(sdist, source.parent)
    tag = f"--config-setting=--build-option=--plat-name={platform.tag}"
    command = sys.executable, "-m", "build", "--quiet", "--wheel", "--no-isolation", tag
    run(*command, cwd=source, **build_variables(platform))
    [wheel] = source.glob("dist/*.whl")
    audit(wheel, platform, out)


def compile_only(platform: Platform) -> None:
    """Unoptimized and without a link, for which Zig would first build its C++ library."""
    folder = ROOT / "build" / "wheels" / f"{platform.tag}-objects"
    command = sys.executable, "setup.py", "--quiet", "compile_only", "--build-temp", folder
    run(*command, cwd=ROOT, **build_variables(platform))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    parser.add_argument(
        "--compile-only", action="store_true", help="only see that the sources compile for them"
    )
    options = parser.parse_args()
    if options.compile_only:
        for name in options.platforms:
            compile_only(PLATFORMS[name])
        return
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", "build", "--quiet", "--sdist", "--no-isolation", "-o", folder)
        [sdist] = Path(folder).iterdir()
        for name in options.platforms:
            print(f"== {name}", flush=True)
            build_wheel(sdist, PLATFORMS[name], options.out.resolve())


if __name__ == "__main__":
    main()
