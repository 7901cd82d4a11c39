"""Model files: plain containers and tensors, so that they load with weights_only=True."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import torch

from ..io import atomic_write
from ..io._atomic import PathLike
from . import _version1
from ._model import NETWORKS, Segmenter, check_model
from ._task import Task

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("aerial.pt")
_NETWORKS = dict.fromkeys(NETWORKS, Segmenter) | {_version1.NETWORK: _version1.Version1Segmenter}


def write(path: PathLike, model: Segmenter, half: bool = False, **more: Any) -> None:
    weights = {
        name: tensor.cpu().half() if half and name.endswith("weight") else tensor.cpu()
        for name, tensor in model.state_dict().items()
    }
    checkpoint = {"format_version": FORMAT_VERSION, **dataclasses.asdict(model.task), **more}
    with atomic_write(path) as file:
        torch.save(checkpoint | {"weights": weights}, file)


def read(path: Path) -> dict[str, Any]:
    """The checkpoint, with the keys of the current format."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no checkpoint or model at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises whatever its unpickler meets
        raise ValueError(
            f"{path} is cut off or not a checkpoint ({type(error).__name__})"
        ) from error
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if version is None or (version in (1, FORMAT_VERSION) and "weights" not in checkpoint):
        raise ValueError(f"{path} is not a checkpoint of a segmentation model")
    if version == 1:
        checkpoint |= {"network": _version1.NETWORK, "uses_returns": False, "densities": None}
        checkpoint["max_voxel_size"] = checkpoint.get("voxel_size")
    elif version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}"
        )
    return checkpoint


def new_model(task: Task) -> Segmenter:
    return _NETWORKS[task.network](task)


def build_model(checkpoint: dict[str, Any], path: Path) -> Segmenter:
    try:
        with torch.random.fork_rng([]):  # loading leaves the caller's random numbers alone
            model = new_model(
                Task(**{f.name: checkpoint[f.name] for f in dataclasses.fields(Task)})
            )
        model.load_state_dict(checkpoint["weights"])
    except (KeyError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{path} does not hold a model that this release knows: {error}"
        ) from error
    return model.eval()


def digest(model: Segmenter) -> str:
    """The same for models that give the same labels, wherever their files lie."""
    summed = hashlib.sha256(repr(model.task).encode())
    for tensor in model.state_dict().values():
        summed.update(tensor.cpu().numpy().tobytes())
    return summed.hexdigest()


def load_model(path: PathLike | None = None) -> Segmenter:
    """Read a model or a training checkpoint of any release.

    Args:
        path: The file. None gives the aerial model that comes with the package.

    Returns:
        The model, on the CPU and in eval mode.

    >>> list(load_model().classes)
    ['other', 'ground', 'vegetation', 'building']
    """
    file = SHIPPED if path is None else Path(path)
    return build_model(read(file), file)


def save_model(path: PathLike, model: Segmenter, *, half: bool = False) -> None:
    """Write a model without its training state, for `load_model` and `--model`.

    Args:
        path: The file, which appears whole or not at all.
        model: From `load_model` or `train`, on any device.
        half: Store the weights in float16, which halves the file and changes very few labels.
    """
    check_model(model)
    write(path, model, half)
