"""cumm's compiled package, whose name the pickles of spconv's layers hold."""

from . import tensorview_bind

__all__ = ["tensorview_bind"]
