"""Labels for points in memory, and for files."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..io import PointCloud, find_files, write_points
from ..io._atomic import PathLike, refuse_input
from ..io._cloud import concatenate
from ..io._files import writable_suffix
from ..io._scratch import scratch_folder
from ..tiling._progress import Progress, reporter
from ._checkpoint import load_model
from ._labeller import Labeller
from ._model import Segmenter
from ._options import Options
from ._passes import Findings, Passes
from ._source import ScanLike, Source


def make_labeller(model: Segmenter | None, options: dict[str, Any]) -> Labeller:
    return Labeller(load_model() if model is None else model, Options(**options))


def classify(
    points: PointCloud,
    model: Segmenter | None = None,
    *,
    progress: bool | Progress = False,
    **options: Any,
) -> PointCloud:
    """Label each point with the first code of its predicted class.

    Noise (codes 7 and 18) and withheld points are left out of the input, and keep their codes.
    Input far from what the model was trained on gets a warning.

    Args:
        points: The scan, of N points.
        model: From `load_model` or `train`, on any device. None is the shipped aerial model.
        progress: True prints lines on standard error. A function is called as in
            `tiling.predict_points`.
        **options: Those of `sparseengine classify`, with underscores: `dimension`, `keep`,
            `only_unclassified`, `include_noise`, `confidence`, `height_above_ground`, `units`,
            `z_units`, `turns`, `tile_size`, `halo`, `max_points`, `amp` and `int8`; for files,
            also `columns` and `decimal`.

    Returns:
        The same points, with the codes [N] in the attribute `model.label`, or in `dimension` if
        given. If asked for, `confidence` and `height_above_ground` are added as float32 [N].

    >>> scan = se.segmentation.make_scene(0, side=30)
    >>> labelled = classify(scan, confidence=True)
    >>> bool((labelled["classification"] == scan["classification"]).mean() > 0.9)
    True
    """
    if not isinstance(points, PointCloud):
        raise TypeError(f"points must be an io.PointCloud, got {type(points).__name__}")
    labeller = make_labeller(model, options)
    labeller.options.check_against([points])
    source = Source(points, labeller.options)
    with scratch_folder() as folder:
        results = Passes(labeller, source, folder, reporter(progress))
        return concatenate([labelled for _, labelled, _ in results])


def write_labelled(
    labeller: Labeller,
    source: Source,
    target: Path,
    folder: Path,
    progress: Progress,
    neighbours: Sequence[ScanLike] = (),
    observe: Callable[..., None] = lambda *_: None,
) -> Findings:
    """`folder` is for scratch, and `observe` is given all that `Passes` yields."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # What the format cannot hold is found out before the work, not after it.
        write_points(folder / f"trial{target.suffix}", labeller.mock_up(source))
    passes = Passes(labeller, source, folder, progress, neighbours)

    def chunks() -> Iterator[PointCloud]:
        for chunk, labelled, index in passes:
            observe(chunk, labelled, index)
            yield labelled

    write_points(target, chunks())
    return passes.found


def classify_file(
    source: PathLike,
    target: PathLike,
    model: Segmenter | None = None,
    *,
    neighbours: PathLike | Sequence[PathLike] = (),
    progress: bool | Progress = False,
    **options: Any,
) -> None:
    """Write a copy of a file with the labels that `classify` gives it.

    From LAS or LAZ to LAS or LAZ, the file may be larger than memory: its tiles are kept in a
    scratch folder beside `target`. Points with a NaN or infinite coordinate are dropped, with a
    warning.

    Args:
        source: The scan, in any format that `io.read_points` reads.
        target: The .las, .laz, .ply, .pcd or .npz file to write. It may not be one of the inputs.
        model: From `load_model` or `train`, on any device. None is the shipped aerial model.
        neighbours: Files or folders with adjoining scans, which give context at the edges.
        progress: True prints lines on standard error. A function is called as in
            `tiling.predict_points`.
        **options: As in `classify`.
    """
    target, neighbours = Path(target), find_files(neighbours)
    neighbours = [path for path in neighbours if path.resolve() != Path(source).resolve()]
    writable_suffix(target)
    refuse_input(target, [source, *neighbours])
    labeller = make_labeller(model, options)
    labeller.options.check_against([source, *neighbours])
    scan = Source(source, labeller.options)
    with scratch_folder(target.parent) as folder:
        found = write_labelled(labeller, scan, target, folder, reporter(progress), neighbours)
    warn_of_dropped(scan.name, found.dropped)


def warn_of_dropped(name: str, count: int) -> None:
    if count:
        message = f"{name}: dropped {count:,} rows whose coordinates are missing or not finite"
        warnings.warn(message, stacklevel=3)
