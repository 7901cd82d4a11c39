"""The version whose conventions this package keeps."""

__all__ = ["__version__"]

__version__ = "2.1.0"
