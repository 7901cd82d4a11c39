"""A training run, from scans to a checkpoint."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..io._atomic import PathLike
from ..io._cloud import canonical_name, concatenate
from ..io._scratch import scratch_folder
from . import _checkpoint, _version1
from ._crops import Crops
from ._model import Segmenter, check_model
from ._preparation import Preparation, is_aerial
from ._processes import Processes
from ._scores import as_scans
from ._source import ScanLike, Source
from ._task import Task
from ._training import Recipe, Trainer
from ._training_options import TrainingOptions

_IN_RECIPE = ("steps", "crop_size", "batch_size", "learning_rate", "seed", "amp")


def _set_aside(path: Path) -> Path:
    """Give an earlier run's checkpoint a number, so that a new run does not destroy it."""
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _take_weights(model: Segmenter, start: Segmenter) -> None:
    """All of them; of the last layer, the rows of the classes whose name or codes both share."""
    weights, fresh = dict(start.state_dict()), model.state_dict()
    names, codes = list(start.classes), [set(codes) for codes in start.classes.values()]
    for key in list(fresh)[-2:]:  # the last layer's weight and bias
        rows = fresh[key].clone()
        for row, (name, members) in enumerate(model.classes.items()):
            if name in names:
                rows[row] = weights[key][names.index(name)]
            elif model.label == start.label and set(members) in codes:
                rows[row] = weights[key][codes.index(set(members))]
        weights[key] = rows
    model.load_state_dict(weights)


def _version_1_task(saved: dict[str, Any], path: Path, options: TrainingOptions) -> Task:
    """The task of a version 1 run that is to go on, with any settings given, for them to clash."""
    task = _checkpoint.build_model(saved, path).task
    if options.network not in (None, "unet"):
        raise ValueError(f"cannot resume: network was unet, and is now {options.network}")
    asked = task.inputs if options.attributes is None else map(canonical_name, options.attributes)
    if (
        (options.voxel_size is not None and options.voxel_sizes != (task.voxel_size,) * 2)
        or (options.widths or task.widths) != task.widths
        or not task.inputs.keys() <= set(asked)
    ):
        raise ValueError(
            f"cannot resume: voxel_size was {task.voxel_size}, widths were {task.widths}, "
            f"and attributes were {list(task.inputs)}"
        )
    saved["label"] = canonical_name(task.label)
    return task


def _run(trainer: Trainer, path: Path, save_every: int, saves: bool, progress: bool) -> None:
    steps = trainer.recipe.steps
    with tqdm(
        desc="training",
        total=steps,
        initial=trainer.step,
        unit="step",
        mininterval=0.2 if sys.stderr.isatty() else 10,
        disable=not progress,
    ) as bar:
        while trainer.step < steps:
            bar.set_postfix(loss=f"{trainer.take_step():.3f}", refresh=False)
            bar.update()
            if saves and (trainer.step % save_every == 0 or trainer.step == steps):
                _checkpoint.write(path, trainer.model, training=trainer.state())


def _version_1_checksum(scans: Sequence[ScanLike], options: TrainingOptions, task: Task) -> int:
    clouds = (concatenate(list(Source(scan, options).chunks())) for scan in scans)
    return _version1.data_checksum(clouds, task)


def train(
    scans: ScanLike | Iterable[ScanLike],
    checkpoint: PathLike,
    model: Segmenter | None = None,
    *,
    device: torch.device | str = "cpu",
    group: dist.ProcessGroup | None = None,
    progress: bool = False,
    **options: Any,
) -> Segmenter:
    """Train a model on labelled scans, which may be larger than memory.

    Args:
        scans: A file, a folder or a PointCloud, or several. They are copied to a scratch folder
            beside `checkpoint`.
        checkpoint: The file for the model and its training state. An earlier one is kept under a
            numbered name, unless `resume=True` continues from it.
        model: A model to start from, which is left unchanged. It sets the network and its inputs.
            None starts from random weights.
        device: The device to train on.
        group: A process group that trains together. Each rank makes this call, and needs the scans.
        progress: Report on standard output, with a progress bar on standard error.
        **options: Those of `sparseengine train`, with underscores: `label`, `classes`
            (a dict of lists of codes), `attributes`, `voxel_size`, `network`, `widths`, `steps`,
            `crop_size`, `batch_size`, `learning_rate`, `seed`, `terrain`, `variety`, `balance`,
            `made_up`, `amp`, `save_every`, `resume`, `units`, `z_units`, `columns` and `decimal`.

    Returns:
        The trained model, in eval mode on `device`.
    """
    settings, processes, path = TrainingOptions(**options), Processes(group), Path(checkpoint)
    progress = progress and processes.is_first

    def say(message: str) -> None:
        if progress:
            print(message, flush=True)

    if model is not None:
        check_model(model)
        for name in ("voxel_size", "network", "widths", "attributes"):
            if getattr(settings, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} cannot change a model that is given")
    if not (listed := as_scans(scans)):
        raise ValueError("there is no scan to train on")
    settings.check_against(listed)
    # Also when not resuming: anything else at this path is a mistake, and stays as it is.
    saved = processes.from_first(lambda: _checkpoint.read(path) if path.exists() else None)
    given = model.task if model is not None else None
    version_1 = (
        saved if saved and settings.resume and saved.get("network") == _version1.NETWORK else None
    )
    if version_1:
        if given and given.network != _version1.NETWORK:
            raise ValueError(f"cannot resume: the run in {path} did not start from this --model")
        given = _version_1_task(version_1, path, settings)

    preparation = Preparation(listed, settings, given)
    with scratch_folder(path.parent) as folder:
        dataset = preparation.store(folder)
        task = preparation.task
        if len(set(processes.from_all((dataset.checksum, repr(task))))) > 1:
            raise ValueError("the processes see different training scans; each needs all of them")
        inputs = ", ".join(["coordinates", *task.attributes])
        say(f"Training on {dataset.size:,} points in {len(dataset.scans)} scans, with {inputs}.")
        for note in preparation.notes(dataset):
            say(note)
        recipe = Recipe(
            **{name: getattr(settings, name) for name in _IN_RECIPE},
            variety=settings.variety,
            balance=settings.balance,
            processes=processes.count,
            data_checksum=dataset.checksum,
            terrain=is_aerial(task) if settings.terrain is None else settings.terrain,
        )
        if version_1 and version_1.get("training"):
            old = version_1["training"]["recipe"]
            if old["data_checksum"] == _version_1_checksum(listed, settings, task):
                old["data_checksum"] = dataset.checksum
            # It was begun under other defaults.
            recipe = dataclasses.replace(
                recipe, **{n: old[n] for n in _IN_RECIPE if n not in options}
            )

        with torch.random.fork_rng([]):
            torch.manual_seed(settings.seed)
            trained = _checkpoint.new_model(task)
        if model is not None:
            _take_weights(trained, model)
        crops = Crops(dataset, task, recipe.crop_size, recipe.terrain, recipe.variety)
        trainer = Trainer(trained.to(device), crops, dataset.class_sizes, recipe, group)
        if saved and settings.resume:
            trainer.resume(saved)
            say(f"Resuming at step {trainer.step}.")
        elif settings.resume:
            say(f"There is no checkpoint at {path} yet; starting at step 0.")
        elif saved and processes.is_first:
            say(f"Kept the earlier checkpoint as {_set_aside(path)}")
        if processes.is_first and not trainer.step:  # so that --resume always finds this run
            _checkpoint.write(path, trained, training=trainer.state())
        _run(trainer, path, settings.save_every, processes.is_first, progress)
    say(f"Checkpoint: {path}")
    # A copy, free of the process group that synchronized its batch norms.
    return _checkpoint.build_model(vars(task) | {"weights": trained.state_dict()}, path).to(device)
