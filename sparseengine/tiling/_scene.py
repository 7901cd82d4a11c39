"""A scene on disk: chunks go in, are regrouped into tiles, and come out with the results."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..io import PointCloud
from ..io._cloud import concatenate
from ._grid import TileGrid, TileKey

__all__ = ["Outputs", "Scene", "Tile"]

Outputs = dict[str, np.ndarray]


class Tile(NamedTuple):
    points: PointCloud  # in the scene's order, halo included
    own: np.ndarray  # which points are not halo
    origins: list[tuple[int, np.ndarray]]  # the own points' rows in each chunk


def _joined(pieces: list[Tile]) -> Tile:
    points, own, origins = zip(*pieces, strict=True)
    return Tile(concatenate(points), np.concatenate(own), [o for some in origins for o in some])


def _subset(piece: Tile, rows: np.ndarray, own: np.ndarray) -> Tile:
    """Some `rows` of one chunk's piece of a tile, of which only those marked may stay `own`."""
    own = own & piece.own[rows]
    places = (np.cumsum(piece.own) - 1)[rows[own]]
    return Tile(piece.points[rows], own, [(chunk, at[places]) for chunk, at in piece.origins])


def _dealt(first: int, count: int, hands: int) -> Iterator[tuple[TileKey, np.ndarray, np.ndarray]]:
    """Rows dealt evenly into `hands`, by the golden ratio so as not to follow a scanner's beat."""
    hand = (np.arange(first, first + count) * 0.6180339887498949 % 1 * hands).astype(np.int64)
    for index in range(hands):
        rows = np.flatnonzero(hand == index)
        yield (index, hands), rows, np.ones(len(rows), bool)


class Scene:
    def __init__(self, grid: TileGrid, folder: str | Path) -> None:
        self._grid, self._folder = grid, Path(folder)
        self._chunks = self._chunks_returned = 0
        self._seen: collections.Counter[TileKey] = collections.Counter()
        self._owners: set[TileKey] = set()
        self.size = 0
        self.has_dealt = False  # whether a tile was too dense to be split by area

    def _append(self, name: str, piece: Any) -> None:
        with open(self._folder / name, "ab") as file:
            pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)

    def _take(self, name: str) -> Iterator[Any]:
        with open(self._folder / name, "rb") as file:
            while file.peek(1):
                yield pickle.load(file)
        (self._folder / name).unlink()

    def add_chunk(self, chunk: PointCloud) -> None:
        for key, rows, own in self._grid.split(chunk.xyz):
            self._append(f"tile{key}", Tile(chunk[rows], own, [(self._chunks, rows[own])]))
            self._seen[key] += len(rows)
            if own.any():
                self._owners.add(key)
        self._chunks += 1
        self.size += len(chunk)

    def add_context(self, chunk: PointCloud) -> None:
        """Points that the tiles see, but that get no results. They come after the last chunk."""
        for key, rows, own in self._grid.split(chunk.xyz):
            if key in self._owners:
                self._append(f"tile{key}", Tile(chunk[rows], np.zeros_like(own), []))
                self._seen[key] += len(rows)

    def tiles(self, max_points: int | None = None) -> Iterator[Tile]:
        """Largest first: ranks get like work in each round, and lack of memory shows at once."""
        for key in sorted(self._owners, key=lambda key: (-self._seen[key], key)):
            yield from self._parts(f"tile{key}", self._seen[key], self._grid, max_points)

    def _parts(
        self, name: str, count: int, grid: TileGrid, max_points: int | None
    ) -> Iterator[Tile]:
        """A tile, or if it has too many points its parts, without ever holding the whole."""
        if max_points is None or count <= max_points:
            yield _joined(list(self._take(name)))
            return
        finer, owners = grid.halved(), set()
        seen: collections.Counter[str] = collections.Counter()
        self.has_dealt |= finer is None
        dealt, hands = 0, -(-count // max_points)
        for piece in self._take(name):
            size = len(piece.own)
            for key, rows, own in (
                finer.split(piece.points.xyz) if finer else _dealt(dealt, size, hands)
            ):
                part = _subset(piece, rows, own)
                self._append(f"{name}{key}", part)
                seen[f"{name}{key}"] += len(rows)
                if part.own.any():
                    owners.add(f"{name}{key}")
            dealt += size
        limit = max_points if finer else None  # dealt hands are as even as they will get
        for part_name, size in seen.items():
            if part_name in owners:
                yield from self._parts(part_name, size, finer or grid, limit)
            else:
                (self._folder / part_name).unlink()

    def add_results(self, tile: Tile, outputs: Outputs) -> None:
        """`outputs` has a row for each of the tile's own points."""
        start = 0
        for chunk, rows in tile.origins:
            piece = {name: values[start : start + len(rows)] for name, values in outputs.items()}
            self._append(f"chunk{chunk}", (rows, piece))
            start += len(rows)

    def take_results(self, count: int) -> Outputs | None:
        """The results for the next chunk, which has `count` points; None if it has none."""
        name = f"chunk{self._chunks_returned}"
        self._chunks_returned += 1
        pieces = list(self._take(name)) if (self._folder / name).exists() else []
        if sum(len(rows) for rows, _ in pieces) != count:
            raise RuntimeError("a source file changed while it was being labelled")
        if not pieces:
            return None
        if any(piece.keys() != pieces[0][1].keys() for _, piece in pieces):
            raise ValueError("predict must return the same names for every tile")
        order = np.argsort(np.concatenate([rows for rows, _ in pieces]), kind="stable")
        return {key: np.concatenate([p[key] for _, p in pieces])[order] for key in pieces[0][1]}
