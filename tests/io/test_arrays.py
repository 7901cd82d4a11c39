import numpy as np
import pytest

from sparseengine import io

TABLE = np.random.default_rng(0).uniform([-9, -9, -2, 0], [9, 9, 2, 1], (20, 4)).astype("<f4")


def test_npy_plain_and_structured(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(TABLE.astype(">f8")))
    np.save(tmp_path / "b.npy", np.rec.fromarrays(TABLE.T, names="X,Y,Z,Intensity"))
    named = io.read_points(tmp_path / "a.npy", columns=["x", "y", "z", "intensity"])
    for cloud in (named, io.read_points(tmp_path / "b.npy")):
        np.testing.assert_array_equal(np.c_[cloud.xyz, cloud["intensity"]], TABLE)


@pytest.mark.parametrize(
    "arrays",
    [
        {"points": TABLE[:, :3], "color": TABLE[:, 1:]},
        {"scan": TABLE[:, :3]},
        dict(zip("XYZ", TABLE.T, strict=False)),
    ],
)
def test_npz_layouts(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", label=np.arange(20), pose=np.ones(7), **arrays)
    with pytest.warns(UserWarning, match="pose"):
        cloud = io.read_points(tmp_path / "a.npz")
    np.testing.assert_array_equal(cloud.xyz, TABLE[:, :3])
    assert cloud["label"].tolist() == list(range(20))


def test_ambiguous_and_unsafe_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "two.npz", a=TABLE, b=TABLE)
    np.save(tmp_path / "turned.npy", TABLE.T)
    np.save(tmp_path / "flat.npy", TABLE[:, :2])
    np.save(tmp_path / "pickle.npy", np.array([{}], object))
    messages = {"two.npz": "name the one", "turned.npy": "transpose", "flat.npy": "3 or more"}
    for name, message in {**messages, "pickle.npy": "pickled objects"}.items():
        with pytest.raises(ValueError, match=message):
            io.read_points(tmp_path / name)


@pytest.mark.parametrize("folder", ["velodyne", "labels"])
def test_kitti_with_labels(tmp_path, read, folder):
    for name in ("velodyne", "labels"):
        (tmp_path / name).mkdir()
    (np.arange(20) + (7 << 16)).astype("<u4").tofile(tmp_path / folder / "000.label")
    cloud = read("velodyne/000.bin", TABLE.tobytes())
    np.testing.assert_array_equal(np.c_[cloud.xyz, cloud["intensity"]], TABLE)
    assert (cloud["label"].tolist(), set(cloud["instance"])) == (list(range(20)), {7})
    with pytest.raises(ValueError, match=r"19 points, but .* has 20 labels"):
        read("velodyne/000.bin", TABLE[:19].tobytes())
    with pytest.raises(ValueError, match="cut off"):
        read("velodyne/000.bin", TABLE.tobytes()[:-3])


def test_sweeps_with_five_columns(read):
    data = np.c_[TABLE, np.arange(20)].astype("<f4").tobytes()
    with pytest.raises(ValueError, match="pass columns="):
        read("a.bin", data)
    assert read("a.bin", data, columns=["x", "y", "z", "i", "ring"])["ring"][-1] == 19
    assert read("a.pcd.bin", data)["ring"][-1] == 19


def test_npz_names_that_differ_only_in_spelling_lose_no_array(tmp_path):
    np.savez(tmp_path / "a.npz", xyz=TABLE[:2, :3], Label=[1, 2], label=[3, 4])
    attributes = io.read_points(tmp_path / "a.npz").attributes
    assert {name: values.tolist() for name, values in attributes.items()} == {
        "label": [1, 2],
        "label_2": [3, 4],
    }
    np.savez(tmp_path / "b.npz", X=[1], x=[2], y=[3], z=[4])
    with pytest.raises(ValueError, match="two for one of x, y and z"):
        io.read_points(tmp_path / "b.npz")
