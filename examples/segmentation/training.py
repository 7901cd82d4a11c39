"""The training loop. A step's crops follow from the seed and its number, so a run can resume."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import sparseengine as se

from .data import IGNORED, Crops
from .model import Segmenter
from .processes import Processes

_WARM_UP = 0.05  # share of the steps


@dataclasses.dataclass(frozen=True)
class Recipe:
    """With the task, everything that the final weights depend on."""

    steps: int
    crop_size: int
    batch_size: int
    learning_rate: float
    seed: int
    amp: bool
    processes: int
    data_checksum: int

    def learning_rate_at(self, step: int) -> float:
        warm_up = min(1.0, (step + 1) / (_WARM_UP * self.steps))
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2


def _loss(logits: torch.Tensor, target: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Cross entropy that favours rare classes, plus one minus a soft mean IoU."""
    entropy = F.cross_entropy(logits, target, weights, ignore_index=IGNORED)
    truth = target[:, None] == torch.arange(logits.shape[1], device=target.device)
    chances = logits.softmax(1) * (target != IGNORED)[:, None]
    overlap = (chances * truth).sum(0)
    iou = (overlap + 1) / (chances.sum(0) + truth.sum(0) - overlap + 1)
    return entropy + 1 - iou.mean()


class Trainer:
    def __init__(
        self, model: Segmenter, crops: Crops, recipe: Recipe, processes: Processes
    ) -> None:
        self.model, self.crops, self.recipe, self.processes = model, crops, recipe, processes
        self.network: torch.nn.Module = model.to(processes.device)
        if processes.count > 1:
            synchronized = se.nn.SyncBatchNorm.convert_sync_batchnorm(model)
            self.network = DistributedDataParallel(synchronized)
        self.optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        sizes = np.pad(crops.class_sizes, (0, len(model.task.classes) - len(crops.class_sizes)))
        self.class_weights = torch.tensor(sizes.clip(1) ** -0.25).float().to(processes.device)
        self.step = 0

    def state(self) -> dict[str, Any]:
        recipe = dataclasses.asdict(self.recipe)
        return {"step": self.step, "recipe": recipe, "optimizer": self.optimizer.state_dict()}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if not (state := checkpoint.get("training")):
            raise ValueError("cannot resume: the checkpoint has no training state")
        saved = checkpoint | state["recipe"]
        for name, value in (vars(self.model.task) | vars(self.recipe)).items():
            if repr(saved[name]) != repr(value):  # repr, since the order of the classes counts
                raise ValueError(f"cannot resume: {name} was {saved[name]}, and is now {value}")
        self.model.load_state_dict(checkpoint["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]

    def _take_step(self) -> float:
        recipe, device = self.recipe, self.processes.device
        rng = np.random.default_rng([recipe.seed, self.step, self.processes.rank])
        side = recipe.crop_size * self.model.task.voxel_size
        batch = [self.crops.sample(rng, side) for _ in range(recipe.batch_size)]
        target = torch.from_numpy(np.concatenate([crop["target"] for crop in batch]))
        with torch.autocast(device.type, torch.bfloat16, enabled=recipe.amp):
            logits = self.network(self.model.make_field(batch))
        loss = _loss(logits.float(), target.to(device, torch.long), self.class_weights)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = recipe.learning_rate_at(self.step)
        self.optimizer.step()
        self.step += 1
        return loss.item()

    def run(self, save_every: int, save: Callable[[], None]) -> None:
        self.network.train()
        with tqdm(
            desc="training",
            total=self.recipe.steps,
            initial=self.step,
            unit="step",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not self.processes.is_first,
        ) as bar:
            while self.step < self.recipe.steps:
                bar.set_postfix(loss=f"{self._take_step():.3f}", refresh=False)
                bar.update()
                is_due = self.step % save_every == 0 or self.step == self.recipe.steps
                if is_due and self.processes.is_first:
                    save()
