"""Train a sparse U-Net to label the points of scans, score it, and label other scans with it.

python examples/segment.py
python examples/segment.py --train TRAIN --val VAL --classes other=1 ground=2 vegetation=3,4,5
python examples/segment.py --predict SCANS --checkpoint runs/segment/checkpoint.pt

This is `sparseengine train`, and with --predict `sparseengine classify`, under one set of flags.
To write your own training, start from train_loop.py.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from pathlib import Path

from sparseengine import io
from sparseengine._cli import arguments as shared
from sparseengine._cli import classify, console, inputs, train

_TRAINING_ONLY = (
    "attributes", "made_up", "model", "steps", "voxel_size", "widths", "crop_size", "batch_size",
    "learning_rate", "terrain", "variety", "balance", "seed", "save_every",
)  # fmt: skip


def predict(options: argparse.Namespace) -> None:
    """Label every point, noise too, into OUT/labelled, replacing what is there."""
    for flag in shared.flags_among(options, _TRAINING_ONLY):
        warnings.warn(f"{flag} has no effect with --predict", stacklevel=2)
    out = options.out or Path("runs/segment")
    options.model, options.out = options.checkpoint or out / "checkpoint.pt", out / "labelled"
    options.dimension, options.preview = options.label, False
    options.include_noise = options.overwrite = True
    classify.run(options, inputs.names_below_root(io.find_files(options.predict)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--predict", nargs="+", type=Path, metavar="PATH", help="scans to label")
    train.add_arguments(parser)
    options = parser.parse_args(arguments)
    if options.predict and (options.train or options.val or options.resume or options.classes):
        parser.error("--predict takes its model and classes from --checkpoint; train separately")
    with console.reporting("" if options.predict else train.AFTER_INTERRUPTION):
        if options.predict:
            predict(options)
        else:
            train.run(options)


if __name__ == "__main__":
    main()
