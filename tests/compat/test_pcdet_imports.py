"""A checkout of OpenPCDet that was never built imports, and nothing pretends to be one."""

import importlib
import sys

import pytest

from sparseengine import compat
from sparseengine.compat._startup.sitecustomize import ALIASES


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The stand-ins are installed before the package exists, as when a script sets sys.path."""
    compat.install("pcdet")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.partition(".")[0] == "pcdet"]:
        del sys.modules[name]


def write(folder, files):
    for name, text in ({"pcdet/__init__.py": "from .version import __version__"} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    importlib.invalidate_caches()


@pytest.mark.parametrize("name", [name for name in ALIASES["pcdet"] if name != "pcdet.version"])
def test_the_packages_own_files_get_the_stand_ins(checkout, name):
    package, _, module = name.rpartition(".")
    write(checkout, {f"{package.replace('.', '/')}/user.py": f"from . import {module} as it"})
    found = importlib.import_module(f"{package}.user").it
    assert found.__name__.startswith("sparseengine.compat.pcdet.")
    assert all(callable(getattr(found, function)) for function in found.__all__)


@pytest.mark.parametrize("module", ["ioubev_nms_cuda", "roi_ext", "iou3d_nms_cuda"])
def test_what_a_fork_adds_imports_and_raises_when_called(checkout, module):
    write(checkout, {"pcdet/ops/iou3d_nms/user.py": f"from .{module} import soft_nms"})
    user = importlib.import_module("pcdet.ops.iou3d_nms.user")
    with pytest.raises(NotImplementedError, match=f"no stand-in for {module}.soft_nms"):
        user.soft_nms(1)
    with pytest.raises(ModuleNotFoundError, match="misspelt"):
        importlib.import_module("pcdet.ops.iou3d_nms.misspelt")


def test_a_module_that_a_fork_has_built_is_used(checkout):
    write(checkout, {"pcdet/ops/own_cuda.py": "answer = 3"})
    assert importlib.import_module("pcdet.ops.own_cuda").answer == 3


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({}, "0.6.0"),
        ({"setup.py": "version = '0.5.2+' + commit()"}, "0.5.2"),
        ({"setup.py": "version = '0.5.2'", "pcdet/version.py": "__version__ = '7+a'"}, "7+a"),
    ],
)
def test_the_version_is_the_checkouts_own(checkout, files, want):
    write(checkout, files)
    assert importlib.import_module("pcdet").__version__ == want


def test_the_first_release_is_refused(checkout):
    write(checkout, {"setup.py": "version = '0.1.0'"})
    with pytest.raises(ImportError, match="columns of a box"):
        importlib.import_module("pcdet")


@pytest.mark.parametrize("statement", ["import pcdet.version", "from pcdet.ops.iou3d_nms import a"])
def test_without_the_package(checkout, statement):
    with pytest.raises(ModuleNotFoundError, match="No module named 'pcdet'"):
        exec(statement, {})
    assert not hasattr(sys.modules["pcdet.version"], "__version__")
