"""spconv's choice of algorithm."""

from enum import Enum

__all__ = ["ConvAlgo"]

_OLD_PICKLE = (
    "a model pickled whole by a spconv older than 2.2 does not say how its weights are laid out; "
    "save its state_dict with that version, and load that with SAVED_WEIGHT_LAYOUT set"
)


class ConvAlgo(Enum):
    """A tuning hint without effect."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2

    @classmethod
    def _missing_(cls, value: object) -> None:
        if value in cls.__members__:  # The values were the names until 2.2.
            raise ValueError(_OLD_PICKLE)
