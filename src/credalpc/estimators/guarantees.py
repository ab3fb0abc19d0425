"""Promises about future rows, kept by setting epsilon from rows that the circuit never saw."""

import math
from fractions import Fraction
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.cells import plain
from credalpc.data.rows import Rows
from credalpc.errors import GuaranteeError
from credalpc.queries.classes import ClassQueries
from credalpc.recipes import Recipe

_LEVELS = 100


def _share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number strictly between 0 and 1, not {value!r}")
    return float(value)


class Guarantee(Recipe):
    """A promise about rows drawn from the same source as the held-out ones."""

    #: The share of its rows that ``fit`` holds out, and the number beyond which more add little.
    _held_share: ClassVar[float]
    _held_most: ClassVar[int]

    def rows_needed(self) -> int:
        """The fewest held-out rows with which the promise can be made."""
        raise NotImplementedError

    def calibrate(
        self, queries: ClassQueries, rows: Rows, truth: Ints, classes: NDArray[Any]
    ) -> float | Floats:
        """Return epsilon. ``truth`` is each row's position in ``classes``, or -1 for another class."""
        raise NotImplementedError

    def hold_out(self, truth: Ints, classes: NDArray[Any], rng: np.random.Generator) -> Bools:
        """Choose the rows that ``fit`` keeps from the learner: at random, and never more than half."""
        held = np.zeros(len(truth), dtype=bool)
        for what, rows in self._groups(truth, classes):
            needed = self.rows_needed()
            if len(rows) < 2 * needed:
                raise GuaranteeError(
                    f"{self!r} needs at least {needed:,} held-out rows{what}, so {2 * needed:,} for fit, "
                    f"which holds out half at most; there are {len(rows):,}"
                )
            wanted = min(round(self._held_share * len(rows)), max(self._held_most, 20 * needed))
            held[rng.choice(rows, min(max(wanted, 2 * needed), len(rows) // 2), replace=False)] = True
        # The learner must see every class. This moves a row only for a class of very few.
        for lost in np.flatnonzero(np.bincount(truth[~held], minlength=len(classes)) == 0):
            held[np.argmax(truth == lost)] = False
        return held

    def _groups(self, truth: Ints, classes: NDArray[Any]) -> list[tuple[str, Ints]]:
        """The rows over which each promise is made, and words for them."""
        return [("", np.arange(len(truth)))]

    def _check_enough(self, count: int, what: str = "") -> None:
        if count < (needed := self.rows_needed()):
            raise GuaranteeError(
                f"{self!r} needs at least {needed:,} held-out rows{what}; there are {count:,}"
            )


class Coverage(Guarantee):
    """The set holds the true class with at least this probability (split conformal prediction).

    The probability is over the held-out rows and the new row together.

    Parameters
    ----------
    level : float
        Such as 0.9.
    per_class : bool
        Promise it for the rows of each class. Each class then has its own epsilon, and is in a row's set if
        it is undominated at that epsilon.
    """

    _held_share, _held_most = 0.2, 5_000

    def __init__(self, level: float = 0.9, per_class: bool = False) -> None:
        self.level = level
        self.per_class = per_class

    def __repr__(self) -> str:
        return f"Coverage({self.level!r}{', per_class=True' if self.per_class else ''})"

    def _exact_level(self) -> Fraction:
        # In floating point 0.9 / (1 - 0.9) is above 9, which would ask for a row too many.
        return Fraction(str(_share("Coverage's level", self.level)))

    def rows_needed(self) -> int:
        level = self._exact_level()
        return math.ceil(level / (1 - level))

    def _groups(self, truth: Ints, classes: NDArray[Any]) -> list[tuple[str, Ints]]:
        if not self.per_class:
            return super()._groups(truth, classes)
        return [(f" of class {plain(c)!r}", np.flatnonzero(truth == at)) for at, c in enumerate(classes)]

    def calibrate(
        self, queries: ClassQueries, rows: Rows, truth: Ints, classes: NDArray[Any]
    ) -> float | Floats:
        groups = self._groups(truth, classes)
        for what, members in groups:
            self._check_enough(len(members), what)
        scores = np.where(truth < 0, np.inf, queries.entry_levels(rows, np.maximum(truth, 0)))
        levels = [self._quantile(scores[members], what) for what, members in groups]
        return np.array(levels) if self.per_class else levels[0]

    def _quantile(self, scores: Floats, what: str) -> float:
        rank = math.ceil((len(scores) + 1) * self._exact_level())
        epsilon = float(np.partition(scores, rank - 1)[rank - 1])
        if epsilon > 1:
            raise GuaranteeError(
                f"{self!r} cannot be given: in {np.count_nonzero(scores > 1):,} of {len(scores):,} held-out "
                f"rows{what} no epsilon brings the true class into the set, or the model lacks that class"
            )
        return epsilon


class MaxError(Guarantee):
    """Among the rows answered with a single class, at most this share is wrong.

    Levels fixed beforehand are tested from the most cautious down, each with an exact binomial test, and
    the least cautious one that passes is used (the fallback procedure of Wiens, 2003).

    Parameters
    ----------
    rate : float
        Such as 0.02.
    confidence : float
        The probability, over the held-out rows, that the promise is true.
    """

    _held_share, _held_most = 0.3, 20_000

    def __init__(self, rate: float = 0.05, confidence: float = 0.95) -> None:
        self.rate = rate
        self.confidence = confidence

    def __repr__(self) -> str:
        return f"MaxError({self.rate!r}, confidence={self.confidence!r})"

    def rows_needed(self) -> int:
        return self._flawless_rows(1 - _share("MaxError's confidence", self.confidence))

    def _flawless_rows(self, risk: float) -> int:
        """How many answers without an error pass a test of this size."""
        return math.ceil(math.log(risk) / math.log1p(-_share("MaxError's rate", self.rate)))

    def calibrate(self, queries: ClassQueries, rows: Rows, truth: Ints, classes: NDArray[Any]) -> float:
        self._check_enough(len(truth))
        # A few rows are spent on laying out the levels, which may not depend on the rows that test them.
        spent = min(round(2 * math.sqrt(len(truth))), (len(truth) - self.rows_needed()) // 3)
        pilot, tested = np.split(np.random.default_rng(0).permutation(len(truth)), [spent])
        values = rows.matrix()
        robustness = queries.robustness(Rows.of(values))[0]
        wrong = queries.best(queries.posterior(Rows.of(values))) != truth
        levels, shares = _grid(robustness[pilot])
        answered, errors = _count_answers(queries, values[tested], robustness[tested], wrong[tested], levels)
        return float(levels[self._least_cautious(answered, errors, shares * len(tested))])

    def _least_cautious(self, answered: Ints, errors: Ints, planned: Floats) -> int:
        from scipy.special import bdtr

        p_values = bdtr(errors, answered, self.rate)
        passed, size = -1, 0.0
        for index, added in enumerate(self._test_sizes(planned)):
            size += added
            if size and p_values[index] <= size:
                passed = index
            else:
                size = 0.0
        if passed < 0:
            raise GuaranteeError(self._refusal(answered, errors, p_values))
        return passed

    def _test_sizes(self, planned: Floats) -> Floats:
        """Share the risk of a false promise among a few starting levels.

        A level that passes hands its share on, so several starts cost little where the first succeeds, and
        an unlucky error among the few surest rows does not end the search.
        """
        risk = 1 - self.confidence
        starts = max(1, min(3, round(math.log2(planned[-1] / self.rows_needed()))))
        # Some is kept for answering every row, the best chance of a model whose errors are few but scattered.
        kept = 0.2 * risk if starts > 1 else 0.0
        each = (risk - kept) / starts
        first = min(1.2 * self._flawless_rows(each), planned[-1])
        counts = np.geomspace(first, max(first, 0.6 * planned[-1]), starts)
        sizes = np.zeros(len(planned))
        np.add.at(sizes, np.minimum(np.searchsorted(planned, counts), len(planned) - 1), each)
        sizes[-1] += kept
        return sizes

    def _refusal(self, answered: Ints, errors: Ints, p_values: Floats) -> str:
        from scipy.special import bdtr

        best = int(np.argmin(np.where(answered > 0, errors / np.maximum(answered, 1) + p_values, np.inf)))
        seen = f"{errors[best]:,} wrong among {answered[best]:,} answered held-out rows"
        if errors[best] >= self.rate * answered[best]:
            return f"{self!r} cannot be given: no level of caution gets the error that low (at best {seen})"
        factors = np.geomspace(1.2, 1e4, 100)
        grown = (factors * answered[best]).astype(np.int64)
        enough = bdtr(np.ceil(factors * errors[best]), grown, self.rate) <= (1 - self.confidence) / 4
        needed = factors[np.argmax(enough) if enough.any() else -1] * answered.max()
        return (
            f"{self!r} cannot be shown from so few rows (at best {seen}): "
            f"about {needed:,.0f} held-out rows would be needed at that error"
        )


def _grid(robustness: Floats) -> tuple[Floats, Floats]:
    """Falling levels that end at 0, and the share of rows that each is expected to answer."""
    if not len(robustness):
        return np.zeros(1), np.ones(1)
    shares = np.linspace(1 / _LEVELS, 1, _LEVELS, dtype=np.float64)
    knots = np.append(np.sort(robustness)[::-1], 0.0)
    # Just under a robustness, so that a level answers the rows that tie at it.
    levels = np.interp(shares, np.arange(1, len(knots) + 1) / len(knots), knots) * (1 - 1e-3)
    return levels, shares


def _count_answers(
    queries: ClassQueries, values: Floats, robustness: Floats, wrong: Bools, levels: Floats
) -> tuple[Ints, Ints]:
    """How many rows each level answers, and how many wrongly, by the rule that predictions use."""
    answered, errors = np.zeros((2, len(levels)), dtype=np.int64)
    for index, level in enumerate(levels):
        single = robustness > level
        # Robustness is the lower end of a narrow bracket. Within it, only the set itself can tell.
        close = np.flatnonzero(~single & (level <= robustness * (1 + 2e-4) + 2e-12))
        if len(close):
            single[close] = queries.sets(Rows.of(values[close]), float(level))[0].sum(axis=1) == 1
        answered[index], errors[index] = single.sum(), (single & wrong).sum()
    return answered, errors
