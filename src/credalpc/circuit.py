"""Precise and credal circuits, as users hold them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from credalpc.arrays import Bools, Floats
from credalpc.data.rows import Rows, decode, decode_column
from credalpc.data.variables import Variable
from credalpc.engine.threads import thread_count
from credalpc.errors import CircuitError, DataError, ImpossibleEvidenceError
from credalpc.model.factors import Term
from credalpc.model.freeze import freeze
from credalpc.model.layout import MIX, SUM, Layout
from credalpc.model.nodes import Node
from credalpc.model.sets import Contamination, LocalSet
from credalpc.model.sizes import plain_sizes
from credalpc.partitions import partitionwise
from credalpc.queries import sampling
from credalpc.queries.asking import event_of, evidence_of, factors_of, rows_of
from credalpc.queries.bounds import Bounds
from credalpc.queries.branching import check_budget
from credalpc.queries.classes import ClassQueries
from credalpc.queries.exactness import is_exact_for
from credalpc.queries.expectation import expectation, expectation_bounds, expectation_witness
from credalpc.queries.likelihood import log_likelihood, log_likelihood_bounds
from credalpc.queries.query import position, soft_query
from credalpc.queries.settable import Imprecision, SetTable, dial_table, stated_table

if TYPE_CHECKING:
    from credalpc.deep.module import CircuitModule, Differentiable

SoftEvidence = Mapping[str, Any] | None
Budget = bool | int


class MostProbable(NamedTuple):
    """Completed rows. For one query ``values`` is a dict by variable, and for a table an array."""

    values: Any
    log_probability: Any
    exact: Any


class Counterexample(NamedTuple):
    """A precise circuit under which ``rival`` is at least as probable as ``prediction``.

    ``epsilon`` is the imprecision that it takes, or None within a credal circuit's own sets.
    """

    circuit: "Circuit"
    prediction: Any
    rival: Any
    epsilon: float | None


class _Frozen:
    """What precise and credal circuits share."""

    layout: Layout
    # Threads for each query; None is every core that the process may use.
    n_jobs: int | None = None

    def _adopt(self, layout: Layout) -> None:
        self.layout = layout

    @classmethod
    def from_layout(cls, layout: Layout) -> Self:
        """The circuit of a layout that is already checked."""
        circuit = cls.__new__(cls)
        circuit._adopt(layout)
        return circuit

    def __reduce__(self) -> Any:
        return self.from_layout, (self.layout,), {"n_jobs": self.n_jobs}

    def __repr__(self) -> str:
        counts = self.stats()
        sizes = ", ".join(f"{counts[name]:,} {name}" for name in ("variables", "nodes", "edges"))
        return f"{type(self).__name__}({sizes})"

    @property
    def _threads(self) -> int:
        return thread_count(self.n_jobs)

    @property
    def variables(self) -> list[str]:
        """The names, in the order of an array's columns."""
        return list(self.layout.index)

    @property
    def sums(self) -> list[str]:
        """The sum nodes, in the order in which `Contamination` takes a list."""
        return [
            self.layout.label(block) for block, kind in enumerate(self.layout.kind_list) if kind in (SUM, MIX)
        ]

    def categories(self, variable: str) -> list[Any]:
        """A variable's categories, in the order of factors and sets; none for a number."""
        return list(self.layout.variables[position(self.layout, variable)].categories)

    def root(self) -> Node:
        """A copy of the circuit as node objects."""
        return self.layout.nodes()[-1]

    def stats(self) -> dict[str, int]:
        """Counts of variables, nodes, sums, products, leaves, edges and parameters, as if in plain nodes."""
        return plain_sizes(self.layout)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `credalpc.load` reads."""
        from credalpc.formats.modelfile import write_model

        write_model(path, "circuit", {"circuit": self.layout}, {}, {})

    def to_dot(self) -> str:
        """The circuit in Graphviz's DOT language."""
        from credalpc.formats.drawing import to_dot

        return to_dot(self.layout)

    def draw(self, ax: Any = None) -> Any:
        """Draw the circuit with matplotlib, and return the axes."""
        from credalpc.formats.drawing import draw

        return draw(self.layout, ax)

    def _device_rows(self, X: Any, soft: SoftEvidence) -> Rows:
        if soft:
            raise DataError("soft evidence is not available on a torch device; leave device out")
        return rows_of(self.layout, X)

    def _classes(self, target: str, table: SetTable, soft: SoftEvidence) -> ClassQueries:
        return ClassQueries(
            table.layout, position(self.layout, target), table, soft=soft, threads=self._threads
        )

    def _counterexample(
        self, row: Any, target: str, table: SetTable, level: float | None, exact: Budget, soft: SoftEvidence
    ) -> Counterexample | None:
        check_budget(exact)
        queries, rows = self._classes(target, table, soft), rows_of(self.layout, row, target)
        if len(rows) != 1:
            raise DataError(f"a counterexample is for one row, not {len(rows)}")
        found = queries.overturning(rows, level, exact)
        if found is None:
            return None
        labels, epsilon = self.categories(target), found.level if level is None else None
        return Counterexample(
            Circuit.from_layout(found.layout), labels[found.predicted], labels[found.rival], epsilon
        )


class Circuit(_Frozen):
    """A smooth, decomposable probabilistic circuit.

    Parameters
    ----------
    root : Node
        It is checked and copied, so later changes to the nodes do not reach the circuit.
    variables : names, optional
        The order of an array's columns. By default, the order in which leaves first name them.
    normalize : bool
        Accept non-negative weights of any total, and rescale them node by node to the same distribution.

    Notes
    -----
    ``X`` is an array or a frame in which a missing cell is marginalised. ``given`` is a dict for one query
    with a scalar answer, or a table with a query in each row. ``soft`` maps columns to `Window`,
    `GaussianError` or `Soft`.
    """

    def __init__(
        self, root: Node, variables: Sequence[str | Variable] | None = None, normalize: bool = False
    ) -> None:
        self._adopt(freeze(root, variables, normalize))
        for block in self.layout.stated:
            raise CircuitError(f"{self.layout.label(block)} is imprecise, so this is a CredalCircuit")

    def to_torch(self, target: str | None = None, device: Any = "cpu", dtype: Any = None) -> "CircuitModule":
        """The circuit as a ``torch.nn.Module``, in float32 by default. ``target`` names a class variable."""
        from credalpc.deep.module import CircuitModule

        column = None if target is None else position(self.layout, target)
        return CircuitModule(self.layout, column, device, dtype)

    @classmethod
    def from_torch(cls, module: "Differentiable") -> Self:
        """The circuit behind `to_torch`'s module, with the module's present parameters."""
        return cls.from_layout(module.to_layout())

    @partitionwise
    def log_likelihood(self, X: Any, soft: SoftEvidence = None, device: Any = None) -> Floats:
        """The log-density of each row. With a ``device`` such as ``"cuda"``, torch works it out there."""
        if device is not None:
            from credalpc.deep import queries

            return queries.log_likelihood(self.layout, self._device_rows(X, soft), device)
        return log_likelihood(
            self.layout, rows_of(self.layout, X), self._threads, soft_query(self.layout, soft)
        )

    def _expect(self, terms: dict[int, Term], given: Any, soft: SoftEvidence) -> Any:
        evidence = evidence_of(self.layout, given, soft)
        values = expectation(self.layout, terms, evidence, self._threads)
        return float(values[0]) if evidence.single else values

    def expectation(self, factors: Mapping[str, Any], given: Any = None, soft: SoftEvidence = None) -> Any:
        """The conditional expectation of a product of factors, each a function of one variable.

        A factor is a list with a value per category, `Moment`, `Between`, `OneOf`, `Soft` or a function.
        Impossible evidence is an `ImpossibleEvidenceError`, or NaN in a row of a table. Evidence with a
        log-density below -1e11 is a `DataError`, or NaN likewise.
        """
        return self._expect(factors_of(self.layout, factors), given, soft)

    def probability(self, event: Mapping[str, Any], given: Any = None, soft: SoftEvidence = None) -> Any:
        """The conditional probability that each variable has its value, or lies in its `Between` or `OneOf`."""
        return self._expect(event_of(self.layout, event), given, soft)

    def predict_proba(self, X: Any, target: str, soft: SoftEvidence = None) -> Floats:
        """The probability of each of the target's categories in each row; the prior if a row is impossible."""
        queries = ClassQueries(self.layout, position(self.layout, target), soft=soft, threads=self._threads)
        return queries.posterior(rows_of(self.layout, X, target))

    def sample(
        self, n: int = 1, given: Any = None, random_state: Any = None, soft: SoftEvidence = None
    ) -> Any:
        """Draw ``n`` rows, or ``n`` consecutive ones for each row of a table ``given``.

        Returns floats if every category is a number, and otherwise an array of objects.
        """
        if not isinstance(n, Integral) or n < 0:
            raise DataError(f"n must be a whole number of at least 0, not {n!r}")
        evidence = evidence_of(self.layout, given, soft)
        rows = evidence.rows
        if not evidence.empty:
            _refuse_impossible(log_likelihood(self.layout, rows, self._threads, evidence.query))
        cells = rows.chunk(0, len(rows))
        repeated = Rows(len(rows) * n, rows.columns, lambda start, stop: cells[np.arange(start, stop) // n])
        rng = np.random.default_rng(random_state)
        return decode(
            sampling.sample(self.layout, repeated, evidence.query, rng, self._threads), self.layout.variables
        )

    def most_probable(self, given: Any = None) -> MostProbable:
        """The most probable values of all unobserved variables together.

        Exact if the circuit is seen to be selective. Otherwise a local search improves the best single path,
        and ``exact`` is false.
        """
        evidence = evidence_of(self.layout, given)
        for index in evidence.query.terms:
            raise DataError(f"most_probable needs an observed value for {self.variables[index]!r}, or none")
        states, logs, exact = sampling.most_probable(self.layout, evidence.rows, self._threads)
        _refuse_impossible(logs)
        if not evidence.single:
            return MostProbable(decode(states, self.layout.variables), logs, exact)
        values = {
            variable.name: variable.categories[int(cell[0])]
            if variable.categories
            else decode_column(cell, variable).item()
            for variable, cell in zip(self.layout.variables, states.T, strict=True)
        }
        return MostProbable(values, float(logs[0]), bool(exact[0]))

    def robustness(
        self,
        X: Any,
        target: str,
        imprecision: Imprecision = "contamination",
        leaves: bool = False,
        exact: Budget = False,
        soft: SoftEvidence = None,
        return_exact: bool = False,
    ) -> Any:
        """How much imprecision each row's most probable class survives, from 0 to 1. Never overstated.

        Parameters
        ----------
        imprecision : "contamination", "dirichlet" or LocalSet
            With a set, epsilon moves each node that share of the way from its weights to the set.
        leaves : bool
            Whether leaves are imprecise too.
        exact : bool or int
            Branch where one pass understates, within a default or a given number of passes for each row.
        return_exact : bool
            Also return which values are known not to be understated.
        """
        check_budget(exact)
        queries = self._classes(target, dial_table(self.layout, imprecision, leaves), soft)
        levels, attained = queries.robustness(rows_of(self.layout, X, target), exact)
        return (levels, attained) if return_exact else levels

    def counterexample(
        self,
        row: Any,
        target: str,
        imprecision: Imprecision = "contamination",
        leaves: bool = False,
        exact: Budget = True,
        soft: SoftEvidence = None,
    ) -> Counterexample | None:
        """A circuit just past one row's `robustness` that overturns its prediction, or None if none is found."""
        return self._counterexample(
            row, target, dial_table(self.layout, imprecision, leaves), None, exact, soft
        )

    def is_exact_for(self, variable: str, leaves: bool = False) -> bool:
        """Whether one pass answers every credal query about this variable exactly, whatever is observed."""
        return is_exact_for(dial_table(self.layout, "contamination", leaves), position(self.layout, variable))

    def credal(self, local_set: LocalSet, leaves: bool = False) -> "CredalCircuit":
        """All circuits whose sums, and with ``leaves`` whose leaves, lie in this set."""
        if not isinstance(local_set, LocalSet):
            raise CircuitError(f"credal needs a local set, such as Contamination(0.1), not {local_set!r}")
        credal = CredalCircuit.from_layout(self.layout.with_default(local_set, bool(leaves)))
        credal.n_jobs = self.n_jobs
        return credal


def _refuse_impossible(logs: Floats) -> None:
    if (rows := np.flatnonzero(logs == -np.inf)).size:
        where = f" in row {rows[0]}" * (len(logs) > 1)
        raise ImpossibleEvidenceError(f"the evidence{where} has probability zero, so it cannot be completed")


class CredalCircuit(_Frozen):
    """All the precise circuits that come of picking one vector from each imprecise node's local set.

    Build one from nodes that state their own sets, or with `Circuit.credal`. Arguments are as for `Circuit`.
    Answers are `Bounds` that always enclose the truth. Where one pass is not exact, ``exact=True`` branches
    within a default budget, and a number sets the budget in passes for each answer.
    """

    def __init__(self, root: Node, variables: Sequence[str | Variable] | None = None) -> None:
        layout = freeze(root, variables)
        self._adopt(layout if layout.stated else layout.with_default(Contamination(0), False))

    def _adopt(self, layout: Layout) -> None:
        self.layout = layout
        self._table, self._level = stated_table(layout)

    def precise(self) -> Circuit:
        """One member: the circuit that the sets lie around, or else one well inside them."""
        return Circuit.from_layout(replace(self._table.layout, default=None, stated={}))

    @partitionwise
    def log_likelihood(self, X: Any, soft: SoftEvidence = None, device: Any = None) -> Bounds:
        """Bounds on the log-density of each row. For contamination, ``device`` may name a torch device."""
        if device is not None:
            from credalpc.deep import queries

            return queries.log_likelihood_bounds(self._table, self._level, self._device_rows(X, soft), device)
        query = soft_query(self.layout, soft)
        return log_likelihood_bounds(self._table, self._level, rows_of(self.layout, X), self._threads, query)

    def _expect(self, terms: dict[int, Term], given: Any, exact: Budget, soft: SoftEvidence) -> Bounds:
        check_budget(exact)
        evidence = evidence_of(self.layout, given, soft)
        bounds = expectation_bounds(self._table, self._level, terms, evidence, exact, self._threads)
        return bounds.at(0) if evidence.single else bounds

    def expectation(
        self, factors: Mapping[str, Any], given: Any = None, exact: Budget = False, soft: SoftEvidence = None
    ) -> Bounds:
        """Bounds on `Circuit.expectation`, over the members that allow the evidence.

        Evidence that none allows is an `ImpossibleEvidenceError`, or gives vacuous bounds in a row of a table.
        """
        return self._expect(factors_of(self.layout, factors), given, exact, soft)

    def probability(
        self, event: Mapping[str, Any], given: Any = None, exact: Budget = False, soft: SoftEvidence = None
    ) -> Bounds:
        """Bounds on `Circuit.probability`."""
        return self._expect(event_of(self.layout, event), given, exact, soft)

    def predict_bounds(self, X: Any, target: str, exact: Budget = False, soft: SoftEvidence = None) -> Bounds:
        """Bounds on the probability of each of the target's categories in each row."""
        check_budget(exact)
        return self._classes(target, self._table, soft).bounds(
            rows_of(self.layout, X, target), self._level, None, exact
        )

    def predict_set(
        self,
        X: Any,
        target: str,
        criterion: Literal["maximality", "interval"] = "maximality",
        exact: Budget = False,
        soft: SoftEvidence = None,
        return_exact: bool = False,
    ) -> Bools | tuple[Bools, Bools]:
        """Which of the target's categories no other dominates, for each row. An inexact set errs larger.

        Under maximality one class dominates another if every member finds it more probable, and under
        ``"interval"`` if its lower probability exceeds the other's upper one.
        """
        check_budget(exact)
        queries = self._classes(target, self._table, soft)
        members, attained = queries.sets(rows_of(self.layout, X, target), self._level, criterion, exact)
        return (members, attained) if return_exact else members

    def witness(
        self,
        factors: Mapping[str, Any],
        given: Mapping[str, Any] | None = None,
        end: Literal["lower", "upper"] = "lower",
        exact: Budget = True,
        soft: SoftEvidence = None,
    ) -> Circuit:
        """The member that attains one end of an `expectation`, or the closest one found if that is inexact."""
        check_budget(exact)
        evidence = evidence_of(self.layout, given, soft)
        if end not in ("lower", "upper") or not evidence.single:
            raise DataError("a witness is for one query: given must be a dict, and end 'lower' or 'upper'")
        terms = factors_of(self.layout, factors)
        return Circuit.from_layout(
            expectation_witness(self._table, self._level, terms, evidence, end == "upper", exact)
        )

    def counterexample(
        self, row: Any, target: str, exact: Budget = True, soft: SoftEvidence = None
    ) -> Counterexample | None:
        """A member that overturns what `precise` predicts for one row, or None if none is found."""
        return self._counterexample(row, target, self._table, self._level, exact, soft)

    def is_exact_for(self, variable: str) -> bool:
        """Whether one pass answers every query about this variable exactly, whatever is observed."""
        return is_exact_for(self._table, position(self.layout, variable))
