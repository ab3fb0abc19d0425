"""Binned marginals and the kernel density leaf, against their formulas written out slowly."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import credalpc as cp
from credalpc.data.variables import Variable
from credalpc.learn.binning import category_bins, join_bins, number_bins
from credalpc.model.factors import Term
from credalpc.model.leaves.kernel import KernelDensity

VARIABLES = (Variable("a"), Variable("b", "category", ("p", "q", "r")), Variable("c"))
POSITIONS = [[0, 1, 4, 4, 9, 12], [5, 5, 5], [0, 0, 0]]
CENTRES = np.array([[1, 0, 1], [4, 2, 1], [-1, 1, 1], [3, -1, 1], [2, 2, 0]])
WEIGHTS, SIZES, RATE = np.array([0.5, 0.3, 0.2, 0.6, 0.4]), [3, 2], 0.4
BINS = join_bins(
    VARIABLES,
    [
        number_bins(np.array([0.0, 1, 1, 2, 4, 4, 4]), np.array([0.5, 1.5, 3])),
        category_bins(np.array([0, 0, 1, 2, 2, 2]), 3),
        number_bins(np.array([-1.0, 1]), np.empty(0)),
    ],
)
EDGES = BINS.edges[BINS.span(0)][:-1]


def leaf(share=0.7, **changes):
    parts = {"positions": np.concatenate(POSITIONS), "centres": CENTRES, "weights": WEIGHTS, "sizes": SIZES}
    return KernelDensity(BINS, **{**parts, "rate": RATE, "share": share, **changes})


def circuit(share=0.7, **changes):
    labels = cp.Indicator("y", [0, 1])
    return cp.Circuit(cp.Sum([cp.Product([leaf(share, **changes), labels])], [0.4, 0.6]), [*VARIABLES, "y"])


def test_the_most_probable_state_is_approximate_unless_only_the_class_is_open():
    pc, given = circuit(), {"a": 1.2, "b": "q", "c": 0.0}
    found = pc.most_probable(given)
    assert found.exact and found.values["y"] == pc.predict_proba(given, "y").argmax()
    values, log, exact = pc.most_probable({"b": "r"})
    assert not exact and log == pytest.approx(pc.log_likelihood(values)[0])
    assert log >= np.median(pc.log_likelihood(pc.sample(200, {"b": "r"}, 0)))


def factor(column, value, centre):
    """One feature's density under one kernel."""
    masses, places = BINS.masses[BINS.span(column)], np.array(POSITIONS[column])
    gaps = places * (np.arange(3) != centre) if column == 1 else abs(places - places[centre])
    tilted = masses * np.exp(-RATE * gaps * (centre >= 0))
    tilted /= tilted.sum()
    if column == 1:
        return tilted["pqr".index(value)]
    edges, tail = BINS.edges[BINS.span(column)][:-1], BINS.tails[column]
    found = np.searchsorted(edges, value)
    if found in (0, len(edges)):
        return tilted[found] * np.exp(-abs(value - edges).min() / tail) / tail
    return tilted[found] / (edges[found] - edges[found - 1])


def density(share=0.7, y=None, **cells):
    def kernel(centre):
        return np.prod([factor(j, cells[name], centre[j]) for j, name in enumerate("abc") if name in cells])

    parts = np.split(WEIGHTS * [kernel(centre) for centre in CENTRES], [3])
    units = [(1 - share) * kernel([-1] * 3) + share * part.sum() for part in parts]
    return sum(
        weight * unit
        for label, (weight, unit) in enumerate(zip([0.4, 0.6], units, strict=True))
        if y in (None, label)
    )


def integral(function, low=-60.0, high=60.0):
    ends = [low, *EDGES[(low < EDGES) & (high > EDGES)], high]
    return sum(quad(function, *pair, epsabs=1e-14)[0] for pair in pairwise(ends))


@pytest.mark.parametrize("share", [1.0, 0.7, 1e-12])
def test_densities_follow_the_formula_with_any_cells_missing(share):
    rng = np.random.default_rng(0)
    for _ in range(40):
        cells = {
            "a": rng.normal(2, 4),
            "b": rng.choice(list("pqr")),
            "c": rng.normal(0, 3),
            "y": rng.integers(2),
        }
        cells = {name: value for name, value in cells.items() if rng.random() < 0.7}
        row = [[cells.get(name) for name in "abcy"]]
        assert circuit(share).log_likelihood(row)[0] == pytest.approx(
            np.log(density(share, **cells)), abs=1e-11
        )


def test_the_density_integrates_to_its_marginal():
    model = circuit()
    total = integral(lambda a: np.exp(model.log_likelihood([[a, "q", None, 1]])[0]))
    assert total == pytest.approx(density(b="q", y=1))


def test_an_edge_belongs_to_the_bin_below():
    rows = np.column_stack([np.concatenate([EDGES, np.nextafter(EDGES, 9)]), np.zeros((10, 2))])
    assert BINS.locate(rows)[0][:, 0].tolist() == [0, 1, 2, 3, 4, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("asked", "function", "ends"),
    [
        (cp.Moment(2), lambda a: a**2, ()),
        (cp.Between(-2, 1.2), lambda a: 1, (-2, 1.2)),
        (cp.Between(7, None), lambda a: 1, (7,)),
        (np.cos, np.cos, ()),
    ],
)
def test_expectations_match_quadrature(asked, function, ends):
    expected = integral(lambda a: function(a) * density(a=a, b="r"), *ends) / density(b="r")
    assert circuit().expectation({"a": asked}, given={"b": "r"}) == pytest.approx(expected, rel=1e-7)


def test_noisy_readings_match_quadrature():
    readings = [-4.0, 1.0, 7.0]
    logs = circuit().log_likelihood(
        [[a, "p", None, None] for a in readings], soft={"a": cp.GaussianError(0.8)}
    )
    expected = [integral(lambda a, z=z: norm.pdf(z, a, 0.8) * density(a=a, b="p")) for z in readings]
    np.testing.assert_allclose(np.exp(logs), expected, rtol=1e-6)


@pytest.mark.parametrize("term", [{}, {"low": -1.5, "high": 5.5}, {"centre": 5.0, "spread": 2.0}])
def test_samples_follow_the_conditional_distribution(term):
    count, term = 20_000, Term(**term)
    rows = np.tile([np.nan, np.nan, 0.3], (count, 1))
    drawn = leaf().sample(np.zeros(count, dtype=np.int64), rows, {0: term}, np.random.default_rng(0))

    def mean(function, **cells):
        ends = max(term.low, -60), min(term.high, 60)
        return integral(lambda a: function(a) * term(np.array(a)) * density(a=a, y=0, **cells), *ends)

    total = mean(np.ones_like)
    assert (drawn[:, 2] == 0.3).all()
    assert drawn[:, 0].mean() == pytest.approx(mean(np.positive) / total, abs=0.04)
    assert (drawn[:, 0] * (drawn[:, 1] == 2)).mean() == pytest.approx(
        mean(np.positive, b="r") / total, abs=0.04
    )


def test_saving_changes_nothing(tmp_path):
    rows = [[0.2, "p", 1, 0], [None, "r", 9, None]]
    circuit().save(tmp_path / "model")
    assert (cp.load(tmp_path / "model").log_likelihood(rows) == circuit().log_likelihood(rows)).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"centres": CENTRES + 2},
        {"centres": CENTRES[:-1]},
        {"weights": WEIGHTS * 2},
        {"sizes": [5, 0]},
        {"rate": np.nan},
        {"positions": np.concatenate(POSITIONS)[::-1]},
        {"positions": np.concatenate(POSITIONS) * 3000},
    ],
)
def test_malformed_kernels_are_refused(changes):
    with pytest.raises(cp.CircuitError, match="KernelDensity"):
        circuit(**changes)


@pytest.mark.parametrize("rate", [RATE, 30.0])
def test_copies_of_the_kernels_across_many_pieces_change_nothing(rate):
    copies, rng = np.array([700, 1, 300, 90, 600]), np.random.default_rng(0)
    many = {"centres": CENTRES.repeat(copies, axis=0), "weights": (WEIGHTS / copies).repeat(copies)}
    rows = np.column_stack([rng.normal(2, 3, 70), rng.integers(3, size=70), rng.normal(size=70)])
    rows[rng.random(rows.shape) < 0.3] = np.nan
    for terms in ({}, {2: Term(power=2)}):
        rows[:, 2] = np.nan if terms else rows[:, 2]
        ends = (
            own.expectation(rows, terms, 0)
            for own in (leaf(rate=rate), leaf(rate=rate, sizes=[1001, 690], **many))
        )
        np.testing.assert_allclose(*(np.log(end.lower) + end.log_scale for end in ends), atol=1e-11)
