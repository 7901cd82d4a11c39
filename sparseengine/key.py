"""Handles to immutable coordinate sets."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from ._backends import streams
from ._backends.maps import RowMap, Side, cached
from ._frame import Bounds, Frame
from ._stored import load_state, save_state
from ._traced.breaks import Placed, untraced, untraced_if_live

if TYPE_CHECKING:
    from . import _C
    from .manager import CoordinateManager

__all__ = ["CoordinateKey"]


@dataclass(eq=False, slots=True)
class _SetState:
    """Attached to the native set. It must hold no key, or the set could never be freed."""

    manager: CoordinateManager
    frame: Frame
    device: torch.device
    coordinates: torch.Tensor
    side: Side
    views: dict[Any, Any] = field(default_factory=dict)
    key: weakref.ref[CoordinateKey] | None = None


def wrap(
    native: _C.Key, manager: CoordinateManager, frame: Frame, device: torch.device
) -> CoordinateKey:
    """The key of a native set; the other arguments matter only the first time."""
    state = native.attach(None)
    if state is None:
        with torch.inference_mode(False):
            coordinates = native.coordinates().view(-1, 1 + len(frame.stride)).to(device)
            order = native.order()
            side = Side(coordinates.shape[0], None if order is None else order.to(device))
        state = native.attach(_SetState(manager, frame, coordinates.device, coordinates, side))
    return _key_of(native, state)


def _key_of(native: _C.Key, state: _SetState) -> CoordinateKey:
    key = None if state.key is None else state.key()
    if key is None:
        key = CoordinateKey.__new__(CoordinateKey)
        key._bind(native, state)
    return key


class CoordinateKey(Placed):
    """An immutable set of distinct sites in a fixed row order. Equal keys name the same set.

    Keys come from a `CoordinateManager` or from `SparseTensor.key`. A set and its cached kernel
    maps live for as long as a key to it, or to a coarser set made from it, does.
    """

    __slots__ = ("__weakref__", "_native", "_state")
    _live = True  # False for the stand-ins of a MapPlan.

    def __init__(self) -> None:
        raise TypeError("keys come from CoordinateManager.insert or SparseTensor.key")

    def _bind(self, native: _C.Key, state: _SetState) -> None:
        self._native, self._state = native, state
        state.key = weakref.ref(self)

    @property
    def coordinates(self) -> torch.Tensor:
        """int32 [rows, 1 + D], batch index first. A copy: writing to it does not move the sites."""
        return self._coordinates.clone()

    @property
    def stride(self) -> tuple[int, ...]:
        """The spacing of the sites on each axis, in units of the finest grid."""
        return self._state.frame.stride

    @property
    def ndim(self) -> int:
        return len(self._state.frame.stride)

    @property
    def batch_size(self) -> int:
        return self._state.frame.batch_size

    @property
    def bounds(self) -> Bounds | None:
        """(lower, upper) in units of the finest grid, upper excluded; None if unbounded."""
        return self._state.frame.bounds

    @property
    def voxel_size(self) -> tuple[float, ...] | None:
        """The size of a cell of the finest grid."""
        return self._state.frame.voxel_size

    @property
    def origin(self) -> tuple[float, ...] | None:
        """Where coordinate 0 lies, in float64."""
        return self._state.frame.origin

    @property
    def device(self) -> torch.device:
        return self._state.device

    @property
    def manager(self) -> CoordinateManager:
        return self._state.manager

    @property
    @untraced
    def parent(self) -> CoordinateKey | None:
        """The nearest finer set that this one comes from."""
        native = self._native.parent()
        return None if native is None else _key_of(native, native.attach(None))

    def to(self, device: torch.device | str | int) -> CoordinateKey:
        """The same sites, with their ancestors, on another device."""
        target = torch.empty(0, device=device).device
        return self if target == self.device else self._moved(target)

    @untraced
    def _moved(self, target: torch.device) -> CoordinateKey:
        parent = self.parent
        moved_parent = None if parent is None else parent.to(target)
        return self.manager._insert(self._coordinates.to(target), self._frame, False, moved_parent)[
            0
        ]

    @property
    def _rows(self) -> int:
        """As `len`, which would tie an exported graph to one row count."""
        return self._state.side.rows

    @property
    def _frame(self) -> Frame:
        return self._state.frame

    @property
    def _coordinates(self) -> torch.Tensor:
        """The set's own storage, which must never be written or handed out."""
        if not is_compiling():
            streams.share(self._state.coordinates)
        return self._state.coordinates

    def _items(self) -> RowMap:
        """Carries each row to its batch item."""
        return cached(
            self._state.views,
            "items",
            lambda: RowMap(None, self._coordinates[:, 0].contiguous(), len(self), self.batch_size),
        )

    def __len__(self) -> int:
        return self._state.side.rows

    def __bool__(self) -> bool:
        return True

    @untraced_if_live
    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateKey) and self._state is other._state

    def __hash__(self) -> int:
        return id(self._state)

    def __repr__(self) -> str:
        return (
            f"CoordinateKey(rows={len(self)}, stride={self.stride}, batch_size={self.batch_size})"
        )

    def __copy__(self) -> CoordinateKey:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> CoordinateKey:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Sending a tensor to another process moves its storage, so the set's own must stay behind.
        return save_state(
            coordinates=self._coordinates.clone(),
            manager=self.manager,
            parent=self.parent,
            **self._frame._asdict(),
        )

    def __setstate__(self, state: object) -> None:
        manager, *rest = load_state(
            state, "CoordinateKey", "manager", "coordinates", "parent", *Frame._fields
        )
        if not hasattr(manager, "_restore"):
            raise ValueError("the stored CoordinateKey is damaged: it has no manager")
        key = manager._restore(*rest)
        self._bind(key._native, key._state)


def check_key(value: object, name: str) -> CoordinateKey:
    if not isinstance(value, CoordinateKey):
        raise TypeError(f"{name} must be a CoordinateKey, got {type(value).__name__}")
    return value
