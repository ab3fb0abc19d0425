"""Small groups of columns that depend on one another."""

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable

_BINS = 5
#: Dependence is sought within runs of this many columns, which keeps the time linear in the width.
_RUN = 256
#: How many standard deviations a chi-square statistic must lie above independence.
_EVIDENCE = 6.0


def dependent_groups(values: Floats, variables: tuple[Variable, ...], largest: int) -> list[Ints]:
    """Split the columns into groups of at most ``largest``, joining the most dependent pairs first."""
    groups: list[list[int]] = []
    for start in range(0, len(variables), _RUN):
        run = slice(start, start + _RUN)
        joined = _join(_dependence(values[:, run], variables[run]), largest)
        groups += [[start + member for member in group] for group in joined]
    alone = [group[0] for group in groups if len(group) == 1]
    pooled = np.array_split(alone, -(-len(alone) // largest)) if alone else []
    return [np.sort(group) for group in groups if len(group) > 1] + pooled


def _bins(cells: Floats, variable: Variable) -> Ints:
    """Equally full bins of a number, or the commonest categories and one for the rest; -1 if missing."""
    seen = ~np.isnan(cells)
    bins = np.full(len(cells), -1)
    if variable.kind == "category":
        codes = cells[seen].astype(np.int64)
        bins[seen] = np.minimum(np.argsort(np.argsort(-np.bincount(codes), kind="stable"))[codes], _BINS - 1)
    else:
        bins[seen] = np.searchsorted(np.sort(cells[seen]), cells[seen]) * _BINS // max(seen.sum(), 1)
    return bins


def _dependence(values: Floats, variables: tuple[Variable, ...]) -> Floats:
    """Each pair's chi-square statistic, in standard deviations above its mean under independence."""
    width = len(variables)
    bins = np.column_stack([_bins(values[:, at], variable) for at, variable in enumerate(variables)])
    flags = (bins[:, :, None] == np.arange(_BINS)).reshape(len(values), -1).astype(np.float32)
    counts = (flags.T @ flags).astype(np.float64).reshape(width, _BINS, width, _BINS)
    left, right = counts.sum(axis=3, keepdims=True), counts.sum(axis=1, keepdims=True)
    expected = left * right / np.maximum(left.sum(axis=1, keepdims=True), 1)
    # The 1 keeps a single meeting of two rare values from looking like dependence.
    statistic = ((counts - expected) ** 2 / (expected + 1)).sum(axis=(1, 3))
    freedom = np.maximum(((left > 0).sum(axis=(1, 3)) - 1) * ((right > 0).sum(axis=(1, 3)) - 1), 1)
    return np.asarray((statistic - freedom) / np.sqrt(2 * freedom))


def _join(dependence: Floats, largest: int) -> list[list[int]]:
    group_of = [[column] for column in range(len(dependence))]
    first, second = np.nonzero(np.triu(dependence > _EVIDENCE, 1))
    order = np.argsort(-dependence[first, second], kind="stable")
    for a, b in zip(first[order].tolist(), second[order].tolist(), strict=True):
        if group_of[a] is not group_of[b] and len(group_of[a]) + len(group_of[b]) <= largest:
            joined = group_of[a] + group_of[b]
            for member in joined:
                group_of[member] = joined
    return [group for column, group in enumerate(group_of) if group[0] == column]
