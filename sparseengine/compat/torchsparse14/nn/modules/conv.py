"""Convolution."""

from __future__ import annotations

from typing import Any

from ....._compat_api import Epilogue, fusing
from ....torchsparse._convolution import Convolution
from ..functional.conv import conv3d

__all__ = ["Conv3d"]


class Conv3d(Convolution):
    """Keeps its input's sites at stride 1. A transposed layer returns to the input sites of the
    layer with the same size and stride."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self._set_window(kernel_size, stride, dilation, transposed)
        self._set_parameters(in_channels, out_channels, bias, self.kernel_volume == 1)

    def _convolved(self, x: Any, epilogue: Epilogue | None) -> Any:
        settings = self.kernel_size, self.bias, self.stride, self.dilation, self.transposed
        return conv3d(x, self.kernel, *settings, _epilogue=epilogue)


fusing.CONVOLUTIONS.append(Conv3d)
