"""Label scans, and write each under its own name in a folder."""

from __future__ import annotations

import argparse
import hashlib
from pathlib import Path

import numpy as np

from ..io import PointCloud
from ..io._scratch import scratch_folder
from ..io._sweeps import find_labels
from ..segmentation._checkpoint import digest
from ..segmentation._classify import write_labelled
from ..segmentation._labeller import Labeller
from ..segmentation._options import Options
from ..segmentation._passes import Findings
from ..segmentation._source import Source
from ..segmentation._task import class_indices
from ..tiling._progress import Progress
from . import arguments, inputs, outputs, picture
from .arguments import add_flag
from .batch import Batch
from .console import say
from .launch import find_device, launched

AFTER_INTERRUPTION = "; a rerun without --overwrite skips the files that are finished"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", action=arguments.Paths, metavar="PATH", help="files or folders"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    arguments.add_model(parser)

    group = parser.add_argument_group("which points get a label")
    group.add_argument(
        "--keep",
        nargs="+",
        type=arguments.codes,
        action=arguments.Joined,
        metavar="CODE",
        help="codes that stay as they are, such as 9,17",
    )
    add_flag(group, "--only-unclassified", "label only points with code 0 or 1")
    add_flag(group, "--include-noise", "label noise (7, 18) and withheld points too")

    group = parser.add_argument_group("what is written")
    group.add_argument("--dimension", metavar="NAME", help="for the labels (classification)")
    add_flag(group, "--confidence", "add each label's probability")
    add_flag(group, "--height-above-ground", "add the height above the ground points")
    add_flag(group, "--preview", "draw each result, as NAME.png beside it")
    group.add_argument("--format", choices=arguments.FORMATS, help="(that of the input, or ply)")
    add_flag(group, "--overwrite", "redo finished files, and keep no backup of any in the way")
    add_flag(group, "--show", "open the first result in Open3D")
    arguments.add_reading(parser)
    arguments.add_running(parser, int8=True)


class _Job:
    def __init__(
        self, batch: Batch, targets: dict[Path, Path], options: argparse.Namespace
    ) -> None:
        self._batch, self._targets, self._labeller = batch, targets, batch.labeller
        self._previews, self._overwrites = bool(options.preview), bool(options.overwrite)
        labelling = batch.labeller.options
        self._settings = digest(batch.labeller.model), labelling, *["int8"] * labelling.int8

    def _origin(self, source: Path) -> str:
        """A digest of all that the result depends on."""
        labels = find_labels(source) if source.suffix.lower() == ".bin" else None
        paths = (source, labels, *self._batch.neighbours(source))
        states = [outputs.file_state(path) for path in paths if path]
        return hashlib.sha256(repr((self._settings, states)).encode()).hexdigest()

    def is_finished(self, source: Path) -> bool:
        record = outputs.Record(self._targets[source])
        return not self._overwrites and record.is_finished(self._origin(source), self._previews)

    def label(self, path: Path, progress: Progress) -> Findings:
        labeller, target, origin = self._labeller, self._targets[path], self._origin(path)
        source = Source(path, labeller.options)
        sample, classes = picture.Sample(source.size), labeller.model.classes

        def observe(_: PointCloud, labelled: PointCloud, __: np.ndarray) -> None:
            if self._previews:
                sample.add(labelled.xyz, class_indices(labelled[labeller.dimension], classes))

        with scratch_folder(target.parent) as folder:
            staged, neighbours = folder / f"labelled{target.suffix}", self._batch.neighbours(path)
            found = write_labelled(labeller, source, staged, folder, progress, neighbours, observe)
            if self._previews:
                xyz, indices = sample.columns()
                panels = {"From above": (indices, False), "From the south-west": (indices, True)}
                preview = outputs.preview_path(target)
                picture.draw(preview, target.name, xyz * found.scale, panels, list(classes))
            record = outputs.Record(target)
            record.put_in_place(staged, path, self._overwrites, origin, self._previews)
        left_out = f", {found.left_out:,} of them noise or withheld" if found.left_out else ""
        say(f"Labelled: {target} ({found.size:,} points{left_out})")
        return found


def run(options: argparse.Namespace, names: dict[Path, Path] | None = None) -> None:
    """`names` may give each source's path in the output folder."""
    model = arguments.model_named(options.model).to(find_device(options.device))
    labeller = Labeller(model, Options(**arguments.given(options, Options)))
    if options.preview:
        picture.require_matplotlib()
    with launched() as processes:
        if options.show and processes.is_first:
            picture.require_viewer()
        found = names or processes.from_first(
            lambda: inputs.find_sources(options.paths, options.out)
        )
        sources = list(found)
        arguments.check_reading(options, sources)
        arguments.check_adjoining(options, sources)
        targets = outputs.labelled_paths(found, options.out, options.format, sources)
        if processes.is_first:
            outputs.remove_scratch(targets.values())
        batch = Batch(sources, labeller, processes, options.adjoining)
        job = _Job(batch, targets, options)
        waiting = processes.from_first(lambda: [s for s in sources if not job.is_finished(s)])
        if (skipped := len(sources) - len(waiting)) and processes.is_first:
            say(f"Skipped {skipped} of {len(sources)} files, which are already finished.")
        batch.run("labelling", waiting, job.label)
        batch.gather()
    batch.exit_if_failed()
    if options.show and processes.is_first:
        picture.show(targets[sources[0]], labeller.dimension)
