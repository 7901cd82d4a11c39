"""Train a 3D detector on synthetic street scenes or a KITTI folder, and run it on LiDAR sweeps.

    python examples/detect.py                       train, print AP on unseen scenes, draw one
    python examples/detect.py --predict sweep.bin   the same, then find the cars in a sweep
    python examples/detect.py --predict sweep.bin --checkpoint runs/detect/detector.pt
    python examples/detect.py --kitti FOLDER --hold-out 0.2   train, score, write KITTI's results

With --checkpoint nothing is trained. A sweep is any file that sparseengine.io reads, in metres,
with the sensor at the origin about 1.7 m above the ground and z up, as in KITTI.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sparseengine import io
from sparseengine.models import BevDetector

try:
    from detection import kitti
    from detection.detector import SCORED_ABOVE, Detector, load_detector
    from detection.drawing import draw
    from detection.kitti_results import detect_frame, report
    from detection.options import MODEL_OPTIONS, flag, parse
    from detection.scenes import LEAST_RETURNS, augmented, make_scene
    from detection.scoring import THRESHOLDS, average_precision, describe_headings
    from detection.tables import write_table
    from detection.training import Sample, train
except ModuleNotFoundError as error:
    sys.exit(f"{error}; run: pip install 'sparseengine[examples]'")

TRAINING, UNSEEN = 0, 1  # Part of each scene's seed, so that the two sets never share a scene.
DRAWN_FRAMES = 3
# Real frames differ so much that a small batch's statistics are not those of inference.
FROZEN_SHARE = 0.5


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """What an earlier run wrote stays; this one takes the next free number."""
    paths = (folder / f"{stem}{f'.{n}' * bool(n)}{suffix}" for n in itertools.count())
    return next(path for path in paths if not path.exists())


def fit(detector: Detector, samples: Iterator[Sample], args: argparse.Namespace) -> None:
    frozen_share = 0 if detector.is_synthetic else FROZEN_SHARE
    train(detector.model, samples, args.steps, args.batch_size, args.learning_rate, frozen_share)
    path = unused_path(args.out, "detector", ".pt")
    detector.save(path)
    print(f"Wrote {path}")


def synthetic_samples(args: argparse.Namespace) -> Iterator[Sample]:
    count = min(args.scenes, args.steps * args.batch_size)
    print(f"Training on {count} synthetic street scenes; no real data is used.", flush=True)
    scenes = [make_scene((TRAINING, args.seed, index)) for index in range(count)]
    rng = np.random.default_rng(args.seed)
    return (
        Sample(*augmented(scene, rng), torch.zeros(len(scene.cars), dtype=torch.int64))
        for scene in itertools.cycle(scenes)
    )


def score_synthetic(detector: Detector, args: argparse.Namespace) -> None:
    scenes = [make_scene((UNSEEN, args.seed, index)) for index in range(args.test_scenes)]
    found = [detector.find(scene.points, SCORED_ABOVE)[:2] for scene in scenes]
    cars = [scene.cars for scene in scenes]
    print(
        f"{len(scenes)} unseen synthetic scenes, with {sum(map(len, cars))} cars hit by "
        f"{LEAST_RETURNS} rays or more:"
    )
    for threshold in THRESHOLDS:
        print(f"AP at 3D IoU {threshold}: {average_precision(found, cars, threshold):.3f}")
    print(describe_headings(found, cars, detector.model.full_heading))
    (boxes, scores), scene = found[0], scenes[0]
    drawn = {
        "detected": boxes[scores > args.score],
        "cars": scene.cars,
        "distractors": scene.distractors,
    }
    path = args.out / "synthetic.png"
    present(detector.model, args, path, "An unseen synthetic scene", scene.points, drawn)


def run_kitti(detector: Detector, args: argparse.Namespace) -> None:
    folder = kitti.Folder(args.kitti, args.all_around)
    training, scored = folder.split(args.train_split, args.val_split, args.hold_out)
    if args.checkpoint:
        training = []
    elif not folder.has_labels:
        raise ValueError(f"{folder.root} has no label_2 to train on; pass --checkpoint to predict")
    elif not training:
        raise ValueError(f"every frame of {folder.root} is held out, so none is left to train on")
    # Every label is read first, so that a damaged one does not end a long training.
    frames = {name: folder.frame(name) for name in dict.fromkeys([*training, *scored])}
    if training:
        chosen = [frames[name] for name in training]
        kitti.check_trainable(chosen, detector, args.classes or [])
        print(f"Training on {len(chosen)} frames of {folder.root}.", flush=True)
        rng = np.random.default_rng(args.seed)
        detector = detector._replace(trained_on=[frame.identity for frame in chosen])
        fit(detector, kitti.samples(chosen, detector, rng, not args.no_augment), args)
    results = unused_path(args.out, "results")
    least = min(SCORED_ABOVE, args.score)
    outcomes = [detect_frame(detector, frames[name], least, results / "data") for name in scored]
    print(f"Wrote the results of {len(scored)} frames to {results / 'data'}")
    if seen := len({frames[name].identity for name in scored} & set(detector.trained_on)):
        print(
            f"{seen} of these frames were trained on, so this checks the pipeline and is not an "
            "accuracy. Train and score with the same --val-split or --hold-out."
        )
    if folder.has_labels:
        report(detector, outcomes, args.score, results / "objects.csv")
    for frame, found, _ in outcomes[:DRAWN_FRAMES]:
        drawn = {"detected": found.boxes[found.scores > args.score]}
        if folder.has_labels:
            drawn["labelled"] = frame.truth(detector.classes)[0]
        path = results / f"{frame.name}.png"
        present(detector.model, args, path, f"Frame {frame.name}", frame.points(), drawn)


def present(
    model: BevDetector,
    args: argparse.Namespace,
    path: Path,
    title: str,
    points: Tensor,
    boxes: dict[str, Tensor],
) -> None:
    with io.atomic_write(path) as file:
        draw(file, title, points, boxes, model.point_range, model.full_heading)
    print(f"Wrote {path}")
    if args.show:
        io.show(points, boxes=boxes["detected"], title=title)


def predict(detector: Detector, args: argparse.Namespace, sweeps: Sequence[Path]) -> None:
    model, kind = detector.model, "cars" if detector.is_synthetic else "objects"
    taken: set[str] = set()
    for path in sweeps:
        name = path.stem
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        points = torch.from_numpy(io.read_points(path).xyz).float()
        if len(points) and (model.voxelize(points) < 0).all():
            raise ValueError(
                f"{path} has no point within {model.point_range}; the sensor must be at the origin"
            )
        boxes, scores, labels = detector.find(points, args.score)
        rows = [["x", "y", "z", "dx", "dy", "dz", "yaw", "score"]]
        for numbers in torch.cat([boxes, scores[:, None]], 1).tolist():
            rows.append([f"{number:.3f}" for number in numbers])
        title = path.name
        if detector.is_synthetic:
            title += ", by a model trained on synthetic scenes only"
        else:
            column = ["class", *(detector.classes[label] for label in labels.tolist())]
            rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
        table = args.out / f"{name}.{kind}.csv"
        write_table(table, rows, sweeps)
        print(f"{path}: {len(boxes)} {kind}, listed in {table}")
        present(model, args, table.with_suffix(".png"), title, points, {"detected": boxes})


def make_detector(args: argparse.Namespace) -> Detector:
    if args.checkpoint:
        detector = load_detector(args.checkpoint)
        stored = detector.classes, detector.model.point_range, detector.model.voxel_size
        for name, value in zip(MODEL_OPTIONS, stored, strict=True):
            given = getattr(args, name)
            if given is not None and str(given).lower() != str(list(value)).lower():
                raise ValueError(
                    f"{args.checkpoint} was trained with {flag(name)} {' '.join(map(str, value))}, "
                    "which cannot be changed; leave the option out"
                )
        if not (detector.is_synthetic or args.kitti or args.predict):
            raise ValueError(
                f"{args.checkpoint} was trained on real data; add --kitti or --predict"
            )
        return detector
    if not args.kitti:
        return Detector(BevDetector(full_heading=True))
    classes = args.classes or kitti.CLASSES
    model = BevDetector(
        classes=len(classes),
        voxel_size=args.voxel_size or kitti.VOXEL_SIZE,
        point_range=args.range or kitti.RANGE,
        full_heading=True,
    )
    return Detector(model, classes, is_synthetic=False)


def run(args: argparse.Namespace) -> None:
    # What can fail does so before the training.
    sweeps = io.find_files(args.predict) if args.predict else []
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    detector = make_detector(args)
    try:
        detector.model.to(args.device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use --device {args.device}: {error}") from error
    if args.kitti:
        run_kitti(detector, args)
    else:
        if not args.checkpoint:
            fit(detector, synthetic_samples(args), args)
        if not (args.checkpoint and sweeps):
            score_synthetic(detector, args)
    predict(detector, args, sweeps)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv, __doc__))
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
