"""Checkpoints: plain containers and tensors, so that they load with weights_only=True."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import torch

from sparseengine import io

from .model import Segmenter, Task

FORMAT_VERSION = 1


def save(path: Path, model: Segmenter, training: dict[str, Any]) -> None:
    checkpoint = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(model.task),
        "weights": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "training": training,
    }
    with io.atomic_write(path) as file:
        torch.save(checkpoint, file)


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {path}; train, or pass --checkpoint")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises whatever its unpickler meets
        raise ValueError(
            f"{path} is cut off or not a checkpoint ({type(error).__name__})"
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this program reads {FORMAT_VERSION}"
        )
    return checkpoint


def build_model(checkpoint: dict[str, Any]) -> Segmenter:
    try:
        model = Segmenter(Task(**{f.name: checkpoint[f.name] for f in dataclasses.fields(Task)}))
        model.load_state_dict(checkpoint["weights"])
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"the checkpoint is not one of this program's: {error}") from error
    return model


def set_aside(path: Path) -> Path:
    """Give an earlier run's checkpoint a number, so that a new run does not destroy it."""
    read(path)  # anything else at this path is a mistake, and stays as it is
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
