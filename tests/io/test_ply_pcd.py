import struct

import numpy as np
import pytest

from sparseengine import io

PLY = (
    "ply\nformat ascii 1.0\ncomment made up\nelement vertex 2\nproperty float x\nproperty float y\n"
    "property float z\nproperty uchar label\nend_header\n770500.01 6277500.02 3 4\n5 6 7 8\n"
)
PCD = (
    "# .PCD v0.7\nVERSION 0.7\nFIELDS x y z label\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 1\n"
    "WIDTH 2\nHEIGHT 1\nPOINTS 2\nDATA ascii\n770500.01 6277500.02 3 4\n5 6 7 8\n"
)
RESAVED = {
    "clean": lambda text: text,
    "upper case": str.upper,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: text.replace("\n", "\n \n"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "title": lambda text: "North field\n" + text,
    "no last newline": str.rstrip,
    "decimal comma": lambda text: text.replace("00.0", "00,0"),
}


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize(("name", "text"), [("A.PLY", PLY), ("A.PCD", PCD)], ids=["ply", "pcd"])
def test_resaved_ascii_reads_the_same_with_all_its_digits(read, name, text, change):
    cloud = read(name, RESAVED[change](text))
    assert cloud.xyz.tolist() == [[770500.01, 6277500.02, 3], [5, 6, 7]]
    assert (cloud["label"].tolist(), cloud["label"].dtype) == ([4, 8], np.uint8)


@pytest.mark.parametrize(("name", "text"), [("a.ply", PLY), ("a.pcd", PCD)], ids=["ply", "pcd"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("7 8", "7 300", "label holds values that do not fit"),
        ("7 8", "7 eight", "point 2 holds more than numbers"),
        ("7 8\n", "7 8\n1 1 1 1\n", "declares 2 .* but holds 3"),
        (" z", " w", "one column named z"),
    ],
)
def test_contradictions_are_named(read, name, text, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(name, text.replace(old, new))


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
@pytest.mark.parametrize("lists", [[[1, 2], [3, 4]], [[1], [2, 3, 4]], [[1, 2], []]])
def test_meshes_from_plyfile(tmp_path, options, lists):
    plyfile = pytest.importorskip("plyfile")
    vertices = np.zeros(2, [("x", "f4"), ("y", "f8"), ("seen_by", "O"), ("z", "i2")])
    vertices["x"], vertices["y"], vertices["z"] = [1, 2], [3, 4], [-5, 6]
    faces = np.zeros(2, [("corners", "O")])
    for i, values in enumerate(lists):
        vertices["seen_by"][i] = faces["corners"][i] = np.array(values, "i4")
    if options.get("byte_order") == ">":  # plyfile swaps only the lists of a row that has one
        for name in "xyz":
            vertices[name] = vertices[name].byteswap()
    elements = [plyfile.PlyElement.describe(*e) for e in ((faces, "face"), (vertices, "vertex"))]
    plyfile.PlyData(elements, **options).write(tmp_path / "a.ply")
    cloud = io.read_points(tmp_path / "a.ply")
    assert cloud.xyz.tolist() == [[1, 3, -5], [2, 4, 6]]
    assert [row.tolist() for row in cloud["seen_by"]] == lists


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_big_endian"])
def test_plyfile_reads_our_ply(tmp_path, survey, encoding):
    plyfile = pytest.importorskip("plyfile")
    cloud = survey(20).with_attributes(label=np.arange(20), kept=np.arange(20) > 3)
    io.write_points(tmp_path / "a.ply", cloud, encoding=encoding)
    vertices = plyfile.PlyData.read(tmp_path / "a.ply")["vertex"]
    np.testing.assert_array_equal(np.stack([vertices[axis] for axis in "xyz"], 1), cloud.xyz)
    for name, values in cloud.attributes.items():
        np.testing.assert_array_equal(np.stack(vertices[name]), values)


def test_an_organized_pcd_with_padding_holes_and_a_float_colour(read):
    header = (
        b"FIELDS x y z _ rgb _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 12\n"
        b"WIDTH 1\nHEIGHT 2\nDATA binary\n"
    )
    rows = [struct.pack("<3f4x4B12x", x, 2, 3, 30, 20, 200, 255) for x in (np.nan, 1)]
    cloud = read("a.pcd", header + b"".join(rows) + bytes(100))
    assert (cloud.xyz.tolist(), cloud.dropped) == ([[1, 2, 3]], 1)
    assert {k: v[0] for k, v in cloud.attributes.items()} == {"red": 200, "green": 20, "blue": 30}


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_pcd_keeps_64_bit_integers(tmp_path, encoding):
    cloud = io.PointCloud(np.eye(3), {"stamp": np.array([2**63 + 1, 0, 2**53 + 1], np.uint64)})
    io.write_points(tmp_path / "a.pcd", cloud, encoding=encoding)
    assert io.read_points(tmp_path / "a.pcd")["stamp"].tolist() == cloud["stamp"].tolist()
    with pytest.raises(ValueError, match="no type that holds"):
        io.write_points(tmp_path / "a.ply", cloud)
