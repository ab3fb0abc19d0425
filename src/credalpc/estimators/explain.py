"""Why a row was deferred, or how close it came."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.cells import plain
from credalpc.data.rows import Rows, decode_column
from credalpc.queries.query import Query
from credalpc.queries.sampling import sample
from credalpc.wrappers import unwrap

_DRAWS, _STRIDE = 224, 7
_ROWS_AT_ONCE = 512
#: Stands for infinite log odds, where a class has probability 0.
_CERTAIN = float(np.log(1e4))
#: A cell whose absence changes the log odds, or the novelty, by less than this is not worth a mention.
_NEGLIGIBLE = 0.01
#: A missing cell that settles a row less often than this is not worth advising.
_LEAST_CHANCE = 0.1


@dataclass(frozen=True)
class Cell:
    """One cell of the row, and how much the answer changes when it is treated as missing."""

    column: str
    value: Any
    weight: float


def cell_text(value: Any) -> str:
    """A cell's value as a person would write it."""
    return f"{value:.6g}" if isinstance(value, float) else str(value).removesuffix(" 00:00:00")


def _named(label: Any) -> str:
    """A bare number would read as a quantity."""
    return label if isinstance(label, str) else f"class {label}"


def _percent(share: float) -> str:
    return "under 1%" if 0 < share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _cells_text(cells: list[Cell]) -> str:
    return " and ".join(f"{cell.column} = {cell_text(cell.value)}" for cell in cells[:2])


@dataclass(frozen=True)
class Explanation:
    """One row's decision and what bears on it. ``str`` gives it in plain sentences.

    Attributes
    ----------
    decision, reason, prediction, probability, robustness
        As in `CredalClassifier.decide`.
    rival, rival_probability
        The first other class to enter the set as epsilon grows. None if there is only one class.
    evidence : tuple of Cell
        The cells that weigh most between the two. A weight is what the cell adds to the log odds of the
        prediction against the rival, given all the other cells: negative speaks for the rival.
    unusual : tuple of Cell
        For a novel row, the cells without which its novelty falls most, and by how much.
    settling : dict
        For an ambiguous row, each missing cell's column and the probability that learning that cell alone
        leaves one class in the set, highest first. It is estimated from the model's own draws of the cell.
    costed : bool
        Whether the classifier has costs, under which the prediction need not be the most probable class.
    """

    decision: Any
    reason: str | None
    prediction: Any
    probability: float
    robustness: float
    rival: Any
    rival_probability: float | None
    evidence: tuple[Cell, ...]
    unusual: tuple[Cell, ...]
    settling: dict[str, float]
    costed: bool

    def __str__(self) -> str:
        return " ".join(filter(None, [self._verdict(), self._balance(), self._advice()]))

    def _verdict(self) -> str:
        best = f"{_named(self.prediction)} ({_percent(self.probability)})"
        rival = (
            ""
            if self.rival_probability is None
            else f"{_named(self.rival)} ({_percent(self.rival_probability)})"
        )
        costs = ", given what each error costs" * self.costed
        if self.reason == "novel":
            where = f", above all in {_cells_text(list(self.unusual))}" if self.unusual else ""
            return (
                f"Deferred, because the row is unlike the training rows{where}. Otherwise it would be {best}."
            )
        if self.reason:
            return f"Deferred, because {best} is too close to {rival} to call{costs}."
        return f"Decided as {best}" + (f", ahead of {rival}{costs}." if rival else ".")

    def _balance(self) -> str:
        sides = (
            (self.prediction, [cell for cell in self.evidence if cell.weight > 0]),
            (self.rival, [cell for cell in self.evidence if cell.weight < 0]),
        )
        return " ".join(
            f"In favour of {_named(label)}: {_cells_text(cells)}." for label, cells in sides if cells
        )

    def _advice(self) -> str:
        for column, chance in self.settling.items():
            if chance >= _LEAST_CHANCE:
                return f"Filling in {column} is most likely to settle it (about {chance:.0%} of the time)."
        return "No single missing cell is likely to settle it." if self.settling else ""


class _Explainer:
    def __init__(self, classifier: Any, top: int) -> None:
        self._classifier, self._top = classifier, top
        self._queries = classifier.class_queries()
        self._layout = classifier.circuit_.layout
        self._features = self._layout.variables[:-1]

    def _table(self, matrix: Floats) -> dict[str, Any]:
        """Encoded rows as a table that the classifier reads."""
        table = {column.name: np.full(len(matrix), np.nan) for column in self._classifier.columns_}
        return table | {v.name: decode_column(matrix[:, at], v) for at, v in enumerate(self._features)}

    def _weighed(self, row: Floats, measure: Callable[[Floats], Floats]) -> tuple[Cell, ...]:
        """Each observed cell with how far the measure falls without it, largest change first."""
        observed = np.flatnonzero(~np.isnan(row))
        weights = np.full(len(observed), measure(row[np.newaxis])[0])
        for start in range(0, len(observed), _ROWS_AT_ONCE):
            columns = observed[start : start + _ROWS_AT_ONCE]
            weights[start : start + len(columns)] -= measure(_replaced(row, columns, np.nan))
        cells = []
        for index in np.argsort(-np.abs(weights), kind="stable"):
            if abs(weights[index]) >= _NEGLIGIBLE:
                variable, code = self._features[observed[index]], row[observed[index : index + 1]]
                value = (
                    variable.categories[int(code[0])]
                    if variable.categories
                    else decode_column(code, variable)[0]
                )
                cells.append(Cell(variable.name, plain(value), float(weights[index])))
        return tuple(cells)

    def _evidence(self, row: Floats, best: int, rival: int) -> tuple[Cell, ...]:
        def log_odds(matrix: Floats) -> Floats:
            joint = self._queries.log_joint(Rows.of(matrix))
            with np.errstate(invalid="ignore"):
                odds = joint[:, best] - joint[:, rival]
            return np.asarray(np.nan_to_num(odds, posinf=_CERTAIN, neginf=-_CERTAIN))

        return self._weighed(row, log_odds)[: self._top]

    def _unusual(self, row: Floats) -> tuple[Cell, ...]:
        cells = self._weighed(row, lambda matrix: np.asarray(self._classifier.novelty(self._table(matrix))))
        cells = tuple(cell for cell in cells if cell.weight > 0)
        return tuple(cell for cell in cells if cell.weight > cells[0].weight / 4)[: self._top]

    def _settling(self, row: Floats) -> dict[str, float]:
        missing = np.flatnonzero(np.isnan(row[:-1]))
        if not len(missing) or self._queries.log_joint(Rows.of(row[np.newaxis])).max() == -np.inf:
            return {}
        # A fixed seed for each row, so that its explanation does not depend on the rows around it.
        draws = sample(self._layout, Rows.of(np.tile(row, (_DRAWS, 1))), Query(), np.random.default_rng(0))
        chances = {}
        for column in missing:
            own, variable = np.sort(draws[:, column]), self._features[column]
            # Evenly spread quantiles stand for a number's draws.
            values, counts = np.unique(
                own if variable.categories else own[_STRIDE // 2 :: _STRIDE], return_counts=True
            )
            filled = _replaced(row, np.full(len(values), column), values)
            sizes = self._classifier.predict_set(self._table(filled)).sum(axis=1)
            chances[variable.name] = float(np.average(sizes == 1, weights=counts))
        return dict(sorted(chances.items(), key=lambda item: -item[1]))

    def explain(self, row: Floats, verdict: Any) -> Explanation:
        alone = Rows.of(row[np.newaxis])
        posterior, labels = self._queries.posterior(alone), self._layout.variables[-1].categories
        best = int(self._queries.best(posterior)[0])
        order = np.lexsort((-posterior[0], self._queries.entry_levels(alone)[0]))
        rival = next((int(other) for other in order if other != best), None)
        return Explanation(
            decision=verdict.decision,
            reason=verdict.reason,
            prediction=labels[best],
            probability=float(verdict.probability),
            robustness=float(verdict.robustness),
            rival=None if rival is None else labels[rival],
            rival_probability=None if rival is None else float(posterior[0, rival]),
            evidence=() if rival is None else self._evidence(row, best, rival),
            unusual=self._unusual(row) if verdict.reason == "novel" else (),
            settling=self._settling(row) if verdict.reason == "ambiguous" else {},
            costed=bool(self._classifier.costs),
        )


def _replaced(row: Floats, columns: Ints, values: Any) -> Floats:
    """A copy of the row for each column, with that cell replaced."""
    copies = np.tile(row, (len(columns), 1))
    copies[np.arange(len(columns)), columns] = values
    return copies


def explain(model: Any, X: Any, top: int = 5) -> list[Explanation]:
    """Explain each row's decision: the rival class, the cells that weigh most, and which cell to fill in.

    A row costs about as much as one prediction for each observed cell and 32 for each missing one, so
    pass the rows of interest, such as the deferred ones.

    Parameters
    ----------
    model : a fitted `CredalClassifier`, or a pipeline or search that ends in one
        Columns are named as they reach the classifier.
    top : int
        How many cells to list.
    """
    classifier, X = unwrap(model, X, "class_queries")
    explainer, verdicts = _Explainer(classifier, top), classifier.decide(X).itertuples()
    return [
        explainer.explain(row, verdict)
        for row, verdict in zip(classifier.encode(X).matrix(), verdicts, strict=True)
    ]
