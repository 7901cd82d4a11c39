"""Convolution."""

from __future__ import annotations

from typing import Any

from ....._compat_api import Epilogue, checks, fusing
from ..._convolution import Convolution
from ..functional.conv.conv import conv3d

__all__ = ["Conv3d"]


class Conv3d(Convolution):
    """Keeps its input's sites at stride 1. A transposed layer returns to the input sites of the
    layer with the same size and stride, unless it is generative.

    On an axis of odd size and stride 1 the padding is half the size, whatever is given.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if generative and not transposed:
            raise ValueError("a generative layer needs transposed=True")
        self._set_window(kernel_size, stride, dilation, transposed)
        given = checks.per_axis(padding, 3, "padding", 0)
        axes = zip(self.kernel_size, self.stride, given, strict=True)
        self.padding = tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in axes)
        self.generative, self._config = generative, config
        self._set_parameters(in_channels, out_channels, bias, self._is_matrix_product())

    def _convolved(self, x: Any, epilogue: Epilogue | None) -> Any:
        return conv3d(
            x, self.kernel, self.kernel_size, self.bias, self.stride, self.padding, self.dilation,
            self._config, self.transposed, self.generative, _epilogue=epilogue,
        )  # fmt: skip


fusing.CONVOLUTIONS.append(Conv3d)
