"""Copied rows and constant columns must not mislead the choices made on held-out rows."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.learn.validation import folds_of
from credalpc.train.copies import originals
from credalpc.train.data import TrainingSet


def table(values):
    names = [Variable(f"x{column}") for column in range(values.shape[1] - 1)]
    return TrainingSet(values, (*names, Variable("y", "category", (0, 1))), len(names))


def test_copies_are_told_from_natural_repeats():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(100, 2)), np.arange(100) % 5 == 0])
    rows[::7, 0] = np.nan
    oversampled = np.r_[:100, np.tile(np.arange(0, 100, 5), 3)]
    assert (originals(table(rows[oversampled])) == oversampled).all()
    for fold in folds_of(table(rows[oversampled]), rng):
        assert sorted({*oversampled[fold.fitted], *fold.held}) == list(range(100))
        assert not np.isin(oversampled[fold.fitted], fold.held).any()
    for natural in (rows[np.r_[:100, :10]], rng.integers(2, size=(300, 4)).astype(float)):
        assert (originals(table(natural)) == np.arange(len(natural))).all()


@pytest.mark.parametrize("epsilon", ["auto", cp.Coverage(0.97)])
def test_five_copies_of_each_row_leave_the_classifier_sensible(epsilon):
    X, X_test, y, y_test = train_test_split(
        *load_breast_cancer(return_X_y=True), random_state=0, train_size=200
    )
    model = cp.CredalClassifier(epsilon=epsilon, random_state=0).fit(np.tile(X, (5, 1)), np.tile(y, 5))
    sets = model.predict_set(X_test)
    assert sets[np.arange(len(y_test)), y_test].mean() > 0.94
    assert sets.sum(axis=1).mean() < 1.4 and model.is_novel(X_test).mean() < 0.05


def test_a_constant_column_does_not_choose_the_density():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1700, 10)) * 0.3 + rng.normal(size=(8, 10))[rng.integers(8, size=1700)]
    X[:, 1::2] = X[:, ::2] ** 2 + 0.1 * X[:, 1::2]
    # LearnSPN fits these rows best by far, but EM would earn a deep circuit four nats on each constant.
    for rows in (X, np.c_[X, np.full((len(X), 3), 7.0)]):
        blend = cp.CircuitDensity(random_state=0).fit(rows[:1400]).structure_
        assert isinstance(blend.structures[0], cp.LearnSPN) and blend.weights[0] > 0.9
