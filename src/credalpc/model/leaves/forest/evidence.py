"""A question about a forest, as the numbers that its kernels read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.engine.structs import address_of
from credalpc.errors import CircuitError, IntractableError
from credalpc.model.factors import Term
from credalpc.model.leaves.base import product_of
from credalpc.model.leaves.binned import Bins
from credalpc.model.leaves.forest.forks import TINY, Table
from credalpc.model.leaves.forest.nodes import Weighted
from credalpc.model.leaves.nested import Question

# A cell's factor is the product of the totals, over those of the features that cut it, in plain floats.
_LEAST_TOTAL = 1e-250


class Weighing(NamedTuple):
    """One feature's terms. The first axis of each array has one entry, or one per row.

    Attributes
    ----------
    masses : (rows, channels, bins) array
        Each bin's mass times its expectation of the term.
    numbers, support : arrays
        As `Table` describes them.
    wholes, logs : (rows, channels) arrays
        Each total as ``numbers`` has it, and the logarithm of its true size.
    """

    masses: Floats
    numbers: Floats
    support: Ints
    wholes: Floats
    logs: Floats
    signed: bool


def _weighing(bins: Bins, column: int, terms: Sequence[Term | None]) -> Weighing:
    whole = np.ones((1, bins.sizes[column])), np.zeros((1, 1))
    parts = [whole if term is None else bins.expectations(column, term) for term in terms]
    values, scales = (np.stack(np.broadcast_arrays(*own), axis=1) for own in zip(*parts, strict=True))
    masses, rows = values * bins.masses[bins.span(column)], len(values)
    sums, totals = np.empty((*masses.shape[:2], masses.shape[2] + 1, 3)), np.empty((2, *masses.shape[:2]))
    support = np.empty((rows, 2), dtype=np.int64)
    _add_up(masses, sums, totals[0], totals[1], support)
    if not np.isfinite(totals).all():
        raise CircuitError(
            f"the expectation of {bins.variables[column].name!r} in a forest is not a finite number"
        )
    with np.errstate(divide="ignore"):
        logs = scales[:, :, 0] + np.log(abs(totals)).sum(axis=0)
    numbers = sums if bins.tails[column] else masses
    return Weighing(masses, numbers, support, totals[0], logs, bool(masses.min() < 0))


def _refuse_cancelling(bins: Bins, weighings: dict[int, Weighing]) -> None:
    signed = {bins.variables[column].name: own.wholes for column, own in weighings.items() if own.signed}
    if np.any(math.prod(np.where(own == 0, 1.0, abs(own)) for own in signed.values()) < _LEAST_TOTAL):
        raise IntractableError(f"a forest cannot multiply so many factors whose mean is 0: {sorted(signed)}")


class Evidence:
    """What is known of each of n rows, apart from the cells of the features that have no term.

    Parameters
    ----------
    known : dict from a feature to its Weighing
        Those that need not be worked out again.

    Attributes
    ----------
    weighings : dict from a feature to its Weighing
    tables : array of `Table` records
    labels : (n, channels, classes) array
        What each channel gives each class in a cell that no term cuts, at the row's scale.
    log_scale : (n,) array
    """

    def __init__(
        self, forest: Weighted, question: Question, known: dict[int, Weighing] | None = None
    ) -> None:
        bins, classes, (rows, terms, channels) = forest.partition.bins, forest.classes.shape[1], question
        features, self.weighings = len(bins.variables), dict(known or {})
        for column in {*terms, *(column for own in channels for column in own)} - {features, *self.weighings}:
            varying = channels if any(column in channel for channel in channels) else [{}]
            self.weighings[column] = _weighing(
                bins, column, [product_of(terms.get(column), channel.get(column)) for channel in varying]
            )
        labels, logs = np.ones((len(rows), len(channels), classes)), np.zeros((len(rows), len(channels)))
        if rows.shape[1] > features:
            labels *= (np.isnan(rows[:, -1:]) | (rows[:, -1:] == np.arange(classes)))[:, np.newaxis]
        for index, channel in enumerate(channels):
            if (term := product_of(terms.get(features), channel.get(features))) is not None:
                labels[:, index] *= np.asarray(term.weights)
        _refuse_cancelling(bins, self.weighings)
        self.tables = np.zeros(features, Table.dtype)
        for column, own in sorted(self.weighings.items()):
            labels, logs = labels * np.sign(own.wholes)[:, :, np.newaxis], logs + own.logs
            axes = zip(own.numbers.shape, own.numbers.strides, strict=True)
            strides = [stride // 8 * (size > 1) for size, stride in axes]
            table = own.masses.shape[2], bins.tails[column] > 0, address_of(own.numbers), *strides[:2]
            self.tables[column] = (*table, address_of(own.support), 2 * (len(own.support) > 1))
        self.log_scale = np.where((top := logs.max(axis=1)) > -math.inf, top, 0.0)
        self.labels = labels * np.exp(logs - self.log_scale[:, np.newaxis])[:, :, np.newaxis]

    @property
    def address(self) -> int:
        """For `Forks.tables`."""
        return address_of(self.tables) if self.weighings else 0


@jit
def _add_up(masses: Floats, sums: Floats, totals: Floats, sizes: Floats, support: Ints) -> None:
    """Divide each line of masses by the largest in size, and sum it. A total is zero only if all its terms are."""
    rows, channels, count = masses.shape
    for row in range(rows):
        first, last = count - 1, 0
        for channel in range(channels):
            own, out, size = masses[row, channel], sums[row, channel], 0.0
            for code in range(count):
                size = max(size, abs(own[code]))
            below = above = used = 0.0
            for code in range(count):
                # Subnormal numbers are slow, and too coarse to divide by.
                own[code] = own[code] / size if abs(own[code]) > size * 1e-290 else own[code] * 0.0
                out[code, 0], out[code, 2] = below, used
                below, used = below + own[code], used + (own[code] != 0)
                if own[code] != 0:
                    first, last = min(first, code), max(last, code)
            out[count, 0], out[count, 1], out[count, 2] = below, 0.0, used
            for code in range(count - 1, -1, -1):
                out[code, 1] = above = above + own[code]
            totals[row, channel], sizes[row, channel] = TINY if below == 0 and used > 0 else below, size
        support[row, 0], support[row, 1] = first, max(last - first, 0)
