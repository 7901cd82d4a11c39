"""The only part of the package that knows about devices."""
