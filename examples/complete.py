"""Train a generative network to restore the missing side of synthetic solids.

python examples/complete.py
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch

import sparseengine as se
from shapes import NAMES, surface
from sparseengine import functional as F

GRID = 16  # Voxels across [-1, 1].


def make_batch(size: int, device: str) -> tuple[se.SparseTensor, se.SparseTensor]:
    """The halves that a random plane through the centre leaves, and the whole shapes."""
    clouds = [surface(NAMES[i], 6000, turned=False) for i in torch.randint(len(NAMES), (size,))]
    field = se.collate([se.TensorField(torch.ones(len(points), 1), points) for points in clouds])
    whole = field.to(device).voxelize(2 / GRID, origin=-1, bounds=GRID)
    # Where a site lies tells the network where the centre is.
    whole = whole.with_features(torch.cat([whole.features, whole.centers().float()], 1))
    normals = F.broadcast(whole, torch.randn(size, 3).to(device), "copy").features
    return F.prune(whole, (whole.features[:, 1:] * normals).sum(1) < 0), whole


def overlap(a: se.SparseTensor, b: se.SparseTensor) -> float:
    """The intersection over union of the two sets of sites."""
    union = len(a.manager.union([a.key, b.key]))
    return (len(a) + len(b) - union) / union


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(args.seed)
    model = se.models.CompletionNet(4, widths=(16, 32, 48)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    print(f"Training on halves of synthetic shapes: {', '.join(NAMES)}")
    for step in range(1, args.steps + 1):
        part, whole = make_batch(8, args.device)
        _, scores = model(part, whole)
        loss = model.loss(scores, whole)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{args.steps}  loss {loss.item():.3f}", flush=True)

    part, whole = make_batch(50, args.device)
    with torch.inference_mode():
        completed, _ = model.eval()(part)
    before, after = overlap(part, whole), overlap(completed, whole)
    print(f"IoU with 50 unseen whole shapes: the input {before:.3f}, completed {after:.3f}")


if __name__ == "__main__":
    main()
