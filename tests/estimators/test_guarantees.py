import numpy as np
import pytest
from estimators.samples import blobs
from numpy.testing import assert_array_equal

import credalpc as cp


def naive(epsilon=0.1):
    return cp.CredalClassifier(cp.NaiveBayes(), epsilon=epsilon, random_state=0, novelty_threshold=None)


@pytest.fixture(scope="module")
def model():
    return naive().fit(*blobs(300, spread=2))


@pytest.fixture(scope="module")
def population():
    return blobs(20_000, seed=1, spread=2)


def test_coverage_is_the_conformal_share_on_average(model, population):
    X, y = population[0][:3000], population[1][:3000]
    shares = [
        cp.metrics.coverage(y, model.calibrated(*blobs(59, seed, spread=2), cp.Coverage(0.95)).predict_set(X))
        for seed in range(2, 152)
    ]
    # Three standard errors, of the runs and of the rows that judge them.
    assert np.mean(shares) == pytest.approx(0.95, abs=0.013)


def test_the_held_out_rows_themselves_are_covered_even_when_they_tie():
    X, y = blobs(400)
    X = (X > 1).astype(int)
    calibrated = naive().fit(X[:200], y[:200]).calibrated(X[200:], y[200:], cp.Coverage(0.9))
    assert cp.metrics.coverage(y[200:], calibrated.predict_set(X[200:])) >= 0.9


def test_coverage_per_class_protects_a_rare_class():
    def skewed(rows, seed):
        X, y = blobs(rows, seed)
        keep = (y != 2) | (np.arange(rows) % 8 == 0)
        return X[keep], y[keep]

    X, y = skewed(20_000, 1)
    overall, by_class = (naive(cp.Coverage(0.9, each)).fit(*skewed(15_000, 0)) for each in (False, True))
    assert overall.predict_set(X)[y == 2, 2].mean() < 0.8
    sets = by_class.predict_set(X)
    assert all(0.85 < sets[y == label, label].mean() < 0.97 for label in range(3))
    assert by_class.epsilon_.shape == (3,)
    assert by_class.decide(X[:99]).set.tolist() == [tuple(np.flatnonzero(flags)) for flags in sets[:99]]


def test_max_error_fails_no_more_often_than_allowed_and_answers_most_of_what_it_could(model, population):
    X, y = population
    robustness, wrong = model.robustness(X), model.predict(X) != y
    curve = cp.metrics.risk_coverage_curve(~wrong, robustness)
    runs = (model.calibrated(*blobs(1500, seed, spread=2), cp.MaxError(0.05, 0.8)) for seed in range(2, 102))
    answered = [robustness > run.epsilon_ for run in runs]
    assert np.mean([wrong[rows].mean() > 0.05 for rows in answered]) <= 0.28
    assert np.mean(answered) > 0.9 * curve.coverage[curve.risk <= 0.05].max()


def test_max_error_in_fit(population):
    X, y = population
    sets = naive(cp.MaxError(0.05)).fit(*blobs(3000, spread=2)).predict_set(X)
    assert cp.metrics.single_accuracy(y, sets) > 0.95 and cp.metrics.determinacy(sets) > 0.5


def test_a_model_that_needs_no_caution_answers_every_row():
    sharp = naive().fit(*blobs(100, spread=20))
    for rows in 149, 170, 1000:
        assert sharp.calibrated(*blobs(rows, 1, spread=20), cp.MaxError(0.02)).epsilon_ == 0


def test_calibrated_is_a_copy(model):
    X, y = blobs(200, 1)
    other = model.calibrated(X, y, cp.Coverage(0.99))
    assert model.epsilon == model.epsilon_ == 0.1 < other.epsilon_
    assert_array_equal(other.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    ("guarantee", "rows", "message"),
    [
        (cp.Coverage(0.9), 8, "at least 9 held-out rows; there are 8"),
        (cp.Coverage(0.99), 98, "at least 99 "),
        (cp.Coverage(0.9, per_class=True), 20, "at least 9 held-out rows of class"),
        (cp.MaxError(0.02), 148, "at least 149 "),
    ],
)
def test_too_few_rows_says_how_many_are_needed(model, guarantee, rows, message):
    with pytest.raises(cp.GuaranteeError, match=message):
        model.calibrated(*blobs(rows, 1), guarantee)
    with pytest.raises(cp.GuaranteeError, match=f"so {2 * guarantee.rows_needed()} for fit"):
        naive(guarantee).fit(*blobs(rows, 1))


def test_a_guarantee_out_of_reach_says_why(model):
    X, y = blobs(400, 1)
    with pytest.raises(cp.GuaranteeError, match="no level of caution"):
        model.calibrated(X, (y + 1) % 3, cp.MaxError(0.02))
    with pytest.raises(cp.GuaranteeError, match="the model lacks that class"):
        model.calibrated(X, np.where(y == 2, 9, y), cp.Coverage(0.9))
    X, y = blobs(200, 1, spread=20)
    y[::70] = (y[::70] + 1) % 3
    with pytest.raises(cp.GuaranteeError, match="held-out rows would be needed"):
        naive().fit(*blobs(100, spread=20)).calibrated(X, y, cp.MaxError(0.02))


@pytest.mark.parametrize(
    "guarantee", [cp.Coverage(90), cp.Coverage(1), cp.MaxError(0), cp.MaxError(0.1, 95), 0.9]
)
def test_a_malformed_guarantee(model, guarantee):
    with pytest.raises(ValueError, match="must be"):
        model.calibrated(*blobs(50), guarantee)


def test_the_learner_sees_a_class_of_one_row():
    X, y = blobs(40, classes=2)
    for seed in range(8):
        y[seed], y[y == 2] = 3, 0
        y[y == 3] = 2
        model = naive(cp.Coverage(0.8)).set_params(random_state=seed).fit(X, y)
        assert model.predict_proba(X)[seed, 2] > 0.01
