"""The pieces of work that engines are timed on, and the arithmetic that each needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import sparseengine as se

from .engines import IN_CHANNELS, Sparseengine

LAYERS = ["map", "conv16", "conv32", "conv96", "conv256"]
OURS_ALONE = ["unet_fused", "unet_int8", "unet_bf16", "unet_train_bf16"]
WORK = [*LAYERS, "unet_infer", "unet_train", *OURS_ALONE]


def prepare(engine: Any, work: str, sites: torch.Tensor) -> Callable[[], object]:
    """`map` and the U-Net runs index the sites afresh each time; `convN` has its map cached."""
    if work == "map":
        layer, values = engine.conv(1), torch.randn(len(sites), 1)
        return torch.no_grad()(lambda: layer(engine.tensor(values, sites)))
    if work.startswith("conv"):
        layer = torch.no_grad()(engine.conv(int(work[4:])).__call__)
        x = layer(engine.tensor(torch.randn(len(sites), int(work[4:])), sites))
        return lambda: layer(x)
    net, values = engine.unet(), torch.randn(len(sites), IN_CHANNELS)
    if work.endswith("bf16"):
        net, values = net.bfloat16(), values.bfloat16()
    if work.startswith("unet_train"):
        return lambda: net(engine.tensor(values, sites)).features.square().mean().backward()
    net.eval()
    if work == "unet_fused":
        net = se.fuse(net)
    elif work == "unet_int8":
        net = se.quantize(net, [engine.tensor(torch.randn_like(values), sites)])
    return torch.no_grad()(lambda: net(engine.tensor(values, sites)))


def useful_flops(work: str, sites: torch.Tensor, size: int | str = 34) -> int:
    """2 * pairs * in * out over all convolutions, and three times that for a training step."""
    if work == "map":
        return 0
    total = 0

    def count(conv: Any, inputs: tuple[se.SparseTensor, ...], y: se.SparseTensor) -> None:
        nonlocal total
        fine, coarse = sorted((inputs[0].key, y.key), key=lambda key: key.stride)
        pairs = int(y.manager.kernel_map(fine, coarse, conv.kernel_size).pairs()[2][-1])
        total += 2 * pairs * conv.in_channels * conv.out_channels

    engine = Sparseengine()
    channels = int(work[4:]) if work.startswith("conv") else IN_CHANNELS
    net: Any = engine.conv(channels) if work.startswith("conv") else engine.unet(size).eval()
    for module in net.modules():
        if isinstance(module, se.nn.Conv | se.nn.ConvTranspose):
            module.register_forward_hook(count)
    with torch.no_grad():
        net(engine.tensor(torch.zeros(len(sites), channels), sites))
    return total * (3 if work.startswith("unet_train") else 1)
