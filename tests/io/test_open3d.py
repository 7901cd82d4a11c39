import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from sparseengine import io
from sparseengine.io._open3d import _geometries


@pytest.fixture
def o3d():
    return pytest.importorskip("open3d", exc_type=ImportError)


def test_a_missing_open3d_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "open3d", None)
    with pytest.raises(ImportError, match=r"sparseengine\[open3d\]"):
        io.show(np.eye(3))


@pytest.mark.parametrize("tensor", [False, True])
def test_round_trip(o3d, survey, tensor):
    cloud = survey(30).with_attributes(nx=np.ones(30), ny=np.zeros(30), nz=np.arange(30))
    back = io.from_open3d(io.to_open3d(cloud, tensor=tensor))
    np.testing.assert_array_equal(back.xyz, cloud.xyz)
    for name in cloud.attributes if tensor else ("red", "green", "blue", "nx", "ny", "nz"):
        np.testing.assert_array_equal(back[name], cloud[name])
    assert len(io.from_open3d(io.to_open3d(cloud[:0], tensor=tensor))) == 0


def test_open3d_and_we_read_each_other(o3d, save, survey, tmp_path):
    cloud = survey(30)
    cloud.xyz = np.round(cloud.xyz)
    del cloud.attributes["normal"]
    path = save(cloud)
    if path.suffix not in (".ply", ".pcd"):
        pytest.skip("Open3D lacks this format")
    theirs = o3d.io.read_point_cloud(str(path))
    options = {"write_ascii": save.encoding == "ascii", "compressed": "compr" in save.encoding}
    theirs_moved = o3d.geometry.PointCloud(theirs).translate([-770_500, -6_277_500, 0])
    o3d.io.write_point_cloud(str(path), theirs_moved, **options)
    ours = io.read_points(path)
    ours.xyz += [770_500, 6_277_500, 0]
    for back in (io.from_open3d(theirs), ours):
        np.testing.assert_array_equal(back.xyz, cloud.xyz)
        for name in ("red", "green", "blue"):
            np.testing.assert_array_equal(back[name], cloud[name])


@pytest.mark.parametrize(("z_origin", "lift"), [("center", 0), ("bottom", 0.5)])
def test_what_the_viewer_draws(o3d, z_origin, lift):
    points = np.array([[-1, 0, 0], [0, 0, 0], [1, 0, 0]]) + 1e7
    box = [[1e7 + 3, 1e7, 1e7, 4, 2, 1, 0.4]]
    cloud, lines = _geometries(points, [2, 5, 2], box, None, z_origin)
    assert np.asarray(cloud.points)[:, 0].tolist() == [-1, 0, 1]
    colors = np.asarray(cloud.colors).tolist()
    assert colors[0] == colors[2] != colors[1]
    turn = o3d.geometry.get_rotation_matrix_from_xyz([0, 0, 0.4])
    corners = o3d.geometry.OrientedBoundingBox([3, 0, lift], turn, [4, 2, 1]).get_box_points()
    ours = np.asarray(lines.points)
    np.testing.assert_allclose(*(sorted(np.round(c, 6).tolist()) for c in (ours, corners)))
    lengths = np.linalg.norm(np.diff(ours[np.asarray(lines.lines)], axis=1), axis=2)
    np.testing.assert_allclose(np.sort(lengths.ravel()), np.repeat([1, 2, 4], 4))


# The real viewer, with its event loop replaced by one frame whose red and green pixels are counted.
ONE_FRAME = """
import numpy as np, open3d
from sparseengine import io
def run(viewer):
    r, g, b = np.asarray(viewer.capture_screen_float_buffer(do_render=True)).T
    print("pixels", (r > 2 * g).sum(), (g > 2 * r).sum())
open3d.visualization.Visualizer.run = run
io.show(np.random.rand(500, 3), np.zeros(500, int), boxes=[[0, 0, 0, 1, 1, 1, 1]], box_labels=[7])
"""


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs xvfb")
@pytest.mark.slow
def test_the_window_shows_points_and_boxes(o3d):
    output = subprocess.check_output(
        ["xvfb-run", "-a", sys.executable, "-c", ONE_FRAME], timeout=120
    )
    red, green = map(int, output.split(b"pixels")[1].split()[:2])
    assert red > 500 and green > 500


NO_DISPLAY = """
import os, pytest
from sparseengine import io
for os.environ["DISPLAY"] in ("", "not a display"):
    with pytest.raises(RuntimeError, match="needs a display"):
        io.show([[0, 0, 0]])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.slow
def test_without_a_display_it_says_so_and_does_not_wait(o3d):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("WAYLAND", "XDG"))}
    subprocess.run([sys.executable, "-c", NO_DISPLAY], env=environment, timeout=40, check=True)
