"""The generative network for completing shapes and scenes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import nn

from .._arguments import integer
from .._backends.layout import accumulator
from .._coords.grid import check_same_grid
from ..functional import prune
from ..functional._dense import dense_window
from ..functional._operands import check_sparse
from ..key import key_of
from ..nn import BasicBlock, Conv, ConvNorm, ConvTranspose, Linear
from ..tensor import SparseTensor


def _occupied(candidates: SparseTensor, target: SparseTensor) -> torch.Tensor:
    """bool [rows]: whether each candidate's cell holds a site of the target."""
    cells = key_of(target._sites.live().floor(candidates.stride))
    return target.manager.locate(cells, candidates.coordinates) >= 0


def _within(x: SparseTensor, like: SparseTensor) -> SparseTensor:
    """Coarse cells overhang bounds that are no multiple of their stride, and so do their parts."""
    if like.bounds is None or x.bounds == like.bounds:
        return x
    begin, shape = dense_window(like._sites)
    return x.crop(begin, shape)


class CompletionNet(nn.Module):
    """An encoder and a generative decoder that predict a whole shape from a part of it.

    Each level of the decoder scores its sites, drops those that score 0 or less, and splits the
    rest into finer ones. New sites stay inside the input's bounds, if it has any.

    Args:
        in_channels: The channels of the input.
        widths: The channels at strides 1, 2, 4 and so on.
        reach: By how many cells the sites grow in every direction at the coarsest stride.
        ndim: The number of spatial axes.

    >>> whole = se.SparseTensor.from_dense(torch.ones(1, 1, 8, 8))
    >>> net = CompletionNet(1, widths=(4, 8), reach=2, ndim=2)
    >>> part = se.functional.prune(whole, whole.coordinates[:, 1] < 4)
    >>> completed, scores = net(part, whole)
    >>> [level.stride for level in scores], net.loss(scores, whole).shape
    ([(2, 2), (1, 1)], torch.Size([]))
    """

    def __init__(
        self,
        in_channels: int,
        *,
        widths: Sequence[int] = (16, 32, 48, 64),
        reach: int = 2,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        if len(widths) == 0:
            raise ValueError("widths needs the channels of at least one level")
        self.stem = ConvNorm(Conv(in_channels, widths[0], bias=False, ndim=ndim))
        self.downs, self.ups = nn.ModuleList(), nn.ModuleList()
        for fine, coarse in itertools.pairwise(widths):
            down = ConvNorm(Conv(fine, coarse, 2, 2, bias=False, ndim=ndim))
            self.downs.append(nn.Sequential(down, BasicBlock(coarse, coarse, ndim=ndim)))
            up = ConvTranspose(coarse, fine, 2, 2, bias=False, sites="generative", ndim=ndim)
            self.ups.insert(0, ConvNorm(up))
        self.growth = nn.Sequential(
            *(
                ConvNorm(Conv(widths[-1], widths[-1], bias=False, sites="generative", ndim=ndim))
                for _ in range(integer(reach, "reach", 0))
            )
        )
        self.decoders = nn.ModuleList(BasicBlock(w, w, ndim=ndim) for w in reversed(widths))
        self.heads = nn.ModuleList(Linear(w, 1) for w in reversed(widths))

    def forward(
        self, x: SparseTensor, target: SparseTensor | None = None
    ) -> tuple[SparseTensor, list[SparseTensor]]:
        """Complete the shapes in `x`.

        Args:
            x: The partial shapes, as a sparse tensor with float features [N, in_channels].
            target: For training, the whole shapes on the same grid. Sites that it occupies are
                never dropped. Its features are not used.

        Returns:
            The completed sparse tensor, with features [M, widths[0]], and a list for `loss` of each
            level's logits before pruning: sparse tensors [rows, 1], coarsest first.
        """
        skips = [self.stem(x)]
        if target is not None:
            check_sparse(target, "target=")
            check_same_grid(x._sites.live().grid, target._sites.live().grid)
        for down in self.downs:
            skips.append(down(skips[-1]))
        x, scores = skips[-1], []
        steps = zip([self.growth, *self.ups], self.decoders, self.heads, strict=True)
        for generate, decoder, head in steps:
            x = decoder(_within(generate(x), skips[-1]) + skips.pop())
            scores.append(head(x))
            keep = scores[-1].features[:, 0] > 0
            x = prune(x, keep if target is None else keep | _occupied(x, target))
        return x, scores

    @staticmethod
    def loss(scores: Sequence[SparseTensor], target: SparseTensor) -> torch.Tensor:
        """Compute the binary cross-entropy of the scores against the target's occupancy.

        Args:
            scores: Each level's logits, as the sparse tensors [rows, 1] that a call returns.
            target: The whole shapes. Only its sites are used.

        Returns:
            A scalar, averaged over each level's sites and then over the levels. It is float32, or
            float64 for float64 scores.
        """
        check_sparse(target, "the completion loss")
        losses = []
        for level in scores:
            logits = level.features[:, 0].to(accumulator(level.dtype))
            total = nn.functional.binary_cross_entropy_with_logits(
                logits, _occupied(level, target).to(logits.dtype), reduction="sum"
            )
            losses.append(total / max(len(level), 1))
        return torch.stack(losses).mean()
