"""The training loop. A step's crops follow from the seed and its number, so a run can resume."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..nn import BatchNorm, SyncBatchNorm
from . import _version1
from ._crops import Crops
from ._features import Patch
from ._model import Segmenter
from ._optimizer import Muon

_WARM_UP, _COOL_DOWN = 1 / 16, 0.8  # shares of the steps
# From this share on, batch norms use their running statistics: those of a few unlike crops are
# noisy, and tell the network something about the batch that it will not know later.
_SETTLED_NORMS, _LEAST_STEPS_TO_SETTLE, _NORM_MOMENTUM = 0.7, 200, 0.02
_WEIGHT_DECAY = 0.05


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
    terrain: bool
    variety: float
    balance: float

    def learning_rate_at(self, step: int) -> float:
        warm_up = min(1.0, (step + 1) / (_WARM_UP * self.steps))
        return self.learning_rate * warm_up * min(1.0, (1 - step / self.steps) / _COOL_DOWN)


def _loss(
    logits: torch.Tensor, crops: Sequence[Patch], class_weights: torch.Tensor
) -> torch.Tensor:
    """Cross entropy that favours rare classes, plus one minus a soft mean IoU."""
    targets = [crop.points["target"] for crop in crops]
    # Points of thin crops count for more, or dense crops would drown them out.
    shares = np.concatenate([(t >= 0) / np.float32(len(t)) ** 0.5 for t in targets])
    target, weights = (
        torch.from_numpy(a).to(logits.device) for a in (np.concatenate(targets), shares)
    )
    truth = (target == torch.arange(logits.shape[1], device=logits.device)[:, None]) * weights
    logarithms = logits.T.contiguous().log_softmax(0)  # much faster than along short rows
    favoured, chances = truth * class_weights[:, None], logarithms.exp()
    overlap, one = (chances * truth).sum(1), weights.max()
    iou = (overlap + one) / ((chances * weights).sum(1) + truth.sum(1) - overlap + one)
    return 1 - iou.mean() - (logarithms * favoured).sum() / favoured.sum()


class Trainer:
    def __init__(
        self,
        model: Segmenter,
        crops: Crops,
        class_sizes: np.ndarray,
        recipe: Recipe,
        group: dist.ProcessGroup | None,
    ) -> None:
        self.model, self.crops, self.recipe, self.step = model, crops, recipe, 0
        self._device = model.point_input.weight.device
        self._rank = 0 if group is None else dist.get_rank(group)
        self._network: torch.nn.Module = model.train()
        if group is not None:
            synchronized = SyncBatchNorm.convert_sync_batchnorm(model, group)
            self._network = DistributedDataParallel(synchronized, process_group=group)
        self._norms = [m for m in model.modules() if isinstance(m, BatchNorm | SyncBatchNorm)]
        self._is_version_1 = model.task.network == _version1.NETWORK

        def is_kernel(weight: torch.Tensor) -> bool:
            return weight.ndim == 3 and len(weight) > 1 and not self._is_version_1

        others = [weight for weight in model.parameters() if not is_kernel(weight)]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "optimizer": torch.optim.AdamW(others, weight_decay=_WEIGHT_DECAY, fused=True)
        }
        if not self._is_version_1:
            self._optimizers["muon"] = Muon(filter(is_kernel, model.parameters()), _WEIGHT_DECAY)
        # The floor keeps a handful of points from outweighing all others.
        sizes = class_sizes.clip(min=max(1, class_sizes.max() // 100))
        self._class_weights = torch.tensor(sizes ** -float(recipe.balance)).float().to(self._device)

    def state(self) -> dict[str, Any]:
        optimizers = {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}
        return {"step": self.step, "recipe": dataclasses.asdict(self.recipe), **optimizers}

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if not (state := checkpoint.get("training")):
            raise ValueError("cannot resume: the checkpoint has no training state")
        now = vars(self.model.task) | vars(self.recipe)
        saved = now | checkpoint | state["recipe"]
        if saved["data_checksum"] != now["data_checksum"]:
            raise ValueError(
                "cannot resume: the training scans, or their classes, have changed, or --model has"
            )
        for name, value in now.items():
            if repr(saved[name]) != repr(value):  # repr, since the order of the classes counts
                raise ValueError(f"cannot resume: {name} was {saved[name]}, and is now {value}")
        self.model.load_state_dict(checkpoint["weights"])
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state[name])
        self.step = state["step"]

    @torch.enable_grad()
    def take_step(self) -> float:
        recipe = self.recipe
        is_settled = self.step >= max(_SETTLED_NORMS * recipe.steps, _LEAST_STEPS_TO_SETTLE)
        for norm in self._norms:
            norm.train(not is_settled)
            norm.momentum = max(_NORM_MOMENTUM, 4 / (self.step + 10))
        rng = np.random.default_rng([recipe.seed, self.step, self._rank])
        crops = [self.crops.sample(rng) for _ in range(recipe.batch_size)]
        with torch.autocast(self._device.type, torch.bfloat16, enabled=recipe.amp):
            logits = self._network(self.model._field(crops))
        loss = _loss(logits.float(), crops, self._class_weights)
        if not math.isfinite(value := loss.item()):
            raise ValueError(f"the loss is {value} at step {self.step}; lower --learning-rate")
        self.model.zero_grad()
        loss.backward()
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = recipe.learning_rate_at(self.step)
            optimizer.step()
        self.step += 1
        return value
