import struct

import numpy as np
import pytest

from sparseengine import io

laspy = pytest.importorskip("laspy")
lazrs = pytest.importorskip("lazrs")

WKT = 'PROJCS["made-up grid"]'


def write_survey(path, version, point_format, count=300):
    """A file from laspy itself, with random bits in every field."""
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = [0.001, 0.002, 0.01], [770_000, 6_277_000, -3]
    header.add_extra_dim(laspy.ExtraBytesParams("Echo Width", "i2", scales=[0.1], offsets=[5]))
    header.add_extra_dim(laspy.ExtraBytesParams("Direction", "3u1"))
    crs = laspy.vlrs.known.WktCoordinateSystemVlr(WKT)
    if version == "1.4":
        header.evlrs = laspy.vlrs.vlrlist.VLRList([crs])
    else:
        header.vlrs.append(crs)
    bits = np.random.default_rng(point_format).bytes(count * header.point_format.size)
    points = laspy.PackedPointRecord.from_buffer(bytearray(bits), header.point_format)
    for name in points.array.dtype.names:
        if points.array[name].dtype.kind == "f":
            points.array[name] = np.arange(count)
    laspy.LasData(header, points).write(path)
    return laspy.read(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(
    ("version", "point_format"),
    [("1.1", 0), ("1.2", 3), ("1.3", 4), ("1.4", 1), ("1.4", 6), ("1.4", 8)],
)
def test_a_labelled_file_keeps_everything_else(tmp_path, version, point_format, suffix):
    source, target = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    before = write_survey(source, version, point_format)
    np.testing.assert_array_equal(io.read_points(source).xyz, before.xyz)
    labelled = (
        chunk.with_attributes(classification=np.full(len(chunk), 6), score=chunk.xyz[:, 2] / 7)
        for chunk in io.read_chunks(source, 128)
    )
    io.write_points(target, labelled)
    after = laspy.read(target)
    assert (str(after.header.version), after.header.point_format.id) == (version, point_format)
    assert after.header.are_points_compressed == (suffix == ".laz")
    np.testing.assert_array_equal(after.header.scales, before.header.scales)
    np.testing.assert_array_equal(after.header.offsets, before.header.offsets)
    assert (after.evlrs or after.vlrs).get("WktCoordinateSystemVlr")[0].string == WKT
    for name in before.point_format.dimension_names:
        np.testing.assert_array_equal(after[name], 6 if name == "classification" else before[name])
    np.testing.assert_array_equal(after["score"], np.array(before.z) / 7)


def test_a_laz_of_several_chunks(tmp_path):
    before = write_survey(tmp_path / "a.laz", "1.2", 0, count=50_001)
    np.testing.assert_array_equal(io.read_points(tmp_path / "a.laz").xyz, before.xyz)


def test_a_copc_index_is_not_carried_over(tmp_path):
    write_survey(tmp_path / "a.laz", "1.4", 6)
    cloud = io.read_points(tmp_path / "a.laz")
    cloud.las_header.vlrs.append(laspy.copc.CopcInfoVlr())
    io.write_points(tmp_path / "b.laz", cloud)
    assert "copc" not in [vlr.user_id for vlr in laspy.read(tmp_path / "b.laz").vlrs]
    assert cloud.las_header.vlrs[-1].user_id == "copc"


def test_version_1_0_and_accents_in_the_header(tmp_path):
    write_survey(path := tmp_path / "a.las", "1.1", 1)
    data = bytearray(path.read_bytes())
    data[25], data[26:31] = 0, "Géo\0".encode()
    path.write_bytes(data)
    io.write_points(tmp_path / "b.las", io.read_points(path))
    np.testing.assert_array_equal(laspy.read(tmp_path / "b.las").xyz, io.read_points(path).xyz)


def test_values_that_do_not_fit_are_refused(tmp_path):
    write_survey(tmp_path / "a.las", "1.2", 3, count=2)
    cloud = io.read_points(tmp_path / "a.las")
    for codes in ([1, 64], [1, -1], [1, 2.5]):
        with pytest.raises(ValueError, match="point format 3 holds 0 to 31"):
            io.write_points(tmp_path / "b.las", cloud.with_attributes(classification=codes))
    cloud.xyz += 1e8
    with pytest.raises(ValueError, match="beyond the reach"):
        io.write_points(tmp_path / "b.las", cloud)


def test_a_new_file_keeps_small_objects_and_foreign_intensities(tmp_path):
    cloud = io.PointCloud(
        np.random.default_rng(0).normal(0, 0.05, (9, 3)), {"intensity": [0.5] * 9}
    )
    with pytest.warns(UserWarning, match="intensity_extra"):
        io.write_points(tmp_path / "a.las", cloud)
    back = laspy.read(tmp_path / "a.las")
    np.testing.assert_allclose(back.xyz, cloud.xyz, rtol=0, atol=1e-9)
    assert list(back["intensity_extra"]) == [0.5] * 9


@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_a_count_that_the_writer_never_filled_in(tmp_path, suffix):
    write_survey(path := tmp_path / f"a{suffix}", "1.2", 3)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 107, 0)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="declares 0 points"):
        io.read_points(path)


@pytest.mark.parametrize("suffix", [".las", ".laz"])
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6)])
def test_a_cut_is_found_before_the_first_chunk(tmp_path, suffix, version, point_format):
    header = write_survey(path := tmp_path / f"a{suffix}", version, point_format).header
    data = path.read_bytes()
    for missing in (1, header.point_format.size, 100 * header.point_format.size):
        path.write_bytes(data[:-missing])
        with pytest.raises(ValueError, match="cut off"):
            next(io.read_chunks(path, 10))


def test_chunks_of_varying_size_as_copc_has_them(tmp_path):
    before = write_survey(tmp_path / "a.las", "1.4", 6)
    header, size = before.header, before.point_format.size
    vlr = lazrs.LazVlr.new_for_compression(6, header.point_format.num_extra_bytes, True)
    header.vlrs.append(laspy.vlrs.known.LasZipVlr(vlr.record_data()))
    header.are_points_compressed, header.number_of_evlrs = True, 0
    with open(tmp_path / "a.laz", "w+b") as file:
        header.write_to(file)
        compressor = lazrs.LasZipCompressor(file, vlr)
        bits = before.points.array.tobytes()
        compressor.compress_chunks([bits[:size], bits[size : 70 * size], bits[70 * size :]])
        compressor.done()
    np.testing.assert_array_equal(io.read_points(tmp_path / "a.laz").xyz, before.xyz)
