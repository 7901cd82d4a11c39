"""The version whose conventions this package keeps."""

__all__ = ["__version__"]

__version__ = "1.4.0"
