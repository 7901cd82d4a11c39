"""The base of modules that hold the settings of an op."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import nn


class OpModule(nn.Module):
    _settings: ClassVar[
        tuple[str, ...]
    ]  # Attribute names, in the order in which the op takes them.

    def _values(self) -> list[Any]:
        return [getattr(self, name) for name in self._settings]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._settings)
