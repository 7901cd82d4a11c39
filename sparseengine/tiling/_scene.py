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


class Scene:
    def __init__(self, grid: TileGrid, folder: str) -> None:
        self._grid, self._folder = grid, Path(folder)
        self._chunks = self._chunks_returned = 0
        self._seen: collections.Counter[TileKey] = collections.Counter()
        self._owners: set[TileKey] = set()
        self.size = 0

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

    def keys(self) -> list[TileKey]:
        """Largest first: ranks get like work in each round, and lack of memory shows at once."""
        return sorted(self._owners, key=lambda key: (-self._seen[key], key))

    def take_tile(self, key: TileKey) -> Tile:
        points, own, origins = zip(*self._take(f"tile{key}"), strict=True)
        return Tile(concatenate(points), np.concatenate(own), [origin for (origin,) in origins])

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
