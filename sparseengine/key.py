"""Handles to immutable coordinate sets."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch

from ._coords.grid import Bounds, Grid, Origin
from ._coords.live import LiveSites
from ._coords.sites import Sites
from ._stored import load_state, save_state
from ._torch.tracing import HasCoordinates, untraced, untraced_if_live

if TYPE_CHECKING:
    from .manager import CoordinateManager

__all__ = ["CoordinateKey"]


class CoordinateKey(HasCoordinates):
    """An immutable set of distinct sites in a fixed row order. Equal keys name the same set.

    Keys come from a `CoordinateManager` or from `SparseTensor.key`; calling the class raises
    TypeError. A set and its cached kernel maps live for as long as a key to it, or to a coarser set
    made from it, does.
    """

    __slots__ = ("__weakref__", "_sites")
    _sites: Sites

    def __init__(self) -> None:
        raise TypeError("keys come from CoordinateManager.insert or SparseTensor.key")

    @property
    def coordinates(self) -> torch.Tensor:
        """int32 [rows, 1 + D], batch index first. A copy: writing to it does not move the sites."""
        return self._sites.coordinates().clone()

    @property
    def stride(self) -> tuple[int, ...]:
        """The spacing of the sites on each axis, in units of the finest grid."""
        return self._sites.stride

    @property
    def ndim(self) -> int:
        return len(self._sites.stride)

    @property
    def batch_size(self) -> int:
        return self._sites.batch_size

    @property
    def bounds(self) -> Bounds | None:
        """(lower, upper) in units of the finest grid, upper excluded; None if unbounded."""
        return self._sites.bounds

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """The size of a cell of the finest grid."""
        return self._sites.live().grid.voxel_size

    @property
    def origin(self) -> Origin | None:
        """Where coordinate 0 lies, in float64: a tuple, or one for each item if they differ."""
        return self._sites.live().grid.origin

    @property
    def device(self) -> torch.device:
        return self._sites.device

    @property
    def manager(self) -> CoordinateManager:
        return self._sites.live().manager

    @property
    @untraced
    def parent(self) -> CoordinateKey | None:
        """The nearest finer set that this one comes from."""
        parent = self._sites.live().parent()
        return None if parent is None else key_of(parent)

    def to(self, device: torch.device | str | int) -> CoordinateKey:
        """Copy the sites, and the finer sets that they come from, to another device.

        Args:
            device: The target device.

        Returns:
            A key to the same sites in the same order, or this key if it is already on `device`.
        """
        target = torch.empty(0, device=device).device
        return self if target == self.device else self._moved(target)

    @untraced
    def _moved(self, target: torch.device) -> CoordinateKey:
        return key_of(self._sites.live().to(target))

    @property
    def _is_live(self) -> bool:
        return self._sites.is_live

    def __len__(self) -> int:
        return self._sites.rows

    def __bool__(self) -> bool:
        return True

    @untraced_if_live
    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateKey) and self._sites == other._sites

    def __hash__(self) -> int:
        return hash(self._sites)

    def __repr__(self) -> str:
        batch = f"batch_size={self.batch_size}" if self._is_live else "in a MapPlan"
        return f"CoordinateKey(rows={self._sites.rows}, stride={self.stride}, {batch})"

    def __copy__(self) -> CoordinateKey:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> CoordinateKey:
        return self

    def __getstate__(self) -> dict[str, Any]:
        grid = self._sites.live().grid
        # Sending a tensor to another process moves its storage, so the set's own must stay behind.
        return save_state(
            2 if grid.origin_count else 1,
            coordinates=self.coordinates,
            manager=self.manager,
            parent=self.parent,
            **grid._asdict(),
        )

    def __setstate__(self, state: object) -> None:
        manager, *rest = load_state(
            state, "CoordinateKey", "manager", "coordinates", "parent", *Grid._fields, newest=2
        )
        if not hasattr(manager, "_restore"):
            raise ValueError("the stored CoordinateKey is damaged: it has no manager")
        sites = self._sites = manager._restore(*rest)
        sites.state.key = weakref.ref(self)


def key_of(sites: Sites) -> CoordinateKey:
    """A live set has one key at a time, so that keys work in weak dictionaries."""
    if isinstance(sites, LiveSites) and sites.state.key and (known := sites.state.key()):
        return known
    key = object.__new__(CoordinateKey)
    key._sites = sites
    if isinstance(sites, LiveSites):
        sites.state.key = weakref.ref(key)
    return key


def sites_of(key: object, name: str = "key") -> Sites:
    if not isinstance(key, CoordinateKey):
        raise TypeError(f"{name} must be a CoordinateKey, got {type(key).__name__}")
    return key._sites
