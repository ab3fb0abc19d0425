"""Gaussian mixtures, against known generating distributions."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.model.leaves.multivariate.gaps import fill_gaps
from credalpc.train.data import TrainingSet

COVARIANCE = np.array([[1.0, 0.9, 0.2], [0.9, 1.0, 0.0], [0.2, 0.0, 2.0]])
NUMBERS = tuple(map(Variable, "abc"))
FLAG = Variable("flag", "category", (0, 1))


def build(structure, values, variables, target=None):
    data = TrainingSet(np.array(values, dtype=float), variables, target)
    return cp.Circuit(structure.build(data, np.random.default_rng(0)), variables)


def clusters(rows, missing=0.0, seed=0):
    """Two clusters, which the flag tells apart nine times in ten."""
    rng = np.random.default_rng(seed)
    second = rng.random(rows) < 0.3
    X = rng.multivariate_normal(np.zeros(3), COVARIANCE, rows) + 8 * second[:, np.newaxis]
    values = np.column_stack([X, second ^ (rng.random(rows) < 0.1)])
    return np.where(rng.random(values.shape) < missing, np.nan, values)


def test_completion_matches_the_conditional_gaussian():
    gaps = np.array([[np.nan, 0.5, np.nan], [1.0, 2.0, 3.0], [np.nan] * 3])
    sizes, scatter = np.full(3, np.linalg.slogdet(COVARIANCE)[1]), np.zeros((3, 3))
    fill_gaps(gaps, np.linalg.inv(COVARIANCE), np.array([2.0, 5.0, 1.0]), sizes, scatter)
    np.testing.assert_allclose(gaps, [[0.45, 0.5, 0], [1, 2, 3], [0, 0, 0]], atol=1e-12)
    np.testing.assert_allclose(sizes, [0, np.linalg.slogdet(COVARIANCE)[1], 0], atol=1e-12)
    given_b = COVARIANCE - np.outer(COVARIANCE[1], COVARIANCE[1])
    np.testing.assert_allclose(scatter, 2 * given_b + COVARIANCE, atol=1e-12)


@pytest.mark.parametrize("missing", [0, 0.3])
def test_em_comes_near_the_true_likelihood(missing):
    test = clusters(2000, seed=1)
    parts = [
        weight
        * multivariate_normal.pdf(test[:, :3], [8 * k] * 3, COVARIANCE)
        * np.where(test[:, 3] == k, 0.9, 0.1)
        for k, weight in enumerate([0.7, 0.3])
    ]
    circuit = build(cp.GaussianMixture(2), clusters(3000, missing), (*NUMBERS, FLAG))
    assert circuit.log_likelihood(test).mean() == pytest.approx(np.log(sum(parts)).mean(), abs=0.05)


@pytest.mark.parametrize("missing", [0, 0.2])
def test_units_only_shift_the_density(missing):
    values, scales = clusters(200, missing), np.array([1e-9, 1e9, 3, 1])
    test, structure = clusters(20, seed=1), cp.GaussianMixture(3, heavy_tails=True)
    plain = build(structure, values, (*NUMBERS, FLAG)).log_likelihood(test)
    scaled = build(structure, values * scales, (*NUMBERS, FLAG)).log_likelihood(test * scales)
    np.testing.assert_allclose(scaled + np.log(scales).sum(), plain, atol=1e-6)


def test_full_pooling_gives_a_linear_boundary():
    values = clusters(300)
    values[values[:, 3] == 1, :3] *= 0.3
    line = np.linspace(-1, 1, 5)[:, np.newaxis] * [1, 0.5, -1]
    bends = []
    for pooling in np.inf, 0:
        circuit = build(cp.GaussianMixture(1, pooling), values, (*NUMBERS, FLAG), 3)
        shares = circuit.predict_proba(line, "flag")
        bends.append(abs(np.diff(np.log(shares[:, 0] / shares[:, 1]), 2)).max())
    assert bends[0] < 1e-9 and bends[1] > 0.1


@pytest.mark.parametrize(
    "structure",
    [cp.GaussianMixture(), cp.GaussianMixture(1, 0, heavy_tails=True), cp.PerClass(cp.GaussianMixture())],
)
def test_degenerate_columns_and_classes_give_finite_answers(structure):
    rng = np.random.default_rng(0)
    a = rng.normal(size=40)
    a[3] = 1e12
    values = np.column_stack([a, a, np.full(40, 7), np.full(40, np.nan), a > 0, np.arange(40) == 0])
    values[0, 1] = np.nan
    variables = (*NUMBERS, Variable("empty"), FLAG, Variable("y", "category", (0, 1, 2)))
    circuit = build(structure, values, variables, 5)
    assert np.isfinite(circuit.log_likelihood(values)).all()
    assert circuit.log_likelihood([[None] * 6])[0] == pytest.approx(0, abs=1e-9)


def test_categories_alone_give_a_latent_class_model():
    hidden = np.random.default_rng(0).integers(2, size=(400, 1))
    bits = tuple(Variable(name, "category", (0, 1)) for name in "abcd")
    circuit = build(cp.GaussianMixture(2), hidden.repeat(4, axis=1), bits)
    assert np.exp(circuit.log_likelihood([[0] * 4, [1] * 4])).sum() > 0.9


@pytest.mark.parametrize("name", ["components", "pooling", "ridge", "max_iter"])
def test_bad_parameters_are_named(name):
    with pytest.raises(ValueError, match=name):
        build(cp.GaussianMixture(**{name: -1}), clusters(20), (*NUMBERS, FLAG))
