"""MinkowskiEngine's rules for naming coordinate sets and for choosing a layer's output sites."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch

from ..._compat_api import (
    Cells,
    Grid,
    RowMap,
    insert,
    item_origins,
    key_of,
    recording,
    scaled,
    tracing,
    unite,
    unite_rows,
)
from ...key import CoordinateKey
from ...manager import CoordinateManager
from ._common import axis_values, floored, site_rows
from ._key import CoordinateMapKey, Family, bound_key, check_key
from ._maps import expanded_sites, floored_sites
from ._points import Points
from .MinkowskiKernelGenerator import KernelGenerator

Insertion = tuple[CoordinateMapKey, torch.Tensor | None, torch.Tensor | None]

_serial_numbers = itertools.count()
_FOR_PLANS = CoordinateManager()  # A tracer cannot make one.


def _grid_of(rows: torch.Tensor, stride: Cells) -> Cells:
    """The stride, if the rows lie on its grid; else the finest grid."""
    finest = (1,) * len(stride)
    if stride == finest or 0 in stride:
        return finest
    # An exported file refuses rows that do not.
    is_off = not recording.is_recording() and bool((rows[:, 1:] % rows.new_tensor(stride)).any())
    return finest if is_off else stride


class Registry:
    """Keeps the unnamed sets and those that the user named. The rest go with their last key."""

    _planned = False

    def __init__(self, D: int, planned: bool = False) -> None:
        self.D, self._planned = D, planned
        self._native = _FOR_PLANS if planned else CoordinateManager()
        self._kept = {"": Family("")}
        self._first_field: CoordinateMapKey | None = None
        # In a planned model it lives for one call, which a tracer must be able to follow.
        names: Any = dict if planned else weakref.WeakValueDictionary
        self._passing: MutableMapping[str, Family] = names()
        self._fields: MutableMapping[str, CoordinateMapKey] = names()

    def _fresh_family(self, prefix: str) -> Family:
        name = f"{prefix}-{len(self._passing) if self._planned else next(_serial_numbers)}"
        while name in self._passing:  # An unpickled manager has names from another process.
            name = f"{prefix}-{next(_serial_numbers)}"
        family = self._passing[name] = Family(name)
        return family

    def _family(self, name: str) -> Family:
        return self._passing.get(name) or self._kept.setdefault(name, Family(name))

    def _register(self, stride: Cells, sites: CoordinateKey, name: str = "") -> CoordinateMapKey:
        """Under `name`, or under a fresh one if that is taken at this stride."""
        family = self._family(name)
        if stride in family.sets:
            family = self._fresh_family(name or "map")
        return family.add(stride, sites)

    def _register_points(self, stride: Cells, points: Points, name: str = "") -> CoordinateMapKey:
        if name in self._fields:
            name = f"{name or 'field'}-{next(_serial_numbers)}"
        key = self._fields[name] = bound_key(stride, Family(name), points)
        self._first_field = self._first_field or key
        return key

    def _keys_at(self, stride: Cells) -> list[CoordinateMapKey]:
        families = [*self._kept.values(), *self._passing.values()]
        return [family.key(stride) for family in families if stride in family.sets]

    def _bound(self, key: Any) -> CoordinateMapKey:
        """The key of a set of sites, from a key or a tensor stride."""
        if not isinstance(key, CoordinateMapKey):
            found = self._keys_at(axis_values(key, self.D, "a key or tensor stride", 0))
        elif isinstance(key._sites, CoordinateKey):
            return key
        elif key._sites is not None:
            raise TypeError("expected the key of a SparseTensor, got that of a TensorField")
        else:
            name = key.get_key()[1]
            found = [known for known in self._keys_at(key._stride) if known._name == name]
        if not found:
            raise ValueError(f"the coordinate manager has no sites for {key}")
        return found[0]

    def _bound_points(self, key: Any) -> CoordinateMapKey:
        if isinstance(check_key(key, "the key of a field")._sites, Points):
            return key
        found = self._fields.get(key.get_key()[1]) if key._sites is None else None
        if found is None:
            raise ValueError(f"the coordinate manager has no field for {key}")
        return found

    def _bound_rows(self, key: CoordinateMapKey) -> CoordinateMapKey:
        """For operations that take sites and points alike."""
        return key if isinstance(check_key(key, "the key")._sites, Points) else self._bound(key)

    @tracing.untraced
    def _insert(
        self,
        coordinates: Any,
        stride: Cells,
        name: str = "",
        batch_size: int = -1,
        distinct: bool = False,
    ) -> Insertion:
        rows = site_rows(coordinates)
        if rows.shape[1] != 1 + self.D:
            raise ValueError(f"got {rows.shape[1] - 1}D coordinates for a manager of D={self.D}")
        grid = Grid(_grid_of(rows, stride), batch_size)
        sites, first, inverse = insert(self._native, rows, grid, distinct=distinct)
        return self._register(stride, key_of(sites), name), first, inverse

    def _voxels(self, points: Points, stride: Cells, name: str = "") -> Insertion:
        """The cells that hold a field's points, in order of first occurrence."""
        if name or stride not in points.voxels:
            field = points.field
            cells = site_rows(torch.cat([field.batch[:, None], floored(field.points)], 1))
            if max(stride) > 1:
                cells -= cells % cells.new_tensor((1, *stride))
            made = self._insert(cells, stride, name, field.batch_size)
            points.voxels.setdefault(stride, made)
            return made
        return points.voxels[stride]

    def _strided(self, key: CoordinateMapKey, stride: Cells, name: str = "") -> CoordinateMapKey:
        """The set of the same name at the coarser stride, made by flooring if there is none."""
        coarser = key._stride if max(stride) == 1 else scaled(key._stride, stride)
        if coarser == key._stride and not name:
            return key
        family = self._family(name) if name else key._family
        if coarser in family.sets:
            return family.key(coarser)
        return family.add(coarser, key_of(floored_sites(key, coarser)))

    def _origin(self, rows: Any) -> CoordinateMapKey:
        """One site per batch item of some sites or points, so that row b belongs to item b."""
        stride, family = (0,) * self.D, self._kept[""]
        known = family.sets.get(stride)
        if (
            known is not None
            and rows.is_live
            and not recording.is_recording()
            and (len(known), known.device) != (rows.batch_size, rows.device)
        ):
            family = self._family(f"origin-{rows.batch_size}-{rows.device}")
        if stride in family.sets:
            return family.key(stride)
        if isinstance(rows, Points):
            return family.add(
                stride, key_of(item_origins(self._native, self.D, rows.batch_size, rows.device))
            )
        return family.add(stride, key_of(rows.item_origins()))

    def _pruned(self, key: CoordinateMapKey, mask: torch.Tensor) -> tuple[CoordinateMapKey, RowMap]:
        if isinstance(mask, torch.Tensor):
            mask = mask.to(key._sites.device, torch.bool if mask.dtype == torch.uint8 else None)
            # `scores.squeeze() > 0` has no axis left when there is one row.
            mask = mask.flatten() if mask.ndim == 0 or mask.shape[1:] == (1,) else mask
        sites, rows = key._set.live().select(mask)
        return self._fresh_family("pruned").add(key._stride, key_of(sites)), rows

    def _united(self, keys: Sequence[CoordinateMapKey]) -> tuple[CoordinateMapKey, list[RowMap]]:
        """The union has the first one's tensor stride."""
        sets = [key._set.live() for key in keys]
        strides = {sites.stride for sites in sets}
        if len(strides) > 1 and all(len(stride) == self.D for stride in strides):
            lists = [sites.coordinates() for sites in sets]
            batch_size = functools.reduce(torch.sym_max, [sites.batch_size for sites in sets])
            grid = Grid(_grid_of(torch.cat(lists), keys[0]._stride), batch_size)
            sites, maps = unite_rows(self._native, lists, grid)
        else:
            sites, maps = unite(self._native, sets)
        return self._fresh_family("merge").add(keys[0]._stride, key_of(sites)), maps

    def _output(
        self,
        key: CoordinateMapKey,
        kernel: KernelGenerator,
        transposed: bool,
        expand: bool,
        given: Any = None,
    ) -> CoordinateMapKey:
        """A layer's output sites. `given` is None, a key (perhaps blank) or coordinates."""
        if len(key._stride) != kernel.dimension:
            raise ValueError(
                f"a layer of dimension={kernel.dimension} got a {len(key._stride)}D tensor"
            )
        if isinstance(given, CoordinateMapKey):
            if given.is_key_set():
                return self._bound(given)
            given = None
        step = tuple(kernel.kernel_stride)
        if given is None and not (transposed or expand):
            return self._strided(key, step)
        stride = _refined(key._stride, step) if transposed else scaled(key._stride, step)
        if given is not None:
            return self._insert(site_rows(given).to(key._sites.device), stride)[0]
        unnamed = self._kept[""]
        if not expand and stride in unnamed.sets:
            return unnamed.key(stride)
        return self._register(stride, key_of(expanded_sites(key, stride, kernel, transposed)))

    def __getstate__(self) -> dict[str, Any]:
        # The first field is left out: it holds its points, which may be part of a graph.
        return {**vars(self), "_passing": dict(self._passing), "_fields": {}, "_first_field": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._passing = weakref.WeakValueDictionary(state["_passing"])
        self._fields = weakref.WeakValueDictionary()


def _refined(stride: Cells, step: Cells) -> Cells:
    if any([have % by for have, by in zip(stride, step, strict=True)]):
        raise ValueError(
            f"a transposed layer of stride {list(step)} cannot refine a tensor of tensor_stride "
            f"{list(stride)}; give the input a tensor_stride that it divides"
        )
    return tuple([have // by for have, by in zip(stride, step, strict=True)])
