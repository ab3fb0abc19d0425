"""The binomial distribution. Its imprecise form is contaminated by any distribution of the successes."""

import math
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.errors import CircuitError
from credalpc.model.leaves.base import Leaf, LeafBounds, Terms, as_variable, draw
from credalpc.model.leaves.categorical import Categorical
from credalpc.model.leaves.fitting import Exponential, Scales


def _log_choices(trials: int) -> Floats:
    """The logarithm of each binomial coefficient."""
    return np.append(0.0, np.log(np.arange(trials, 0, -1) / np.arange(1, trials + 1)).cumsum())


class _Fitting(Exponential):
    """The features are 1, the successes, the failures, and the logarithm of the binomial coefficient."""

    size = 4

    @staticmethod
    def features(cells: Floats, scales: Scales) -> list[Floats]:
        trials = scales.categories - 1
        factorials = np.append(0.0, np.log(np.arange(1, trials.max() + 1)).cumsum())
        won = np.nan_to_num(cells).astype(np.int64)
        return [cells, trials - cells, factorials[trials] - factorials[won] - factorials[trials - won]]

    def coefficients(self, table: Floats) -> list[Floats]:
        with np.errstate(divide="ignore"):
            return [np.zeros(len(table)), np.log(table[:, 0]), np.log1p(-table[:, 0]), np.ones(len(table))]

    def moments(self, table: Floats) -> list[Floats]:
        return [share * (self.scales.categories - 1) for share in (table[:, 0], 1 - table[:, 0])]

    def fitted(self, moments: Floats, share: Floats) -> Floats:
        observed = moments[:, 0] / np.maximum(moments[:, 0] + moments[:, 1], 1e-300)
        return np.asarray(np.minimum((1 - share) * observed + share * self.initial[:, 0], 1.0)[:, np.newaxis])


class Binomial(Leaf):
    """The successes in some trials. An array of probabilities gives a unit for each.

    The variable has the categories 0 to ``trials``. If it is a `Variable` that has ``trials + 1`` others,
    their positions count as the successes.
    """

    kernel = Categorical.kernel
    exponential = _Fitting

    def __init__(
        self,
        variable: str | Variable,
        trials: int,
        probability: ArrayLike,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        variable = as_variable(variable)
        given: object = trials
        if not isinstance(given, Integral) or trials < 0 or len(variable.categories) not in (0, trials + 1):
            raise CircuitError(f"Binomial({variable.name!r}) cannot have {trials!r} trials")
        if not variable.categories:
            variable = Variable(variable.name, "category", tuple(range(trials + 1)))
        super().__init__([variable], 1, count, name)
        self._set_columns(probability=probability)

    @property
    def trials(self) -> int:
        """The number of trials."""
        return len(self.variables[0].categories) - 1

    def check(self) -> None:
        self._require_table(1, ("category",))
        self._require((self.parameters >= 0) & (self.parameters <= 1), "a probability from 0 to 1")

    def constants(self) -> Floats:
        """The log-probability of each number of successes."""
        successes = np.arange(self.trials + 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            won, lost = successes * np.log(self.table), successes[::-1] * np.log1p(-self.table)
        won[:, 0] = lost[:, -1] = 0.0
        return np.asarray(_log_choices(self.trials) + won + lost)

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        values = np.atleast_2d(terms[0](np.arange(self.trials + 1.0)))[:, np.newaxis]
        logs = np.where(values != 0, self.constants(), -math.inf)
        scale = np.nan_to_num(logs.max(axis=2), neginf=0.0)
        mean = (1 - epsilon) * (values * np.exp(logs - scale[:, :, np.newaxis])).sum(axis=2)
        ends = []
        for extreme in (epsilon * values.min(axis=2), epsilon * values.max(axis=2)):
            # A far tail keeps its own scale unless the contamination adds to it.
            ends.append(
                (np.where(extreme == 0, mean, mean * np.exp(scale) + extreme), scale * (extreme == 0))
            )
        return LeafBounds(ends[0][0], ends[1][0], ends[0][1], ends[1][1])

    def attaining(self, row: Floats, terms: Terms, epsilon: Floats, ends: Ints) -> Categorical:
        codes = np.arange(self.trials + 1.0)
        values = np.ravel(terms[0](codes)) if terms else codes == row[0, 0]
        share = (np.ravel(epsilon) * (ends != 0))[:, np.newaxis]
        corners = codes == np.where(ends > 0, values.argmin(), values.argmax())[:, np.newaxis]
        return Categorical(self.variables[0], (1 - share) * np.exp(self.constants()) + share * corners)

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        if not terms:
            return rng.binomial(self.trials, self.table[units]).astype(np.float64)
        with np.errstate(divide="ignore"):
            logs = self.constants()[units] + np.log(terms[0](np.arange(self.trials + 1.0)))
        return draw(np.exp(logs - logs.max(axis=1, keepdims=True)), rng)[:, np.newaxis].astype(np.float64)

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        logs = self.constants()
        return logs.argmax(axis=1)[units, np.newaxis].astype(np.float64), logs.max(axis=1)[units]

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        return [flows @ np.exp(self.constants())]
