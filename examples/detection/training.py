"""The training loop."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseengine.models import BevDetector

_WARM_UP = 30
_FROZEN_RATE = 0.2  # Without batch statistics, the full learning rate makes the loss jump.


class Sample(NamedTuple):
    points: Tensor  # [P, 3]
    boxes: Tensor  # [M, 7]
    labels: Tensor  # [M]


def train(
    model: BevDetector,
    samples: Iterator[Sample],
    steps: int,
    batch_size: int,
    learning_rate: float,
    frozen_share: float = 0.0,
) -> None:
    """The last `frozen_share` of the steps normalize by running statistics, as inference does."""
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0.05)
    first_frozen = math.ceil(steps * (1 - frozen_share))

    def rate(step: int) -> float:
        if step < first_frozen:
            return min((step + 1) / _WARM_UP, 1, 2 * (1 - step / steps))
        warmed = (step - first_frozen + 1) / _WARM_UP
        return _FROZEN_RATE * min(warmed, 1, 4 * (1 - step / steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    start, losses = time.perf_counter(), []
    for step in range(steps):
        model.train(step < first_frozen)
        batch = zip(*itertools.islice(samples, batch_size), strict=True)
        clouds, boxes, labels = ([x.to(device) for x in part] for part in batch)
        loss = model.loss(model(clouds), boxes, labels)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise ValueError(f"the loss is {losses[-1]} at step {step + 1}; lower --learning-rate")
        if len(losses) == 100 or step + 1 == steps:
            elapsed = time.perf_counter() - start
            print(
                f"step {step + 1}/{steps}  loss {np.mean(losses):.3f}  {elapsed:.0f} s", flush=True
            )
            losses.clear()
