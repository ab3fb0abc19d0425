"""LearnSPN: a tree grown by splitting columns where they are independent, and rows where they are not."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.threads import parallel_map
from credalpc.learn.base import Structure
from credalpc.learn.chowliu import chow_liu
from credalpc.learn.clustering import bisect
from credalpc.learn.independence import RDC_ROWS, g_test_groups, rdc_groups
from credalpc.model.leaves.categorical import Indicator
from credalpc.model.nodes import Node, Sum
from credalpc.recipes import check_whole
from credalpc.train.data import TrainingSet
from credalpc.train.marginals import Marginals, product, table_marginals

_SIGNIFICANCE = 1e-4
#: By default strongly dependent columns are grouped first, and the rest among themselves if weakly dependent.
#: On validation rows this fits better than any one threshold.
_STRONG, _WEAK = 0.5, 0.1
#: Independent columns often reach a coefficient of the first, and rarely the second, over the root of n.
_OFTEN, _RARELY = 4.0, 6.0
#: By default a slice is split while it has this many rows, and this share of all rows.
_FEWEST_ROWS = 15
_FEWEST_SHARE = 1e-3
_TREE_ROWS, _TREE_SHARE = 500, 0.02
#: Two clusters must gain this much log-likelihood for each parameter that they add (Akaike's rule).
_PENALTY = 1.0
#: A row's cluster is drawn, since taking the likelier (0) cuts the tails off overlapping clusters. Drawing at
#: its true odds (1) hands on the dependence that mixtures fit badly, such as columns that exclude each other.
_TEMPERATURE = 0.5
#: Smaller slices spend their time holding the GIL, and threads would only queue for it.
_CELLS_FOR_THREADS = 20_000


class LearnSPN(Structure):
    """Learn a tree-shaped circuit by recursive splitting (Gens and Domingos 2013).

    A slice of the table becomes a product of the groups of columns that test as independent. Within a group,
    EM finds two clusters of rows, which become a sum. Leaves are Gaussian or categorical, each smoothed
    towards the slice above it. Missing cells are marginalised throughout.

    In a classifier, a slice that holds several classes keeps its columns together, and is split by class if
    it has no clusters. Class distributions are sums over indicators, which credal queries make imprecise.

    Parameters
    ----------
    min_rows : int, optional
        A slice with fewer rows is a product of leaves. The default is 15, or a thousandth of the rows if that
        is more.
    split : {"auto", "rdc", "gtest"}
        The test of independence: the randomised dependence coefficient, or a G-test with numbers cut at their
        quartiles. "auto" is the G-test for a table of categories only, and otherwise the coefficient.
    threshold : float in (0, 1), optional
        For "rdc", the coefficient above which two columns are dependent, or ``4 / sqrt(rows)`` where chance
        alone gives more. The default is 0.5, then 0.1 among the columns that this leaves alone. For "gtest",
        the significance level, 1e-4 by default.
    leaves : {"independent", "chow-liu"}
        What a slice with too few rows becomes: a product of one-column leaves, or one `ChowLiu` tree. With
        trees, ``min_rows`` is by default 500, or a fiftieth of the rows if that is more.
    """

    def __init__(
        self,
        min_rows: int | None = None,
        split: Literal["auto", "rdc", "gtest"] = "auto",
        threshold: float | None = None,
        leaves: Literal["independent", "chow-liu"] = "independent",
    ) -> None:
        self.min_rows = min_rows
        self.split = split
        self.threshold = threshold
        self.leaves = leaves

    def build(self, data: TrainingSet, rng: np.random.Generator) -> Node:
        self._check()
        whole = table_marginals(data)
        sizes, columns = whole.sizes, np.flatnonzero(whole.varies)
        split = self.split if self.split != "auto" else "gtest" if sizes[columns].all() else "rdc"
        trees = self.leaves == "chow-liu"
        fewest, share = (_TREE_ROWS, _TREE_SHARE) if trees else (_FEWEST_ROWS, _FEWEST_SHARE)
        min_rows = self.min_rows or max(fewest, round(share * len(data.values)))
        grower = _Grower(data, whole.standardise(data.values), sizes, min_rows, split, self.threshold, trees)
        tree = grower.grow(_Slice(np.arange(len(data.values)), columns, whole, rng))
        return product([*tree, *grower.leaves(whole, np.flatnonzero(~whole.varies))])

    def _check(self) -> None:
        threshold: object = self.threshold
        if self.min_rows is not None:
            check_whole("min_rows", self.min_rows)
        if self.split not in ("auto", "rdc", "gtest"):
            raise ValueError(f"split must be 'auto', 'rdc' or 'gtest', not {self.split!r}")
        if self.leaves not in ("independent", "chow-liu"):
            raise ValueError(f"leaves must be 'independent' or 'chow-liu', not {self.leaves!r}")
        if threshold is not None and not (isinstance(threshold, Real) and 0 < float(threshold) < 1):
            raise ValueError(f"threshold must lie between 0 and 1, not {threshold!r}")


@dataclass
class _Slice:
    """Rows and columns that are still to be explained, with the distributions of the slice above."""

    rows: Ints
    columns: Ints
    prior: Marginals
    rng: np.random.Generator


@dataclass
class _Plan:
    """A slice as a product: of leaves, and of one mixture of smaller slices for each group of columns."""

    count: int
    leaves: list[Node] = field(default_factory=list)
    mixtures: list[list["_Plan"]] = field(default_factory=list)
    #: The product's factors, once the slices below are built.
    factors: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class _Grower:
    """Grows the tree a level at a time, so that neither depth nor threads are a concern."""

    data: TrainingSet
    cells: Floats
    sizes: Ints
    min_rows: int
    split: str
    threshold: float | None
    trees: bool

    def grow(self, root: _Slice) -> list[Node]:
        """Return the factors of a circuit over the slice."""
        plans = [_Plan(len(root.rows))]
        level = [(plans[0], root)]
        total = _cells(level)
        while level:
            threads = self.data.threads if _cells(level) > _CELLS_FOR_THREADS * len(level) else 1
            below = parallel_map(lambda task: self._expand(*task), level, threads)
            level = [task for tasks in below for task in tasks]
            plans += [plan for plan, _ in level]
            self.data.progress("Learning the structure", total - _cells(level), total)
        return _assemble(plans)

    def leaves(self, marginals: Marginals, columns: Ints) -> list[Node]:
        """Return a distribution for each column; that of the class is a sum over indicators."""
        target = self.data.target
        if target is None or target not in columns:
            return marginals.leaves(columns)
        variable = self.data.variables[target]
        indicators = [Indicator(variable, category) for category in variable.categories]
        classes = Sum(indicators, marginals.shares_of(target), count=marginals.counts[target])
        return [*marginals.leaves(columns[columns != target]), classes]

    def _expand(self, plan: _Plan, part: _Slice) -> list[tuple[_Plan, _Slice]]:
        """Fill in the slice's plan, and return the slices below it."""
        marginals = part.prior.refit(self.cells, part.rows, part.columns)
        below = []
        alone = np.ones(len(self.sizes), dtype=bool)
        for group in self._groups(part, marginals):
            clusters = self._clusters(part, group, marginals) or self._classes(part.rows, group)
            if clusters:
                alone[group] = False
                plan.mixtures.append([_Plan(len(rows)) for rows in clusters])
                for child, rows in zip(plan.mixtures[-1], clusters, strict=True):
                    # A stream of its own makes a slice's result the same on any thread.
                    stream = np.random.default_rng(part.rng.integers(2**63))
                    below.append((child, _Slice(rows, group, marginals, stream)))
        linked = part.columns[marginals.varies[part.columns] & self.trees & (len(part.rows) < self.min_rows)]
        alone[linked] = False
        plan.leaves = self.leaves(marginals, part.columns[alone[part.columns]])
        if len(linked):
            plan.leaves += chow_liu(self.data.values[part.rows], marginals, linked, self.data.target)
        return below

    def _groups(self, part: _Slice, marginals: Marginals) -> list[Ints]:
        """Return the groups of columns that a mixture might explain better than leaves do."""
        columns = part.columns[marginals.varies[part.columns]]
        if len(part.rows) < self.min_rows or not len(columns):
            return []
        # Tests of pairs miss a class that depends on several features at once, and a cut is never undone.
        if len(columns) == 1 or self.data.target in columns:
            groups = [columns]
        elif self.split == "rdc":
            thresholds = self._thresholds(len(part.rows))
            groups = rdc_groups(self.cells, part.rows, columns, self.sizes[columns], thresholds, part.rng)
        else:
            level = float(self.threshold or _SIGNIFICANCE)
            groups = g_test_groups(self.cells, part.rows, columns, self.sizes[columns], level)
        # A lone number may have several modes, but one categorical leaf can take any shape.
        return [group for group in groups if len(group) > 1 or self.sizes[group[0]] == 0]

    def _thresholds(self, rows: int) -> list[float]:
        """Return the coefficients at which to group columns, raised to what chance gives on so few rows."""
        root = min(rows, RDC_ROWS) ** 0.5
        first = float(self.threshold or _STRONG)
        thresholds = [max(first, min(_OFTEN / root, 0.97))]
        second = max(_WEAK, _RARELY / root)
        return [*thresholds, second] if self.threshold is None and second < first else thresholds

    def _clusters(self, part: _Slice, columns: Ints, marginals: Marginals) -> list[Ints]:
        """Return the rows of two clusters, or nothing if leaves do as well."""
        log_odds, gain = bisect(self.cells, part.rows, columns, marginals, part.rng)
        sizes = self.sizes[columns]
        if gain < _PENALTY * (1 + np.where(sizes == 0, 2, sizes - 1).sum()):
            return []
        second = log_odds > part.rng.logistic(scale=_TEMPERATURE, size=len(log_odds))
        return [part.rows[~second], part.rows[second]] if 0 < second.sum() < len(second) else []

    def _classes(self, rows: Ints, columns: Ints) -> list[Ints]:
        """Return the rows of each class, if the class is among the columns."""
        if self.data.target not in columns:
            return []
        labels = self.cells[rows, self.data.target]
        return [rows[labels == label] for label in np.unique(labels)]


def _cells(level: list[tuple[_Plan, _Slice]]) -> int:
    return sum(len(part.rows) * len(part.columns) for _, part in level)


def _assemble(plans: list[_Plan]) -> list[Node]:
    """Build the nodes of plans that are listed parents first, and return the factors of the first."""
    merged = set()
    for plan in reversed(plans):
        for position, mixture in enumerate(plan.mixtures):
            # Clusters of a cluster are clusters: one sum holds them all.
            components = []
            for child in mixture:
                if not child.leaves and len(child.mixtures) == 1:
                    components += child.mixtures[0]
                    merged.add(id(child))
                else:
                    components.append(child)
            plan.mixtures[position] = components
    for plan in reversed(plans):
        if id(plan) not in merged:
            plan.factors = [*plan.leaves, *(_mix(mixture, plan.count) for mixture in plan.mixtures)]
    return plans[0].factors


def _mix(components: list[_Plan], count: int) -> Node:
    weights = [component.count / count for component in components]
    return Sum([product(component.factors) for component in components], weights, count=count)
