"""Train a car detector on synthetic street scenes, and run it on LiDAR sweeps.

    python examples/detect.py                       train, print AP on unseen scenes, draw one
    python examples/detect.py --predict sweep.bin   the same, then find the cars in a sweep
    python examples/detect.py --predict sweep.bin --checkpoint runs/detect/detector.pt

With --checkpoint nothing is trained. A sweep is any file that sparseengine.io reads, in metres,
with the sensor at the origin about 1.7 m above the ground and z up, as in KITTI.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sparseengine import io
from sparseengine.models import BevDetector

try:
    from detection.drawing import draw
    from detection.scenes import LEAST_RETURNS, augmented, make_scene
    from detection.scoring import average_precision
except ModuleNotFoundError as error:
    sys.exit(f"{error}; run: pip install 'sparseengine[examples]'")

CHECKPOINT_FORMAT = "sparseengine detector 1"
TRAINING, UNSEEN = 0, 1  # Part of each scene's seed, so that the two sets never share a scene.


def train(model: BevDetector, args: argparse.Namespace) -> None:
    count = min(args.scenes, args.steps * args.batch_size)
    print(f"Training on {count} synthetic street scenes; no real data is used.", flush=True)
    scenes = [make_scene((TRAINING, args.seed, index)) for index in range(count)]
    rng = np.random.default_rng(args.seed)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1, 2 * (1 - step / args.steps))
    )
    start, losses = time.perf_counter(), []
    model.train()
    for step in range(args.steps):
        first = step * args.batch_size
        batch = [augmented(scenes[i % count], rng) for i in range(first, first + args.batch_size)]
        clouds, cars = ([x.to(args.device) for x in part] for part in zip(*batch, strict=True))
        loss = model.loss(model(clouds), cars)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) == 100 or step + 1 == args.steps:
            elapsed = time.perf_counter() - start
            print(
                f"step {step + 1}/{args.steps}  loss {np.mean(losses):.3f}  {elapsed:.0f} s",
                flush=True,
            )
            losses.clear()


@torch.inference_mode()
def detect(model: BevDetector, points: Tensor, least_score: float) -> tuple[Tensor, Tensor]:
    maps = model.eval()([points.to(next(model.parameters()).device)])
    [(boxes, scores, _)] = model.decode(maps, least_score)
    return boxes.cpu(), scores.cpu()


def evaluate(model: BevDetector, args: argparse.Namespace) -> None:
    scenes = [make_scene((UNSEEN, args.seed, index)) for index in range(args.test_scenes)]
    found = [detect(model, scene.points, 0.05) for scene in scenes]
    cars = [scene.cars for scene in scenes]
    print(
        f"{len(scenes)} unseen synthetic scenes, with {sum(map(len, cars))} cars hit by "
        f"{LEAST_RETURNS} rays or more:"
    )
    for threshold in (0.5, 0.7):
        print(f"AP at 3D IoU {threshold}: {average_precision(found, cars, threshold):.3f}")
    (boxes, scores), scene = found[0], scenes[0]
    drawn = {
        "detected": boxes[scores > args.score],
        "cars": scene.cars,
        "distractors": scene.distractors,
    }
    present(
        model, args, args.out / "synthetic.png", "An unseen synthetic scene", scene.points, drawn
    )


def present(
    model: BevDetector,
    args: argparse.Namespace,
    path: Path,
    title: str,
    points: Tensor,
    boxes: dict[str, Tensor],
) -> None:
    with io.atomic_write(path) as file:
        draw(file, title, points, boxes, model.point_range)
    print(f"Wrote {path}")
    if args.show:
        io.show(points, boxes=boxes["detected"], title=title)


def predict(model: BevDetector, args: argparse.Namespace, sweeps: Sequence[Path]) -> None:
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
        boxes, scores = detect(model, points, args.score)
        table = args.out / f"{name}.cars.csv"
        with io.atomic_write(table, inputs=sweeps) as file:
            rows = torch.cat([boxes, scores[:, None]], 1).numpy()
            np.savetxt(file, rows, "%.3f", ",", header="x,y,z,dx,dy,dz,yaw,score", comments="")
        print(f"{path}: {len(boxes)} cars, listed in {table}")
        title = f"{path.name}, by a model trained on synthetic scenes only"
        present(model, args, args.out / f"{name}.cars.png", title, points, {"detected": boxes})


def load(model: BevDetector, path: Path) -> None:
    with path.open("rb") as file:
        try:
            stored = torch.load(file, map_location="cpu", weights_only=True)
            if stored["format"] != CHECKPOINT_FORMAT:
                raise ValueError(stored["format"])
            model.load_state_dict(stored["weights"])
        except Exception as error:  # A damaged file fails in many ways inside torch.
            raise ValueError(f"{path} is damaged, or is no checkpoint of this script") from error


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--predict", type=Path, nargs="+", default=[], metavar="PATH", help="sweeps or folders")
    add("--checkpoint", type=Path, metavar="FILE", help="use these weights and skip training")
    add("--out", type=Path, default=Path("runs/detect"), help="the folder for all results")
    add("--steps", type=positive, default=1000, help="training steps")
    add("--batch-size", type=positive, default=1, help="scenes in a step")
    add("--learning-rate", type=float, default=4e-3)
    add("--scenes", type=positive, default=250, help="scenes to train on")
    add("--test-scenes", type=positive, default=50, help="unseen scenes to score")
    add("--score", type=float, default=0.4, help="the least score of a listed or drawn box")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--show", action="store_true", help="also open each result in an Open3D window")
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    # What can fail does so before the training.
    sweeps = io.find_files(args.predict) if args.predict else []
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    try:
        model = BevDetector().to(args.device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use --device {args.device}: {error}") from error
    if args.checkpoint:
        load(model, args.checkpoint)
    else:
        train(model, args)
        # An earlier run's checkpoint stays; this one takes the next free number.
        names = (f"detector{f'.{n}' * bool(n)}.pt" for n in itertools.count())
        path = next(args.out / name for name in names if not (args.out / name).exists())
        with io.atomic_write(path) as file:
            torch.save({"format": CHECKPOINT_FORMAT, "weights": model.state_dict()}, file)
        print(f"Wrote {path}")
    if not (args.checkpoint and sweeps):
        evaluate(model, args)
    predict(model, args, sweeps)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
