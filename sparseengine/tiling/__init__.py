"""Run any model over a scene of any size, one tile at a time."""

from ._predict import predict_files, predict_points

__all__ = ["predict_files", "predict_points"]
