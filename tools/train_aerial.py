"""Train the aerial model that comes with the package. A run that was stopped goes on.

python tools/train_aerial.py SCANS...

docs/aerial-model.md lists the scans.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from sparseengine import segmentation

RECIPE: dict[str, Any] = {
    "classes": {"other": [1], "ground": [2], "vegetation": [5, 4, 3], "building": [6]},
    "attributes": ["return_number", "number_of_returns"],  # intensity differs by scanner
    "voxel_size": (0.5, 3.0),
    "widths": [32, 32, 48, 64, 96, 64, 48, 32, 32],
    "made_up": 1500,
    "terrain": True,
    "variety": 1.0,
    "balance": 0.25,
    "steps": 13_600,
    "crop_size": 42,
    "batch_size": 5,
    "learning_rate": 0.007,
    "seed": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scans", nargs="+", type=Path, help="labelled files or folders")
    parser.add_argument("--out", type=Path, default=Path("runs/aerial"), help="(%(default)s)")
    options = parser.parse_args()
    checkpoint, target = options.out / "checkpoint.pt", options.out / "aerial.pt"
    model = segmentation.train(options.scans, checkpoint, resume=True, progress=True, **RECIPE)
    segmentation.save_model(target, model, half=True)
    print(f"Model: {target}; to ship it, copy it to sparseengine/segmentation/")


if __name__ == "__main__":
    main()
