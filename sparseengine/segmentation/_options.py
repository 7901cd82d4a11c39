"""The options of labelling."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence

from .._arguments import INT32_MAX, integer
from ._codes import UNCLASSIFIED
from ._source import Reading

MAX_TURNS = 8
MAX_SIDE = 1024  # voxels, of a tile or a halo; features are worked out on rasters of their size


class IneffectiveOption(UserWarning):
    """An option has no effect. The command makes this an error."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(Reading):
    """See `classify`."""

    dimension: str | None = None
    keep: Sequence[int] = ()
    only_unclassified: bool = False
    include_noise: bool = False
    confidence: bool = False
    height_above_ground: bool = False
    turns: int = 1
    tile_size: int | None = None
    halo: int = 32
    max_points: int = 800_000
    amp: bool = False
    # Not in the repr, whose digest marks the files that any release has finished.
    int8: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        integer(self.turns, "turns", 1, MAX_TURNS)
        integer(self.max_points, "max_points", 1, INT32_MAX)
        integer(self.halo, "halo", 0, INT32_MAX)
        if self.tile_size is not None:
            integer(self.tile_size, "tile_size", 1, 2**62)
        if max(self.tile_size or 0, self.halo) > MAX_SIDE:
            message = f"--tile-size and --halo have no effect beyond {MAX_SIDE} voxels"
            warnings.warn(message, IneffectiveOption, stacklevel=2)
        if not isinstance(self.keep, list):
            raise TypeError(f"keep must be a list of codes, got {self.keep!r}")
        for code in self.keep:
            integer(code, "a code to keep", -(2**63), 2**63 - 1)
            if self.only_unclassified and code not in UNCLASSIFIED:
                raise ValueError(
                    f"--keep {code} has no effect: --only-unclassified keeps it anyway"
                )
