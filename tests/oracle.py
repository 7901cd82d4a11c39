"""Every sparse operation by brute force, from its definition. It imports nothing of the package.

A site is a tuple (batch, x, y, ...) of Python integers, so nothing can overflow. A pair is
(offset number, input row, output row). Values are plain torch, and autograd gives the gradients.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch


def shifted(site, offset):
    return (site[0], *(c + d for c, d in zip(site[1:], offset, strict=True)))


def floored(site, stride):
    return (site[0], *(c // s * s for c, s in zip(site[1:], stride, strict=True)))


def inside(site, bounds):
    return bounds is None or all(a <= c < b for c, a, b in zip(site[1:], *bounds, strict=True))


def cube(sizes):
    axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in sizes]
    return list(itertools.product(*axes))


def hybrid(sizes, kinds):
    """A block over the "cube" axes, and the offsets that lie on a single axis."""

    def kept(offset):
        moved = [kind for d, kind in zip(offset, kinds, strict=True) if d]
        return len(moved) <= 1 or "cross" not in moved

    return [offset for offset in cube(sizes) if kept(offset)]


@dataclass
class Layer:
    """`kernel` is a tuple of sizes or a list of offsets; the other tuples are per axis."""

    kernel: tuple | list
    stride: tuple
    dilation: tuple
    padding: tuple
    output_padding: tuple
    rule: str
    transposed: bool

    def offsets(self):
        """In cells of the finer of the two grids."""
        sized = isinstance(self.kernel, tuple)
        columns = []
        for axis, column in enumerate(
            zip(*(cube(self.kernel) if sized else self.kernel), strict=True)
        ):
            from_zero = self.rule == "window" or (sized and self.kernel[axis] == self.stride[axis])
            first = min(column) if from_zero else 0
            columns.append([(d - first) * self.dilation[axis] - self.padding[axis] for d in column])
        return list(zip(*columns, strict=True))

    def output_stride(self, stride):
        both = zip(stride, self.stride, strict=True)
        return tuple(have // step if self.transposed else have * step for have, step in both)

    def reach(self, stride):
        """What to add to an output site to find each input that it reads."""
        step = [-s for s in self.output_stride(stride)] if self.transposed else stride
        return [[d * s for d, s in zip(offset, step, strict=True)] for offset in self.offsets()]

    def output_bounds(self, stride, bounds):
        if bounds is None:
            return None
        sides = []
        for axis, new in enumerate(self.output_stride(stride)):
            low, high, old = bounds[0][axis], bounds[1][axis], stride[axis]
            column = [offset[axis] for offset in self.offsets()]
            span, pad = max(column) - min(column), self.padding[axis]
            if self.rule != "window":
                sides.append((low // new * new, math.ceil(high / new) * new))
            elif self.transposed:  # torch's formula for the output size.
                size = ((high - low) // old - 1) * self.stride[axis] - 2 * pad + span + 1
                sides.append((low, low + max(size + self.output_padding[axis], 0) * new))
            else:  # Every window that fits into the padded input.
                first = end = math.ceil(low / new) * new
                while end + (span - pad) * old < high + pad * old:
                    end += new
                sides.append((first, end))
        return tuple(zip(*sides, strict=True))

    def output_sites(self, sites, stride, bounds=None, finer=None):
        """`finer` are the sites that the input was made from."""
        new = self.output_stride(stride)
        if self.rule in ("window", "generative"):
            limits = self.output_bounds(stride, bounds)
            back = [[-d for d in offset] for offset in self.reach(stride)]
            touched = {shifted(site, offset) for site in sites for offset in back}
            return sorted(s for s in touched if s == floored(s, new) and inside(s, limits))
        if new == stride:
            return list(sites)
        if self.transposed:
            return list(finer)
        return sorted({floored(site, new) for site in sites})


def find_pairs(inputs, outputs, reach):
    rows = {site: row for row, site in enumerate(inputs)}
    return [
        (k, rows[wanted], row)
        for k, offset in enumerate(reach)
        for row, site in enumerate(outputs)
        if (wanted := shifted(site, offset)) in rows
    ]


def conv(features, weight, bias, pairs, rows, groups=1):
    offsets, sources, targets = torch.tensor(pairs, dtype=torch.long).view(-1, 3).T
    out = features.new_zeros(rows, weight.shape[2])
    for k, matrix in enumerate(weight):
        full = torch.block_diag(*matrix.chunk(groups, 1))
        out = out.index_add(0, targets[offsets == k], features[sources[offsets == k]] @ full)
    return out if bias is None else out + bias


def reduce(features, members, how):
    """Row r combines the rows listed in members[r], and is zero if there are none."""
    width = max([1, *map(len, members)])
    table = torch.tensor([m + [-1] * (width - len(m)) for m in members], dtype=torch.long)
    table = table.view(-1, width)
    values = torch.cat([features, features.new_zeros(1, features.shape[1])])[table]
    present = (table >= 0)[..., None]
    if how == "first":
        return values[:, 0]
    if how == "max":
        return torch.where(present[:, 0], values.masked_fill(~present, -math.inf).amax(1), 0)
    return values.sum(1) / (present.sum(1).clamp(min=1) if how == "mean" else 1)


def members_of(pairs, rows):
    members = [[] for _ in range(rows)]
    for _, source, target in pairs:
        members[target].append(source)
    return members


def rows_by(labels):
    """For each distinct label, in order of first occurrence, the rows that have it."""
    rows = defaultdict(list)
    for row, label in enumerate(labels):
        rows[label].append(row)
    return rows


def item_rows(sites, batch_size):
    rows = rows_by(site[0] for site in sites)
    return [rows[item] for item in range(batch_size)]


def sample(features, sites, wanted):
    """The features at the wanted sites; zero where there is none."""
    rows = rows_by(sites)
    return reduce(features, [rows[site] for site in wanted], "sum")


def group_norm(features, items, groups, weight, bias, eps):
    out = torch.zeros_like(features)
    for rows in filter(None, items):
        values = features[rows].unflatten(1, (groups, -1))
        centred = values - values.mean((0, 2), keepdim=True)
        scaled = centred / (centred.square().mean((0, 2), keepdim=True) + eps).sqrt()
        out = out.index_copy(0, torch.tensor(rows), scaled.flatten(1))
    return out * weight + bias


def voxels_of(points, batch, voxel_size, origin, stride):
    def voxel(item, point):
        axes = zip(point, origin, voxel_size, strict=True)
        return floored((item, *(math.floor((p - o) / v) for p, o, v in axes)), stride)

    return list(map(voxel, batch, points.tolist()))


def blend(points, batch, voxel_size, origin, stride, align):
    """(point, site, weight) for the 2^D cells around each point."""
    cells = (points - points.new_tensor(origin)) / points.new_tensor(voxel_size)
    cells = cells / points.new_tensor(stride) - (0.5 if align == "center" else 0)
    shares = []
    for point, (item, position) in enumerate(zip(batch, cells, strict=True)):
        around = [(math.floor(p), math.floor(p) + 1) for p in position.tolist()]
        for cell in itertools.product(*around):
            weight = (1 - (position - position.new_tensor(cell)).abs()).prod()
            site = (item, *(c * s for c, s in zip(cell, stride, strict=True)))
            shares.append((point, site, weight))
    return shares


def blend_matrix(shares, point_count, sites):
    """[points, sites]"""
    rows = {site: row for row, site in enumerate(sites)}
    found = [(point, rows[site], weight) for point, site, weight in shares if site in rows]
    matrix = torch.zeros(point_count, len(sites), dtype=torch.float64)
    if not found:
        return matrix
    points, columns, weights = zip(*found, strict=True)
    return matrix.index_put((torch.tensor(points), torch.tensor(columns)), torch.stack(weights))


def voxel_label(labels, mode, ignored):
    votes = Counter(label for label in labels if label != ignored)
    if not votes or (mode == "unanimous" and len(votes) > 1):
        return ignored
    return min(votes, key=lambda label: (-votes[label], label))


def top_rows(scores, items, limits):
    def rank(row):
        return (1, 0, row) if math.isnan(scores[row]) else (0, -scores[row], row)

    return sorted(
        row for rows, k in zip(items, limits, strict=True) for row in sorted(rows, key=rank)[:k]
    )
