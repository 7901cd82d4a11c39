"""Which neighbours a kernel reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ._arguments import MAX_AXES, MAX_KERNEL_VOLUME, MAX_STRIDE, Ints, choice, integer, per_axis

__all__ = ["KernelShape"]


def _check_volume(volume: int) -> None:
    if not 1 <= volume <= MAX_KERNEL_VOLUME:
        raise ValueError(f"a kernel has {volume} offsets; the limits are 1 and {MAX_KERNEL_VOLUME}")


def _sizes(size: Ints, ndim: int | None) -> tuple[int, ...]:
    if ndim is None:
        ndim = len(size) if isinstance(size, Sequence) else 3
    return per_axis(size, integer(ndim, "ndim", 1, MAX_AXES), "kernel_size")


def _first_offset(size: int) -> int:
    return -(size // 2) if size % 2 else 0


def _block(sizes: Sequence[int]) -> np.ndarray:
    _check_volume(math.prod(sizes))
    return np.indices(sizes).reshape(len(sizes), -1).T + [_first_offset(n) for n in sizes]


class KernelShape:
    """An ordered list of distinct offsets, [volume, D]. Pass one wherever `kernel_size` is taken.

    Weight slice k multiplies the input at `output + offsets[k] * dilation * stride`, where the
    stride is the finer of the two tensors' strides.

    Args:
        offsets: Integer [volume, D] as a tensor, an array or nested lists, with D from 1 to 8 and
            no row repeated.

    >>> KernelShape([[0, 0], [1, 0]]).volume, KernelShape.cross(3).volume
    (2, 7)
    """

    __slots__ = ("_array", "_bytes", "_scaled")

    def __init__(self, offsets: Sequence[Sequence[int]] | torch.Tensor | np.ndarray) -> None:
        array = np.asarray(offsets.cpu() if isinstance(offsets, torch.Tensor) else offsets)
        if array.ndim != 2 or not 1 <= array.shape[1] <= MAX_AXES:
            raise ValueError(
                f"offsets must be [volume, D] with D from 1 to {MAX_AXES}, "
                f"got shape {list(array.shape)}"
            )
        _check_volume(len(array))
        if array.dtype.kind not in "iu":
            raise TypeError(f"offsets must be integers, got {array.dtype}")
        for extreme in (array.min(), array.max()):
            integer(extreme, "an offset", -MAX_STRIDE, MAX_STRIDE)
        distinct, counts = np.unique(array, axis=0, return_counts=True)
        if len(distinct) < len(array):
            raise ValueError(f"offset {distinct[counts.argmax()].tolist()} is listed twice")
        self._array = np.array(array, np.int64, order="C")
        self._bytes = self._array.tobytes()
        self._scaled: dict[tuple[int, ...], bytes] = {}

    @classmethod
    def cube(cls, size: Ints, ndim: int | None = None) -> KernelShape:
        """Make a kernel that is a full block.

        Args:
            size: One size, or one per axis. An odd size is centred; an even one covers 0..size-1.
            ndim: The number of axes. Defaults to the length of `size`, or to 3.

        Returns:
            A kernel whose volume is the product of the sizes, with the last axis fastest.
        """
        return cls(_block(_sizes(size, ndim)))

    @classmethod
    def cross(cls, size: Ints, ndim: int | None = None) -> KernelShape:
        """Make a kernel with one arm along each axis.

        Args:
            size: The length of the arms, for all axes or per axis, placed as in `cube`.
            ndim: The number of axes. Defaults to the length of `size`, or to 3.

        Returns:
            A kernel with the offsets of `cube` that lie on an axis, in the same order.
        """
        sizes = _sizes(size, ndim)
        return cls.hybrid(sizes, ["cross"] * len(sizes))

    @classmethod
    def hybrid(cls, size: Ints, axes: Sequence[str]) -> KernelShape:
        """Make a kernel that is a block over some axes, plus an arm along each of the others.

        Args:
            size: One size, or one per axis, placed as in `cube`.
            axes: For each axis, "cube" to make it part of the block, or "cross" for an arm through
                offset 0.

        Returns:
            A kernel with `len(axes)` axes, and its offsets in the order of `cube`.
        """
        sizes = _sizes(size, len(axes))
        in_block = [choice(kind, "an axis", ("cube", "cross")) == "cube" for kind in axes]
        block = [n if full else 1 for n, full in zip(sizes, in_block, strict=True)]
        _check_volume(math.prod(block) + sum(sizes) - sum(block))
        parts = [_block(block)]
        for axis, n in enumerate(sizes):
            parts.append(_block([n if other == axis else 1 for other in range(len(sizes))]))
        return cls(np.unique(np.concatenate(parts), axis=0))

    @property
    def offsets(self) -> torch.Tensor:
        """int64 [volume, D]; a copy."""
        return torch.from_numpy(self._array.copy())

    @property
    def volume(self) -> int:
        return self._array.shape[0]

    @property
    def ndim(self) -> int:
        return self._array.shape[1]

    def _scaled_bytes(self, step: tuple[int, ...]) -> bytes:
        """The offsets times `step`, as the native manager takes them."""
        if step not in self._scaled:
            reach = np.abs(self._array).max(0).tolist()
            if max(r * abs(s) for r, s in zip(reach, step, strict=True)) > 2**32:
                raise ValueError(
                    f"offsets up to {reach} times {step} exceed the int32 range of coordinates"
                )
            self._scaled[step] = (self._array * np.array(step, np.int64)).tobytes()
        return self._scaled[step]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KernelShape) and (self.ndim, self._bytes) == (
            other.ndim,
            other._bytes,
        )

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelShape, (self._array.tolist(),)

    def __repr__(self) -> str:
        return f"KernelShape(volume={self.volume}, ndim={self.ndim})"


KernelSize = Ints | KernelShape


def kernel_size_for(kernel_size: KernelSize, ndim: int) -> tuple[int, ...] | KernelShape:
    """Checked against the number of axes, and hashable."""
    if not isinstance(kernel_size, KernelShape):
        return per_axis(kernel_size, ndim, "kernel_size")
    if kernel_size.ndim != ndim:
        raise ValueError(f"the kernel has {kernel_size.ndim} axes, but the space has {ndim}")
    return kernel_size
