"""How unlike the training rows a row is, on one scale whichever of its cells are missing.

A classifier's own circuit need not be a good density of the features, so novelty has its own: a Gaussian
mixture for each small group of dependent columns, where one odd combination is not drowned by the ordinary
variation of every other column. A group's surprise, minus its log-likelihood, is ranked among that of
held-out rows with cells knocked out, after allowing for which cells are observed. The least likely group
gives the row's p-value, and the novelty is ``-log10(p)``.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Bools, Floats, Ints
from credalpc.circuit import Circuit
from credalpc.data.rows import Rows
from credalpc.data.variables import Variable
from credalpc.estimators.groups import dependent_groups
from credalpc.learn.mixture import GaussianMixture
from credalpc.model.layout import Layout
from credalpc.queries.likelihood import log_likelihood
from credalpc.train.data import TrainingSet

_LARGEST_GROUP = 16
_FIT_ROWS, _HELD_ROWS, _MASKED_ROWS = 1_500, 1_000, 1_200
#: With fewer rows than this, only the columns' ranges are used.
_FEWEST_ROWS = 30
#: Rows are ranked among those with a like share of observed cells: up to a third, two thirds, most, all.
_BANDS = 4
_KNOTS = 24
#: Past the held-out rows the p-value falls as this power of the surprise, more slowly than a Gaussian's.
_TAIL_POWER = 4.0


@dataclass(frozen=True)
class _Group:
    """One mixture, and the distribution of its surprise on ordinary rows.

    Attributes
    ----------
    typical : (width + 1,)
        The usual surprise as a linear function of `_pattern_terms`.
    knots : (bands, knots, 2)
        For each band, rising pairs of an excess over the usual surprise and its ``-log(p)``.
    """

    layout: Layout
    columns: Ints
    typical: Floats
    knots: Floats

    def rarity(self, cells: Floats, threads: int) -> tuple[Floats, Bools]:
        """Each row's ``-log(p)``, and whether it has any cell in this group."""
        excess, bands = _excess(_surprise(self.layout, cells, threads), np.isnan(cells), self.typical)
        out = np.zeros(len(cells))
        for band in range(bands.min(initial=_BANDS).clip(0), bands.max(initial=-1) + 1):
            members, (steps, rarities) = bands == band, self.knots[band].T
            middle = len(steps) // 2
            scale = max((steps[-1] - steps[middle]) / (rarities[-1] - rarities[middle]), 0.25)
            out[members] = np.interp(excess[members], steps, rarities)
            beyond = np.flatnonzero(members & (excess > steps[-1]))
            out[beyond] += _TAIL_POWER * np.log1p((excess[beyond] - steps[-1]) / (_TAIL_POWER * scale))
        return out, bands >= 0


def _surprise(layout: Layout, cells: Floats, threads: int) -> Floats:
    return np.fmin(-log_likelihood(layout, Rows.of(cells), threads), 1e300)


def _pattern_terms(observed: Bools) -> Floats:
    """Each observed cell adds its own surprise; the square allows for what dependent cells share."""
    return np.column_stack([observed, observed.sum(axis=1) ** 2 / observed.shape[1]])


def _excess(surprise: Floats, missing: Bools, typical: Floats) -> tuple[Floats, Ints]:
    """Each row's surprise beyond the usual, and its band, which is -1 if it has no observed cell."""
    width, gaps = missing.shape[1], np.flatnonzero(missing.any(axis=1))
    # The complete rows share one pattern, which is worked out once, after the others.
    observed = np.vstack([~missing[gaps], np.ones(width, dtype=bool)])
    count, pattern = observed.sum(axis=1), np.full(len(missing), -1)
    pattern[gaps] = np.arange(len(gaps))
    usual = np.ascontiguousarray(_pattern_terms(observed) * typical).sum(axis=1)
    bands = np.where(count == width, _BANDS - 1, ((_BANDS - 1) * count - 1) // width)
    return (surprise - usual[pattern]) / np.sqrt(np.maximum(count, 1))[pattern], bands[pattern]


def _fit_group(data: TrainingSet, held: Floats, columns: Ints, rng: np.random.Generator) -> _Group:
    components = int(np.clip(len(data.values) // (15 + 5 * len(columns)), 1, 8))
    layout = Circuit(GaussianMixture(components=components).build(data, rng), data.variables).layout
    masked = held[np.arange(_MASKED_ROWS) % len(held)]
    masked[rng.random(masked.shape) < rng.uniform(0.05, 0.85, (len(masked), 1))] = np.nan
    cells = np.vstack([held, masked])
    observed, surprise = ~np.isnan(cells), _surprise(layout, cells, data.threads)
    typical = _typical(surprise, _pattern_terms(observed))
    excess, bands = _excess(surprise, ~observed, typical)
    knots = []
    for band in range(_BANDS):
        enough = np.count_nonzero(bands == band) >= min(len(held) // 2, 100)
        sample = excess[bands == band if enough else bands >= 0]
        knots.append(_knots(sample, min(len(sample), len(held))))
    return _Group(layout, columns, typical, np.array(knots))


def _typical(surprise: Floats, terms: Floats) -> Floats:
    """A least-absolute-deviations fit, as some held-out rows are outliers themselves."""
    weights = np.ones(len(surprise))
    for _ in range(12):
        weighted = terms.T * weights
        fit = np.linalg.solve(weighted @ terms + 1e-9 * np.eye(terms.shape[1]), weighted @ surprise)
        weights = 1 / np.maximum(np.abs(surprise - terms @ fit), 0.5)
    return np.asarray(fit, dtype=np.float64)


def _knots(excess: Floats, independent: int) -> Floats:
    """Quantiles, as far into the tail as ``independent`` rows can place them."""
    rarities = np.linspace(0, np.log(max(independent / 4, 2)), _KNOTS)
    # A new row passes the k-th highest of n with probability k / (n + 1), which is what this method places.
    steps = np.quantile(excess if len(excess) else [0.0], -np.expm1(-rarities), method="weibull")
    # A row that ties with many held-out rows, up to rounding, is no rarer than the commonest of them.
    return np.column_stack([steps + 1e-6 * np.arange(1, _KNOTS + 1), rarities])


@dataclass(frozen=True)
class NoveltyModel:
    """The groups' mixtures, and for each column its lowest and highest value and what is far from them."""

    groups: tuple[_Group, ...]
    ranges: Floats

    @classmethod
    def fit(cls, data: TrainingSet, rng: np.random.Generator) -> "NoveltyModel":
        """Learn from the columns of ``data`` other than its target, which is the last."""
        features, variables = data.values[:, :-1], data.variables[:-1]
        # New rows usually come later than all training rows, so dates count only through their range.
        modelled = np.flatnonzero([variable.kind != "date" for variable in variables])
        groups = []
        if len(features) >= _FEWEST_ROWS and len(modelled):
            chosen = rng.choice(len(features), min(len(features), _FIT_ROWS + _HELD_ROWS), replace=False)
            held, fitted = np.split(features[chosen], [round(0.4 * len(chosen))])
            found = dependent_groups(
                fitted[:, modelled], tuple(variables[at] for at in modelled), _LARGEST_GROUP
            )
            for done, members in enumerate(found):
                data.progress("Learning what is novel", done, len(found))
                columns = modelled[members]
                part = TrainingSet(
                    fitted[:, columns], tuple(variables[at] for at in columns), None, data.threads
                )
                groups.append(_fit_group(part, held[:, columns], columns, rng))
            data.progress("Learning what is novel", len(found), len(found))
        return cls(tuple(groups), _ranges(features, variables))

    def score(self, rows: Rows, threads: int) -> Floats:
        """The novelty of each row, whose first variables are the features."""
        out = np.empty(len(rows))
        for part, block in rows.parts(width=2 * len(self.ranges)):
            values = block.chunk(0, len(block))[:, block.columns[: len(self.ranges)]]
            out[part] = np.maximum(self._by_likelihood(values, threads), self._by_range(values))
        return out

    def _by_likelihood(self, values: Floats, threads: int) -> Floats:
        rarest, tests = np.zeros((2, len(values)))
        for group in self.groups:
            rarity, tested = group.rarity(values[:, group.columns], threads)
            rarest, tests = np.maximum(rarest, rarity), tests + tested
        # The chance that any of so many groups is this rare; 700 keeps the exponential above zero.
        p_one = np.exp(-np.clip(rarest, 1e-12, 700))
        return np.asarray(np.abs(np.log10(-np.expm1(np.maximum(tests, 1) * np.log1p(-p_one)))))

    def _by_range(self, values: Floats) -> Floats:
        """Catch what a heavy tail hides from the mixtures: one margin outside a column's range scores 2."""
        low, high, margin = self.ranges.T
        out, rows = np.zeros(len(values)), np.flatnonzero(((values < low) | (values > high)).any(axis=1))
        with np.errstate(over="ignore"):
            outside = np.fmax(low - values[rows], values[rows] - high) / margin
        out[rows] = 2 * np.log2(1 + np.minimum(np.fmax.reduce(outside, axis=1, initial=0.0), 1e300))
        return out

    def contents(self) -> tuple[dict[str, Layout], dict[str, NDArray[Any]]]:
        """The circuits and arrays for the model file."""
        arrays = {"novelty/ranges": self.ranges}
        for index, group in enumerate(self.groups):
            arrays |= {f"novelty{index}/typical": group.typical, f"novelty{index}/knots": group.knots}
        return {f"novelty{index}": group.layout for index, group in enumerate(self.groups)}, arrays

    @classmethod
    def restore(
        cls, layouts: dict[str, Layout], arrays: dict[str, NDArray[Any]], features: tuple[Variable, ...]
    ) -> "NoveltyModel":
        """Rebuild and check what `contents` gave."""
        position = {variable: index for index, variable in enumerate(features)}

        def checked(name: str, *shape: int) -> Floats:
            if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
                raise ValueError(f"the array {name!r} is malformed")
            return arrays[name].astype(np.float64)

        groups: list[_Group] = []
        while (name := f"novelty{len(groups)}") in layouts:
            columns = np.array([position[variable] for variable in layouts[name].variables])
            knots = checked(f"{name}/knots", _BANDS, _KNOTS, 2)
            if (np.diff(knots[..., 0]) < 0).any() or (np.diff(knots[..., 1]) <= 0).any():
                raise ValueError(f"the quantiles of {name} do not rise")
            groups.append(_Group(layouts[name], columns, checked(f"{name}/typical", len(columns) + 1), knots))
        ranges = checked("novelty/ranges", len(features), 3)
        if (ranges[:, 2] <= 0).any():
            raise ValueError("a column's range is malformed")
        return cls(tuple(groups), ranges)


def _ranges(features: Floats, variables: tuple[Variable, ...]) -> Floats:
    low, high = np.nan_to_num(np.fmin.reduce(features)), np.nan_to_num(np.fmax.reduce(features))
    margin = (high - low) * [10 if variable.kind == "date" else 1 for variable in variables]
    unbounded = (margin == 0) | np.array([variable.kind == "category" for variable in variables], dtype=bool)
    largest = np.finfo(np.float64).max
    return np.column_stack([low, high, np.where(unbounded, largest, np.minimum(margin, largest))])
