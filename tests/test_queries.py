"""Precise queries: likelihoods, expectations, soft evidence, samples and modes."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import reference as ref
from scipy import integrate, special, stats

import credalpc as cp
from credalpc.model.leaves.normal import log_mass

NAN = math.nan


def test_likelihood_and_expectation_on_random_dags():
    rng = np.random.default_rng(1)
    for _ in range(30):
        root = ref.random_root(rng, most_sums=12)
        circuit = cp.Circuit(root, variables=["A", "B", "Y", "G"])
        rows = np.column_stack(
            [*(rng.integers(size, size=5) for size in ref.SIZES.values()), rng.normal(size=5)]
        )
        rows[rng.random(rows.shape) < 0.3] = NAN
        for row, log in zip(rows, circuit.log_likelihood(rows), strict=True):
            given = {n: int(x) if n in ref.SIZES else x for n, x in zip("ABYG", row, strict=True) if x == x}
            assert log == pytest.approx(math.log(ref.value(root, ref.observed(given))[0]), abs=1e-12)
        gamble = rng.normal(size=3)
        truth = ref.conditional(root, {"B": gamble, "G": (2, -math.inf, math.inf)}, {"A": 1})
        assert circuit.expectation({"B": gamble, "G": cp.Moment(2)}, {"A": 1}) == pytest.approx(truth[0])


HISTOGRAM = stats.rv_histogram(([0.5, 0.3, 0.1], [0, 1, 2, 4]), density=True)
CONTINUOUS = [
    (cp.Gaussian("x", 1.2, 0.8), stats.norm(1.2, 0.8)),
    (cp.Histogram("x", [0, 1, 2, 4], [0.5, 0.3, 0.1]), HISTOGRAM),
]


@pytest.mark.parametrize(("leaf", "law"), CONTINUOUS)
def test_continuous_leaves_against_quadrature(leaf, law):
    def integral(function, low=-9, high=11):
        return integrate.quad(lambda x: function(x) * law.pdf(x), low, high, points=[0, 1, 2, 4], limit=200)[
            0
        ]

    circuit, reading = cp.Circuit(leaf), stats.norm(1.7, 0.3).pdf
    cells = np.array([-1, 0, 0.5, 1, 3.9, 4.5])
    assert np.exp(circuit.log_likelihood(cells[:, np.newaxis])) == pytest.approx(law.pdf(cells))
    assert circuit.expectation({"x": cp.Moment(3)}) == pytest.approx(integral(lambda x: x**3))
    assert circuit.expectation({"x": math.sin}) == pytest.approx(integral(math.sin))
    assert circuit.expectation({"x": lambda x: x > 0.77}) == pytest.approx(law.sf(0.77))
    assert circuit.probability({"x": 0.5}) == 0
    within = law.cdf(2.5) - law.cdf(0.5)
    assert circuit.probability({"x": cp.Between(0.5, 2.5)}) == pytest.approx(within)
    mean = integral(lambda x: x, 0.5, 2.5) / within
    assert circuit.expectation({"x": cp.Moment(1)}, {"x": cp.Between(0.5, 2.5)}) == pytest.approx(mean)
    assert circuit.sample(20_000, {"x": cp.Between(0.5, 2.5)}, 0).mean() == pytest.approx(mean, abs=0.02)
    window, noise = {"x": cp.Window(2)}, {"x": cp.GaussianError(0.3)}
    assert np.exp(circuit.log_likelihood([[1.5], [NAN]], window)) == pytest.approx([within, 1])
    assert np.exp(circuit.log_likelihood([[1.7], [NAN]], noise)) == pytest.approx([integral(reading), 1])
    mean = integral(lambda x: x * reading(x)) / integral(reading)
    assert circuit.expectation({"x": cp.Moment(1)}, [[1.7], [NAN]], noise) == pytest.approx(
        [mean, law.mean()]
    )
    assert circuit.sample(20_000, {"x": 1.7}, 0, noise).mean() == pytest.approx(mean, abs=0.01)
    assert circuit.sample(20_000, random_state=0).std() == pytest.approx(law.std(), abs=0.03)


def test_poisson_leaf():
    circuit, law = cp.Circuit(cp.Poisson("n", 3.5)), stats.poisson(3.5)
    cells = np.array([0, 2, 400, 1.5, -1])
    assert circuit.log_likelihood(cells[:, np.newaxis]) == pytest.approx(law.logpmf(cells))
    assert circuit.expectation({"n": cp.Moment(2)}) == pytest.approx(3.5 + 3.5**2)
    assert circuit.probability({"n": 2}) == pytest.approx(law.pmf(2))
    assert circuit.probability({"n": cp.Between(2, None, "neither")}) == pytest.approx(law.sf(2))
    assert circuit.probability({"n": 101}, {"n": cp.Between(100, None)}) == pytest.approx(
        law.pmf(101) / law.sf(99)
    )
    assert np.exp(circuit.log_likelihood([[3]], {"n": cp.Window(2)})) == pytest.approx(
        law.cdf(4) - law.cdf(1)
    )
    assert set(circuit.sample(200, {"n": cp.OneOf([1, 6])}, 0).ravel()) == {1, 6}
    assert circuit.most_probable().values == {"n": 3}
    credal, mass = circuit.credal(cp.Contamination(0.1), leaves=True), 0.9 * law.pmf(2)
    assert tuple(credal.probability({"n": 2})) == pytest.approx((mass, mass + 0.1))
    assert np.exp([*credal.log_likelihood([[2]])]).ravel() == pytest.approx([mass, mass + 0.1])
    with pytest.raises(cp.IntractableError, match="Poisson"):
        credal.expectation({"n": cp.Moment(1)})


def test_soft_evidence_of_the_thesis():
    log = cp.Circuit(cp.Gaussian("x", 0.5, 0.1)).log_likelihood([[0.4]], soft={"x": cp.Window(0.2)})
    assert np.exp(log) == pytest.approx(0.477, abs=5e-4)


@pytest.mark.parametrize("centre", [-300, -40, 9, 40, 300])
def test_windows_far_into_the_tails(centre):
    circuit = cp.Circuit(cp.Gaussian("x"))
    near, far = special.log_ndtr(1 - abs(centre)), special.log_ndtr(-1 - abs(centre))
    wide, narrow = (circuit.log_likelihood([[centre]], {"x": cp.Window(width)}) for width in (2, 2.0**-30))
    assert wide == pytest.approx(near + math.log1p(-math.exp(far - near)), abs=1e-9)
    assert narrow == pytest.approx(stats.norm.logpdf(centre) - 30 * math.log(2), abs=1e-9)
    mean = circuit.expectation({"x": cp.Moment(1)}, {"x": cp.Between(abs(centre), None)})
    assert mean == pytest.approx(
        math.exp(stats.norm.logpdf(centre) - special.log_ndtr(-abs(centre))), rel=1e-9
    )


@pytest.mark.parametrize("width", [1e-9, 9e-4, 2e-3, 0.3, 4, 50])
def test_compiled_windows_match_interval_evidence(width):
    cells = np.r_[np.linspace(-6, 6, 41), 30, -200]
    circuit = cp.Circuit(cp.Gaussian("x"))
    expected = log_mass(cells - width / 2, cells + width / 2, width)
    assert circuit.log_likelihood(cells[:, np.newaxis], {"x": cp.Window(width)}) == pytest.approx(
        expected, abs=1e-10
    )


def test_soft_categories():
    rng = np.random.default_rng(2)
    root, weights, matrix = ref.random_root(rng, share=0), [0.2, 1.0, 3.0], rng.random((3, 3))
    circuit = cp.Circuit(root, variables=["A", "B", "Y", "G"])
    truth = ref.value(root, {"B": weights, "Y": [0, 1, 0]}) / ref.value(root, {"B": weights})
    assert circuit.probability({"Y": 1}, {"B": cp.Soft(weights)}) == pytest.approx(truth[0])
    assert circuit.predict_proba({"B": 0}, "Y", soft={"B": cp.Soft(weights)})[:, 1] == pytest.approx(truth)
    truth = ref.value(root, {"B": [0, 1, 0]}) / ref.value(root, {"B": weights})
    assert circuit.probability({"B": 1}, {"B": cp.Soft(weights)}) == pytest.approx(truth[0])
    logs = circuit.log_likelihood([[NAN, 2, NAN, NAN], [NAN] * 4], soft={"B": cp.Soft(matrix)})
    assert np.exp(logs) == pytest.approx([ref.value(root, {"B": matrix[2]})[0], 1])
    members = ref.contaminated_members(root, 0.2)
    truths = ref.value(root, {"B": matrix[2] * [1, 0, 0]}, members) / ref.value(
        root, {"B": matrix[2]}, members
    )
    bounds = circuit.credal(cp.Contamination(0.2)).probability(
        {"B": 0}, {"B": 2}, True, {"B": cp.Soft(matrix)}
    )
    assert tuple(bounds) == pytest.approx((truths.min(), truths.max()))


def test_a_narrow_window_changes_no_robustness():
    rng = np.random.default_rng(3)
    circuit, rows = (
        cp.Circuit(ref.random_root(rng)),
        pd.DataFrame({"A": 1, "B": NAN, "G": rng.normal(size=40)}),
    )
    for leaves, soft in itertools.product([False, True], [cp.Window(1e-7), cp.GaussianError(1e-7)]):
        expected = circuit.robustness(rows, "Y", leaves=leaves)
        assert circuit.robustness(rows, "Y", leaves=leaves, soft={"G": soft}) == pytest.approx(
            expected, rel=2e-4
        )


def test_conditional_sampling():
    branches = [
        cp.Product([cp.Categorical("a", [1 - a, a]), cp.Categorical("b", [1 - b, b])])
        for a, b in [(0.9, 0.8), (0.1, 0.3)]
    ]
    circuit = cp.Circuit(cp.Sum(branches, [0.2, 0.8]))
    assert circuit.probability({"b": 1}, {"a": 1}) == pytest.approx(0.6462, abs=5e-5)
    assert circuit.sample(50_000, {"a": 1}, random_state=0).mean(axis=0) == pytest.approx(
        [1, 0.6462], abs=0.01
    )
    assert circuit.sample(2, np.array([[0, NAN], [NAN, 1]]), 0)[[0, 1, 2, 3], [0, 0, 1, 1]].tolist() == [
        0,
        0,
        1,
        1,
    ]
    assert circuit.sample(0).shape == (0, 2)


def test_samples_follow_the_circuit_whatever_the_threads():
    circuit = cp.Circuit(ref.random_root(np.random.default_rng(4), ("A", "B", "Y"), most_sums=9))
    states, counts = np.unique(drawn := circuit.sample(60_000, random_state=1), axis=0, return_counts=True)
    assert counts / 60_000 == pytest.approx(np.exp(circuit.log_likelihood(states)), abs=0.006)
    circuit.n_jobs = 1
    assert (circuit.sample(60_000, random_state=1) == drawn).all()


def test_most_probable_state_of_a_selective_circuit():
    def branch(z, p):
        return cp.Product([cp.Indicator("z", z), *(cp.Categorical(name, [1 - p, p]) for name in "ab")])

    values, log, exact = cp.Circuit(cp.Sum([branch(0, 0.5), branch(1, 0.9)], [0.6, 0.4])).most_probable()
    assert (values, math.exp(log), exact) == ({"z": 1, "a": 1, "b": 1}, pytest.approx(0.324), True)


def test_most_probable_state_otherwise_is_a_local_optimum():
    rng = np.random.default_rng(5)
    states = np.array(list(itertools.product(*map(range, ref.SIZES.values()))), dtype=float)
    for _ in range(25):
        circuit = cp.Circuit(ref.random_root(rng, ("A", "B", "Y"), zeros=True), variables=["A", "B", "Y"])
        (state,), (log,), (exact,) = circuit.most_probable(np.full((1, 3), NAN))
        rivals = states if exact else states[(states != state).sum(axis=1) <= 1]
        assert log == pytest.approx(circuit.log_likelihood(rivals).max())


def test_impossible_evidence():
    circuit = cp.Circuit(
        cp.Sum(
            [
                cp.Product([cp.Indicator("a", v), cp.Indicator("b", v), cp.Categorical("q", [0.7, 0.3])])
                for v in (0, 1)
            ]
        )
    )
    credal, given = circuit.credal(cp.Contamination(0.2)), {"a": 0, "b": 1}
    for ask in (circuit.probability, credal.probability, credal.witness):
        with pytest.raises(cp.ImpossibleEvidenceError):
            ask({"q": 1}, given)
    for ask in (circuit.sample, circuit.most_probable):
        with pytest.raises(cp.ImpossibleEvidenceError):
            ask(given=given)
    table = pd.DataFrame({"a": [0, 0], "b": [1, 0]})
    assert np.array([*credal.probability({"q": 1}, table)]) == pytest.approx(np.array([[0, 0.3], [1, 0.3]]))
    assert np.array([*credal.probability({"a": 0}, table)]).tolist() == [[0, 1], [1, 1]]
    assert credal.predict_bounds(table, "q").upper == pytest.approx(np.array([[1, 1], [0.7, 0.3]]))
    assert credal.predict_set(table, "q").tolist() == [[True, True], [True, False]]
    assert circuit.robustness(table, "q") == pytest.approx([0, 1], rel=1e-4)
    assert circuit.predict_proba(table, "q")[0] == pytest.approx([0.7, 0.3])


def test_evidence_of_lower_probability_zero():
    branches = [
        cp.Product([cp.Indicator("e", e), cp.Categorical("q", [1 - p, p])]) for e, p in [(1, 0.3), (0, 0.9)]
    ]
    bounds = cp.CredalCircuit(cp.Sum(branches, cp.Intervals([0, 0.6], [0.4, 1]))).probability(
        {"q": 1}, {"e": 1}
    )
    assert bounds.exact and tuple(bounds) == pytest.approx((0.3, 0.3))


def test_sets_of_no_width_give_the_precise_answer():
    leaves = [cp.Gaussian("x", 0), cp.Gaussian("x", 4)]
    circuit = cp.Circuit(cp.Sum(leaves, [0.25, 0.75]))
    for credal in (
        cp.CredalCircuit(cp.Sum(leaves, cp.Intervals([0.25, 0.75], [0.25, 0.75]))),
        circuit.credal(cp.Contamination(0)),
    ):
        assert tuple(credal.expectation({"x": cp.Moment(1)})) == pytest.approx((3, 3), abs=1e-14)
        assert [*credal.log_likelihood([[1.0]])] == [pytest.approx(circuit.log_likelihood([[1.0]]))] * 2


def test_scale():
    bits = cp.Circuit(
        cp.Product([cp.Sum([cp.Indicator(f"b{i}", 0), cp.Indicator(f"b{i}", 1)]) for i in range(2000)])
    )
    rows = np.vstack([np.ones(2000), np.full(2000, NAN)])
    assert bits.log_likelihood(rows) == pytest.approx([-1386.294, 0], abs=1e-3)
    lower, upper = bits.credal(cp.Contamination(0.5)).log_likelihood(rows[:1])
    assert (lower[0], upper[0]) == pytest.approx((2000 * math.log(0.25), 2000 * math.log(0.75)))
    assert cp.Circuit(cp.Gaussian("x", 0, 0.01)).log_likelihood([[0]]) == pytest.approx(3.686, abs=1e-3)
    assert cp.Circuit(cp.Gaussian("x")).log_likelihood([[1e150], [1e200]]) == pytest.approx(
        [-5e299, -math.inf]
    )
    # A large value of weight zero must not drown the rest.
    dead = cp.Circuit(cp.Sum([cp.Gaussian("x", 0), cp.Gaussian("x", 100)], [0, 1]))
    assert dead.log_likelihood([[0]]) == pytest.approx(stats.norm.logpdf(100))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda c: c.expectation({"snow": [1, 0]}), "no variable 'snow'"),
        (lambda c: c.expectation({"rain": [1, 0, 2]}), "'rain' needs a finite number for each of its 2"),
        (lambda c: c.expectation({"rain": [1, NAN]}), "'rain' needs a finite"),
        (lambda c: c.expectation({"rain": cp.Moment(1)}), "needs numbers"),
        (lambda c: c.expectation({"temp": [1, 2]}), "'temp' has no categories"),
        (lambda c: c.expectation({"temp": lambda x: NAN}), "function of 'temp' is not finite"),
        (lambda c: c.probability({"rain": "maybe"}), "'maybe' is not a category"),
        (lambda c: c.probability({"rain": [1, 0]}), "an event on 'rain'"),
        (lambda c: c.probability({"temp": cp.Between(3, 1)}), "low end"),
        (lambda c: c.probability({"rain": "no"}, {"temp": cp.Window(1)}), "soft="),
        (lambda c: c.probability({"temp": 1}, {"rain": cp.Soft([1, -1])}), "cannot be negative"),
        (lambda c: c.log_likelihood({"temp": 1}, soft={"rain": cp.Window(1)}), "must be a Soft"),
        (lambda c: c.robustness({"rain": "no"}, "temp"), "target must have categories"),
        (lambda c: c.robustness({"temp": 1}, "rain", "fuzzy"), "imprecision must be"),
        (lambda c: c.robustness({"temp": 1}, "rain", exact="yes"), "exact must be"),
        (lambda c: c.most_probable({"temp": cp.Between(0, 1)}), "'temp'"),
        (lambda c: c.sample(-1), "whole number"),
    ],
)
def test_a_bad_query_names_its_cause(ask, message):
    circuit = cp.Circuit(
        cp.Product([cp.Categorical("rain", [0.8, 0.2], ["no", "yes"]), cp.Gaussian("temp", 12, 4)])
    )
    with pytest.raises(ValueError, match=message):
        ask(circuit)
