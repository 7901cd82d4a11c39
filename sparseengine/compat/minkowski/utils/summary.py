"""A table of a model's layers."""

from __future__ import annotations

from typing import Any

from torch import nn

__all__ = ["summary"]


def summary(model: nn.Module, summary_input: Any) -> tuple[int, int]:
    """Runs the model, prints each innermost layer's output shape and number of parameters, and
    returns the numbers of all parameters and of the trainable ones."""
    lines = [f"{'Layer':<48}{'Output':>20}{'Parameters':>14}"]
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, _: object, output: object) -> None:
        title = f"{names[module]} ({type(module).__name__})".strip()
        count = sum(parameter.numel() for parameter in module.parameters())
        lines.append(f"{title:<48}{list(getattr(output, 'shape', ()))!s:>20}{count:>14,}")

    hooks = [module.register_forward_hook(record) for module in names if not module._modules]
    try:
        model(summary_input)
    finally:
        for hook in hooks:
            hook.remove()
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    print(*lines, f"{total:,} parameters, {trainable:,} of them trainable", sep="\n")
    return total, trainable
