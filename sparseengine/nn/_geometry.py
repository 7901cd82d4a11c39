"""What convolution and pooling layers share: a geometry that is worked out once."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.compiler import is_compiling

from .._coords.geometry import Geometry

_SETTINGS = ("ndim", "kernel_size", "stride", "padding", "output_padding", "dilation", "sites")


def check_rule(sites: object) -> str | None:
    if sites is not None and not isinstance(sites, str):
        raise TypeError(
            "a layer's sites= names a rule; pass actual sites when calling it: layer(x, sites)"
        )
    return sites


def check_given(sites: object) -> None:
    if isinstance(sites, str):
        raise TypeError(
            f"a rule belongs in the constructor (sites={sites!r}); a call takes actual sites"
        )


class SpatialLayer(nn.Module):
    """Keeps its geometry until one of the settings is assigned."""

    _known_geometry: Geometry | None = None

    def _work_out_geometry(self, ndim: int) -> Geometry:
        raise NotImplementedError

    def _geometry(self, ndim: int) -> Geometry:
        known = self._known_geometry
        if known is None or len(known.stride) != ndim:
            known = self._work_out_geometry(ndim)
            # A list could be changed in place, unnoticed.
            fixed = not any([isinstance(getattr(self, name, None), list) for name in _SETTINGS])
            if fixed and not is_compiling():
                self._known_geometry = known
        return known

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            vars(self).pop("_known_geometry", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_known_geometry", None)  # A pickle would tie its class to one place for ever.
        return state
