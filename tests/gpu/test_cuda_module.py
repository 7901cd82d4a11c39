"""What can be asked of the CUDA module and its build without a card."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import build_cuda
from sparseengine._backends import native

ROOT = Path(__file__).parents[2]
KNOWN = [70, 75, 80, 86, 87, 89, 90, 100, 103, 120, 121]


@pytest.fixture
def module():
    found = pytest.importorskip("sparseengine._C_cuda")
    found.connect(native.allocate, native.streams.current)
    return found


def test_it_has_the_kernels_of_the_cpu_module(module):
    for name in ("Key", "KernelMap", "Manager", "detection"):
        host_only = {"soft_nms"} if name == "detection" else set()
        assert set(dir(getattr(module, name))) == set(dir(getattr(native.host, name))) - host_only
        assert getattr(module, name) is not getattr(native.host, name)
    assert all(hasattr(module, name) for name in ("gather_sum", "group_pairs", "moments"))


def test_it_exports_one_symbol_and_needs_no_cuda_library(module):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", module.__file__], text=True)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__C_cuda"]
    libraries = subprocess.check_output(["ldd", module.__file__], text=True)
    assert not re.search("libcuda|libtorch|libc10", libraries)


def test_host_tensors_are_refused(module):
    rows = torch.zeros(1, 2, dtype=torch.int32)
    with pytest.raises(ValueError, match="a tensor is on cpu"):
        module.Manager().insert(rows, [1], None, False, None)
    with pytest.raises(ValueError, match="no tensor on a CUDA device"):
        module.group_pairs(None, 1)


def test_a_missing_card_is_an_error_that_names_the_cause(module):
    with pytest.raises(RuntimeError, match=r"CUDA failed while selecting the device: .*cudaError"):
        module.probe(99)
    assert re.search(r"built by nvcc .* cannot run here: CUDA failed", native.load_cuda(99))


@pytest.mark.parametrize(
    ("listed", "cards", "expected"),
    [
        ("", [], ["75,code=[sm_75,sm_80,sm_90,sm_100,sm_120,compute_75]"]),
        ("", [86, 86], ["86,code=[sm_86,compute_86]"]),
        ("native", [130], ["121,code=[sm_121,compute_121]"]),
        ("7.0;8.0 9.0a+PTX", [86], ["80,code=[sm_80]", "90a,code=[sm_90a,compute_90a]"]),
        ("Ada;12.0", [], ["89,code=[sm_89,compute_89]", "120,code=[sm_120]"]),
    ],
)
def test_architectures(listed, cards, expected, monkeypatch):
    monkeypatch.setattr(build_cuda.platform, "machine", lambda: "x86_64")
    assert build_cuda.choose_targets(listed, cards, KNOWN) == [
        f"arch=compute_{t}" for t in expected
    ]


@pytest.mark.parametrize(
    ("listed", "cards", "cause"), [("sm_90", [], "has 'sm_90'"), ("", [61], "older than 7.5")]
)
def test_unusable_architectures(listed, cards, cause):
    with pytest.raises(build_cuda.CudaBuildError, match=cause):
        build_cuda.choose_targets(listed, cards, KNOWN)


@pytest.mark.parametrize(
    ("wanted", "said"),
    [("", "not built: false failed"), ("0", "not built: SPARSEENGINE_CUDA=0"), ("1", None)],
)
def test_a_broken_nvcc_stops_the_build_only_if_cuda_is_required(tmp_path, wanted, said):
    pytest.importorskip("pybind11")
    done = subprocess.run(
        [sys.executable, "setup.py", "-q", "build_cuda", "-b", tmp_path, "-t", tmp_path],
        cwd=ROOT,
        env=os.environ | {"CUDACXX": "false", "SPARSEENGINE_CUDA": wanted},
        capture_output=True,
        text=True,
    )
    if said is None:
        assert done.returncode and "SPARSEENGINE_CUDA=1, but false failed" in done.stderr
    else:
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "sparseengine/_cuda_build.txt").read_text().startswith(said)


def test_a_wheel_serves_every_card_whichever_is_visible():
    assert build_cuda.choose_targets("all", [86], KNOWN) == build_cuda.choose_targets("", [], KNOWN)
