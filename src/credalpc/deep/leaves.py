"""Leaf families in torch, each over unconstrained parameters of shape ``(blocks, units, size)``."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from credalpc.arrays import Floats
from credalpc.deep.fused import lookup
from credalpc.errors import IntractableError
from credalpc.model.layout import LEAF, Layout
from credalpc.model.leaves.binomial import Binomial
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.leaves.histogram import Histogram
from credalpc.model.leaves.poisson import Poisson

# Beyond this many deviations a square would overflow in single precision.
_FURTHEST = {torch.float32: 1e15, torch.float64: math.inf}


class Scales(NamedTuple):
    """Each variable's centre and scale, and the least variance of its leaves in those units."""

    centre: Floats
    scale: Floats
    floor: Floats

    @classmethod
    def of(cls, layout: Layout, floors: Floats | None = None) -> Self:
        """Take the units from the circuit's own leaves. ``floors`` are the least deviations."""
        centre, scale, floor = np.tile([[0.0], [1.0], [0.0]], len(layout.variables))
        for leaf, (variable, *_), _ in layout.stacks[0]:
            if isinstance(leaf, Gaussian):
                middle = leaf.mean.argsort()[leaf.width // 2]
                centre[variable], scale[variable] = (
                    leaf.mean[middle],
                    np.sort(leaf.std)[(leaf.width - 1) // 2],
                )
                # A leaf that sits on the floor needs room to leave it.
                narrowest = 0.9 * leaf.std.min()
                least = 0.0 if floors is None else min(floors[variable], narrowest)
                floor[variable] = (least / scale[variable]) ** 2
        return cls(centre, scale, floor)


class Family(nn.Module):
    """The leaves of one fold. ``cells`` are ``(blocks, 1, rows)`` in float64, with NaN where unobserved."""

    variables: Tensor
    trainable = True

    def __init__(self, layout: Layout, blocks: list[int], scales: Scales) -> None:
        super().__init__()
        self.register_buffer("variables", torch.tensor([layout.children[b][0] for b in blocks]), False)

    def cells(self, columns: Tensor, classes: Tensor | None) -> Tensor:
        """These leaves' cells, from a table with a row per variable, or else from the variants of the class."""
        if classes is None:
            return columns.index_select(0, self.variables)[:, None]
        return classes.double().reshape(1, 1, -1).expand(len(self.variables), -1, -1)

    def raw(self, table: Tensor) -> Tensor:
        """Unconstrained parameters for the layout's own."""
        return table.log()

    def table(self, raw: Tensor) -> Tensor:
        """The inverse of `raw`."""
        raise NotImplementedError

    def forward(self, raw: Tensor, cells: Tensor) -> Tensor:
        """The log-density of each cell under each unit."""
        raise NotImplementedError

    def extreme(self, raw: Tensor, cells: Tensor, epsilon: Tensor, upper: bool) -> Tensor:
        """One end of the log-density, for leaves that are imprecise. A discrete one is contaminated."""
        logs: Tensor = self(raw, cells) + torch.log1p(-epsilon)
        if upper:
            logs = torch.where(self._supports(cells), torch.logaddexp(logs, epsilon.log()), logs)
        return logs.masked_fill(cells.isnan(), 0.0)

    def _supports(self, cells: Tensor) -> Tensor:
        return (cells >= 0) & (cells == cells.floor())


class _Categorical(Family):
    def __init__(self, layout: Layout, blocks: list[int], scales: Scales) -> None:
        super().__init__(layout, blocks, scales)
        self.count: int = layout.weights(blocks[0]).shape[1]

    def table(self, raw: Tensor) -> Tensor:
        return raw.softmax(2)

    def _supports(self, cells: Tensor) -> Tensor:
        return super()._supports(cells) & (cells < self.count)

    def _codes(self, cells: Tensor) -> Tensor:
        return torch.where(self._supports(cells), cells, self.count + (cells == cells)).long()

    def forward(self, raw: Tensor, cells: Tensor) -> Tensor:
        return lookup(raw, self._codes(cells))


class _Indicator(_Categorical):
    trainable = False


class _Histogram(_Categorical):
    """The bins stay where they are, and their masses are trained."""

    breaks: Tensor
    masses: Tensor

    def __init__(self, layout: Layout, blocks: list[int], scales: Scales) -> None:
        super().__init__(layout, blocks, scales)
        self.count //= 2
        table = tables(layout, blocks)
        self.register_buffer("breaks", table[..., : self.count + 1].contiguous(), False)
        # Rounded densities need not have a mass of exactly 1.
        self.register_buffer("masses", self.raw(table).exp().sum(2, keepdim=True), False)

    def raw(self, table: Tensor) -> Tensor:
        return (table[..., self.count + 1 :] * self.breaks.diff()).log()

    def table(self, raw: Tensor) -> Tensor:
        return torch.cat([self.breaks, raw.softmax(2) * self.masses / self.breaks.diff()], 2)

    def forward(self, raw: Tensor, cells: Tensor) -> Tensor:
        cells = cells.expand(-1, raw.shape[1], -1).contiguous()
        bins = torch.searchsorted(self.breaks, cells, right=True) - 1
        densities = raw.log_softmax(2) + (self.masses / self.breaks.diff()).log().to(raw.dtype)
        logs = densities.gather(2, bins.clamp(0, self.count - 1))
        return logs.masked_fill(~self._supports(bins), -math.inf).masked_fill(cells.isnan(), 0.0)


class _Counting(Family):
    """An exponential family over counts: the log-mass is ``count * raw - normaliser(raw) + base(count)``."""

    def _normaliser(self, raw: Tensor) -> Tensor:
        raise NotImplementedError

    def _base(self, counts: Tensor) -> Tensor:
        return -torch.lgamma(counts + 1)

    def forward(self, raw: Tensor, cells: Tensor) -> Tensor:
        raw, known = raw.expand(len(cells), -1, -1), self._supports(cells)
        counts = torch.where(known, cells, 0.0)
        base = torch.where(known, self._base(counts), torch.where(cells == cells, -math.inf, 0.0))
        statistics = torch.cat([counts, known], 1).to(raw.dtype)
        return torch.baddbmm(base.to(raw.dtype), torch.cat([raw, -self._normaliser(raw)], 2), statistics)


class _Poisson(_Counting):
    def table(self, raw: Tensor) -> Tensor:
        return raw.exp()

    def _normaliser(self, raw: Tensor) -> Tensor:
        return raw.exp()


class _Binomial(_Counting):
    trials: Tensor

    def __init__(self, layout: Layout, blocks: list[int], scales: Scales) -> None:
        super().__init__(layout, blocks, scales)
        trials = [len(layout.variables[variable].categories) - 1 for variable in self.variables.tolist()]
        self.register_buffer("trials", torch.tensor(trials).view(-1, 1, 1), False)

    def raw(self, table: Tensor) -> Tensor:
        return table.logit().clamp(-700, 700)

    def table(self, raw: Tensor) -> Tensor:
        return raw.sigmoid().clamp(1e-300, 1 - 2**-53)

    def _supports(self, cells: Tensor) -> Tensor:
        return super()._supports(cells) & (cells <= self.trials)

    def _normaliser(self, raw: Tensor) -> Tensor:
        return -self.trials * logsigmoid(-raw)

    def _base(self, counts: Tensor) -> Tensor:
        trials = self.trials.double()
        return torch.lgamma(trials + 1) - torch.lgamma(trials - counts + 1) + super()._base(counts)


class _Gaussian(Family):
    """A mean and a log-deviation above the floor, in standard units: no column's own unit affects a step."""

    centre: Tensor
    scale: Tensor
    floor: Tensor

    def __init__(self, layout: Layout, blocks: list[int], scales: Scales) -> None:
        super().__init__(layout, blocks, scales)
        for name, values in scales._asdict().items():
            self.register_buffer(name, torch.tensor(values[self.variables.tolist()]).view(-1, 1, 1))

    def raw(self, table: Tensor) -> Tensor:
        mean, std = table.chunk(2, 2)
        excess = (std / self.scale).square() - self.floor
        return torch.cat([(mean - self.centre) / self.scale, 0.5 * excess.log()], 2)

    def _standard(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log-deviation."""
        return raw[..., :1], 0.5 * torch.logaddexp(2 * raw[..., 1:], self.floor.log().to(raw.dtype))

    def table(self, raw: Tensor) -> Tensor:
        mean, log_std = self._standard(raw)
        return torch.cat([self.centre + self.scale * mean, self.scale * log_std.exp()], 2)

    def _distances(self, raw: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's distance in deviations, and the log-density at the mean."""
        mean, log_std = self._standard(raw)
        furthest = _FURTHEST[raw.dtype]
        standard = ((cells - self.centre) / self.scale).nan_to_num().clamp(-furthest, furthest).to(raw.dtype)
        peak = -log_std - (self.scale.log() + 0.5 * math.log(2 * math.pi)).to(raw.dtype)
        return (standard - mean) * (-log_std).exp(), peak

    def forward(self, raw: Tensor, cells: Tensor) -> Tensor:
        distances, peak = self._distances(raw, cells)
        return torch.addcmul(peak, distances, distances, value=-0.5) * (cells == cells).to(raw.dtype)

    def extreme(self, raw: Tensor, cells: Tensor, epsilon: Tensor, upper: bool) -> Tensor:
        distances, peak = self._distances(raw, cells)
        moved = (distances.abs() + (-epsilon if upper else epsilon)).clamp(min=0)
        return (peak - 0.5 * moved.square()).masked_fill(cells.isnan(), 0.0)


_FAMILIES: dict[type, type[Family]] = {
    Categorical: _Categorical,
    Indicator: _Indicator,
    Histogram: _Histogram,
    Poisson: _Poisson,
    Binomial: _Binomial,
    Gaussian: _Gaussian,
}


def check_families(layout: Layout) -> None:
    """Refuse a circuit with a leaf that has no counterpart here."""
    for index, family in enumerate(layout.families):
        if family not in _FAMILIES:
            known = ", ".join(known.__name__ for known in _FAMILIES)
            leaf = layout.label(layout.kind_list.index(LEAF + index))
            raise IntractableError(f"torch cannot run or train {leaf}; it has the leaves {known}")


def family_of(layout: Layout, blocks: list[int], scales: Scales) -> Family:
    return _FAMILIES[layout.family(blocks[0])](layout, blocks, scales)


def tables(layout: Layout, blocks: list[int]) -> Tensor:
    """A copy of these blocks' parameters, ``(blocks, units, size)``."""
    return torch.from_numpy(np.stack([layout.weights(block) for block in blocks]))
