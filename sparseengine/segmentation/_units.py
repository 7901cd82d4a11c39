"""The units of a scan's coordinates."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..io._extras import require

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937}
REPROJECT = "reproject it to a map projection first, such as its UTM zone"

# GeoTIFF keys, in which LAS before 1.4 states its CRS.
_MODEL_TYPE, _GEOGRAPHIC_CRS, _PROJECTED_CRS, _LINEAR_UNITS = 1024, 2048, 3072, 3076
_VERTICAL_CRS, _VERTICAL_UNITS = 4096, 4099
_PROJECTED, _GEOGRAPHIC, _GEOCENTRIC = 1, 2, 3
_USER_DEFINED = 32767


class Crs(NamedTuple):
    """What a file states. Units are in metres, or None where it is silent."""

    name: str
    horizontal: float | None = None
    vertical: float | None = None
    is_geographic: bool = False
    is_geocentric: bool = False


def _described(crs: Any) -> Crs:
    upright = [a.unit_conversion_factor for a in crs.axis_info if a.direction in ("up", "down")]
    level = [a.unit_conversion_factor for a in crs.axis_info if a.direction not in ("up", "down")]
    horizontal = level[0] if level and not crs.is_geographic else None
    return Crs(
        crs.name, horizontal, next(iter(upright), None), crs.is_geographic, crs.is_geocentric
    )


def _from_keys(pyproj: Any, keys: dict[int, int]) -> Crs:
    """laspy reads only EPSG codes here, but many files define their own projection and units."""
    known = pyproj.database.get_units_map("EPSG", "linear").values()
    units = {int(unit.code): unit.conv_factor for unit in known}

    def coded(key: int) -> Crs:
        try:
            return _described(pyproj.CRS.from_epsg(keys.get(key, _USER_DEFINED)))
        except pyproj.exceptions.CRSError:
            return Crs("user-defined")

    is_projected = _PROJECTED_CRS in keys or keys.get(_MODEL_TYPE) == _PROJECTED
    crs = coded(_PROJECTED_CRS if is_projected else _GEOGRAPHIC_CRS)
    return Crs(
        crs.name,
        units.get(keys.get(_LINEAR_UNITS, 0), crs.horizontal),
        units.get(keys.get(_VERTICAL_UNITS, 0), coded(_VERTICAL_CRS).vertical or crs.vertical),
        crs.is_geographic or (not is_projected and keys.get(_MODEL_TYPE) == _GEOGRAPHIC),
        crs.is_geocentric or keys.get(_MODEL_TYPE) == _GEOCENTRIC,
    )


def read_crs(header: Any) -> Crs | None:
    """The CRS in a `laspy.LasHeader`, if there is one. ValueError if it cannot be understood."""
    records = [] if header is None else [*header.vlrs, *(header.evlrs or ())]
    records = [record for record in records if record.user_id == "LASF_Projection"]
    texts = [text for r in records if (text := getattr(r, "string", "").strip("\0 \r\n'\""))]
    keys = {
        key.id: key.value_offset
        for record in records
        for key in getattr(record, "geo_keys", ())
        if key.tiff_tag_location == 0 and key.value_offset
    }
    if not texts and not keys:
        return None
    pyproj = require("pyproj", "Reading a CRS")
    if keys and not (texts and header.global_encoding.wkt):
        crs = _from_keys(pyproj, keys)
        if crs.horizontal or crs.is_geographic or not texts:
            return crs
    try:
        return _described(pyproj.CRS.from_wkt(texts[0]))
    except pyproj.exceptions.CRSError as error:
        raise ValueError(f"its CRS cannot be understood ({texts[0][:60]!r})") from error


def unit_name(metres: float) -> str:
    names = (name for name, size in UNITS.items() if abs(size / metres - 1) < 1e-7)
    return next(names, f"{metres:g} m")


def within_degrees(xyz: np.ndarray) -> bool:
    """Whether x and y could be longitude and latitude, in either order."""
    smaller, larger = sorted(abs(xyz[:, :2]).max(0, initial=0))
    return smaller <= 90 and larger <= 360


def look_like_degrees(xyz: np.ndarray) -> bool:
    """Heights in metres over degrees make a scan far taller than it is wide."""
    if len(xyz) < 2 or not within_degrees(xyz):
        return False
    x, y, z = np.ptp(xyz, axis=0)
    return 0 < max(x, y) < min(2, z / 20)
