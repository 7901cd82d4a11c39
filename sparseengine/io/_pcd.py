"""PCD, the Point Cloud Library's format: ASCII, binary and LZF-compressed."""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from . import _records
from ._cloud import PointCloud, from_columns
from ._extras import require
from ._records import Column, Field

__all__ = ["ENCODINGS", "read_pcd", "write_pcd"]

ENCODINGS = ("binary", "binary_compressed", "ascii")

_TYPES = ("f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_COLOR_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
_SIZES = struct.Struct("<II")  # compressed, uncompressed
_MAX_LZF_RATIO = 88  # the longest back-reference is 3 bytes and stands for 264
_MAX_VALUES_PER_POINT = 1 << 20


def _parse_header(data: bytes) -> tuple[dict[str, list[str]], int]:
    header = {}
    for words, end in _records.header_lines(data):
        header[words[0].upper()] = words[1:]
        if words[0].upper() == "DATA" and "FIELDS" in header:
            return header, end
    raise ValueError("is cut off or not a PCD file: its header lacks FIELDS or DATA")


def _parse_fields(header: dict[str, list[str]]) -> list[Field]:
    names = header["FIELDS"]
    defaults = {"TYPE": "F", "SIZE": "4", "COUNT": "1"}
    lists = [header.get(key, [default] * len(names)) for key, default in defaults.items()]
    if not names or any(len(words) != len(names) for words in lists):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines are empty or differ in length")
    fields: list[Field] = []
    for name, kind, size, count_word in zip(names, *lists, strict=True):
        if kind.lower() + size not in _TYPES:
            raise ValueError(f"the field {name} has the unknown TYPE {kind} with SIZE {size}")
        count = _records.parse_count(count_word, f"the COUNT of {name}")
        fields.append((name, np.dtype(f"<{kind.lower()}{size}"), (count,) if count > 1 else ()))
    if sum(math.prod(shape) for _, _, shape in fields) > _MAX_VALUES_PER_POINT:
        raise ValueError(f"declares more than {_MAX_VALUES_PER_POINT} values per point")
    return fields


def _parse_point_count(header: dict[str, list[str]]) -> int:
    counts = {
        key: _records.parse_count(" ".join(header[key]), key)
        for key in ("POINTS", "WIDTH", "HEIGHT")
        if key in header
    }
    if "POINTS" not in counts and "WIDTH" not in counts:
        raise ValueError("its header has neither POINTS nor WIDTH")
    grid = counts.get("WIDTH", 0) * counts.get("HEIGHT", 1)
    if grid and counts.get("POINTS", grid) != grid:
        raise ValueError(f"declares {counts['POINTS']} POINTS, but WIDTH x HEIGHT is {grid}")
    return counts.get("POINTS", grid)


def _compressed_columns(body: memoryview, fields: list[Field], count: int) -> list[Column]:
    lzf = require("lzf", "Compressed PCD")
    sizes = [count * dtype.itemsize * math.prod(shape) for _, dtype, shape in fields]
    if len(body) < _SIZES.size:
        raise ValueError("is cut off before its compressed data")
    packed_size, size = _SIZES.unpack_from(body)
    packed = body[_SIZES.size : _SIZES.size + packed_size]
    _records.check_count(len(packed), packed_size, "compressed bytes")
    if size != sum(sizes) or size > packed_size * _MAX_LZF_RATIO:
        raise ValueError(f"its compressed data cannot hold the {count} points that it declares")
    try:
        data = lzf.decompress(bytes(packed), size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise ValueError("its compressed data is damaged")
    columns, start = [], 0
    for (name, dtype, shape), length in zip(fields, sizes, strict=True):
        values = np.frombuffer(data, dtype, length // dtype.itemsize, start)
        columns.append((name, values.reshape(count, *shape)))
        start += length
    return columns


def _unpacked(name: str, values: np.ndarray) -> list[Column]:
    """PCL keeps a colour in the bytes of one 32-bit field, whatever type that declares."""
    if name.lower() not in ("rgb", "rgba") or values.dtype.itemsize != 4 or values.ndim != 1:
        return [] if name == "_" else [(name, values)]
    shifts = list(_COLOR_SHIFTS.items())[: len(name)]
    return [(color, (values.view("<u4") >> shift).astype(np.uint8)) for color, shift in shifts]


def read_pcd(path: Path) -> PointCloud:
    data = path.read_bytes()
    header, start = _parse_header(data)
    fields, count = _parse_fields(header), _parse_point_count(header)
    encoding = " ".join(header["DATA"]).lower()
    if encoding not in ENCODINGS:
        raise ValueError(f"its DATA is {encoding[:40]!r}, not one of {', '.join(ENCODINGS)}")
    if encoding == "ascii":
        lines = _records.ascii_lines(data[start:])
        _records.check_count(len(lines), count)
        columns = _records.ascii_columns(lines, fields)
    elif encoding == "binary" or count == 0:
        columns = _records.binary_columns(memoryview(data)[start:], fields, count)
    else:
        columns = _compressed_columns(memoryview(data)[start:], fields, count)
    return from_columns(part for column in columns for part in _unpacked(*column))


def _with_packed_color(columns: list[Column]) -> list[Column]:
    named = dict(columns)
    colors = [c for c in _COLOR_SHIFTS if c in named and named[c].dtype == np.uint8]
    if colors[:3] != ["red", "green", "blue"] or any(named[c].ndim != 1 for c in colors):
        return columns
    packed = np.bitwise_or.reduce([named[c].astype(np.uint32) << _COLOR_SHIFTS[c] for c in colors])
    return [(n, v) for n, v in columns if n not in colors] + [("rgba"[: len(colors)], packed)]


def _write_compressed(file: BinaryIO, columns: list[Column]) -> None:
    lzf = require("lzf", "Compressed PCD")
    size = sum(values.nbytes for _, values in columns)
    if size >= 2**31:
        raise ValueError("compressed PCD holds at most 2 GiB; use encoding='binary', or .laz")
    data = b"".join(v.astype(v.dtype.newbyteorder("<")).tobytes() for _, v in columns)
    packed = lzf.compress(data, min(size + size // 16 + 64, 2**31 - 1)) if data else b""
    file.write(_SIZES.pack(len(packed), size) + packed)


def write_pcd(file: BinaryIO, cloud: PointCloud, encoding: str) -> None:
    columns = _records.axis_columns(cloud)
    columns += _with_packed_color(_records.numeric_columns(cloud, "PCD"))
    header = {
        "VERSION": ["0.7"],
        "FIELDS": [name for name, _ in columns],
        "SIZE": [values.dtype.itemsize for _, values in columns],
        "TYPE": [values.dtype.kind.upper() for _, values in columns],
        "COUNT": [math.prod(values.shape[1:]) for _, values in columns],
        "WIDTH": [len(cloud)],
        "HEIGHT": [1],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [len(cloud)],
        "DATA": [encoding],
    }
    for key, words in header.items():
        file.write(f"{key} {' '.join(map(str, words))}\n".encode())  # type: ignore[call-overload]
    if encoding == "binary_compressed":
        _write_compressed(file, columns)
    else:
        _records.write_records(file, columns, None if encoding == "ascii" else "<")
