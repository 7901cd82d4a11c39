"""The array class of spconv's voxelizers, and the activations that a layer can apply."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch

from ...._compat_api import checks

__all__ = ["Activation", "Tensor", "from_numpy"]

# cumm's number for each type is its position here.
_DTYPES = (
    torch.float32, torch.int32, torch.int16, torch.int8, torch.float64, torch.bool, torch.uint8,
    torch.float16, torch.int64, torch.uint16, torch.uint32, torch.uint64, torch.bfloat16,
)  # fmt: skip


class Tensor:
    """A torch tensor under cumm's names. `dtype` is a number, and `device` is -1 on the CPU."""

    def __init__(self, data: torch.Tensor | None = None) -> None:
        if data is not None and not (isinstance(data, torch.Tensor) and data.dtype in _DTYPES):
            raise TypeError(f"expected a real torch tensor, got {checks.describe(data)}")
        self._data = torch.empty(0) if data is None else data.detach()

    shape = property(lambda self: list(self._data.shape))
    stride = property(lambda self: list(self._data.stride()))
    ndim = property(lambda self: self._data.ndim)
    size = property(lambda self: self._data.numel())
    itemsize = property(lambda self: self._data.element_size())
    dtype = property(lambda self: _DTYPES.index(self._data.dtype))
    device = property(lambda self: -1 if self._data.device.type == "cpu" else 0)

    def dim(self, axis: int) -> int:
        return self._data.shape[axis]

    def empty(self) -> bool:
        return not self.size

    def bytesize(self) -> int:
        return self._data.nbytes

    def is_contiguous(self) -> bool:
        return self._data.is_contiguous()

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(self._data[index])

    def slice_first_axis(self, start: int, end: int) -> Tensor:
        return self[start:end]

    def view(self, shape: list[int]) -> Tensor:
        return Tensor(self._data.view(shape))

    def clone(self) -> Tensor:
        return Tensor(self._data.clone())

    def cpu(self) -> Tensor:
        return Tensor(self._data.to("cpu", copy=True))

    def cuda(self) -> Tensor:
        return Tensor(self._data.cuda())

    def numpy(self) -> np.ndarray:
        """A copy."""
        return self.cpu().numpy_view()

    def numpy_view(self) -> np.ndarray:
        """The same memory, which the array keeps alive."""
        return self._data.numpy()

    def __repr__(self) -> str:
        return f"Tensor({self._data!r})"


def from_numpy(arr: np.ndarray) -> Tensor:
    """Shares the memory of an array that is contiguous and writable, and copies any other."""
    if not isinstance(arr, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, got {checks.describe(arr)}")
    return Tensor(torch.from_numpy(np.require(arr, arr.dtype.newbyteorder("="), ["C", "W"])))


class Activation:
    """Not an `Enum`: cumm's pickles make a blank member first, and then set its value."""

    _NAMES = "None_", "ReLU", "Sigmoid", "LeakyReLU"
    None_: ClassVar[Activation]
    ReLU: ClassVar[Activation]
    Sigmoid: ClassVar[Activation]
    LeakyReLU: ClassVar[Activation]

    def __init__(self, value: int) -> None:
        self.__setstate__(value)

    def __setstate__(self, value: int) -> None:
        self.value = checks.integer(value, "an activation's value", 0, len(self._NAMES) - 1)
        self.name = self._NAMES[value]

    def __reduce__(self) -> tuple[Any, ...]:
        return Activation, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and other.value == self.value

    def __int__(self) -> int:
        return self.value

    __hash__ = __int__

    def __repr__(self) -> str:
        return f"Activation.{self.name}"


for _value, _name in enumerate(Activation._NAMES):
    setattr(Activation, _name, Activation(_value))
