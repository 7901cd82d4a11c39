"""A model as an ONNX file that labels raw points."""

from __future__ import annotations

from ..deploy._export import exporting
from ..io._atomic import PathLike
from ._model import Segmenter, check_model


def export_model(path: PathLike, model: Segmenter, *, library: PathLike | None = None) -> None:
    """Write an ONNX file that labels a scan as `classify` does when the scan fits in one tile.

    The file takes `points`, float64 [N, 3] in metres, and each of the model's attributes under its
    name, as float32 [N], or [0] if the scan lacks it. It returns the class codes as `labels`, int32
    [N], and the logits as `scores`, [N, classes].

    Args:
        path: The file to write.
        model: From `load_model` or `train`. A transformer cannot be exported.
        library: The path of sparseengine's operator library, as in `deploy.export_onnx`.
    """
    check_model(model)
    with exporting(path, library) as file:
        from ._onnx.export import exported

        file.write(exported(model, library))
