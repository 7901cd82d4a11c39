"""Train a sparse ResNet to tell synthetic solids apart, in any pose.

python examples/classify.py
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch

import sparseengine as se
from shapes import NAMES, surface

VOXEL_SIZE = 0.1


def make_batch(size: int, device: str) -> tuple[se.SparseTensor, torch.Tensor]:
    samples = []
    for label in torch.randint(len(NAMES), (size,)).tolist():
        points = surface(NAMES[label], 1500, turned=True)
        samples.append((se.TensorField(torch.ones(len(points), 1), points), label))
    field, labels = se.collate(samples)
    return field.to(device).voxelize(VOXEL_SIZE), labels.to(device)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="training steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(args.seed)
    model = se.models.ResNet(1, len(NAMES), "small").to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    print(f"Training on synthetic shapes: {', '.join(NAMES)}")
    for step in range(1, args.steps + 1):
        x, labels = make_batch(16, args.device)
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{args.steps}  loss {loss.item():.3f}", flush=True)

    x, labels = make_batch(200, args.device)
    with torch.inference_mode():
        accuracy = (model.eval()(x).argmax(1) == labels).float().mean().item()
    print(f"accuracy on {len(labels)} unseen shapes {accuracy:.3f}")


if __name__ == "__main__":
    main()
