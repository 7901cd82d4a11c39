"""Made-up aerial scans, with the terrain and buildings that real training data tends to lack."""

from .scanning import make_scene, random_scene

__all__ = ["make_scene", "random_scene"]
