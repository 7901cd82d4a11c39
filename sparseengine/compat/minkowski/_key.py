"""Keys: a tensor stride and a name, bound to a native coordinate set."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._compat_api import Cells, checks, sites_of, tracing
from ...key import CoordinateKey
from ._common import axis_values


class Family:
    """The sets that share a name, by tensor stride. It lives while a key of that name does."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sets: dict[Cells, CoordinateKey] = {}

    def key(self, stride: Cells) -> CoordinateMapKey:
        return bound_key(stride, self, self.sets[stride])

    def add(self, stride: Cells, sites: CoordinateKey) -> CoordinateMapKey:
        return bound_key(stride, self, self.sets.setdefault(stride, sites))


class CoordinateMapKey(tracing.HasCoordinates):
    """Names a set of sites or of points by (tensor stride, string id).

    `CoordinateMapKey(1 + D)` is blank, for an operation to fill in with its output sites.
    `CoordinateMapKey(tensor_stride, string_id)` is looked up in the manager that it is used with.
    """

    # The tensor stride may differ from that of the native set: global outputs have stride 0, and
    # sites that lie off their stride's grid are held on the finest one.
    _stride: Cells
    _name: str | None
    _family: Any = None
    _sites: Any = None  # A native CoordinateKey, or the Points of a field.
    _set: Any = None  # The `Sites` behind that key, or the same Points.

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str | None = None) -> None:
        if isinstance(tensor_stride, int):
            self._stride, self._name = (0,) * (tensor_stride - 1), None
        else:
            self.set_key(tensor_stride, string_id or "")

    def is_key_set(self) -> bool:
        return self._name is not None

    def get_coordinate_size(self) -> int:
        return 1 + len(self._stride)

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_key(self) -> tuple[list[int], str]:
        if self._name is None:
            raise ValueError("the CoordinateMapKey is blank: no operation has set it yet")
        return list(self._stride), self._name

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """Takes (tensor_stride, string_id) as two arguments or as one pair."""
        if string_id is None:
            tensor_stride, string_id = tensor_stride
        self._stride = axis_values(tensor_stride, len(tensor_stride), "tensor_stride", 0)
        self._name, self._family, self._sites, self._set = string_id, None, None, None

    @property
    def _is_live(self) -> bool:
        return self._set is None or self._set.is_live

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_set"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set = _set_of(self._sites)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CoordinateMapKey)
            and (self._stride, self._name) == (other._stride, other._name)
            and (self._set is None or other._set is None or self._set == other._set)
        )

    def __hash__(self) -> int:
        return hash((self._stride, self._name))

    def __repr__(self) -> str:
        name = f":{self._name}" if self._name else ""
        return f"coordinate map key:{list(self._stride) if self.is_key_set() else 'blank'}{name}"


def _set_of(sites: Any) -> Any:
    return sites_of(sites) if isinstance(sites, CoordinateKey) else sites


def bound_key(stride: Cells, family: Family, sites: Any) -> CoordinateMapKey:
    key = object.__new__(CoordinateMapKey)
    key._stride, key._name, key._family, key._sites = stride, family.name, family, sites
    key._set = _set_of(sites)
    return key


def check_key(key: object, name: str) -> CoordinateMapKey:
    if not isinstance(key, CoordinateMapKey):
        raise TypeError(f"{name} must be a CoordinateMapKey, got {checks.describe(key)}")
    return key


def fill(blank: CoordinateMapKey | None, key: CoordinateMapKey) -> None:
    """Tells a caller who passed a blank output key which sites the operation chose."""
    if blank is not None:
        vars(check_key(blank, "the output key")).update(vars(key))
