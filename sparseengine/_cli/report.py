"""`sparseengine` alone: what is installed, and which back ends will run."""

from __future__ import annotations

import platform

import numpy as np
import torch

from .._backends import dispatch, native
from .._version import __version__


def _cards() -> dict[str, str]:
    if not torch.cuda.is_available():
        has_cuda = torch.version.cuda or torch.version.hip
        return {"gpu": "none is visible" if has_cuda else "this torch is built without CUDA"}
    cards = {}
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        obstacles = dispatch.backends_for(device).obstacles
        state = " ".join(obstacles) or "CUDA module and Triton ready"
        cards[str(device)] = f"{torch.cuda.get_device_name(index)}: {state}"
    return cards


def _report() -> dict[str, str]:
    pool = "torch's OpenMP pool" if native.USES_TORCH_THREADS else "own threads"
    available = ", ".join(native.host.instruction_sets())
    return {
        "sparseengine": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "numpy": np.__version__,
        "instruction set": f"{native.host.instruction_set()} (available: {available})",
        "threads": f"{torch.get_num_threads()} ({pool})",
        "cpu back end": "ready",
        "cuda module": native.cuda_build_note(),
        **_cards(),
    }


def run() -> None:
    print("\n".join(f"{name:<18}{value}" for name, value in _report().items()))
