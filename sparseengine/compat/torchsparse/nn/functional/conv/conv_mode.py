"""Settings that change no result. As in the original, layers take their modes from the config."""

from __future__ import annotations

import enum
from typing import Any

from ......_compat_api import checks
from ...._windows import DOWNSAMPLE_MODES, KMAP_MODES

__all__ = [
    "ConvMode", "get_conv_mode", "get_downsample_mode", "get_kmap_mode", "set_conv_mode",
    "set_downsample_mode", "set_kmap_mode",
]  # fmt: skip


class ConvMode(enum.Enum):
    mode0 = 0
    mode1 = 1
    mode2 = 2


_modes: dict[str, Any] = {
    "kmap": KMAP_MODES[0],
    "downsample": DOWNSAMPLE_MODES[0],
    "conv": ConvMode.mode0,
}


def get_kmap_mode() -> str:
    return _modes["kmap"]


def set_kmap_mode(kmap_mode: str) -> None:
    _modes["kmap"] = checks.choice(kmap_mode, "kmap_mode", KMAP_MODES)


def get_downsample_mode() -> str:
    return _modes["downsample"]


def set_downsample_mode(downsample_mode: str) -> None:
    _modes["downsample"] = checks.choice(downsample_mode, "downsample_mode", DOWNSAMPLE_MODES)


def get_conv_mode() -> ConvMode:
    return _modes["conv"]


def set_conv_mode(conv_mode: ConvMode | int) -> None:
    _modes["conv"] = ConvMode(conv_mode)
