"""The multivariate Gaussian against scipy, quadrature, and means tried all over its ball."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import credalpc as cp
from credalpc.model.factors import Term

NAMES = ["a", "b", "c"]
MEAN = np.array([0.5, -1.0, 2.0])
COVARIANCE = np.array([[1.0, 0.6, -0.3], [0.6, 2.0, 0.5], [-0.3, 0.5, 0.8]])
NOISE = {"a": cp.GaussianError(0.7), "c": cp.GaussianError(0.2)}


def single(mean=MEAN):
    return cp.Circuit(cp.MultivariateGaussian(NAMES, mean, COVARIANCE))


def mixture(size, shared=False, scale=1.0, offset=0.0):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(1 if shared else 3, size, size + 2))
    means, covariances = rng.normal(size=(3, size)), roots @ roots.swapaxes(1, 2)
    leaf = cp.MultivariateGaussian(
        [f"v{j}" for j in range(size)], means * scale + offset, covariances * np.outer(scale, scale)
    )
    return cp.Circuit(cp.Sum([leaf], [0.2, 0.3, 0.5])), leaf


def rows(size, count=80):
    """A first tile that is complete, then rows with patterns of their own."""
    rng = np.random.default_rng(1)
    X = rng.normal(0, 2, (count, size))
    X[32:][rng.random((count - 32, size)) < 0.4] = np.nan
    X[-1] = np.nan
    return X


@pytest.mark.parametrize(("size", "shared"), [(1, False), (4, True), (9, False)])
def test_missing_cells_are_marginalised(size, shared, tmp_path):
    (pc, leaf), X = mixture(size, shared), rows(size)
    expected = np.zeros((len(X), 3))
    for (i, k), _ in np.ndenumerate(expected):
        if (seen := ~np.isnan(X[i])).any():
            covariance = leaf.covariance[k % len(leaf.covariance)][np.ix_(seen, seen)]
            expected[i, k] = multivariate_normal(leaf.mean[k, seen], covariance).logpdf(X[i, seen])
    pc.save(tmp_path / "model")
    for copy in (pc, cp.load(tmp_path / "model")):
        assert_allclose(copy.log_likelihood(X), logsumexp(expected, 1, [0.2, 0.3, 0.5]), atol=1e-10)
    assert_allclose(leaf.expectation(X, {}, np.zeros((len(X), 3))).log_scale, expected, atol=1e-10)


@pytest.mark.parametrize("shared", [False, True])
def test_compiled_conditionals_agree_with_the_general_ones(shared):
    leaf, X = mixture(4, shared)[1], rows(4)
    terms = {0: Term(centre=X[:, :1].copy(), spread=0.3), 1: Term(power=2, low=-0.5, centre=X[:, 1:2].copy())}
    X[:, :2] = np.nan
    compiled = leaf.expectation(X, terms, np.zeros((len(X), 3)))
    (given,) = leaf._given(np.arange(3)[np.newaxis], X, terms)
    assert_allclose((compiled.lower, compiled.log_scale), given.expectation(0.0), rtol=1e-9)


def test_units_and_offsets_do_not_matter():
    scale, offset, X = np.array([1e-100, 1.0, 1e100, 1e3]), np.array([0, 1e6, 0, -1e9]), rows(4)
    plain, moved = mixture(4)[0], mixture(4, False, scale, offset)[0]
    jacobian = np.where(np.isnan(X), 0, np.log(scale)).sum(axis=1)
    assert_allclose(moved.log_likelihood(X * scale + offset) + jacobian, plain.log_likelihood(X), atol=1e-7)
    expected = plain.expectation({"v2": cp.Moment(1)}, X)
    assert_allclose(moved.expectation({"v2": cp.Moment(1)}, X * scale + offset) / 1e100, expected, atol=1e-7)
    assert np.isfinite(plain.log_likelihood([[1e308, -1e308, np.nan, 0]])).all()


def test_products_of_factors_match_quadrature():
    nodes, weights = np.polynomial.legendre.leggauss(60)
    ranges = [(0.0, 1.5), (-12.0, 10.0), (-5.0, 9.0)]
    a, b, c = grid = np.meshgrid(
        *(low + (nodes + 1) * (high - low) / 2 for low, high in ranges), indexing="ij"
    )
    mass = multivariate_normal(MEAN, COVARIANCE).pdf(np.stack(grid, -1)) * np.einsum("i,j,k", *[weights] * 3)
    given, noisy = {"a": cp.Between(0, 1.5)}, mass * np.exp(-((c - 1) ** 2) / 2)
    factors = {"a": cp.Moment(1), "b": cp.Moment(3), "c": cp.Moment(2)}
    assert single().expectation(factors, given) == pytest.approx(np.average(a * b**3 * c**2, weights=mass))
    found = single().expectation({**factors, "a": np.cos}, {**given, "c": 1}, {"c": cp.GaussianError(1)})
    assert found == pytest.approx(np.average(np.cos(a) * b**3 * c**2, weights=noisy))
    assert single().expectation({"a": cp.Moment(1), "b": cp.Moment(1)}) == pytest.approx(0.6 - 0.5)


def test_gaussian_errors_add_to_the_covariance():
    X = rows(3)[:20]
    expected = multivariate_normal(MEAN, COVARIANCE + np.diag([0.49, 0, 0.04])).logpdf(X)
    assert_allclose(single().log_likelihood(X, NOISE), expected)


@pytest.mark.parametrize(
    ("given", "soft"), [(None, None), ({"a": 2.0}, None), ({"a": 1, "b": cp.Between(0, 1), "c": 1}, NOISE)]
)
def test_samples_have_the_conditional_moments(given, soft):
    pc = single()
    drawn = dict(zip(NAMES, pc.sample(20_000, given, 0, soft).T, strict=True))
    for powers in ({"a": 1}, {"b": 1}, {"c": 2}, {"a": 1, "b": 1}, {"b": 1, "c": 1}):
        values = np.prod([drawn[name] ** k for name, k in powers.items()], axis=0)
        expected = pc.expectation({name: cp.Moment(k) for name, k in powers.items()}, given, soft)
        assert abs(values.mean() - expected) <= 4 * values.std() / np.sqrt(len(values)) + 1e-12


def test_the_mode_is_the_conditional_mean():
    found = single().most_probable({"a": 2.0})
    assert_allclose(list(found.values.values()), MEAN + COVARIANCE[0] * 1.5)
    leaf = cp.MultivariateGaussian(NAMES, MEAN, COVARIANCE)
    assert leaf.mode(np.zeros(1, int), np.array([[2.0, np.nan, np.nan]]))[1] == pytest.approx(
        found.log_probability
    )


def ball(radius):
    """Many means at and within the radius, as the units of one leaf."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6000, 3))
    points *= (
        radius * np.minimum(rng.uniform(0, 4, (6000, 1)), 1) / np.linalg.norm(points, axis=1, keepdims=True)
    )
    return cp.MultivariateGaussian(NAMES, MEAN + points @ np.linalg.cholesky(COVARIANCE).T, COVARIANCE)


@pytest.mark.parametrize(
    ("row", "terms"),
    [
        ([1.0, 0.0, np.nan], {}),
        ([0.5, np.nan, np.nan], {}),
        ([np.nan, 0.0, np.nan], {0: Term(centre=np.ones((1, 1)), spread=0.7)}),
        ([np.nan, np.nan, np.nan], {1: Term(low=-1.2, high=0.5)}),
        ([1.0, np.nan, 1.0], {1: Term(power=1)}),
        ([0.5, np.nan, np.nan], {1: Term(low=0.0)}),
    ],
)
def test_bounds_enclose_the_ball_and_are_attained(row, terms):
    leaf, row, epsilon = (
        cp.MultivariateGaussian(NAMES, MEAN, COVARIANCE),
        np.array([row]),
        np.full((1, 1), 0.6),
    )

    def value(member):
        found = member.expectation(row, terms, np.zeros((1, member.width)))
        return found.lower * np.exp(found.log_scale)

    bounds, tried = leaf.expectation(row, terms, epsilon), value(ball(0.6))
    lower, upper = bounds.lower * np.exp(bounds.log_scale), bounds.upper * np.exp(bounds.upper_log_scale)
    assert lower <= tried.min() + 1e-12 and tried.max() <= upper + 1e-12
    for end, bound in ((1, lower), (-1, upper)):
        member = leaf.attaining(row, terms, epsilon, np.array([end]))
        move = member.mean[0] - MEAN
        assert move @ np.linalg.solve(COVARIANCE, move) <= 0.36 + 1e-9
        assert_allclose(value(member), bound, rtol=1e-9)


def test_compiled_bounds_agree_with_the_general_ones():
    X, leaf = rows(3), cp.MultivariateGaussian(NAMES, MEAN, COVARIANCE)
    compiled = single().credal(cp.Contamination(0.4), leaves=True).log_likelihood(X)
    general = leaf.expectation(X, {}, np.full((len(X), 1), 0.4))
    assert_allclose(compiled.lower, general.log_scale[:, 0], atol=1e-9)
    assert_allclose(compiled.upper, general.upper_log_scale[:, 0], atol=1e-9)


def test_a_counterexample_moves_the_means():
    leaf = cp.MultivariateGaussian(NAMES, [MEAN, MEAN + 1], COVARIANCE)
    pc, row = cp.Circuit(cp.Sum([cp.Product([leaf, cp.Indicator("y", [0, 1])])])), {"a": 0.0, "c": 2.0}
    found = pc.counterexample(row, "y", leaves=True)
    assert found.epsilon < pc.robustness(row, "y")[0]
    assert_allclose(found.circuit.predict_proba(row, "y"), 0.5, atol=1e-3)


@pytest.mark.parametrize("rho", [-0.9999, -0.5, 0, 0.7, 0.9999])
def test_intervals_on_two_variables(rho):
    pc = cp.Circuit(cp.MultivariateGaussian(["a", "b"], [1, -2], [[4, 6 * rho], [6 * rho, 9]]))
    quadrant = pc.probability({"a": cp.Between(1, None), "b": cp.Between(-2, None)})
    assert_allclose(quadrant, 0.25 + np.arcsin(rho) / (2 * np.pi), rtol=1e-9)
    rows, widths = (
        [[0.5, -2 - 0.75 * rho], [41, -2 + 60 * rho], [np.nan, 0]],
        dict.fromkeys("ab", cp.Window(1e-5)),
    )
    assert_allclose(
        pc.log_likelihood(rows, widths), pc.log_likelihood(rows) + np.log([1e-10, 1e-10, 1e-5]), atol=1e-6
    )
    assert pc.probability({"a": 1.0, "b": cp.Between(0, 1)}) == 0


def test_what_is_intractable_is_refused_by_name():
    with pytest.raises(cp.IntractableError, match=r"MultivariateGaussian.*not on 'a', 'b', 'c'"):
        single().probability(dict.fromkeys("abc", cp.Between(0, 1)))
    with pytest.raises(cp.IntractableError, match=r"MultivariateGaussian.*not on 'a', 'b'"):
        single().sample(1, dict.fromkeys("ab", cp.Between(0, 1)))
    with pytest.raises(cp.IntractableError, match=r"leaves=True, MultivariateGaussian"):
        single().credal(cp.Contamination(0.1), leaves=True).expectation(
            {"a": cp.Moment(1), "b": cp.Moment(1)}
        )


@pytest.mark.parametrize(
    ("mean", "covariance", "message"),
    [
        ([0, 0], [[1, 1], [1, 1]], "positive definite"),
        ([0, 0], [[1, 0.5], [0, 1]], "symmetric"),
        ([0, 0], [[1, 0], [0, -1]], "positive variances"),
        ([0, np.nan], np.eye(2), "finite"),
        ([0, 0, 0], np.eye(2), "2 means"),
    ],
)
def test_bad_parameters_are_refused(mean, covariance, message):
    with pytest.raises(cp.CircuitError, match=message):
        cp.Circuit(cp.MultivariateGaussian(["a", "b"], mean, covariance))


def nearly_collinear(gap):
    covariance = [[1, 0.3, 0.3], [0.3, 1, 1 - gap], [0.3, 1 - gap, 1]]
    return cp.Circuit(cp.MultivariateGaussian(NAMES, np.zeros(3), covariance))


@pytest.mark.parametrize("gap", [1e-9, 1e-13])
def test_nearly_collinear_variables_are_conditioned_accurately(gap):
    pc = nearly_collinear(gap)
    assert pc.most_probable({"a": 1.0}).values == pytest.approx({"a": 1, "b": 0.3, "c": 0.3}, rel=1e-12)
    found = pc.probability({"b": cp.Between(0, 1), "c": cp.Between(0.2, 2)}, {"a": 1.0})
    assert found == pytest.approx(np.diff(norm.cdf([0.2, 1], 0.3, np.sqrt(0.91)))[0], rel=1e-8)


def test_a_complete_row_is_not_rounded_as_its_neighbours_are():
    pc = nearly_collinear(1e-13)
    X = pc.sample(20, random_state=0)
    X[-1, 0] = np.nan
    assert (pc.log_likelihood(X)[:-1] == pc.log_likelihood(X[:-1])).all()


def test_each_row_is_completed_under_its_own_pattern():
    leaf, X = mixture(6)[1], rows(6)
    mean, covariance = leaf.mean[0], leaf.covariance[0]
    for row, found in zip(X, leaf.mode(np.zeros(len(X), dtype=np.int64), X)[0], strict=True):
        seen = ~np.isnan(row)
        pull = np.linalg.solve(covariance[np.ix_(seen, seen)], (row - mean)[seen])
        assert_allclose(found, mean + covariance[:, seen] @ pull, atol=1e-10)
