"""Point Transformer V3 (Wu et al., CVPR 2024)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from .._arguments import MAX_ROWS, Ints, choice, has_axes, integer, real
from .._torch.tracing import untraced
from ..functional import max_pool, unpool
from ..functional._serialization import CURVES
from ..nn import GELU, BatchNorm, Conv, LayerNorm, Linear, PatchAttention, Sequential
from ..tensor import SparseTensor

HEAD_CHANNELS = 16
# Widths, blocks per stage, the patch size and the stem's kernel size.
_SIZES: dict[str, tuple[Sequence[int], Sequence[int], int, int]] = {
    "small": ((16, 32, 48, 64, 64, 64, 48, 32, 32), (1,) * 9, 64, 3),
    "base": ((32, 64, 128, 256, 512, 256, 128, 64, 64), (2, 2, 2, 6, 2, 2, 2, 2, 2), 1024, 5),
}


def _norm(channels: int) -> BatchNorm:
    return BatchNorm(channels, eps=1e-3, momentum=0.01)


def _projection(in_channels: int, out_channels: int) -> Sequential:
    return Sequential(Linear(in_channels, out_channels), _norm(out_channels), GELU())


class _Block(nn.Module):
    """A convolution that encodes positions, attention and an MLP, each added to its input."""

    def __init__(
        self, attention: PatchAttention, mlp_ratio: float, drop_path: float, ndim: int
    ) -> None:
        super().__init__()
        width, hidden = attention.embed_dim, max(int(attention.embed_dim * mlp_ratio), 1)
        self.position = Sequential(
            Conv(width, width, 3, ndim=ndim), Linear(width, width), LayerNorm(width)
        )
        self.attention_norm, self.attention = LayerNorm(width), attention
        self.mlp = Sequential(
            LayerNorm(width), Linear(width, hidden), GELU(), Linear(hidden, width)
        )
        self.drop_path = drop_path

    def _dropped(self, branch: SparseTensor) -> SparseTensor:
        if not (self.training and self.drop_path):
            return branch
        return branch * nn.functional.dropout(
            torch.ones_like(branch.features[:, :1]), self.drop_path
        )

    def forward(
        self, x: SparseTensor, context: SparseTensor, curve: str, patch_size: int
    ) -> SparseTensor:
        x = x + self.position(context)
        x = x + self._dropped(self.attention(self.attention_norm(x), curve, patch_size))
        return x + self._dropped(self.mlp(x))


class _Down(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear, self.norm = Linear(in_channels, out_channels), _norm(out_channels)
        self.activation = GELU()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return self.activation(self.norm(max_pool(self.linear(x), 2)))


def _per_stage(value: Ints, stages: int, name: str) -> list[int]:
    values = list(value) if has_axes(value) else [value] * stages  # type: ignore[arg-type]
    if len(values) != stages:
        raise ValueError(f"{stages} widths need {stages} values of {name}, got {len(values)}")
    return [integer(item, name, 1, MAX_ROWS) for item in values]


class PointTransformer(nn.Module):
    """Point Transformer V3: a U-Net of attention blocks, which gives scores on each input site.

    `load_point_transformer` makes one from the published weights.

    Args:
        in_channels: The channels of the input.
        out_channels: The scores per site. None leaves out the last linear layer, and gives the
            features before it.
        size: "base", the published network, or "small". It sets the defaults of `widths`, `blocks`,
            `patch_size` and `stem_size`.
        widths: For L levels, 2 L + 1 channel counts: L + 1 stages down, then L stages up.
        blocks: The number of blocks, for all stages or for each.
        heads: The number of heads, for all stages or for each. Defaults to one for each 16
            channels, or the nearest smaller number that divides the width.
        patch_size: The rows that attend to each other, for all stages or for each.
        stem_size: The kernel size of the first convolution.
        curves: The orders that a stage's blocks take in turn.
        shuffle_curves: Whether training draws their sequence anew for each level and call.
        shrink_patches: Whether to limit patches to the rows of the batch's smallest item, as the
            published code does without flash attention.
        position_range: If given, attention learns a bias for offsets up to this many cells.
        mlp_ratio: The width of a block's MLP, over that of the block.
        drop_path: In training, the chance that a row skips a branch of the deepest block. It falls
            to 0 towards the finest level.
        ndim: The number of spatial axes.

    Attributes:
        coarsest_stride: 2^L.

    >>> x = se.SparseTensor(torch.ones(2, 3), torch.tensor([[0, 0, 0, 0], [0, 40, 2, 1]]))
    >>> PointTransformer(3, 20, "small")(x).features.shape
    torch.Size([2, 20])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None,
        size: str = "base",
        *,
        widths: Sequence[int] | None = None,
        blocks: Ints | None = None,
        heads: Ints | None = None,
        patch_size: Ints | None = None,
        stem_size: int | None = None,
        curves: Sequence[str] = CURVES,
        shuffle_curves: bool = True,
        shrink_patches: bool = False,
        position_range: int | Sequence[int] | None = None,
        mlp_ratio: float = 4.0,
        drop_path: float = 0.3,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        usual_widths, usual_blocks, usual_patch, usual_stem = _SIZES[choice(size, "size", _SIZES)]
        widths = [integer(n, "a width") for n in (usual_widths if widths is None else widths)]
        stages, levels = len(widths), len(widths) // 2
        if stages % 2 == 0:
            raise ValueError(f"L levels need 2 L + 1 widths, got {stages}")
        if blocks is None:
            blocks = usual_blocks if stages == len(usual_blocks) else usual_blocks[-1]
        if heads is None:
            heads = [
                max(n for n in range(1, max(width // HEAD_CHANNELS, 1) + 1) if width % n == 0)
                for width in widths
            ]
        depths, heads = _per_stage(blocks, stages, "blocks"), _per_stage(heads, stages, "heads")
        sizes = _per_stage(usual_patch if patch_size is None else patch_size, stages, "patch_size")
        ranges: Sequence[int | None] = [None] * stages
        if position_range is not None:
            ranges = _per_stage(position_range, stages, "position_range")
        self.curves = [curves] if isinstance(curves, str) else list(curves)
        for curve in self.curves or [""]:
            choice(curve, "each of curves", CURVES)
        self.shuffle_curves, self.shrink_patches = shuffle_curves, shrink_patches
        self.coarsest_stride = 2**levels

        rising, falling = sum(depths[: levels + 1]), sum(depths[levels + 1 :])
        most, mlp_ratio = real(drop_path, "drop_path", 0, 1), real(mlp_ratio, "mlp_ratio")
        steps = [i / max(rising - 1, 1) for i in range(rising)]
        steps += [i / max(falling - 1, 1) for i in reversed(range(falling))]
        chances = (most * step for step in steps)

        def block(stage: int) -> _Block:
            attention = PatchAttention(
                widths[stage], heads[stage], sizes[stage], position_range=ranges[stage], ndim=ndim
            )
            return _Block(attention, mlp_ratio, next(chances), ndim)

        kernel = usual_stem if stem_size is None else stem_size
        stem = Conv(in_channels, widths[0], kernel, bias=False, ndim=ndim)
        self.stem = Sequential(stem, _norm(widths[0]), GELU())
        self.stages = nn.ModuleList(
            nn.ModuleList(block(stage) for _ in range(depths[stage])) for stage in range(stages)
        )
        ups = range(levels + 1, stages)
        self.downs = nn.ModuleList(_Down(widths[i], widths[i + 1]) for i in range(levels))
        self.ups = nn.ModuleList(_projection(widths[i - 1], widths[i]) for i in ups)
        self.skips = nn.ModuleList(_projection(widths[stages - 1 - i], widths[i]) for i in ups)
        self.head = nn.Identity() if out_channels is None else Linear(widths[-1], out_channels)

    @untraced
    def _level_plan(self, x: SparseTensor) -> tuple[list[str], int]:
        """The curves of a level, and the most rows that its patches may have."""
        curves, most = self.curves, MAX_ROWS
        if self.training and self.shuffle_curves:
            curves = [curves[i] for i in torch.randperm(len(curves), device="cpu").tolist()]
        if self.shrink_patches and len(x):
            rows = x.coordinates[:, 0].bincount()
            most = int(rows[rows > 0].min())
        return curves, most

    def _run_stage(
        self, stage: int, x: SparseTensor, context: SparseTensor, plan: tuple[list[str], int]
    ) -> SparseTensor:
        curves, most = plan
        for i, block in enumerate(self.stages[stage].children()):
            patch_size = min(block.attention.patch_size, most)  # type: ignore[union-attr, type-var]
            x = context = block(x, context, curves[i % len(curves)], patch_size)
        return x

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Score each site of `x`.

        Args:
            x: A sparse tensor with float features [N, in_channels].

        Returns:
            A sparse tensor with logits [N, out_channels], on the same sites in the same order.
        """
        x, levels = self.stem(x), []
        for stage in range(len(self.downs) + 1):
            if stage:
                x = self.downs[stage - 1](x)
            plan = self._level_plan(x)
            x = self._run_stage(stage, x, x, plan)
            levels.append((x, plan))
        levels.pop()
        for i, (up, project) in enumerate(zip(self.ups, self.skips, strict=True)):
            skip, plan = levels.pop()
            skip = project(skip)
            # The published weights were trained with a first convolution that reads the skip alone.
            x = skip + unpool(up(x), 2, sites=skip)
            x = self._run_stage(len(self.downs) + 1 + i, x, skip, plan)
        return self.head(x)
