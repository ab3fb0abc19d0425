"""The cautious classifier."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, clone
from sklearn.exceptions import DataConversionWarning

from credalpc.arrays import Bools, Floats, Ints
from credalpc.circuit import Circuit
from credalpc.data.cells import plain
from credalpc.data.grids import Grids
from credalpc.data.labels import cost_matrix, find_classes, label_codes
from credalpc.data.rows import Rows, listed
from credalpc.data.schema import Schema
from credalpc.data.tables import as_array, as_table
from credalpc.data.variables import Variable
from credalpc.engine.threads import thread_count
from credalpc.errors import DataError, ModelFileError
from credalpc.estimators import decisions, files
from credalpc.estimators.base import CircuitEstimator, generator
from credalpc.estimators.epsilon import choose_epsilon
from credalpc.estimators.guarantees import Guarantee
from credalpc.estimators.novelty import NoveltyModel
from credalpc.formats.modelfile import ModelFile
from credalpc.learn.auto import learn_classifier
from credalpc.learn.naive import NaiveBayes
from credalpc.model.sets import LocalSet, check_level, is_built_in
from credalpc.partitions import partitionwise
from credalpc.queries.bounds import Bounds
from credalpc.queries.classes import ClassQueries
from credalpc.recipes import is_auto
from credalpc.train.copies import distinct, originals
from credalpc.train.data import Progress, TrainingSet

if TYPE_CHECKING:
    import pandas as pd

Soft = Mapping[Any, Any] | None


class CredalClassifier(ClassifierMixin, CircuitEstimator):
    """A classifier that says how much imprecision each prediction survives, and when to defer.

    Tables may be arrays or pandas, polars or Arrow frames, with text, categories, booleans, dates and
    missing cells. A missing cell is marginalised, and a category not seen in training counts as missing.

    Parameters
    ----------
    structure : "auto" or Structure
        How the circuit is learned. ``"auto"`` chooses from held-out predictions.
    training : "auto", None or trainer
        Further training of the circuit's parameters.
    imprecision : {"contamination", "dirichlet"} or LocalSet
        What epsilon does to each sum's weights. ``"dirichlet"`` makes a node more precise the more rows it
        saw.
    epsilon : float, "auto", Coverage or MaxError
        The level of imprecision, from 0 to 1. ``"auto"`` maximises u65 on held-out predictions. For a
        guarantee, `fit` holds rows out.
    costs : dict, optional
        ``{(true, decided): cost}``; other errors cost 1. Predictions, sets, robustness and the automatic
        epsilon follow the costs.
    categorical_features : "auto", "all" or list
        Which numeric columns are categories: the two-valued ones, all, or those listed by name, position or
        mask. Text, boolean and category columns always are.
    n_jobs : int, optional
        Threads; None is every core that this process is allowed. It never changes an answer.
    random_state : int, RandomState or Generator, optional
    leaves : bool
        Make discrete leaves and Gaussian means imprecise too.
    novelty_threshold : float or None
        `decide` defers a row whose `novelty` is above this. None learns no novelty and defers for none.

    Attributes
    ----------
    classes_ : array
    circuit_ : Circuit
        The precise circuit, over the columns in use and then the class variable.
    target_ : str
        The name of the class variable in ``circuit_``.
    epsilon_ : float, or (classes,) array after ``Coverage(per_class=True)``
    structure_ : Structure
        The structure that was used.
    description_ : str
        What was chosen, in one line.
    columns_ : tuple of ColumnInfo
        How each column was read.

    Notes
    -----
    The methods' ``soft`` is ``{column: Window(width)}`` or another kind of soft evidence, for columns whose
    cells are not measured exactly.
    """

    def __init__(
        self,
        structure: Any = "auto",
        training: Any = "auto",
        imprecision: Any = "contamination",
        epsilon: Any = "auto",
        costs: Mapping[tuple[Any, Any], float] | None = None,
        categorical_features: Any = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        *,
        leaves: bool = False,
        novelty_threshold: float | None = 2.5,
    ) -> None:
        self.structure = structure
        self.training = training
        self.imprecision = imprecision
        self.epsilon = epsilon
        self.costs = costs
        self.categorical_features = categorical_features
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.leaves = leaves
        self.novelty_threshold = novelty_threshold

    def fit(self, X: Any, y: Any, progress: Progress | None = None) -> Self:
        """Learn the circuit, its epsilon and what is novel.

        ``progress(task, done, total)`` is called as the work advances.
        """
        self._start_fit()
        self._check_parameters()
        schema, data = self._read_training_rows(X, y)
        data = replace(data, progress=progress) if progress else data
        split_rng, learn_rng, epsilon_rng, novelty_rng = generator(self.random_state).spawn(4)
        truth = data.values[:, -1].astype(np.int64)
        sources = originals(data)
        unique = distinct(sources)
        if isinstance(self.epsilon, Guarantee):
            held = unique[self.epsilon.hold_out(truth[unique], self.classes_, split_rng)]
            self._learn(replace(data, values=data.values[~np.isin(sources, held)]), learn_rng)
            queries, rows = self.class_queries(), Rows.of(data.values[held])
            self.epsilon_ = self.epsilon.calibrate(queries, rows, truth[held], self.classes_)
        else:
            folds = self._learn(data, learn_rng)
            automatic = is_auto(self.epsilon)
            self.epsilon_ = (
                choose_epsilon(folds, data, self._costs, epsilon_rng) if automatic else float(self.epsilon)
            )
        data = data if len(unique) == len(sources) else replace(data, values=data.values[unique])
        self._novelty = None if self.novelty_threshold is None else NoveltyModel.fit(data, novelty_rng)
        self._grids, self._schema = Grids.of(data.values[:, :-1], schema.variables), schema
        return self

    def _check_parameters(self) -> None:
        if isinstance(self.epsilon, Guarantee):
            self.epsilon.rows_needed()
        elif not is_auto(self.epsilon) and not (
            isinstance(self.epsilon, Real) and 0 <= float(self.epsilon) <= 1
        ):
            raise ValueError(
                "epsilon must be a number from 0 to 1, 'auto', Coverage(...) or MaxError(...), "
                f"not {self.epsilon!r}"
            )
        if not isinstance(self.imprecision, LocalSet) and self.imprecision not in (
            "contamination",
            "dirichlet",
        ):
            raise ValueError(
                f"imprecision must be 'contamination', 'dirichlet' or a LocalSet, not {self.imprecision!r}"
            )
        if not isinstance(self.leaves, bool | np.bool_):
            raise ValueError(f"leaves must be True or False, not {self.leaves!r}")
        if self.novelty_threshold is not None:
            check_level(self.novelty_threshold, "novelty_threshold", most=np.inf)
        thread_count(self.n_jobs)

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Schema, TrainingSet]:
        """Set the classes, their costs and their variable, and encode the rows with the class last."""
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        table, labels = as_table(X), as_array(y)
        if labels.shape[1:] == (1,):
            message = "A column-vector y was passed when a 1d array was expected: it is read as y.ravel()"
            warnings.warn(message, DataConversionWarning, stacklevel=3)
        self.classes_, truth = find_classes(labels)
        _check_lengths(table.rows, len(truth))
        self._costs = None if self.costs is None else cost_matrix(self.costs, self.classes_)
        schema = self._infer_schema(table, for_classes=True)
        name = getattr(y, "name", None)
        self.target_ = name if isinstance(name, str) and name else "class"
        while self.target_ in schema.names:
            self.target_ += "_"
        values = _with_target(schema.encode(table, type(self).__name__, "missing")).matrix()
        values[:, -1] = truth
        variables = (*schema.variables, self._class_variable())
        return schema, TrainingSet(
            values, variables, len(variables) - 1, thread_count(self.n_jobs), image=schema.image
        )

    def _class_variable(self) -> Variable:
        return Variable(self.target_, "category", tuple(map(plain, self.classes_)))

    def _learn(self, data: TrainingSet, rng: np.random.Generator) -> list[tuple[ClassQueries, Ints]]:
        """Set the circuit, and return queries on others like it, each with rows that it never saw."""
        # With one class, or no column in use, there is only a prior to learn.
        trivial = len(self.classes_) == 1 or len(data.variables) == 1
        structure = NaiveBayes() if trivial else clone(self.structure, safe=False)
        held_out = is_auto(self.epsilon)
        learned = learn_classifier(
            structure, data, rng, training=self.training, costs=self._costs, held_out=held_out
        )
        self._adopt(learned)
        return [(self._queries(circuit), rows) for circuit, rows in learned.folds]

    def calibrated(self, X: Any, y: Any, guarantee: Guarantee) -> Self:
        """A copy with the same circuit, and ``epsilon_`` set from these rows, which `fit` must not have seen.

        Raises
        ------
        GuaranteeError
            If the rows are too few, or the circuit too weak, for the guarantee.
        """
        if not isinstance(guarantee, Guarantee):
            raise ValueError(f"guarantee must be Coverage(...) or MaxError(...), not {guarantee!r}")
        rows = self.encode(X)
        truth = label_codes(y, self.classes_)
        _check_lengths(len(rows), len(truth))
        if len(truth) and (truth < 0).all():
            raise DataError(
                f"no label in y is one of the classes {listed(self._class_variable().categories)}"
            )
        other = copy.copy(self)
        other.epsilon = clone(guarantee)
        other.epsilon_ = guarantee.calibrate(self.class_queries(), rows, truth, self.classes_)
        return other

    def encode(self, X: Any) -> Rows:
        """The rows of ``X`` as `class_queries` reads them, with the class unobserved."""
        return _with_target(self._fitted_schema().encode(X, type(self).__name__, "missing"))

    def class_queries(self, soft: Soft = None) -> ClassQueries:
        """The queries on encoded rows behind every method, with this classifier's imprecision and costs."""
        if soft is None:
            return self._queries(self.circuit_)
        return self._queries(self.circuit_, self._fitted_schema().in_use(soft, "soft"))

    def _queries(self, circuit: Circuit, soft: Soft = None) -> ClassQueries:
        layout, threads = circuit.layout, thread_count(self.n_jobs)
        target = len(layout.variables) - 1
        return ClassQueries(
            layout,
            target,
            self.imprecision,
            leaves=self.leaves,
            costs=self._costs,
            soft=soft,
            threads=threads,
        )

    @partitionwise
    def predict_proba(self, X: Any, *, soft: Soft = None) -> Floats:
        """P(class | row) under the precise circuit, of shape (n, classes)."""
        rows = self.encode(X)
        return self.class_queries(soft).posterior(rows)

    @partitionwise
    def predict(self, X: Any, *, soft: Soft = None) -> NDArray[Any]:
        """The most probable class of each row, or with costs the one of least expected cost."""
        rows, queries = self.encode(X), self.class_queries(soft)
        out = np.empty(len(rows), dtype=self.classes_.dtype)
        for part, block in rows.parts(width=len(self.classes_)):
            out[part] = self.classes_[queries.best(queries.posterior(block))]
        return out

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`, for labels of any type."""
        predicted, truth = label_codes(self.predict(X), self.classes_), label_codes(y, self.classes_)
        _check_lengths(len(predicted), len(truth))
        return float(np.average(predicted == truth, weights=sample_weight))

    @partitionwise
    def predict_set(self, X: Any, epsilon: Any = None, *, soft: Soft = None) -> Bools:
        """Which classes are undominated, as (n, classes) flags in the order of ``classes_``.

        A set always holds the prediction. ``epsilon`` is a number, or one for each class; None means
        ``epsilon_``.
        """
        rows = self.encode(X)
        return _sets(self.class_queries(soft), rows, self._levels(epsilon))[0]

    @partitionwise
    def predict_bounds(self, X: Any, epsilon: Any = None, *, soft: Soft = None) -> Bounds:
        """The lower and upper P(class | row), each of shape (n, classes).

        None means ``epsilon_``. Where each class has its own epsilon, the bounds use the largest.
        """
        rows = self.encode(X)
        return self.class_queries(soft).bounds(rows, max(self._levels(epsilon)))

    @partitionwise
    def robustness(self, X: Any, *, soft: Soft = None) -> Floats:
        """The largest epsilon at which each row's set still has one class. It is never overstated."""
        rows = self.encode(X)
        return self.class_queries(soft).robustness(rows)[0]

    @partitionwise
    def novelty(self, X: Any) -> Floats:
        """How unlike the training rows each row is, whichever of its cells are missing.

        About one ordinary row in ``10**v`` has a novelty above ``v``.
        """
        rows = self.encode(X)
        if self._novelty is None:
            raise ValueError("this classifier has no novelty: it was fitted with novelty_threshold=None")
        return self._novelty.score(rows, thread_count(self.n_jobs))

    @partitionwise
    def is_novel(self, X: Any) -> Bools:
        """Whether each row's `novelty` is above ``novelty_threshold``."""
        return self._novel(self.encode(X))

    def _novel(self, rows: Rows) -> Bools:
        if self._novelty is None or self.novelty_threshold is None:
            return np.zeros(len(rows), dtype=bool)
        return self._novelty.score(rows, thread_count(self.n_jobs)) > self.novelty_threshold

    @partitionwise
    def decide(self, X: Any, epsilon: Any = None, *, soft: Soft = None) -> "pd.DataFrame":
        """Everything about each row, and whether to act on it.

        Returns
        -------
        pandas.DataFrame
            ``prediction``; its ``probability`` with ``lower`` and ``upper`` bounds; the ``set`` of plausible
            classes, as a tuple; ``robustness``; ``exact``, false where the bounds, the set or the robustness
            may err on the side of caution; ``decision``, the class or None to defer; and the ``reason`` for
            deferring, ``"novel"`` or ``"ambiguous"``, or None.
        """
        rows = self.encode(X)
        return decisions.as_frame(self.decide_parts(rows, epsilon, soft=soft), len(rows), X)

    def decide_parts(self, rows: Rows, epsilon: Any = None, *, soft: Soft = None) -> Iterator[decisions.Part]:
        """The columns of `decide` for consecutive parts of encoded rows, with labels as codes."""
        queries, levels = self.class_queries(soft), self._levels(epsilon)
        # A table without rows still has its columns.
        for part, block in rows.parts(width=16 + 4 * len(self.classes_)) if len(rows) else [(slice(0), rows)]:
            yield part, decisions.columns(self._decide(queries, block, levels), self.classes_)

    def _decide(self, queries: ClassQueries, rows: Rows, levels: list[float]) -> decisions.Findings:
        posterior = queries.posterior(rows)
        best = queries.best(posterior)
        bounds = queries.bounds(rows, max(levels), best)
        robustness, exact = queries.robustness(rows)
        # A prediction that survives more than epsilon is alone in its set.
        sets, unsure = best[:, None] == np.arange(len(self.classes_)), robustness <= max(levels)
        if unsure.any():
            sets[unsure], exact_sets = _sets(
                queries, Rows.of(rows.chunk(0, len(rows))[unsure], rows.columns), levels
            )
            exact[unsure] &= exact_sets
        return decisions.Findings(
            best,
            posterior[np.arange(len(rows)), best],
            np.asarray(bounds.lower),
            np.asarray(bounds.upper),
            sets,
            robustness,
            exact & bounds.exact,
            self._novel(rows),
        )

    def _levels(self, epsilon: Any) -> list[float]:
        """One level for all the classes, or one for each."""
        levels = self.epsilon_ if epsilon is None else epsilon
        if isinstance(levels, list | tuple | np.ndarray) and np.shape(levels) == self.classes_.shape:
            return [check_level(level) for level in levels]
        return [check_level(levels)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `credalpc.load` reads without running code."""
        header = files.describe_common(self)
        if isinstance(self.imprecision, LocalSet) and not is_built_in(self.imprecision):
            raise ModelFileError(
                f"a model file cannot hold the local set {type(self.imprecision).__name__}: use pickle"
            )
        header |= {"classes": self.classes_, "epsilon": self.epsilon_, "costs": self._costs}
        layouts, arrays = self._novelty.contents() if self._novelty else ({}, {})
        files.write_estimator(path, "classifier", self, header, layouts, arrays)

    @classmethod
    def from_file(cls, file: ModelFile) -> Self:
        """Rebuild a saved classifier, checking its header against its circuit."""
        model, schema = files.restore_common(cls, file)
        model._check_parameters()
        model.target_ = file.layouts["circuit"].variables[-1].name
        model.classes_, model.epsilon_ = file.header["classes"], file.header["epsilon"]
        if (
            model.classes_.ndim != 1
            or (*schema.variables, model._class_variable()) != model.circuit_.layout.variables
        ):
            raise ValueError("the columns and classes are not those of the circuit")
        model._levels(None)
        model._costs = costs = file.header["costs"]
        if costs is not None and (
            costs.shape != 2 * model.classes_.shape
            or costs.dtype != np.float64
            or not np.isfinite(costs).all()
        ):
            raise ValueError("the costs are malformed")
        novel = any(name.startswith("novelty") for name in file.arrays)
        model._novelty = NoveltyModel.restore(file.layouts, file.arrays, schema.variables) if novel else None
        model._schema = schema
        return model


def _check_lengths(rows: int, labels: int) -> None:
    if rows != labels:
        raise DataError(f"X has {rows:,} rows but y has {labels:,} labels: inconsistent numbers of samples")


def _with_target(rows: Rows) -> Rows:
    """The same rows with one more variable, which is absent."""
    return Rows(len(rows), np.concatenate((rows.columns, (-1,))), rows.chunk)


def _sets(queries: ClassQueries, rows: Rows, levels: list[float]) -> tuple[Bools, Bools]:
    """Sets and their exactness, with each class judged at its own level if there are several."""
    sets, exact = queries.sets(rows, levels[0])
    for level in set(levels) - {levels[0]}:
        other, other_exact = queries.sets(rows, level)
        own = np.equal(levels, level)
        sets[:, own] = other[:, own]
        exact &= other_exact
    return sets, exact
