import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr

from segmentation.running import labels, run, scene
from sparseengine import io
from sparseengine.segmentation._source import Reading, Source

FOOT, US_FOOT = 0.3048, 1200 / 3937
FAR = np.array([[6e5, 8e5, 10], [6e5 + 90, 8e5 + 90, 30]])
DEGREES = np.array([[2.35, 48.85, 30], [2.351, 48.851, 60]])


def write(xyz, crs, name="a.las"):
    """`crs` is a name for pyproj, a dict of GeoTIFF keys, or raw bytes of WKT."""
    header = laspy.LasHeader(point_format=1, version="1.2" if isinstance(crs, dict) else "1.4")
    header.offsets, header.scales = xyz.min(0), [1e-6] * 3
    if isinstance(crs, dict):
        header.vlrs.append(record := GeoKeyDirectoryVlr())
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in crs.items()]
        record.geo_keys_header.number_of_keys = len(crs)
    elif crs:
        text = crs.decode() if isinstance(crs, bytes) else pyproj.CRS(crs).to_wkt("WKT1_GDAL")
        header.vlrs.append(WktCoordinateSystemVlr(text))
    las = laspy.LasData(header)
    las.xyz = xyz
    las.write(name)
    return name


@pytest.mark.parametrize(
    ("crs", "options", "across", "up"),
    [
        ("EPSG:2154", {}, 1, 1),
        ("EPSG:2992", {}, FOOT, FOOT),
        ("EPSG:2263+5703", {}, US_FOOT, 1),
        ("EPSG:26910+6360", {}, 1, US_FOOT),
        ({1024: 1, 3072: 2263}, {}, US_FOOT, US_FOOT),
        ({1024: 1, 3072: 26910, 4099: 9002}, {}, 1, FOOT),
        ({1024: 1, 3072: 26910, 4096: 6360}, {}, 1, US_FOOT),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9003}, {}, US_FOOT, US_FOOT),
        (None, {"units": "cm"}, 0.01, 0.01),
        (None, {"z_units": "ft"}, 1, FOOT),
        ("EPSG:2992", {"z_units": "m"}, FOOT, 1),
        (b"not a CRS", {"units": "ft"}, FOOT, FOOT),
        ("EPSG:4326", {"units": "m"}, 1, 1),
    ],
)
def test_units_come_from_the_crs_or_an_option(crs, options, across, up):
    scale = Source(write(FAR, crs), Reading(**options)).scale()
    np.testing.assert_allclose(scale, [across, across, up], rtol=1e-9)


def test_an_option_that_contradicts_the_crs_wins_aloud():
    with pytest.warns(UserWarning, match="its CRS is in ft, but --units says m"):
        assert Source(write(FAR, "EPSG:2992"), Reading(units="m")).scale().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("xyz", "crs", "options", "message"),
    [
        (DEGREES, "EPSG:4326", [], "are degrees"),
        (DEGREES, "EPSG:4326+5773", ["--units", "m"], "are degrees"),
        (DEGREES, {1024: 2, 2048: 4269}, [], "are degrees"),
        (DEGREES, None, [], "look like degrees"),
        (FAR, "EPSG:4326", [], "but its coordinates are not"),
        (FAR, "EPSG:4978", ["--units", "m"], "geocentric"),
        (FAR, b"not a CRS", [], "cannot be understood.*--units"),
    ],
)
def test_what_is_not_a_length_is_refused_with_the_cause(xyz, crs, options, message):
    with pytest.raises(SystemExit, match=message):
        run("classify", write(xyz, crs), "--out", "out", *options)


def test_a_scan_in_feet_gets_the_labels_that_it_gets_in_metres():
    xyz = scene().xyz - [5e5, 5e6, 0] + 0.003
    write(xyz, "EPSG:2154", "metres.las")
    write(xyz / FOOT, "EPSG:2992", "feet.las")
    run("classify", "metres.las", "feet.las", "--out", "out")
    assert np.mean(labels("out/feet.las") == labels("out/metres.las")) > 0.999
    np.testing.assert_array_equal(
        io.read_points("out/feet.las").xyz, io.read_points("feet.las").xyz
    )
