"""The options of training."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from .._arguments import INT32_MAX, choice, integer
from ._model import NETWORKS
from ._source import Reading

VOXEL_SIZES = (0.5, 3.0)
WIDTHS = (16, 32, 48, 64, 64, 64, 48, 32, 16)
LEAST_AERIAL_VOXEL = 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions(Reading):
    """See `train`."""

    label: str | None = None
    classes: Mapping[str, Sequence[int]] | None = None
    attributes: Sequence[str] | None = None
    voxel_size: float | Sequence[float] | None = None
    widths: Sequence[int] | None = None
    steps: int = 900
    crop_size: int = 28
    batch_size: int = 6
    learning_rate: float = 0.005
    seed: int = 0
    terrain: bool | None = None
    variety: float = 0.5
    balance: float = 0.8
    made_up: int = 0
    amp: bool = False
    save_every: int = 100
    resume: bool = False
    network: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("steps", "crop_size", "batch_size", "save_every"):
            integer(getattr(self, name), name, 1, INT32_MAX)
        if self.network is not None:
            choice(self.network, "network", NETWORKS)
        integer(self.seed, "seed", 0, 2**63 - 1)
        integer(self.made_up, "made_up", 0, INT32_MAX)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate}")
        if not 0 < self.variety <= 1:
            raise ValueError(f"variety must be above 0 and at most 1, got {self.variety}")
        if not 0 <= self.balance <= 1:
            raise ValueError(f"balance must be from 0 to 1, got {self.balance}")
        if isinstance(self.attributes, str):
            raise TypeError(f"attributes must be a list of names, not {self.attributes!r}")
        least, most = self.voxel_sizes
        if not 0 < least <= most <= 16 * least < math.inf:
            raise ValueError(
                "voxel_size is a positive size, or the smallest and one up to 16 times as large; "
                f"got {self.voxel_size}"
            )
        if self.widths is not None and (len(self.widths) % 2 == 0 or min(self.widths) < 1):
            raise ValueError(
                f"widths are 2 L + 1 channel counts for L levels, got {list(self.widths)}"
            )

    @property
    def voxel_sizes(self) -> tuple[float, float]:
        given = VOXEL_SIZES if self.voxel_size is None else self.voxel_size
        sizes = list(given) if isinstance(given, Sequence) else [given]
        if len(sizes) not in (1, 2):
            raise ValueError(
                f"voxel_size is one size, or the smallest and the largest; got {sizes}"
            )
        return float(sizes[0]), float(sizes[-1])
