"""What programs on spconv use of cumm 0.7, the package that spconv is built on."""

from . import core_cc, tensorview

__version__ = "0.7.11"

__all__ = ["__version__", "core_cc", "tensorview"]
