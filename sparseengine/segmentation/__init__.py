"""Label the points of scans: the shipped aerial model, training, and scoring."""

from ._checkpoint import load_model, save_model
from ._classify import classify, classify_file
from ._export import export_model
from ._model import Segmenter
from ._scenes import make_scene
from ._scores import Scores, evaluate
from ._train import train

__all__ = [
    "Scores",
    "Segmenter",
    "classify",
    "classify_file",
    "evaluate",
    "export_model",
    "load_model",
    "make_scene",
    "save_model",
    "train",
]
