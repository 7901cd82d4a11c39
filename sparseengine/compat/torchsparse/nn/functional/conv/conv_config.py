"""A convolution's config. `kmap_mode` and `downsample_mode` change results; the rest are hints."""

from __future__ import annotations

import enum
from typing import Any

from .conv_mode import ConvMode
from .utils import AttributeDict

__all__ = [
    "Dataflow", "clear_global_conv_config", "get_default_conv_config", "get_global_conv_config",
    "set_global_conv_config",
]  # fmt: skip


class Dataflow(enum.Enum):
    ImplicitGEMM = 0
    GatherScatter = 1
    FetchOnDemand = 2
    CodedCSR = 3


_default = AttributeDict(
    kmap_mode="hashmap_on_the_fly", downsample_mode="spconv", dataflow=Dataflow.ImplicitGEMM,
    ifsort=False, split_mask_num=1, split_mask_num_bwd=3, epsilon=0.0, mm_thresh=0, FOD_fusion=True,
)  # fmt: skip
_global: Any = None


def get_default_conv_config(
    conv_mode: ConvMode = ConvMode.mode0, training: bool = False
) -> AttributeDict:
    """The default itself, so changing it changes every layer without another config."""
    return _default


def get_global_conv_config() -> Any:
    return _global


def set_global_conv_config(conv_config: dict[str, Any]) -> None:
    """For the layers without a config of their own. Missing keys are filled from the default."""
    global _global
    conv_config.update(_default | conv_config)
    _global = conv_config


def clear_global_conv_config() -> None:
    global _global
    _global = None


def _modes_of(config: Any) -> tuple[str, str]:
    """The `kmap_mode` and the `downsample_mode` of a layer with this config, or with None."""
    config = (_global or _default) if config is None else config
    kmap, downsample = (config.get(key, _default[key]) for key in ("kmap_mode", "downsample_mode"))
    return kmap, downsample
