"""Train a model on labelled scans, and score it on others."""

from __future__ import annotations

import argparse
import contextlib
import warnings
from pathlib import Path

import numpy as np

from .. import io
from ..io._scratch import scratch_folder
from ..segmentation import Segmenter, make_scene, train
from ..segmentation._classify import write_labelled
from ..segmentation._codes import AERIAL_CLASSES
from ..segmentation._labeller import Labeller
from ..segmentation._model import NETWORKS
from ..segmentation._options import IneffectiveOption, Options
from ..segmentation._passes import Findings
from ..segmentation._preparation import find_label
from ..segmentation._processes import Processes
from ..segmentation._scores import Tally
from ..segmentation._source import Source, Summary
from ..segmentation._task import numbers
from ..segmentation._training_options import VOXEL_SIZES, WIDTHS, TrainingOptions
from ..tiling._progress import Progress
from . import arguments, inputs, outputs, picture
from .arguments import add_flag, at_least, count, whole
from .batch import Batch
from .console import say
from .launch import find_device, launched

AFTER_INTERRUPTION = "; add --resume to go on"
SCORING_ONLY = ("format", "show", "adjoining", "turns", "tile_size", "halo", "max_points")
_DEMO_SCENES, _DEMO_STEPS = 8, 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group, usual = parser.add_argument_group("data (files or folders)"), TrainingOptions
    add = group.add_argument
    add(
        "--train",
        nargs="+",
        action=arguments.Paths,
        metavar="PATH",
        help="labelled scans (made-up ones)",
    )
    add(
        "--val",
        nargs="+",
        action=arguments.Paths,
        metavar="PATH",
        help="labelled scans to score on",
    )
    arguments.add_truth(
        group, "each class's codes; the first is written, unlisted ones are ignored"
    )
    add("--attributes", nargs="*", metavar="NAME", help="inputs (intensity, returns and colour)")
    add("--made-up", type=count, metavar="N", help="also learn from N made-up aerial scenes")

    group = parser.add_argument_group("output")
    add = group.add_argument
    add("--out", type=Path, metavar="DIR", help="(runs/segment)")
    add("--checkpoint", type=Path, metavar="FILE", help="(DIR/checkpoint.pt)")
    add("--format", choices=arguments.FORMATS, help="of the labelled --val scans (their own)")
    add_flag(group, "--show", "open the first labelled scan in Open3D")

    group = parser.add_argument_group("training")
    add = group.add_argument
    add(
        "--model", metavar="FILE", help=f"start from this model, or from '{arguments.SHIPPED_NAME}'"
    )
    add("--steps", type=count, help=f"({usual.steps}; {_DEMO_STEPS} without --train)")
    add(
        "--voxel-size",
        nargs="+",
        type=at_least(float, 1e-6),
        metavar="METRES",
        help="one size, or a range in which it follows the density ({} {})".format(*VOXEL_SIZES),
    )
    add("--network", choices=NETWORKS, help="a U-Net, SPVCNN or Point Transformer V3 (unet)")
    add("--widths", nargs="+", type=count, help=f"channels of the network's stages {WIDTHS}")
    add("--crop-size", type=count, help=f"side of a crop, in voxels ({usual.crop_size})")
    add("--batch-size", type=count, help=f"crops per step and process ({usual.batch_size})")
    add("--learning-rate", type=at_least(float, 1e-9), help=f"({usual.learning_rate})")
    add(
        "--terrain",
        action=argparse.BooleanOptionalAction,
        help="lay crops over slopes and steps, and add low outliers (for aerial voxel sizes)",
    )
    add(
        "--variety",
        type=float,
        metavar="SHARE",
        help=f"up to 1: how often crops are made unlike their scans ({usual.variety})",
    )
    add(
        "--balance",
        type=float,
        metavar="POWER",
        help=f"0 weighs all points alike in the loss, and 1 all classes ({usual.balance})",
    )
    add("--seed", type=whole, help=f"({usual.seed})")
    add("--save-every", type=count, metavar="STEPS", help=f"({usual.save_every})")
    add_flag(group, "--resume", "go on from the checkpoint of the same command")
    arguments.add_reading(parser)
    arguments.add_running(parser)


def _check_validation(paths: list[Path], first_scan: Path, options: argparse.Namespace) -> None:
    """Find out before the training, not after it, what would stop the scoring."""
    reading = Options(**arguments.given(options, Options))
    label = options.label or find_label(Source(first_scan, reading).sample)
    summary = Summary([], label)
    for path in paths:
        source = Source(path, reading)
        source.scale()
        numbers(source.sample, label)
        for chunk in source.chunks():
            summary.add(chunk)
    listed = [code for codes in (options.classes or {}).values() for code in codes]
    if listed and not summary.codes.keys() & listed:
        raise ValueError("no --val point has a code of the classes; check --classes")


def _score(
    model: Segmenter,
    targets: dict[Path, Path],
    options: argparse.Namespace,
    processes: Processes,
    is_demo: bool,
) -> None:
    """Label the scans into their `targets`, draw the largest, and print the score last."""
    labeller, tally = Labeller(model, Options(**arguments.given(options, Options))), Tally(model)
    batch = Batch(list(targets), labeller, processes, options.adjoining)
    drawn = max(targets, key=lambda path: path.stat().st_size)

    def label(path: Path, progress: Progress) -> Findings:
        source, target = Source(path, labeller.options), targets[path]
        sample = picture.Sample(source.size)

        def observe(chunk: io.PointCloud, _: io.PointCloud, predicted: np.ndarray) -> None:
            tally.add(chunk, predicted)
            if path == drawn:
                sample.add(chunk.xyz, tally.truth(chunk), predicted)

        with scratch_folder(target.parent) as folder:
            staged, neighbours = folder / f"labelled{target.suffix}", batch.neighbours(path)
            found = write_labelled(labeller, source, staged, folder, progress, neighbours, observe)
            outputs.Record(target).put_in_place(staged, path, overwrite=is_demo)
        say(f"Labelled: {target}")
        if path == drawn:
            _draw(options.out / "truth-and-prediction.png", target.name, sample, model)
        return found

    batch.run("scoring", list(targets), label)
    failures = batch.gather()
    tally.counts[:] = sum(processes.from_all(tally.counts))
    if processes.is_first and not failures:
        say(str(tally.scores()))
    batch.exit_if_failed()


def _draw(path: Path, title: str, sample: picture.Sample, model: Segmenter) -> None:
    try:
        picture.require_matplotlib()
    except ImportError as error:
        say(f"{error}.")
        return
    xyz, truth, predicted = sample.columns()
    panels = {"Truth": (truth, False), "Prediction": (predicted, False)}
    picture.draw(path, title, xyz, panels, list(model.classes))
    say(f"Picture: {path}")


def _make_up_data(options: argparse.Namespace, folder: Path) -> None:
    suffix = "laz" if options.format in (None, "laz") else options.format
    paths = [folder / f"{name}.{suffix}" for name in ("synthetic", *range(_DEMO_SCENES))]
    for seed, path in enumerate(paths):
        io.write_points(path, make_scene(seed))
    options.val, options.train = paths[:1], paths[1:]
    options.classes, options.steps = options.classes or AERIAL_CLASSES, options.steps or _DEMO_STEPS
    options.units = options.units or "m"


def _refuse_ineffective(options: argparse.Namespace) -> None:
    if options.val and not options.train:
        raise ValueError("--val needs --train")
    if options.train and not options.val:
        unused = (*SCORING_ONLY, *["out"] * bool(options.checkpoint))
        for flag in arguments.flags_among(options, unused):
            warnings.warn(f"{flag} has no effect without --val", IneffectiveOption, stacklevel=2)


def run(options: argparse.Namespace) -> None:
    _refuse_ineffective(options)
    options.out = options.out or Path("runs/segment")
    checkpoint = options.checkpoint or options.out / "checkpoint.pt"
    start = None if options.model is None else arguments.model_named(options.model)
    device = find_device(options.device)
    with contextlib.ExitStack() as stack:
        processes = stack.enter_context(
            launched("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        )
        if options.show and processes.is_first:
            picture.require_viewer()
        if is_demo := not options.train:
            if processes.is_first:
                say("No --train given: the data is synthetic, made-up aerial scenes.")
            _make_up_data(options, stack.enter_context(scratch_folder(options.out)))
        folder = options.out / "labelled"
        scans = inputs.find_labelled(options.train, folder)
        held_out = inputs.find_labelled(options.val or [], folder)
        arguments.check_reading(options, scans + held_out)
        arguments.check_adjoining(options, held_out)
        if both := {path.resolve() for path in scans} & {path.resolve() for path in held_out}:
            warnings.warn(
                f"{len(both)} --val files are in --train; the score flatters", stacklevel=2
            )
        names = inputs.names_below_root(held_out)
        targets = outputs.labelled_paths(names, folder, options.format, scans + held_out)
        if held_out:
            _check_validation(held_out, scans[0], options)
        settings = arguments.given(options, TrainingOptions)
        model = train(
            scans,
            checkpoint,
            start,
            device=device,
            group=processes.group,
            progress=True,
            **settings,
        )
        if held_out:
            _score(model, targets, options, processes, is_demo)
    if held_out and options.show and processes.is_first:
        picture.show(targets[held_out[0]], model.label)
