"""LAS and LAZ, in chunks, through laspy."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ._cloud import PointCloud, concatenate, unique_names
from ._extras import require
from ._las_checks import check_header, check_las_points, check_laz_chunks
from ._records import cast_exactly, numeric_columns

__all__ = ["MAX_CHUNK", "read_las", "write_las"]

MAX_CHUNK = 1_000_000  # points; bounds what a damaged header can make the reader allocate
_MAX_CHUNK_BYTES = 1 << 27
_MAX_NAME_BYTES = 32
_SCALES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9)


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    """laspy and lazrs report a bad file in many ways, among them a Rust panic."""
    errors = (RuntimeError, LookupError, ArithmeticError, TypeError, struct.error)
    try:
        yield
    except BaseException as error:
        kind = type(error)
        if isinstance(error, errors) or kind.__module__.startswith(("laspy", "lazrs", "pyo3")):
            raise ValueError(f"is cut off or damaged ({kind.__name__}: {error})") from error
        raise


def _attribute_dimensions(header: Any) -> dict[str, Any]:
    """laspy's description of each dimension after X, Y and Z, by attribute name."""
    dimensions = list(header.point_format.dimensions)
    return dict(list(zip(unique_names(d.name for d in dimensions), dimensions, strict=True))[3:])


def _open(file: BinaryIO) -> Any:
    laspy = require("laspy", "LAS")
    check_header(file)
    file.seek(0)
    reader = laspy.LasReader(file, closefd=False)
    header = reader.header
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError(f"is damaged: its scales are {header.scales}, offsets {header.offsets}")
    if not header.are_points_compressed:
        check_las_points(file, header)
    elif check_laz_chunks(file, header) * header.point_format.size > _MAX_CHUNK_BYTES:
        reader.laz_backend = laspy.LazBackend.Lazrs  # the parallel one holds whole chunks
    file.seek(header.offset_to_point_data)
    return reader


def read_las(path: Path, chunk_size: int) -> Iterator[PointCloud]:
    """Chunks of at most `chunk_size` points; a file without points gives one empty chunk."""
    with open(path, "rb") as file:
        with _as_value_error():
            reader = _open(file)
        header = reader.header
        dimensions = _attribute_dimensions(header)
        step = min(chunk_size, MAX_CHUNK, _MAX_CHUNK_BYTES // header.point_format.size)
        for _ in range(0, max(header.point_count, 1), step):
            with _as_value_error(), np.errstate(over="ignore", invalid="ignore"):
                points = reader.read_points(step)
                xyz = np.stack([points.X, points.Y, points.Z], 1) * header.scales + header.offsets
                values = {name: np.array(points[d.name]) for name, d in dimensions.items()}
            chunk = PointCloud(xyz, values)
            chunk.las_header = header
            yield chunk


def _fits(values: np.ndarray, dimension: Any) -> bool:
    if math.prod(values.shape[1:]) != dimension.num_elements:
        return False
    if dimension.scales is not None:
        return True  # laspy rounds to the dimension's scale, and refuses what overflows
    if dimension.dtype is None:  # a bit field
        return cast_exactly(values, "u1") is not None and values.max(initial=0) <= dimension.max
    return cast_exactly(values, dimension.dtype.base) is not None


def _choose_grid(xyz: np.ndarray) -> tuple[float, np.ndarray]:
    """The coarsest decimal scale that holds `xyz` exactly, or else the finest that spans it."""
    if not len(xyz):
        return _SCALES[0], np.zeros(3)
    offsets = np.round((xyz.min(0) + xyz.max(0)) / 2)
    local, rounding = xyz - offsets, 4 * np.spacing(np.abs(xyz).max())
    spanning = [s for s in _SCALES if np.abs(local).max() / s < 2**31 - 1] or [_SCALES[0]]
    exact = (s for s in spanning if np.abs(np.round(local / s) * s - local).max() <= rounding)
    return next(exact, spanning[-1]), offsets


def _new_header(cloud: PointCloud) -> tuple[Any, PointCloud]:
    """A LAS 1.4 header, and the cloud with the attributes that overflow their field renamed."""
    laspy = require("laspy", "LAS")
    point_format = 8 if "nir" in cloud else 7 if "red" in cloud else 6
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    header.global_encoding.wkt = True  # required with these point formats
    header.generating_software = "sparseengine"
    scale, header.offsets = _choose_grid(cloud.xyz)
    header.scales = np.full(3, scale)
    dimensions, names = _attribute_dimensions(header), []
    for name, values in numeric_columns(cloud, "LAS"):
        if name in dimensions and not _fits(values, dimensions[name]):
            message = f"LAS's own {name} field cannot hold these values; stored as {name}_extra"
            warnings.warn(message, stacklevel=2)
            name += "_extra"
        names.append(name)
    renamed = dict(zip(unique_names(names), cloud.attributes.values(), strict=True))
    first_returns = dict.fromkeys(("return_number", "number_of_returns"), np.ones(len(cloud), "u1"))
    return header, PointCloud(cloud.xyz, first_returns | renamed)


def _output_header(header: Any, cloud: PointCloud) -> Any:
    """A copy of `header` with an extra dimension for each attribute that it lacks."""
    laspy = require("laspy", "LAS")
    header = copy.copy(header)
    # A COPC index holds byte offsets into the file that it came from.
    header._vlrs = laspy.vlrs.vlrlist.VLRList(v for v in header.vlrs if v.user_id != "copc")
    header.evlrs = laspy.vlrs.vlrlist.VLRList(v for v in header.evlrs or () if v.user_id != "copc")
    header = copy.deepcopy(header)
    if header.version.minor == 0:  # laspy cannot write 1.0, whose layout 1.1 shares
        header.version = laspy.header.Version(1, 1)
    dimensions = _attribute_dimensions(header)
    for name, values in numeric_columns(cloud, "LAS"):
        if name in dimensions:
            continue
        width = values.shape[1] if values.ndim == 2 else 1
        if len(name.encode()) > _MAX_NAME_BYTES or width > 3:
            raise ValueError(
                f"LAS cannot hold the attribute {name!r}: its limits are {_MAX_NAME_BYTES} bytes "
                "for a name and 3 values per point"
            )
        header.add_extra_dim(laspy.ExtraBytesParams(name, f"{width}{values.dtype.str[1:]}"))
    return header


def _to_record(cloud: PointCloud, header: Any) -> Any:
    record = require("laspy", "LAS").ScaleAwarePointRecord.zeros(len(cloud), header=header)
    grid = cast_exactly(np.round((cloud.xyz - header.offsets) / header.scales), "i4")
    if grid is None:
        raise ValueError(
            f"the points are beyond the reach of LAS's scales {header.scales} and offsets "
            f"{header.offsets}; set las_header to None to have new ones chosen"
        )
    record.X, record.Y, record.Z = grid.T
    dimensions = _attribute_dimensions(header)
    for name, values in numeric_columns(cloud, "LAS"):
        dimension = dimensions[name]
        if not _fits(values, dimension):
            raise ValueError(
                f"{name} has values from {values.min()} to {values.max()} ({values.dtype}), but "
                f"LAS point format {header.point_format.id} holds {dimension.min} to "
                f"{dimension.max} there; store them under another name"
            )
        values = values[:, 0] if values.shape[1:] == (1,) else values
        record[dimension.name] = values if dimension.dtype else values.astype(np.uint8)
    return record


def write_las(file: BinaryIO, chunks: Iterator[PointCloud], compress: bool) -> None:
    laspy = require("laspy", "LAS")
    if compress:
        require("lazrs", "LAZ")
    first = next(chunks)
    header = first.las_header
    if header is None:  # the scale depends on every point
        header, first = _new_header(concatenate([first, *chunks]))
    header = _output_header(header, first)
    with laspy.LasWriter(
        file, header, compress, closefd=False, encoding_errors="replace"
    ) as writer:
        for chunk in itertools.chain([first], chunks):
            if not np.isfinite(chunk.xyz).all():
                raise ValueError("LAS cannot hold NaN or infinite coordinates")
            if len(chunk):
                writer.write_points(_to_record(chunk, header))
        if header.evlrs:
            writer.write_evlrs(header.evlrs)
