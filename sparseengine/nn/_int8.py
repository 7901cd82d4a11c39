"""What an int8 convolution layer holds in place of its weight. The layer keeps its class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._coords.offset_map import AnyOffsetMap
from .._primitives.quantized import MAX_PAIR, largest_pairs, quantized_gemm
from .._torch.tracing import is_traced
from ..functional._gemm import WeightStandIn

# The layers that take a `WeightStandIn`, with the name of their weight. Each has
# `_grouped_weight()`, which views a float weight as [volume, in / groups, groups, out / groups].
QUANTIZABLE: dict[type, str] = {}


class Int8Weight(nn.Module, WeightStandIn):
    """The operands of `quantized_gemm`.

    `shape`, `dtype` and `device` are those that the float weight would have, since programs take
    them from a weight to prepare their inputs.
    """

    integers: Tensor  # int8 [volume, in / groups, groups, out / groups]
    input_factor: Tensor  # float32 [in]
    zero_point: Tensor  # uint8 []
    scale: Tensor  # float32 [out]

    def __init__(
        self,
        replaced: Tensor,
        integers: Tensor,
        input_factor: Tensor,
        zero_point: int,
        scale: Tensor,
    ) -> None:
        super().__init__()
        self.shape, self.ndim, device = replaced.shape, replaced.ndim, replaced.device
        # Follows `.half()` and `.to()`, and answers `next(model.parameters()).dtype`.
        self.empty = nn.Parameter(replaced.new_empty(0), requires_grad=False)
        self.register_buffer("integers", integers.to(device))
        self.register_buffer("input_factor", input_factor.to(device))
        self.register_buffer("zero_point", torch.tensor(zero_point, dtype=torch.uint8).to(device))
        self.register_buffer("scale", scale.to(device))
        self._zero_point = zero_point  # Reading the buffer would wait for a GPU, or end a graph.
        self.eval()

    @property
    def dtype(self) -> torch.dtype:
        return self.empty.dtype

    @property
    def device(self) -> torch.device:
        return self.empty.device

    def convolve(self, features: Tensor, offsets: AnyOffsetMap, *rest: Any) -> Tensor:
        is_readable = features.is_cpu and not is_traced(features)
        zero_point = int(self.zero_point) if is_readable else self._zero_point
        return quantized_gemm(
            features, self.integers, offsets, self.input_factor, zero_point, self.scale, *rest
        )

    def centre(self) -> Tensor:
        integers = self.integers[len(self.integers) // 2, :, 0]
        return (integers * self.scale * self.input_factor[:, None]).to(self.dtype)

    def as_float(self) -> Tensor:
        raise TypeError(
            "this layer's weight is in int8, and only the layer itself can apply it; use the "
            "model that was given to quantize"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Buffers follow a change of device, but keep their dtypes."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast = result.dtype != tensor.dtype and tensor.numel() > 0
            return tensor.to(result.device) if is_cast else result

        return super()._apply(convert, recurse)

    def _check_stored(self, state_dict: dict[str, Any], prefix: str) -> None:
        """What torch would load without complaint."""
        for name, buffer in self.named_buffers():
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype != buffer.dtype:
                raise TypeError(
                    f"{prefix}{name} must be {buffer.dtype}, got {given.dtype}; convert an int8 "
                    "model after loading it, not its state dict"
                )
        integers = state_dict.get(prefix + "integers")
        if not isinstance(integers, Tensor) or integers.shape != self.integers.shape:
            return
        if not integers.is_meta and largest_pairs(integers.short()).max() > MAX_PAIR:
            raise ValueError(
                f"{prefix}integers did not come from quantize: the weights of two neighbouring "
                f"input channels exceed {MAX_PAIR} in absolute sum, so sums could overflow"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._check_stored(state_dict, prefix)
        # Back ends keep packed weights by their storage, so new values need a new one.
        with torch.inference_mode(False):
            self.integers = self.integers.clone()
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not self.zero_point.is_meta:
            self._zero_point = int(self.zero_point)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, zero_point={self._zero_point}"
