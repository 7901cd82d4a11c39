"""Redirecting imports, in this process and in an untouched script and its workers."""

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from compat.samples import ME, spconv
from sparseengine import compat
from sparseengine.compat._startup.sitecustomize import ALIASES

ORIGINALS = ("Minkowski", "spconv", "torchsparse", "torch_scatter", "flash_attn", "cumm", "pcdet")


@pytest.fixture
def clean_imports():
    def remove():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith(ORIGINALS)}

    before = remove()
    yield
    remove()
    sys.modules.update(before)


def python(folder, *arguments, extra_path=()):
    path = os.pathsep.join([str(Path(compat.__file__).parents[2]), *map(str, extra_path)])
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.parametrize(
    ("statement", "want"),
    [
        ("import MinkowskiEngine as it", ME),
        ("from MinkowskiEngine.utils import sparse_collate as it", ME.utils.sparse_collate),
        ("import MinkowskiEngine.MinkowskiOps as me; it = me.SparseTensor", ME.SparseTensor),
        ("import MinkowskiEngine.MinkowskiFunctional as it", ME.MinkowskiFunctional),
        ("import MinkowskiEngine.MinkowskiNonlinearity as n; it = n.MinkowskiELU", ME.MinkowskiELU),
        (
            "from MinkowskiEngine.MinkowskiPooling import MinkowskiAvgPooling as it",
            ME.MinkowskiAvgPooling,
        ),
        (
            "from MinkowskiEngine.MinkowskiKernelGenerator import KernelGenerator as it",
            ME.KernelGenerator,
        ),
        ("import MinkowskiEngine.modules.resnet_block as it", ME.modules.resnet_block),
        ("import MinkowskiEngine.modules.senet_block as it", ME.modules.senet_block),
        ("from MinkowskiOps import to_sparse as it", ME.to_sparse),
        ("import MinkowskiEngineBackend._C as c; it = c.RegionType", ME.RegionType),
        ("import spconv.pytorch as it", spconv),
        ("from spconv.__version__ import __version__ as it", compat.spconv.__version__),
        ("from spconv.pytorch.utils import PointToVoxel as it", spconv.utils.PointToVoxel),
        ("from spconv.pytorch.conv import SubMConv3d as it", spconv.SubMConv3d),
        ("from spconv.core import ConvAlgo as it", spconv.ConvAlgo),
        ("from spconv.modules import SparseModule as it", spconv.SparseModule),
        ("from spconv.utils import VoxelGeneratorV2 as it", compat.spconv.utils.VoxelGeneratorV2),
    ],
)
def test_import_paths(clean_imports, statement, want):
    compat.install()
    compat.install()
    exec(statement, names := {})
    assert names["it"] is want


@pytest.mark.slow
def test_bare_utils_is_only_for_programs_that_use_minkowski(tmp_path):
    (tmp_path / "other.py").write_text("import spconv, utils")
    (tmp_path / "own.py").write_text("import MinkowskiEngine, utils.gradcheck")
    other, own = (
        python(tmp_path, "-m", "sparseengine.compat", f"{n}.py") for n in ("other", "own")
    )
    assert "No module named 'utils'" in other.stderr and own.returncode == 0, own.stderr


def test_one_library_alone(clean_imports):
    compat.install("minkowski")
    assert importlib.import_module("MinkowskiEngine") is ME and "spconv" not in sys.modules
    with pytest.raises(ValueError, match="kaolin"):
        compat.install("kaolin")


def imported():
    return {name for name in ORIGINALS[1:] if any(m.split(".")[0] == name for m in sys.modules)}


@pytest.mark.parametrize(
    ("names", "want"),
    [
        ([], {"spconv"}),
        (["all"], set(ORIGINALS[1:])),
        (["minkowski", "torch-scatter, flash_attn"], {"torch_scatter", "flash_attn"}),
        (["spconv", "cumm.tensorview", "OpenPCDet"], {"spconv", "cumm", "pcdet"}),
    ],
)
def test_only_the_named_libraries_are_replaced(clean_imports, names, want):
    compat.install(*names)
    assert imported() == want


def test_an_engine_that_was_not_named_is_provided_unless_it_is_installed(
    clean_imports, tmp_path, monkeypatch
):
    (tmp_path / "spconv.py").write_text("IS_ORIGINAL = True")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *(p for p in sys.path if "site-" not in p)])
    compat.install("flash_attn")
    assert importlib.import_module("MinkowskiEngine") is ME
    assert importlib.import_module("spconv").IS_ORIGINAL


@pytest.mark.parametrize(
    ("names", "version"),
    [
        (["torchsparse"], "2.1"),
        (["all"], "2.1"),
        (["torchsparse==1.4", "all"], "1.4"),
        (["all,torchsparse==1.4"], "1.4"),
    ],
)
def test_the_version_of_torchsparse(clean_imports, names, version):
    compat.install(*names)
    assert importlib.import_module("torchsparse").__version__.startswith(version)


@pytest.mark.parametrize(("build", "other", "cell"), [(".post", "", 5), ("", ".post", 0)])
def test_the_build_of_torchsparse_1_4_holds(clean_imports, monkeypatch, build, other, cell):
    monkeypatch.setattr("sparseengine.compat.torchsparse14._build.is_later", not build)
    compat.install("all", f"torchsparse==1.4{build}")
    compat.install(f"torchsparse==1.4{build}")
    with pytest.raises(RuntimeError, match="but the other build"):
        compat.install(f"torchsparse==1.4{other}")
    quantize = importlib.import_module("torchsparse.utils.quantize").sparse_quantize
    assert quantize([[5, 0, 0]])[0, 0] == cell


@pytest.mark.parametrize("library", [library for library in ALIASES if library != "pcdet"])
def test_every_module_is_an_attribute_of_its_parent(clean_imports, monkeypatch, library):
    monkeypatch.setattr("sparseengine.compat.torchsparse14._build.is_later", False)  # Restores it.
    compat.install(library)
    for name in ALIASES[library]:
        exec(f"import {name} as it, {name}; {name}", {})
    assert ALIASES[library].keys() <= sys.modules.keys()


def test_an_imported_original_is_reported(clean_imports):
    original = sys.modules["spconv"] = types.ModuleType("spconv")
    with pytest.raises(RuntimeError, match="spconv is already imported"):
        compat.install()
    assert sys.modules["spconv"] is original and "MinkowskiEngine" not in sys.modules


@pytest.mark.slow
def test_models_load_without_install(tmp_path):
    sites, features = torch.IntTensor([[0, 0], [0, 1]]), torch.randn(2, 16)
    pairs = [
        (ME.modules.senet_block.SEBasicBlock(16, 16, D=1), ME.SparseTensor(features, sites)),
        (
            spconv.SparseSequential(spconv.SparseConv1d(16, 2, 3, 2, 1), torch.nn.ReLU()),
            spconv.SparseConvTensor(features, sites, [4], 1),
        ),
    ]
    torch.save([(net, x, net(x).features.detach()) for net, x in pairs], tmp_path / "models.pt")
    program = f"""
import sys, torch
for net, x, want in torch.load("models.pt", weights_only=False):
    assert torch.equal(net(x).features, want)
print([name for name in sys.modules if name.startswith({ORIGINALS})])
"""
    done = python(tmp_path, "-c", program)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


SCRIPT = """
import multiprocessing, sys
import torch
import MinkowskiEngine as ME
from spconv.pytorch.utils import PointToVoxel
import neighbour

def work(net, x, voxelizer):
    return net(x).F.tolist(), voxelizer(x.F)[1].tolist(), sys.customized

if __name__ == "__main__":
    x = ME.SparseTensor(torch.rand(2, 3), torch.IntTensor([[0, 0], [0, 1]]))
    voxelizer = PointToVoxel([.5] * 3, [0] * 3 + [1] * 3, 3, 9, 2)
    job = ME.MinkowskiConvolution(3, 2, 3, dimension=1), x, voxelizer
    want = work(*job)
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(work, job).get(90) == want
    print(sys.argv[1:], neighbour.NAME)
    sys.exit(7)
"""


@pytest.mark.slow
def test_an_untouched_script_and_its_workers(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(SCRIPT)
    (tmp_path / "project" / "neighbour.py").write_text("NAME = 'found'")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    command = "-m", "sparseengine.compat", "project/train.py", "--help", "a b"
    done = python(tmp_path, *command, extra_path=[tmp_path])
    assert (done.returncode, done.stdout) == (7, "['--help', 'a b'] found\n"), done.stderr


ON_A_GPU = """
import multiprocessing, subprocess, sys
import torch, torch_scatter, torchsparse

def work():
    ones = torch.ones(3, device="cuda")
    total = torch_scatter.scatter_sum(ones, torch.cuda.LongTensor([0, 1, 1]))
    return total.tolist(), torchsparse.__version__[:3]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(work).get(90) == work()
    for program in (
        "import sys; assert 'torch' not in sys.modules",
        "import sparseengine, torch; torch.ones(1).cuda()",
        "import flash_attn.flash_attn_interface, torch; torch.ones(1).cuda()",
    ):
        subprocess.run([sys.executable, "-c", program], check=True)
    print(work(), sys.argv[1:])
"""


@pytest.mark.slow
def test_the_options_reach_workers_and_are_announced_once(tmp_path):
    (tmp_path / "train.py").write_text(ON_A_GPU)
    options = "--with", "all", "--with=torchsparse==1.4", "--cpu"
    done = python(tmp_path, "-m", "sparseengine.compat", *options, "train.py", "--with", "--", "-m")
    assert done.stdout == "([1.0, 2.0], '1.4') ['--with', '--', '-m']\n", done.stderr
    assert done.stderr.count("run on the CPU") == 1


@pytest.mark.slow
def test_cuda_requests_run_on_the_cpu(tmp_path):
    checks = Path(__file__).with_name("cuda_requests.py")
    command = "--cpu", "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", str(checks)
    done = python(tmp_path, "-m", "sparseengine.compat", *command)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_nothing_else_changes_unless_asked(tmp_path):
    (tmp_path / "torch_scatter.py").write_text("import torch; print(type(torch.zeros).__name__)")
    (tmp_path / "train.py").write_text("import torch_scatter")
    done = python(tmp_path, "-m", "sparseengine.compat", "train.py")
    assert (done.stdout, done.stderr) == ("builtin_function_or_method\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["-m"], "usage"),
        (["absent.py"], "no script"),
        (["--gpu", __file__], "--gpu"),
        (["--with"], "requires argument"),
        (["--with", __file__], "no stand-in for .*test_install.py"),
        (["--with", "torchsparse==2.0", __file__], "choose from .*torchsparse==1.4,"),
        (["--with", "torchsparse,torchsparse==1.4", __file__], "exclude each other"),
    ],
)
def test_usage_errors(arguments, message):
    with pytest.raises(SystemExit, match=message):
        importlib.import_module("sparseengine.compat.__main__")._main(arguments)
