"""A plain training loop for point labels, to copy and change. It uses made-up aerial scans.

python examples/train_loop.py

For your own scans, replace `make_scene` by `se.io.read_points`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np
import torch

import sparseengine as se
from sparseengine.segmentation import make_scene

VOXEL_SIZE, CROP_SIDE = 0.5, 20.0  # metres
CODES = np.array([1, 2, 5, 6])  # other, ground, vegetation, building
IGNORED = -100


def as_sample(cloud: se.io.PointCloud) -> tuple[se.TensorField, torch.Tensor]:
    """The points with their features, and the class index of each."""
    height_in_voxel = cloud.xyz[:, 2] / VOXEL_SIZE % 1
    features = np.c_[np.ones(len(cloud)), height_in_voxel, cloud["number_of_returns"] > 1]
    matches = cloud["classification"][:, None] == CODES
    labels = np.where(matches.any(1), matches.argmax(1), IGNORED)
    field = se.TensorField(torch.tensor(features).float(), torch.from_numpy(cloud.xyz))
    return field, torch.from_numpy(labels)


def random_crop(cloud: se.io.PointCloud, rng: np.random.Generator) -> se.io.PointCloud:
    local = cloud.xyz - cloud.xyz[rng.integers(len(cloud))]
    turned = (local[:, 0] + 1j * local[:, 1]) * np.exp(2j * np.pi * rng.random())
    crop = se.io.PointCloud(np.c_[turned.real, turned.imag, local[:, 2]], cloud.attributes)
    return crop[abs(crop.xyz[:, :2]).max(1) < CROP_SIDE / 2]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="training steps")
    steps = parser.parse_args(argv).steps

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    held_out, *scans = (make_scene(seed) for seed in range(7))
    model = se.models.MinkUNet(3, len(CODES), "small")
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        crops = [random_crop(scans[index], rng) for index in rng.integers(len(scans), size=3)]
        field, labels = se.collate([as_sample(crop) for crop in crops])
        logits = model(field.voxelize(VOXEL_SIZE)).at(field).features
        loss = torch.nn.functional.cross_entropy(logits, labels, ignore_index=IGNORED)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}/{steps}  loss {loss.item():.3f}", flush=True)

    field, labels = as_sample(held_out)
    with torch.inference_mode():
        predicted = model.eval()(field.voxelize(VOXEL_SIZE)).at(field).features.argmax(1)
    accuracy = (predicted == labels)[labels != IGNORED].float().mean()
    print(f"accuracy on a held-out scan {accuracy:.3f}")


if __name__ == "__main__":
    main()
