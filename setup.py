"""Builds the native modules. They need a C++17 compiler and never see torch's headers."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

sys.path.insert(0, str(Path(__file__).parent))  # pip's build hooks leave this folder out.
import build_cuda
from build_zig import Zig

FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
# Only these files are compiled for a wider instruction set; one is chosen at run time.
X86_FLAGS = {
    "avx2.cpp": ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mtune=haswell"],
    "avx512.cpp": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mbmi"],
}
# For `make sanitize`. Python's own flags include -fwrapv, which would hide signed overflow.
SANITIZERS = ["-fsanitize=address,undefined"] if os.environ.get("SPARSEENGINE_SANITIZE") else []
if SANITIZERS:
    FLAGS += [
        *SANITIZERS,
        "-O1",
        "-g1",
        "-fno-wrapv",
        "-fstrict-overflow",
        "-fno-sanitize-recover=all",
    ]
if sys.platform == "darwin":
    # Python's own flags may name both processors, but some flags above suit only one.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
INCLUDE_DIRS = ["csrc", pybind11.get_include()]
JOBS = int(os.environ.get("MAX_JOBS") or 0) or min(os.cpu_count() or 1, 16)


def files(pattern: str) -> list[str]:
    """csrc/onnx is a library of its own, which CMake builds."""
    return sorted(str(path) for path in Path("csrc").rglob(pattern) if path.parts[1] != "onnx")


def flags_for(source: str, machine: str) -> list[str]:
    path = Path(source)
    if path.parent.name == "simd":
        is_x86 = machine.lower() in ("x86_64", "amd64")
        return [*FLAGS, "-ffp-contract=fast", *(X86_FLAGS.get(path.name, []) if is_x86 else [])]
    # Without contraction, geometry rounds the same way on every processor.
    return [*FLAGS, "-ffp-contract=off", *(["-O1"] if path.parent.name == "bindings" else [])]


class ParallelBuild(build_ext):
    """Compiles one file per core, each with flags of its own."""

    def run(self) -> None:
        wanted = os.environ.get("SPARSEENGINE_CUDA", "")
        if wanted not in ("", "0", "1"):
            raise OptionError(f"SPARSEENGINE_CUDA must be 0, 1 or unset, got {wanted!r}")
        super().run()
        module = Path(self.build_lib, self.get_ext_filename("sparseengine._C_cuda"))
        # What `python -m sparseengine` says about the module, or about its absence.
        note = module.with_name("_cuda_build.txt")
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(self.build_cuda_module(module, wanted), encoding="utf-8")
        for built in (module, note) if self.inplace else ():
            Path("sparseengine", built.name).unlink(missing_ok=True)
            if built.exists():
                shutil.copy(built, "sparseengine")

    def build_cuda_module(self, module: Path, wanted: str) -> str:
        module.unlink(missing_ok=True)  # One from older sources would not match the rest.
        if wanted == "0":
            return "not built: SPARSEENGINE_CUDA=0 was set"
        try:
            if sys.platform != "linux" or os.environ.get("SPARSEENGINE_TARGET"):
                raise build_cuda.CudaBuildError("it is compiled only on Linux, for that machine")
            return build_cuda.build(
                module, Path(self.build_temp), INCLUDE_DIRS, JOBS, bool(self.force)
            )
        except (build_cuda.CudaBuildError, OSError) as error:
            if wanted == "1":
                raise CompileError(f"SPARSEENGINE_CUDA=1, but {error}") from None
            module.unlink(missing_ok=True)
            self.warn(f"going on without the CUDA module: {error}")
            return f"not built: {error}"

    def build_extension(self, ext: Extension) -> None:
        zig = Zig.if_wanted()
        objects, module = self.compile_all(ext, zig), self.get_ext_fullpath(ext.name)
        if zig:
            zig.link(objects, Path(module), Path(self.build_temp))
        else:
            flags = ["-pthread", *SANITIZERS]
            self.compiler.link_shared_object(
                objects, module, extra_postargs=flags, target_lang="c++"
            )

    def compile_all(self, ext: Extension, zig: Zig | None, *last_flags: str) -> list[str]:
        def compile_one(source: str) -> str:
            flags = [*flags_for(source, zig.machine if zig else platform.machine()), *last_flags]
            if zig:
                return zig.compile(source, Path(self.build_temp), ext.include_dirs, flags)
            return self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=flags,
            )[0]

        with ThreadPoolExecutor(JOBS) as pool:
            return list(pool.map(compile_one, ext.sources))


class CompileOnly(ParallelBuild):
    """Finds compile errors quickly, and builds no module."""

    def run(self) -> None:
        build_ext.run(self)

    def build_extension(self, ext: Extension) -> None:
        self.compile_all(ext, Zig.if_wanted(), "-O0")


class CudaOnlyBuild(ParallelBuild):
    """Leaves the host module as it is."""

    def run(self) -> None:
        self.extensions: list[Extension] = []
        super().run()


setup(
    ext_modules=[
        Extension(
            "sparseengine._C",
            sources=files("*.cpp"),
            depends=files("*.h"),
            include_dirs=INCLUDE_DIRS,
            language="c++",
        )
    ],
    cmdclass={"build_ext": ParallelBuild, "build_cuda": CudaOnlyBuild, "compile_only": CompileOnly},
)
