"""The two things that the program does: train and score, or label scans."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparseengine import io, tiling

from . import checkpoint, data, picture, scoring, synthetic
from .model import Segmenter, Task
from .outputs import labelled_paths
from .processes import Processes
from .training import Recipe, Trainer

_SYNTHETIC_SCENES = 8
_MAX_SHOWN_CHUNKS = 10


def _read(paths: Sequence[Path], processes: Processes) -> list[io.PointCloud]:
    clouds = [io.read_points(path) for path in paths]
    for cloud in clouds:
        if cloud.dropped:
            processes.say(f"{cloud.source}: left out {cloud.dropped} points without coordinates")
    return clouds


def _tiling(model: Segmenter, options: Namespace, processes: Processes) -> dict[str, Any]:
    return {
        "voxel_size": model.task.voxel_size,
        "stride": model.unet.coarsest_stride,
        "halo": options.halo,
        "tile_size": options.tile_size,
        "group": processes.group,
    }


def _show(path: Path, label: str) -> None:
    count = sum(1 for _ in io.read_chunks(path))
    every = -(-count // _MAX_SHOWN_CHUNKS)  # a survey is thinned to what a viewer can turn
    parts = [np.c_[chunk.xyz[::every], chunk[label][::every]] for chunk in io.read_chunks(path)]
    points = np.concatenate(parts)
    try:
        io.show(points, points[:, 3].astype(int), title=path.name)
    except RuntimeError as error:
        raise OSError(f"--show: {error}") from error


def _check_viewer(options: Namespace, processes: Processes) -> None:
    """Find out before the work, not after it, that Open3D is missing."""
    if options.show and processes.is_first:
        io.to_open3d(io.PointCloud(np.zeros((1, 3))))


def _make_task(clouds: Sequence[io.PointCloud], options: Namespace) -> Task:
    label = options.label or data.find_label(clouds[0])
    classes = options.classes or data.find_classes(clouds, label)
    if len(classes) < 2:
        raise ValueError(f"training needs two classes or more, but {label!r} gives {list(classes)}")
    inputs = data.input_statistics(clouds, options.attributes)
    if label.lower() in map(str.lower, inputs):
        raise ValueError(f"{label!r} cannot be both the label and an input")
    return Task(classes, label, options.voxel_size, inputs, options.widths)


def _fit(task: Task, crops: data.Crops, options: Namespace, processes: Processes) -> Segmenter:
    recipe = Recipe(
        steps=options.steps,
        crop_size=options.crop_size,
        batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        seed=options.seed,
        amp=options.amp,
        processes=processes.count,
        data_checksum=crops.fingerprint(),
    )
    torch.manual_seed(options.seed)
    model, path = Segmenter(task), options.checkpoint
    trainer = Trainer(model, crops, recipe, processes)
    if not processes.from_first(path.exists):
        if options.resume:
            processes.say(f"There is no checkpoint at {path} yet; starting at step 0.")
    elif options.resume:
        trainer.resume(processes.from_first(lambda: checkpoint.read(path)))
        processes.say(f"Resuming at step {trainer.step}.")
    elif processes.is_first:
        processes.say(f"Kept the earlier checkpoint as {checkpoint.set_aside(path)}")
    trainer.run(options.save_every, lambda: checkpoint.save(path, model, trainer.state()))
    processes.say(f"Checkpoint: {path}")
    return model


def _score(
    model: Segmenter,
    scans: dict[Path, io.PointCloud],
    options: Namespace,
    processes: Processes,
) -> None:
    """Label `scans`, write each to its key, draw the largest, and print the score last."""
    task, names = model.task, list(model.task.classes)
    counts = np.zeros((len(names), len(names)), np.int64)
    drawn = max(scans, key=lambda target: len(scans[target]))
    labeller = model.labeller(task.label, options.amp)
    for target, cloud in scans.items():
        labelled = tiling.predict_points(labeller, cloud, **_tiling(model, options, processes))
        truth, predicted = (
            data.class_indices(points, task.label, task.classes) for points in (cloud, labelled)
        )
        counts += scoring.confusion(truth, predicted, len(names))
        if processes.is_first:
            io.write_points(target, labelled)
            processes.say(f"Labelled: {target}")
        if processes.is_first and target == drawn:
            path = options.out / "truth-and-prediction.png"
            panels = {"Truth": truth, "Prediction": predicted}
            picture.draw(path, target.name, cloud.xyz, panels, names)
            processes.say(f"Picture: {path}")
    processes.say(scoring.report(counts, names))


def train(options: Namespace, processes: Processes) -> None:
    _check_viewer(options, processes)
    if options.train:
        train_paths, val_paths = io.find_files(options.train), io.find_files(options.val or [])
        if both := {p.resolve() for p in train_paths} & {p.resolve() for p in val_paths}:
            processes.say(f"Warning: {len(both)} --val files are in --train; the score flatters.")
        clouds, val_clouds = _read(train_paths, processes), _read(val_paths, processes)
    else:
        processes.say("No --train given: the data is synthetic, made-up aerial scenes.")
        train_paths, val_paths = [], [Path("synthetic.laz")]
        held_out, *clouds = map(synthetic.make_scene, range(1 + _SYNTHETIC_SCENES))
        val_clouds, options.classes = [held_out], options.classes or synthetic.CLASSES
    targets = labelled_paths(
        val_paths, options.out / "labelled", options.format, train_paths + val_paths
    )

    task = _make_task(clouds, options)
    for cloud in val_clouds:
        for name in (task.label, *task.inputs):
            data.numbers(cloud, name)
    indices = [data.class_indices(c, task.label, task.classes) for c in (*clouds, *val_clouds)]
    crops = data.Crops(clouds, indices[: len(clouds)], list(task.inputs))
    if val_clouds and not any(np.any(i != data.IGNORED) for i in indices[len(clouds) :]):
        raise ValueError("no --val point has a code of the classes; check --classes")
    processes.say(
        f"Training on {sum(map(len, clouds)):,} points in {len(clouds)} scans, "
        f"with {', '.join(['heights', *task.inputs])}."
    )
    del clouds

    model = _fit(task, crops, options, processes)
    if val_clouds:
        _score(model, dict(zip(targets, val_clouds, strict=True)), options, processes)
        if options.show and processes.is_first:
            _show(targets[0], task.label)


def predict(options: Namespace, processes: Processes) -> None:
    _check_viewer(options, processes)
    saved = processes.from_first(lambda: checkpoint.read(options.checkpoint))
    model = checkpoint.build_model(saved).to(processes.device)
    sources = processes.from_first(lambda: io.find_files(options.predict))
    targets = labelled_paths(sources, options.out / "labelled", options.format, sources)
    scenes = [([source], [target]) for source, target in zip(sources, targets, strict=True)]
    label = options.label or model.task.label
    labeller, grid = model.labeller(label, options.amp), _tiling(model, options, processes)
    for scene_sources, scene_targets in [(sources, targets)] if options.adjoining else scenes:
        tiling.predict_files(labeller, scene_sources, scene_targets, progress=True, **grid)
        processes.say("\n".join(f"Labelled: {target}" for target in scene_targets))
    if options.show and processes.is_first:
        _show(targets[0], label)
