import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from sparseengine import io

PUBLIC_FILES = Path(os.environ.get("SPARSEENGINE_TEST_FORMATS", "no such folder"))


@pytest.mark.parametrize("count", [0, 1, 3, 257])
def test_round_trip_keeps_points_and_attributes(save, survey, count):
    cloud = survey(count, seed=count)
    back = io.read_points(save(cloud))
    if back.las_header:  # whose colours have 16 bits
        cloud.attributes |= {c: cloud[c] * np.uint16(257) for c in ("red", "green", "blue")}
    assert back.xyz.dtype == np.float64
    np.testing.assert_allclose(back.xyz, cloud.xyz, rtol=0, atol=1e-8)
    for name, values in cloud.attributes.items():
        if count:
            np.testing.assert_array_equal(back[name], values)
        assert back[name].dtype.isnative and back[name].flags.writeable


def test_chunks_in_and_out(save, survey):
    cloud = survey(100)
    path = save(cloud[start : start + 30] for start in range(0, 100, 30))
    chunks = list(io.read_chunks(path, 45))
    assert [len(chunk) for chunk in chunks] == [45, 45, 10]
    np.testing.assert_array_equal(np.concatenate([c["offset"] for c in chunks]), cloud["offset"])


def test_names_cannot_break_a_header(save):
    cloud = io.PointCloud([[1, 2, 3]], {"Höhe über\nend_header": [4], "DATA ascii": [5]})
    back = io.read_points(save(cloud))
    assert (back["höhe_über_end_header"][0], back["data_ascii"][0]) == (4, 5)


@pytest.mark.skipif(not PUBLIC_FILES.is_dir(), reason="SPARSEENGINE_TEST_FORMATS names no folder")
def test_files_from_other_programs():
    for name, expected in json.loads((PUBLIC_FILES / "expected.json").read_text()).items():
        cloud = io.read_points(PUBLIC_FILES / name)
        assert (len(cloud), cloud.dropped) == (expected["points"], expected["nonfinite"]), name
        np.testing.assert_allclose(cloud.xyz[0], expected["first_finite"], 0, 1e-6, err_msg=name)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".npz"])
def test_nonfinite_points_are_dropped_and_counted(tmp_path, suffix):
    xyz = [[np.nan, 0, 0], [1, 2, 3], [0, np.inf, 0], [4, 5, 6]]
    io.write_points(tmp_path / f"a{suffix}", io.PointCloud(xyz, {"row": range(4)}))
    cloud = io.read_points(tmp_path / f"a{suffix}")
    assert (cloud["row"].tolist(), cloud.dropped) == ([1, 3], 2)
    assert sum(chunk.dropped for chunk in io.read_chunks(cloud.source, 1)) == 2


def test_an_input_is_never_overwritten(save, survey, tmp_path):
    path = save(survey(5))
    link = tmp_path / f"link{path.suffix}"
    # Symbolic links need a privilege on Windows.
    (link.hardlink_to if os.name == "nt" else link.symlink_to)(path)
    before = path.read_bytes()
    for points in (io.read_points(path)[:2].with_attributes(a=[1, 2]), io.read_chunks(path)):
        with pytest.raises(FileExistsError, match="is an input"):
            io.write_points(link, points)
    assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file_and_nothing_else(save, survey, tmp_path):
    path = save(survey(5))
    before = path.read_bytes()

    def interrupted():
        yield survey(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(interrupted())
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_keeps_permissions_and_refuses_inputs(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    path.chmod(0o640)
    mode = path.stat().st_mode
    with io.atomic_write(path) as file:
        file.write(b"new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode) == ("new", mode)
    with pytest.raises(FileExistsError), io.atomic_write(path, inputs=[str(path)]):
        pass


@pytest.mark.parametrize(
    ("name", "module", "encoding"),
    [
        ("a.las", "laspy", "binary"),
        ("a.laz", "lazrs", "binary"),
        ("a.pcd", "lzf", "binary_compressed"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name, module, encoding):
    pytest.importorskip(module)
    cloud = io.PointCloud([[1, 2, 3]])
    io.write_points(tmp_path / name, cloud, encoding=encoding)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*sparseengine\[io\]"):
        io.read_points(tmp_path / name)


@pytest.mark.slow
def test_importing_loads_no_extra():
    code = (
        "import sys, sparseengine.io; print({'laspy', 'lzf', 'open3d', 'pye57'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_bad_paths_and_options(tmp_path, read):
    cloud = io.PointCloud([[1, 2, 3]], {"name": ["tree"]})
    for error, match, call in [
        (FileNotFoundError, "gone.laz", lambda: io.read_chunks(tmp_path / "gone.laz")),
        (IsADirectoryError, "find_files", lambda: io.read_points(tmp_path)),
        (ValueError, "cannot read '.rcp'", lambda: read("a.rcp", "x")),
        (ValueError, "a.xyz: is empty", lambda: read("a.xyz", "")),
        (ValueError, "does not apply", lambda: read("a.ply", "x", columns=["x", "y", "z"])),
        (ValueError, "cannot write '.obj'", lambda: io.write_points(tmp_path / "a.obj", cloud)),
        (
            ValueError,
            "encoding",
            lambda: io.write_points(tmp_path / "b.las", cloud, encoding="ascii"),
        ),
        (ValueError, "cannot hold.*'name'", lambda: io.write_points(tmp_path / "b.ply", cloud)),
        (TypeError, "PointCloud", lambda: io.write_points(tmp_path / "b.ply", np.ones((2, 3)))),
    ]:
        with pytest.raises(error, match=match):
            call()


def test_find_files(tmp_path):
    names = ["b/2.LAZ", "a.ply", "notes.txt", "._a.ply", ".cache/c.las", "a.png", "t/1.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = io.find_files([tmp_path, tmp_path / "a.ply", tmp_path / "t"])
    assert found == [tmp_path / name for name in ("a.ply", "b/2.LAZ", "t/1.txt")]
    (tmp_path / "empty").mkdir()
    for name in ("empty", "gone"):
        with pytest.raises(FileNotFoundError, match=name):
            io.find_files(tmp_path / name)


def test_point_cloud():
    cloud = io.PointCloud(torch.eye(3, requires_grad=True), {"ReturnNumber": torch.arange(3)})
    assert "return number" in cloud and "x" not in cloud
    assert cloud[torch.tensor([True, False, True])]["return_number"].tolist() == [0, 2]
    assert len(cloud[[]]) == 0
    assert list(cloud.with_attributes(Label=[1, 2, 3]).attributes) == ["return_number", "label"]
    assert list(pickle.loads(pickle.dumps(cloud)).attributes) == ["return_number"]
    with pytest.raises(KeyError, match="it has: return_number"):
        cloud["label"]
    with pytest.raises(ValueError, match=r"shape \[2\], for 3 points"):
        cloud.with_attributes(label=[1, 2])
    with pytest.raises(ValueError, match=r"\[N, 3\]"):
        io.PointCloud(np.ones((3, 2)))


@pytest.mark.skipif(os.name != "nt", reason="other systems replace a file that is open")
def test_a_write_waits_for_a_reader_and_names_one_that_stays(tmp_path):
    (path := tmp_path / "a").write_text("old")
    threading.Timer(0.5, path.open().close).start()
    with io.atomic_write(path) as file:
        file.write(b"new")
    with (
        path.open(),
        pytest.raises(PermissionError, match="open in another program"),
        io.atomic_write(path) as file,
    ):
        file.write(b"newer")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])
