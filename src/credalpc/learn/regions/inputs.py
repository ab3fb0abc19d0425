"""The leaves with which a laid-out circuit starts: near each column's marginal, and unlike each other."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.model.leaves.binomial import Binomial
from credalpc.model.leaves.categorical import Categorical
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.model.nodes import Node
from credalpc.train.marginals import Marginals

Leaves = Literal["auto", "categorical", "binomial", "gaussian"]
#: The deviation of the noise on a unit's log-probabilities.
NOISE = 0.5
#: A unit gives this much probability to the category in its own training row.
SEEDED = 0.5
#: Units start this many of the column's deviations wide, around the cell of some training row.
_WIDTH = 0.7
#: A deviation of more than this many of the column's scales is the work of outliers, which get one unit.
_WIDEST = 10.0
#: From this many levels on, a pixel's units start on different stretches of its range.
_MANY_LEVELS = 8


@dataclass(frozen=True)
class Inputs:
    """Makes the leaves for the columns of ``values``. With ``ordered``, categories are levels of brightness."""

    leaves: Leaves
    values: Floats
    whole: Marginals
    ordered: bool
    rng: np.random.Generator
    target: int | None = None
    _uses: Counter[int] = field(default_factory=Counter)
    _seeds: dict[tuple[int, int], Ints] = field(default_factory=dict)

    def _seed_cells(self, column: int, width: int) -> Floats:
        """The cells of a training row for each unit.

        Unit k has the same row in every column, so it starts as a cluster, and with classes that row is of
        class k, counting round. Each further leaf on a column has other rows.
        """
        key = self._uses[column], width
        self._uses[column] += 1
        if key not in self._seeds:
            rows = self.rng.integers(len(self.values), size=width)
            if self.target is not None:
                labels, classes = self.values[:, self.target], len(self.whole.shares_of(self.target))
                own = (np.flatnonzero(labels == unit % classes) for unit in range(width))
                rows = np.array(
                    [self.rng.choice(some) if len(some) else row for some, row in zip(own, rows, strict=True)]
                )
            self._seeds[key] = rows
        return np.asarray(self.values[self._seeds[key], column])

    def leaf(self, column: int, width: int) -> Node:
        """A block of ``width`` distributions of one column."""
        variable = self.whole.variables[column]
        if self.leaves != "auto" and (self.leaves == "gaussian") == bool(variable.categories):
            holds = "categories" if variable.categories else "numbers"
            raise ValueError(
                f"leaves={self.leaves!r} does not suit the column {variable.name!r}, which holds {holds}: "
                "use leaves='auto', or change categorical_features"
            )
        if not variable.categories:
            return self._gaussian(column, width)
        shares = self.whole.shares_of(column)
        if self.ordered and len(shares) >= _MANY_LEVELS:
            weights = shares * self._stretches(shares, width)
        else:
            weights = shares * np.exp(NOISE * self.rng.standard_normal((width, len(shares))))
            seeds = self._seed_cells(column, width)[:, np.newaxis] == np.arange(len(shares))
            weights = (1 - SEEDED) * weights / weights.sum(axis=1, keepdims=True) + SEEDED * seeds
        weights /= weights.sum(axis=1, keepdims=True)
        if self.leaves == "binomial":
            return Binomial(variable, len(shares) - 1, weights @ np.linspace(0, 1, len(shares)))
        return Categorical(variable, weights)

    def _gaussian(self, column: int, width: int) -> Node:
        whole = self.whole
        spread = np.sqrt(whole.variance[column])
        std = whole.scale[column] * np.r_[np.full(width - 1, min(spread, _WIDEST)), spread]
        cells = self._seed_cells(column, width)
        means = np.where(np.isnan(cells), whole.centre[column], cells)
        # Without noise, units that drew equal cells would never come apart.
        noise = 0.1 * std[0] * self.rng.standard_normal(width) * whole.varies[column]
        return Gaussian(whole.variables[column], means + noise, _WIDTH * std)

    def _stretches(self, shares: Floats, width: int) -> Floats:
        """A bump for each unit, closer together where levels are common."""
        places = (np.sqrt(shares).cumsum() - np.sqrt(shares) / 2) / np.sqrt(shares).sum()
        centres = (np.arange(width) + self.rng.random(width))[:, np.newaxis] / width
        return np.asarray(np.exp(-0.5 * ((places - centres) * width / 1.5) ** 2) + 1e-3)
