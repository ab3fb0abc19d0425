"""The automatic choice of a classifier, and held-out folds for any structure."""

from dataclasses import replace

import numpy as np
import pytest

import credalpc as cp
from credalpc.data.rows import Rows
from credalpc.data.variables import Variable
from credalpc.learn.auto import learn_classifier
from credalpc.learn.validation import HeldOut, make_folds
from credalpc.queries.classes import ClassQueries
from credalpc.train.data import TrainingSet


def table(X, y):
    variables = (
        *(Variable(f"x{j}") for j in range(X.shape[1])),
        Variable("y", "category", tuple(range(y.max() + 1))),
    )
    return TrainingSet(np.column_stack([X, y]), variables, X.shape[1])


def oblique(rng, rows=400):
    """The classes differ only along a thin direction between correlated columns."""
    y = rng.integers(2, size=rows)
    return rng.normal(size=(rows, 1)) + 0.05 * (rng.normal(size=(rows, 6)) + np.outer(y, [1, -1] * 3)), y


def boxes(rng, rows=400):
    X = rng.uniform(size=(rows, 6))
    return X, ((X[:, 0] > 0.3) & (X[:, 0] < 0.7) & (X[:, 1] > 0.2)).astype(int)


def repeats(rng, rows=400):
    """Tight clusters with arbitrary classes, so that a few cells of a row identify its cluster."""
    clusters = rng.integers(80, size=rows)
    return rng.normal(size=(80, 6))[clusters] + 0.01 * rng.normal(size=(rows, 6)), clusters % 2


def learn(data, structure="auto", **options):
    return learn_classifier(structure, data, np.random.default_rng(0), **options)


def queries(circuit):
    return ClassQueries(circuit.layout, len(circuit.variables) - 1)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [(oblique, cp.GaussianMixture), (boxes, (cp.Forest, cp.KernelForest)), (repeats, cp.KernelForest)],
)
def test_the_choice_suits_the_table_and_its_queries_are_exact(make, kinds):
    X, y = make(np.random.default_rng(0), 700)
    learned = learn(table(X[:400], y[:400]))
    assert isinstance(learned.structure, kinds)
    assert (
        learned.description.startswith(type(learned.structure).__name__) and "\n" not in learned.description
    )
    test = table(X[400:], y[400:]).values
    assert np.mean(queries(learned.circuit).posterior(Rows.of(test)).argmax(axis=1) == y[400:]) > 0.85
    test[::2, 1] = np.nan
    assert queries(learned.circuit).robustness(Rows.of(test))[1].all()


@pytest.mark.parametrize("make", [oblique, boxes, repeats])
def test_answers_ignore_units_threads_and_whether_folds_are_kept(make):
    X, y = make(np.random.default_rng(1), 260)
    X[np.random.default_rng(2).random(X.shape) < 0.03] = np.nan
    answers = []
    for scale, offset, threads in (1, 0, 1), (1e-9, 0, 2), (1e9, 3e9, 1):
        data = replace(table(X * scale + offset, y), threads=threads)
        own = queries(learn(data.take(np.arange(200)), held_out=threads > 1).circuit)
        rows = Rows.of(data.values[200:])
        answers.append((own.posterior(rows), own.robustness(rows)[0]))
    for posterior, robustness in answers[1:]:
        np.testing.assert_allclose(posterior, answers[0][0], atol=1e-7)
        np.testing.assert_allclose(robustness, answers[0][1], rtol=3e-4)


def disagreeing_signs(rng):
    X = rng.normal(size=(600, 1)) + 0.2 * rng.normal(size=(600, 8))
    return table(X, np.ptp((X > 0) * 1, axis=1))


def mismatched_pair(rng):
    first = rng.integers(5, size=600)
    second = np.where(rng.random(600) < 0.1, (first + rng.integers(1, 5, 600)) % 5, first)
    data = table(np.column_stack([first, second]).astype(float), (first != second) * 1)
    return replace(
        data, variables=(*(Variable(n, "category", tuple("ABCDE")) for n in "ab"), data.variables[-1])
    )


@pytest.mark.parametrize(("make", "cell"), [(disagreeing_signs, 1.5), (mismatched_pair, 0)])
def test_few_cells_of_dependent_features_give_their_true_posterior(make, cell):
    """Were the features taken as independent, most of their combinations would have class 1."""
    data = make(np.random.default_rng(0))
    rows = np.full((2, len(data.variables)), np.nan)
    rows[1, 0] = cell
    blind, given_one = queries(learn(data).circuit).posterior(Rows.of(rows))[:, 1]
    labels = data.values[:, -1]
    assert blind == pytest.approx(labels.mean(), abs=0.025)
    assert given_one == pytest.approx(labels[abs(data.values[:, 0] - cell) < 0.4].mean(), abs=0.06)


@pytest.mark.parametrize("structure", ["auto", cp.KernelForest(cp.Forest(20)), cp.NaiveBayes()], ids=repr)
def test_folds_never_saw_their_rows(structure):
    rng = np.random.default_rng(0)
    data = table(rng.normal(size=(300, 40)), rng.integers(2, size=300))
    folds = learn(data, structure, held_out=True).folds
    assert sorted(np.concatenate([rows for _, rows in folds])) == list(range(300))
    hits = [
        queries(circuit).posterior(Rows.of(data.values[rows])).argmax(axis=1) == data.values[rows, -1]
        for circuit, rows in folds
    ]
    assert np.concatenate(hits).mean() < 0.6


def test_folds_are_stratified_and_bounded():
    labels = np.repeat([0, 1, 2], [90, 10, 1])
    for fold in make_folds(labels, np.random.default_rng(0)):
        assert np.bincount(labels[fold.held], minlength=3).tolist() == [18, 2, 0]
        assert sorted([*fold.held, *fold.fitted]) == list(range(101))
    (fold,) = make_folds(np.arange(200_000) % 2, np.random.default_rng(0))
    assert len(fold.held) == 5000


def test_the_loss_follows_costs():
    data, rng = table(np.zeros((20, 1)), np.arange(20) % 2), np.random.default_rng(0)
    folds = make_folds(np.arange(20) % 2, rng)
    for costly in 0, 1:
        costs = 1 - np.eye(2)
        costs[costly] *= 5
        held = HeldOut.of(data, folds, costs, rng)
        always = [held.losses(np.eye(2)[[label] * 20].T).mean() for label in (0, 1)]
        assert always[1 - costly] == pytest.approx(5 * always[costly])


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 0, 0, 1], [0] * 30 + [2], list(range(25))])
def test_tiny_and_absent_classes(labels):
    data = table(np.random.default_rng(0).normal(size=(len(labels), 2)), np.array(labels))
    learned = learn(data, held_out=True)
    for circuit in learned.circuit, *(circuit for circuit, _ in learned.folds):
        np.testing.assert_allclose(queries(circuit).posterior(Rows.of(data.values)).sum(axis=1), 1)


def test_other_values_of_structure_are_refused():
    with pytest.raises(ValueError, match="structure must be"):
        cp.CircuitDensity("forest").fit(np.eye(3))
