"""Legitimate inputs at the edge of floating point, and arguments that are easy to get wrong."""

import itertools
import math
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import credalpc as cp
from credalpc.model.factors import Term


def shared_dag():
    shared = cp.Sum([cp.Gaussian("x", 0), cp.Gaussian("x", 3)])
    parts = [shared, cp.Sum([shared, cp.Gaussian("x", 1)])]
    return cp.Circuit(cp.Sum([cp.Product([cp.Indicator("y", y), part]) for y, part in enumerate(parts)]))


def test_a_mean_that_cancels_to_nothing():
    parts = [cp.Product([cp.Gaussian("x", x), cp.Gaussian("z", z)]) for x, z in [(-1, 0), (1, 0), (5, 15)]]
    for credal in (
        cp.Circuit(cp.Sum(parts, [0.25, 0.25, 0.5])).credal(cp.Contamination(0)),
        cp.CredalCircuit(cp.Sum([cp.Sum(parts[:2]), parts[2]], cp.Intervals([0.4, 0.4], [0.6, 0.6]))),
    ):
        bounds = credal.expectation({"x": cp.Moment(1)}, {"z": 0.0})
        assert bounds.exact and -1e-13 < bounds.lower <= 1e-48 <= bounds.upper < 1e-13


def test_a_bound_of_zero_has_a_witness():
    for p, q in itertools.product([0.1, 0.2, 0.3, 0.7], repeat=2):
        never = cp.Product([cp.Indicator("y", 0), cp.Categorical("e", [1 - p, p])])
        sometimes = cp.Product([cp.Categorical("y", [1 - q, q]), cp.Categorical("e", [0.5, 0.5])])
        credal = cp.CredalCircuit(cp.Sum([never, sometimes], cp.Intervals([0, 0], [1, 1])))
        assert credal.witness({"y": 1}, {"e": 1}).probability({"y": 1}, {"e": 1}) == 0
    bounds = shared_dag().credal(cp.Contamination(1)).probability({"y": 1}, {"x": 0.9}, exact=True)
    assert bounds.exact and tuple(bounds) == pytest.approx((0, 1))


def test_rounded_weights_do_not_move_a_large_mean():
    leaves = [cp.Gaussian("t", 1.7e9 + offset, 10) for offset in (0, 100, 200)]
    circuit = cp.Circuit(cp.Sum(leaves, [0.333333, 0.333333, 0.3333335]))
    lower, upper = circuit.credal(cp.Contamination(0.1)).expectation({"t": cp.Moment(1)})
    assert (lower - 1.7e9, upper - 1.7e9) == pytest.approx((90, 110), abs=1e-3)
    assert circuit.log_likelihood({}) == pytest.approx(0, abs=1e-15)


@pytest.mark.parametrize(
    "local_set",
    [
        cp.Intervals([0] * 9, [0] + [1] * 8),
        cp.Vertices(np.eye(9)[1:]),
        cp.Constraints(np.eye(9)[:1], [0]),
    ],
)
@pytest.mark.parametrize("spacing", [8, 50])
def test_the_best_vertex_below_one_that_is_out_of_reach(local_set, spacing):
    means, cells = spacing * np.array([0, 3, 1, 2, 4, 8, 5, 6, 7]), np.linspace(0, 3, 6)
    credal = cp.CredalCircuit(cp.Sum([cp.Gaussian("x", mean) for mean in means], local_set))
    lower, upper = credal.log_likelihood(cells[:, np.newaxis])
    assert upper == pytest.approx(stats.norm.logpdf(cells - spacing))
    assert lower == pytest.approx(stats.norm.logpdf(cells - 8 * spacing))


@pytest.mark.parametrize("x", [1e3, 1e5, 1e7, 99999999, 1e9, 1e30])
def test_a_far_value_of_an_irrelevant_variable(x):
    leaf = cp.Gaussian("x")
    circuit = cp.Circuit(cp.Sum([cp.Product([leaf, cp.Indicator("y", y)]) for y in (0, 1)], [0.7, 0.3]))
    assert circuit.probability({"y": 0}, [[x, np.nan]]) == pytest.approx(
        0.7 if x < 1e6 else np.nan, abs=1e-12, nan_ok=True
    )
    assert x > 1e8 or circuit.predict_proba([[x]], "y")[0, 0] == pytest.approx(0.7, abs=1e-12)
    for exact in (False, True):
        (level,), (attained,) = circuit.robustness([[x]], "y", exact=exact, return_exact=True)
        assert level <= 2 / 7 and (not attained or level == pytest.approx(2 / 7, rel=1e-4))
        assert circuit.credal(cp.Contamination(0.35)).predict_set([[x]], "y", exact=exact).all()
        bounds = circuit.credal(cp.Contamination(0.1)).probability({"y": 0}, {"x": x}, exact=exact)
        assert bounds.lower <= 0.63 and bounds.upper >= 0.73
        assert not bounds.exact or tuple(bounds) == pytest.approx((0.63, 0.73))
        assert x > 1e3 or (attained and bounds.exact)


@pytest.mark.parametrize("size", [1e-305, 1e-250, 1e250, 1.7e308])
def test_the_size_of_a_factor_does_not_matter(size):
    credal = shared_dag().credal(cp.Contamination(0.2))
    for exact in (False, True):
        scaled, plain = (credal.expectation({"y": [0, top]}, {"x": 2.5}, exact) for top in (size, 1))
        assert scaled.exact == plain.exact == exact
        assert (scaled.lower / size, scaled.upper / size) == pytest.approx(tuple(plain))


def test_functions_that_are_narrow_or_grow():
    narrow = cp.Circuit(cp.Gaussian("x")).expectation({"x": lambda x: 0.3 < x < 0.31})
    assert narrow == pytest.approx(stats.norm.cdf(0.31) - stats.norm.cdf(0.3))
    assert cp.Circuit(cp.Gaussian("x", 0, 4)).expectation({"x": lambda x: math.exp(3 * x)}) == pytest.approx(
        math.exp(72)
    )
    with pytest.raises(cp.IntractableError, match="grows too fast"):
        cp.Circuit(cp.Gaussian("x")).expectation({"x": lambda x: math.exp(x * x / 2)})


def test_a_function_of_an_imprecise_gaussian():
    credal = cp.Circuit(cp.Gaussian("x", 0.2, 1.5)).credal(cp.Contamination(0.5), leaves=True)
    assert tuple(credal.expectation({"x": lambda x: x * x})) == pytest.approx((2.25, 2.25 + 0.95**2))


def test_a_witness_allows_the_evidence():
    root = cp.Sum([cp.Indicator("y", y, range(3)) for y in (0, 1)], [0, 1], imprecision=cp.Contamination(0.1))
    assert (
        cp.CredalCircuit(root).witness({"y": [2, 5, 0]}, {"y": 0}).expectation({"y": [2, 5, 0]}, {"y": 0})
        == 2
    )
    with pytest.raises(cp.ImpossibleEvidenceError):
        cp.CredalCircuit(root).witness({"y": [2, 5, 0]}, {"y": 2})


def test_a_contamination_as_the_dial_keeps_its_size():
    circuit, row = shared_dag(), [[2.5]]
    whole = circuit.robustness(row, "y")
    assert circuit.robustness(row, "y", cp.Contamination(0.5)) == pytest.approx(2 * whole, rel=2e-4)
    assert circuit.robustness(row, "y", cp.Contamination(0)) == 1
    size = len(circuit.layout.cache)
    circuit.robustness(row, "y", cp.TotalVariation(0.1))
    assert len(circuit.layout.cache) == size
    for imprecision in (cp.ImpreciseDirichlet(2), cp.Contamination({"top": 0.1})):
        with pytest.raises(ValueError, match="imprecision must be"):
            circuit.robustness(row, "y", imprecision)


def test_an_impossible_row_has_no_inner_bounds():
    credal = shared_dag().credal(cp.Contamination(0.2))
    bounds = credal.predict_bounds([[2.5], [1e200]], "y")
    assert np.isnan(bounds.inner_upper).tolist() == [[False, False], [True, True]]


def test_soft_evidence_at_the_edges():
    log = cp.Circuit(cp.Poisson("n", 2)).log_likelihood([[2.5]], {"n": cp.GaussianError(0.01)})
    assert log == pytest.approx(
        stats.norm.logpdf(0.5, scale=0.01) + math.log(stats.poisson(2).pmf([2, 3]).sum())
    )
    assert cp.Window(timedelta(days=1)) == cp.Window(np.timedelta64(24, "h")) == cp.Window(86400)
    assert np.isfinite(cp.Circuit(cp.Gaussian("x", 1e9)).log_likelihood([[1e9]], {"x": cp.Window(1e-12)}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cp.Sum(cp.Gaussian("x")), "one list"),
        (lambda: cp.Product(cp.Gaussian("x"), cp.Gaussian("y")), "one list"),
        (lambda: cp.Categorical("a", [0.5, 0.5], categories=2), "list of values"),
        (
            lambda: cp.Categorical("a", cp.Intervals([0, 0], [1, 1]), imprecision=cp.Contamination(0)),
            "as well",
        ),
        (lambda: shared_dag().credal(cp.LocalSet()), "define minimize"),
        (lambda: shared_dag().probability({"y": 1}, pd.DataFrame({"X": [1.0]})), "no variable 'X'"),
    ],
)
def test_a_slip_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_worst_mean_is_found_where_two_dips_nearly_tie():
    # One dip is at the end of the range, and the deeper one lies between the points of a coarse grid.
    term, means = Term(function=lambda x: 1e-7 * -x - np.cos(4 * (x + 1))), np.linspace(-1, 1, 200_001)
    truth = 1e-7 * -means - np.exp(-8) * np.cos(4 * (means + 1))
    found = cp.Gaussian("x").expectation(np.full((1, 1), np.nan), {0: term}, np.ones((1, 1)))
    assert found.lower * np.exp(found.log_scale) == pytest.approx(truth.min(), rel=1e-7)
