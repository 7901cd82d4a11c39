"""Reads the state dicts of the published Point Transformer V3."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arguments import describe
from ._transformer import PointTransformer

_STEM = "embedding.stem.conv.weight"
_IN_BLOCK = {
    "position": "cpe",
    "attention_norm": "norm1.0",
    "attention.qkv": "attn.qkv",
    "attention.out_proj": "attn.proj",
    "attention.position_bias": "attn.rpe.rpe_table",
    "mlp.0": "norm2.0",
    "mlp.1": "mlp.0.fc1",
    "mlp.3": "mlp.0.fc2",
}


def _stage_names(levels: int) -> list[str]:
    down = [f"enc.enc{level}" for level in range(levels + 1)]
    return down + [f"dec.dec{level}" for level in reversed(range(levels))]


def _prefixes(depths: list[int]) -> Iterator[tuple[str, str]]:
    """Each layer's name here, and in the published model."""
    levels = len(depths) // 2
    names = _stage_names(levels)
    yield from {"stem.0": "embedding.stem.conv", "stem.1": "embedding.stem.norm"}.items()
    yield "head", "seg_head"
    for i in range(levels):
        yield f"downs.{i}.linear", f"{names[i + 1]}.down.proj"
        yield f"downs.{i}.norm", f"{names[i + 1]}.down.norm.0"
        yield f"ups.{i}", f"{names[levels + 1 + i]}.up.proj"
        yield f"skips.{i}", f"{names[levels + 1 + i]}.up.proj_skip"
    for stage, depth in enumerate(depths):
        for i, (ours, theirs) in itertools.product(range(depth), _IN_BLOCK.items()):
            yield f"stages.{stage}.{i}.{ours}", f"{names[stage]}.block{i}.{theirs}"


def _architecture(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The arguments of `PointTransformer` that the shapes of the weights settle."""

    def count(pattern: str) -> int:
        return next(i for i in itertools.count() if pattern.format(i) not in weights)

    names = _stage_names(max(count("enc.enc{}.block0.attn.qkv.weight") - 1, 0))
    firsts = [f"{name}.block0" for name in names]
    if _STEM not in weights or any(f"{first}.mlp.0.fc1.weight" not in weights for first in firsts):
        raise ValueError(
            "this is not the state dict of a Point Transformer V3 with a decoder: it needs "
            f"{_STEM} and the blocks {', '.join(firsts)}, and has {list(weights)[:3]} ..."
        )
    stem, head = weights[_STEM], weights.get("seg_head.weight")
    if stem.ndim != 5 or len(set(stem.shape[1:4])) > 1:
        raise ValueError(f"{_STEM} must be [out, k, k, k, in] as in spconv 2, got {describe(stem)}")
    mlps = [weights[f"{first}.mlp.0.fc1.weight"].shape for first in firsts]
    found = {
        "in_channels": stem.shape[-1],
        "out_channels": None if head is None else len(head),
        "widths": [shape[1] for shape in mlps],
        "blocks": [count(name + ".block{}.attn.qkv.weight") for name in names],
        "stem_size": stem.shape[1],
        "mlp_ratio": max(hidden / width for hidden, width in mlps),
    }
    if all(f"{first}.attn.rpe.rpe_table" in weights for first in firsts):
        tables = [weights[f"{first}.attn.rpe.rpe_table"].shape for first in firsts]
        found["position_range"] = [offsets // 3 // 2 for offsets, _ in tables]
        found["heads"] = [heads for _, heads in tables]
    return found


def _in_our_layout(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("rpe_table"):
        return tensor.unflatten(0, (3, -1))
    return tensor.flatten(1, 3).permute(1, 2, 0) if tensor.ndim == 5 else tensor


def load_point_transformer(state_dict: Mapping[str, Any], **options: Any) -> PointTransformer:
    """Build a `PointTransformer` from weights of the published V3 model (Pointcept's PT-v3m1).

    The widths, blocks, stem and position biases follow from the shapes. Models with prompt-driven
    norms (PPT) or without a decoder are refused. Weights do not show a `stride`, `pre_norm` or
    `qk_scale` other than the published 2, True and None: such a model loads, but its results
    are wrong.

    Args:
        state_dict: That of the network, or of a segmentor with a `backbone` and a `seg_head`, or a
            whole checkpoint that has it under "state_dict". A "module." prefix is ignored.
        **options: Arguments of `PointTransformer` that weights do not record. The defaults are the
            published ones: patches of 1024 rows, 16 channels a head, and all four curves. Pass
            `patch_size`, `heads` or `curves` if the model's config has others.

    Returns:
        The model, on the CPU and in eval mode. Without a `seg_head` it gives features.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"state_dict must be a dict, as from torch.load; got {describe(state_dict)}"
        )
    weights = {
        re.sub(r"^(module\.|_orig_mod\.|backbone\.)+", "", str(name)): tensor
        for name, tensor in state_dict.get("state_dict", state_dict).items()
    }
    found = _architecture(weights)
    with torch.random.fork_rng([]):  # Loading leaves the caller's random numbers alone.
        model = PointTransformer(**found | options)
    ours_by_theirs = {theirs: ours for ours, theirs in _prefixes(found["blocks"])}
    wanted, renamed, unknown = model.state_dict(), {}, []
    for name, tensor in weights.items():
        stems = [name[: dot.start()] for dot in re.finditer(r"\.|$", name)]
        prefix = next((stem for stem in stems if stem in ours_by_theirs), None)
        ours = None if prefix is None else ours_by_theirs[prefix] + name.removeprefix(prefix)
        if ours in wanted:
            renamed[ours] = _in_our_layout(name, tensor)
        else:
            unknown.append(name)
    if unknown:
        raise ValueError(
            f"{len(unknown)} entries of the state dict have no place in this PointTransformer, "
            f"among them {', '.join(unknown[:3])}"
        )
    for name in wanted.keys() - renamed.keys():
        if name.endswith("qkv.bias"):  # From qkv_bias=False.
            renamed[name] = torch.zeros_like(wanted[name])
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise ValueError(f"the state dict is incomplete or does not fit: {error}") from None
    return model.eval()
