"""`python -m sparseengine`: what is installed, and which back ends will run."""

from __future__ import annotations

import platform

import numpy as np
import torch

from ._backends import native
from ._version import __version__


def _report() -> dict[str, str]:
    pool = "torch's OpenMP pool" if native.OPENMP_ENTRY else "own threads"
    available = ", ".join(native.host.instruction_sets())
    return {
        "sparseengine": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": torch.__version__,
        "numpy": np.__version__,
        "instruction set": f"{native.host.instruction_set()} (available: {available})",
        "threads": f"{torch.get_num_threads()} ({pool})",
        "cpu back end": "ready",
    }


if __name__ == "__main__":
    for _name, _value in _report().items():
        print(f"{_name:<18}{_value}")
