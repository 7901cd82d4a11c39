"""The API of spconv 2.3. The names of `spconv.pytorch` are here too, where spconv 1 had them."""

from . import constants, core, pytorch, utils
from .pytorch import *  # noqa: F403

__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]

__all__ = ["SPCONV_VERSION_NUMBERS", "__version__", "constants", "core", "pytorch", "utils"]
__all__ += pytorch.__all__
