"""The caches that the tensors of one forward pass share."""

from __future__ import annotations

import enum
from typing import Any

__all__ = [
    "TensorCache", "TensorCacheMode", "clear_global_tensor_cache", "get_global_tensor_cache",
    "get_tensor_cache_mode", "set_global_tensor_cache", "set_tensor_cache_mode",
]  # fmt: skip


class TensorCacheMode(enum.Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


class TensorCache:
    """`cmaps` has (coords, spatial_range) by stride, and `kmaps` a map by (stride, kernel size,
    the layer's stride, dilation). `hashmaps` stays empty."""

    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
_global_cache: TensorCache | None = None


def get_tensor_cache_mode() -> TensorCacheMode:
    return _mode


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    global _mode
    if not isinstance(mode, TensorCacheMode):
        raise TypeError(f"mode must be a TensorCacheMode, got {mode!r}")
    _mode = mode


def get_global_tensor_cache() -> TensorCache | None:
    return _global_cache


def set_global_tensor_cache(tensor_cache: TensorCache | None) -> None:
    global _global_cache
    _global_cache = tensor_cache


def clear_global_tensor_cache() -> None:
    set_global_tensor_cache(None)


def _cache_for_new_tensor() -> TensorCache:
    if _mode is TensorCacheMode.SEPARATE_TENSOR_CACHE:
        return TensorCache()
    cache = _global_cache or TensorCache()
    set_global_tensor_cache(cache)
    return cache
