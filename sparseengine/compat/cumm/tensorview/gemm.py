"""The values of a layer's `act_type`."""

from ..core_cc.tensorview_bind import Activation

__all__ = ["Activation"]
