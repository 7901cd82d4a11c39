"""Builds the native module. It needs a C++17 compiler and never sees torch's headers."""

from __future__ import annotations

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]
# Only these files are compiled for a wider instruction set; one is chosen at run time.
X86_FLAGS = {
    "avx2.cpp": ["-mavx2", "-mfma"],
    "avx512.cpp": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"],
}


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("csrc").rglob(pattern))


def flags_for(source: str) -> list[str]:
    path = Path(source)
    if path.parent.name == "simd":
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return [*FLAGS, "-ffp-contract=fast", *(X86_FLAGS.get(path.name, []) if is_x86 else [])]
    # Without contraction, geometry rounds the same way on every processor.
    return [*FLAGS, "-ffp-contract=off", *(["-O1"] if path.parent.name == "bindings" else [])]


class ParallelBuild(build_ext):
    """Compiles one file per core, each with flags of its own."""

    def build_extension(self, ext: Extension) -> None:
        def compile_one(source: str) -> str:
            return self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=flags_for(source),
            )[0]

        jobs = int(os.environ.get("MAX_JOBS", 0)) or min(os.cpu_count() or 1, 16)
        with ThreadPoolExecutor(jobs) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=["-pthread"], target_lang="c++"
        )


setup(
    ext_modules=[
        Extension(
            "sparseengine._C",
            sources=files("*.cpp"),
            depends=files("*.h"),
            include_dirs=["csrc", pybind11.get_include()],
            language="c++",
        )
    ],
    cmdclass={"build_ext": ParallelBuild},
)
