"""The mean of every missing cell at once, or for a category its distribution.

Each is that of the feature's marginal, changed at every split on it by the mass that takes either branch.
"""

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.structs import Integers, Reals, Record
from credalpc.model.factors import Term
from credalpc.model.leaves.forest.completion import Choice, Completion, weigh_cells
from credalpc.model.leaves.forest.evidence import Evidence
from credalpc.model.leaves.forest.forks import (
    HALF,
    OPENS,
    SLOT_MASK,
    VALUES,
    Forks,
    cell_count,
    entries,
    part,
)
from credalpc.model.leaves.forest.nodes import FEATURE, Weighted
from credalpc.model.leaves.forest.record import Forest
from credalpc.model.leaves.locating import casting
from credalpc.model.leaves.nested import Question

_as_choice = casting(Choice.numba_type)


class _Guesses(Record):
    choice: int
    flows: Reals  # (trees, rows)
    # Per node, of the feature on which its parent splits: how far a number's mean lies from that in the
    # parent, or for a category the inverse of its marginal mass.
    changes: Reals
    offsets: Integers
    masses: Reals
    tails: Reals
    starts: Integers  # of each feature within a row of ``totals``, then of the class, then the end
    totals: Reals


@inline
def _add_split(forest: Forest, guesses: _Guesses, tree: int, left: int, flows: Reals, totals: Reals) -> None:
    feature = forest.nodes[3 * forest.parents[left]]
    own, changes = totals + guesses.starts[feature], guesses.changes + left
    if guesses.tails[feature]:
        own[0] += flows[0] * changes[0] + flows[1] * changes[1]
        return
    spans, shuffled, both = forest.spans + 2 * left, forest.shuffled[feature], flows[0] + flows[1]
    a = (flows[0] - both / forest.gain[left]) * changes[0]
    b = (flows[1] - both / forest.gain[left + 1]) * changes[1]
    order, masses = (
        forest.positions + tree * forest.categories + shuffled,
        guesses.masses + guesses.offsets[feature],
    )
    for code in range(guesses.starts[feature + 1] - guesses.starts[feature]):
        place = order[code] if shuffled >= 0 else code
        own[code] += masses[code] * (a if place <= spans[1] else b) * (spans[0] <= place <= spans[3])


@inline
def _add_tree(
    forest: Forest, guesses: _Guesses, forks: Forks, tree: int, scale: float, totals: Reals
) -> None:
    """Pass the masses of a row's cells up to the splits that it cannot decide."""
    flows, opens = part(forest, forks, VALUES), entries(forest, forks, OPENS)
    classes = totals + guesses.starts[forest.features]
    for index in range(cell_count(forks)):
        flows[forks.cells[index] & SLOT_MASK] = flow = forks.factors[index] * scale
        for code in range(forest.classes):
            classes[code] += flow * forest.probabilities[(forks.cells[index] >> HALF) * forest.classes + code]
    for index in range(forks.open_count - 1, -1, -1):
        below = flows + 1 + 2 * index
        flows[opens[index] & SLOT_MASK] = below[0] + below[1]
        _add_split(forest, guesses, tree, opens[index] >> HALF, below, totals)


@Kernel
def _guess(forest: Forest, guesses: _Guesses) -> None:
    choice = _as_choice(guesses.choice)
    for tree in range(forest.trees):
        for row in range(choice.rows):
            flow = guesses.flows[tree * choice.rows + row]
            if flow > 0:
                forks, total = weigh_cells(forest, choice, row, tree, False)
                totals = guesses.totals + row * guesses.starts[forest.features + 1]
                _add_tree(forest, guesses, forks, tree, flow / total, totals)


class Guessing:
    """`Leaf.guesses` for one forest."""

    def __init__(self, forest: Weighted, completion: Completion) -> None:
        self._forest, self._completion = forest, completion
        self._changes = np.zeros(len(forest.weight))
        marginals = [self._survey(column) for column in range(len(forest.partition.bins.variables))]
        marginals.append(np.zeros(forest.classes.shape[1]))
        self._marginals, self._starts = np.concatenate(marginals), np.cumsum([0, *map(len, marginals)])

    def _survey(self, column: int) -> Floats:
        """Fill in the changes at the splits on one feature, and return its marginal mean or distribution."""
        partition, bins = self._forest.partition, self._forest.partition.bins
        children = partition.children(partition.splits[partition.nodes[partition.splits, FEATURE] == column])
        order, masses = partition.order(column).argsort(axis=1), bins.masses[bins.span(column)]
        trees = (np.searchsorted(partition.starts, children, "right") - 1) % len(order)
        first, last = np.moveaxis(partition.survey.spans[children], -1, 0)

        def within(values: Floats) -> Floats:
            below = np.pad(values[order].cumsum(axis=1), ((0, 0), (1, 0)))
            return np.asarray(below[trees, last + 1] - below[trees, first])

        sizes = within(masses)
        if not bins.tails[column]:
            self._changes[children] = 1 / sizes
            return masses
        values, log_scale = bins.expectations(column, Term(power=1))
        means = (values * np.exp(log_scale))[0]
        sums = within(masses * (means - masses @ means))
        self._changes[children] = sums / sizes - (sums.sum(axis=1) / sizes.sum(axis=1))[:, np.newaxis]
        return np.array([masses @ means])

    def __call__(self, rows: Floats, flows: Floats) -> list[Floats]:
        forest, bins = self._forest, self._forest.partition.bins
        guesses = _Guesses(changes=self._changes, offsets=bins.offsets, masses=bins.masses, tails=bins.tails)
        guesses.starts, guesses.flows = self._starts, np.ascontiguousarray(flows.T, dtype=np.float64)
        guesses.totals = totals = np.outer(guesses.flows.sum(axis=0), self._marginals)
        evidence, codes = Evidence(forest, Question(rows, {})), forest.partition.codes(rows)[0]
        with self._completion.weighing(evidence, codes, forest.weight) as choice:
            guesses.choice = choice.address
            _guess.call(self._completion.record.address, guesses.address)
        return np.split(totals, self._starts[1:-1], axis=1)[: rows.shape[1]]
