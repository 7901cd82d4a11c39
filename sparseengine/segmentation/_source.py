"""A scan as a model reads it: in chunks, in metres, and without its noise."""

from __future__ import annotations

import collections
import dataclasses
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments import choice
from ..io import PointCloud, read_chunks
from ..io._atomic import PathLike
from ..io._files import takes_columns, takes_decimal
from . import _units
from ._codes import NOISE
from ._task import RETURNS, has_numbers

_CHUNK = 500_000
MAX_CODES = 256
FARTHEST, HIGHEST = 1e12, 1e8  # beyond these lie only the values that mark missing data

ScanLike = PathLike | PointCloud


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What a file may leave unsaid. `columns` and `decimal` go to the formats that take them."""

    units: str | None = None
    z_units: str | None = None
    columns: Sequence[str] | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        # NumPy's numbers would end up in a checkpoint, which could then not be loaded.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _plain(getattr(self, field.name)))
        for name in ("units", "z_units"):
            if getattr(self, name) is not None:
                choice(getattr(self, name), name, tuple(_units.UNITS))

    def check_against(self, scans: Sequence[ScanLike]) -> None:
        paths = [Path(scan) for scan in scans if isinstance(scan, str | os.PathLike)]
        if self.columns and not any(map(takes_columns, paths)):
            raise ValueError("--columns has no effect: it is for text tables and bare arrays")
        if self.decimal and not any(map(takes_decimal, paths)):
            raise ValueError("--decimal has no effect: it is for text tables")


class Source:
    """Can be read many times. LAS and LAZ are streamed, and other formats are held in memory."""

    def __init__(self, scan: ScanLike, reading: Reading) -> None:
        self._reading = reading
        self._held: list[PointCloud] | None = None
        if isinstance(scan, PointCloud):
            self.name = str(scan.source or "the cloud")
            if not np.isfinite(scan.xyz).all():
                raise ValueError(f"{self.name} has NaN or infinite coordinates")
            self._held = [
                scan[start : start + _CHUNK] for start in range(0, len(scan) or 1, _CHUNK)
            ]
            for chunk in self._held[1:]:
                chunk.dropped = 0
        elif isinstance(scan, str | os.PathLike):
            self.name, self._path = str(scan), Path(scan)
            if self._path.suffix.lower() not in (".las", ".laz"):
                self._held = list(self._read(_CHUNK))
        else:
            raise TypeError(f"a scan is a path or an io.PointCloud, got {type(scan).__name__}")
        self.sample = self._held[0] if self._held else next(self._read(10_000))
        header = self.sample.las_header
        self.size = sum(map(len, self._held)) if self._held else header.point_count

    def _read(self, chunk_size: int) -> Iterator[PointCloud]:
        columns = self._reading.columns if takes_columns(self._path) else None
        decimal = self._reading.decimal if takes_decimal(self._path) else None
        return read_chunks(self._path, chunk_size, columns=columns, decimal=decimal)

    def chunks(self) -> Iterator[PointCloud]:
        return iter(self._held) if self._held else self._read(_CHUNK)

    def bounds(self) -> np.ndarray:
        """[2, 3] in the file's units, from its header unless its first points belie that."""
        if not self._held:
            header = self.sample.las_header
            low, high = header.mins - header.scales, header.maxs + header.scales
            if np.all((self.sample.xyz >= low) & (self.sample.xyz <= high)):
                return np.array([header.mins, header.maxs])
        low, high = np.full(3, np.inf), np.full(3, -np.inf)
        for chunk in self.chunks():
            xyz = chunk.xyz[is_located(chunk)]
            low = np.minimum(low, xyz.min(0, initial=np.inf))
            high = np.maximum(high, xyz.max(0, initial=-np.inf))
        return np.array([low, high])

    def scale(self) -> np.ndarray | None:
        """Metres per unit of x, y and z; None if neither the file nor an option tells."""
        given, given_z = (
            _units.UNITS.get(u or "") for u in (self._reading.units, self._reading.z_units)
        )
        try:
            crs = _units.read_crs(self.sample.las_header) or _units.Crs("")
        except ValueError as error:
            if not given:
                raise ValueError(f"{self.name}: {error}; pass --units") from error
            crs = _units.Crs("")
        self._refuse_unprojected(crs, bool(given))
        if given and crs.horizontal and not math.isclose(given, crs.horizontal, rel_tol=1e-4):
            stated = _units.unit_name(crs.horizontal)
            message = f"{self.name}: its CRS is in {stated}, but --units says {self._reading.units}"
            warnings.warn(message, stacklevel=2)
            crs = crs._replace(vertical=None)
        horizontal = given or crs.horizontal or crs.vertical
        if not horizontal and not given_z:
            return None
        return np.array([horizontal or 1.0] * 2 + [given_z or crs.vertical or horizontal])

    def _refuse_unprojected(self, crs: _units.Crs, has_units: bool) -> None:
        xyz, cause = self.sample.xyz, ""
        if crs.is_geographic and _units.within_degrees(xyz):
            cause = f"its coordinates are degrees ({crs.name}), not lengths; {_units.REPROJECT}"
        elif crs.is_geocentric:
            cause = f"its CRS ({crs.name}) is geocentric, so z is not up; {_units.REPROJECT}"
        elif has_units:
            return
        elif crs.is_geographic:
            cause = f"its CRS ({crs.name}) is in degrees, but its coordinates are not; pass --units"
        elif (
            not crs.horizontal
            and _units.look_like_degrees(xyz)
            and _units.look_like_degrees(self.bounds())
        ):
            cause = f"its x and y look like degrees; {_units.REPROJECT}, or else pass --units"
        if cause:
            raise ValueError(f"{self.name}: {cause}")


def spelling(chunk: PointCloud, label: str) -> str:
    """CloudCompare puts `scalar_` before the name of each attribute that it saves."""
    return f"scalar_{label}" if label not in chunk and f"scalar_{label}" in chunk else label


def is_located(chunk: PointCloud) -> np.ndarray:
    x, y, z = chunk.xyz.T
    return (abs(x) < FARTHEST) & (abs(y) < FARTHEST) & (abs(z) < HIGHEST)


def usable(chunk: PointCloud, label: str, classes: Mapping[str, Sequence[int]]) -> np.ndarray:
    """Which points are neither withheld nor noise. A model may have a class for a noise code."""
    wanted, coded = is_located(chunk), spelling(chunk, "classification")
    if has_numbers(chunk, "withheld"):
        wanted &= chunk["withheld"] == 0
    if has_numbers(chunk, coded):
        learnt = [code for codes in classes.values() for code in codes]
        for code in set(NOISE) - set(learnt if label.endswith("classification") else ()):
            wanted &= chunk[coded] != code
    return wanted


@dataclasses.dataclass
class Spread:
    """The count, range, mean and deviation of the finite values seen so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    def add(self, values: np.ndarray) -> None:
        values = values[np.isfinite(values)].astype(np.float64)
        if len(values):
            mean = float(values.mean())
            squares = float(np.square(values - mean).sum())
            self.merge(Spread(len(values), mean, squares, float(values.min()), float(values.max())))

    def merge(self, other: Spread) -> None:
        if count := self.count + other.count:
            step = other.mean - self.mean
            self.squares += other.squares + step * step * self.count * other.count / count
            self.count, self.mean = count, self.mean + step * other.count / count
            self.least, self.most = min(self.least, other.least), max(self.most, other.most)

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))


class Summary:
    """What one pass over a scan finds out about some attributes, and about the codes in `label`."""

    def __init__(self, names: Sequence[str], label: str | None = None) -> None:
        self.spreads, self._label = {name: Spread() for name in names}, label
        self.codes: collections.Counter[float] = collections.Counter()

    def add(self, chunk: PointCloud, rows: np.ndarray | slice = slice(None)) -> None:
        for name, spread in self.spreads.items():
            if has_numbers(chunk, name):
                spread.add(chunk[name][rows])
        if self._label and has_numbers(chunk, self._label) and len(self.codes) <= MAX_CODES:
            values = chunk[self._label][rows]
            codes, counts = np.unique(values[np.isfinite(values)], return_counts=True)
            self.codes.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))

    def recorded(self) -> list[str]:
        """The attributes that vary. LAS has a field for each, and fills it where none was taken."""
        names = [name for name, spread in self.spreads.items() if spread.least < spread.most]
        if all(name in self.spreads and self.spreads[name].count for name in RETURNS):
            has_returns = self.spreads["number_of_returns"].most > 1
            return [n for n in names if n not in RETURNS] + [*RETURNS] * has_returns
        return [name for name in names if name not in RETURNS]
