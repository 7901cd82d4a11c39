"""Score a model on labelled scans: each class's IoU, and the confusion matrix."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ..segmentation import Scores
from ..segmentation._labeller import Labeller
from ..segmentation._options import Options
from ..segmentation._passes import Findings
from ..segmentation._scores import Tally
from ..segmentation._source import Source
from ..tiling._progress import Progress
from . import arguments, inputs
from .batch import Batch
from .console import say, say_aside
from .launch import find_device, launched

AFTER_INTERRUPTION = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", action=arguments.Paths, metavar="PATH", help="files or folders"
    )
    arguments.add_model(parser)
    arguments.add_truth(parser, "the true codes of the model's classes, if not its own")
    arguments.add_flag(parser, "--json", "print the scores as JSON")
    arguments.add_reading(parser)
    arguments.add_running(parser, int8=True)


def _confusion_table(scores: Scores) -> str:
    rows = [["true \\ predicted", *scores.classes]]
    rows += [
        [name, *(f"{count:,}" for count in counts)]
        for name, counts in zip(scores.classes, scores.confusion, strict=True)
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
    )


def _as_json(scores: Scores, failures: list[str]) -> str:
    return json.dumps(
        {
            "classes": scores.classes,
            "iou": scores.iou,
            "miou": scores.mean_iou,
            "accuracy": scores.accuracy,
            "points": int(scores.confusion.sum()),
            "confusion": scores.confusion.tolist(),
            "failures": failures,
        }
    )


def run(options: argparse.Namespace) -> None:
    model = arguments.model_named(options.model).to(find_device(options.device))
    labeller = Labeller(model, Options(**arguments.given(options, Options)))
    total = Tally(model, options.label, options.classes)

    def score(path: Path, progress: Progress) -> Findings:
        source = Source(path, labeller.options)
        tally = Tally(model, options.label, options.classes)  # a file that fails must not count
        found = tally.add_scan(labeller, source, progress, batch.neighbours(path))
        total.counts += tally.counts
        total.unlisted += tally.unlisted
        return found

    with launched() as processes:
        paths = processes.from_first(lambda: inputs.find_labelled(options.paths))
        arguments.check_reading(options, paths)
        arguments.check_adjoining(options, paths)
        batch = Batch(paths, labeller, processes, options.adjoining)
        batch.run("scoring", paths, score)
        failures = batch.gather()
        total.counts[:] = sum(processes.from_all(total.counts))
        unlisted = sum(processes.from_all(total.unlisted))
    if processes.is_first and (total.counts.any() or not failures):
        scores = total.scores()
        if unlisted:
            say_aside(f"note: {unlisted:,} points have a true code in no class, and do not count")
        say(
            _as_json(scores, failures)
            if options.json
            else f"{_confusion_table(scores)}\n\n{scores}"
        )
    batch.exit_if_failed()
