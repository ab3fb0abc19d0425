"""The tests of independence and the clustering, against slow references and known answers."""

import numpy as np
import pytest
from scipy import stats

from credalpc.data.variables import Variable
from credalpc.learn import independence
from credalpc.learn.clustering import bisect
from credalpc.train.marginals import Marginals


def groups(split, cells, sizes, threshold):
    arguments = (cells, np.arange(len(cells)), np.arange(cells.shape[1]), np.array(sizes))
    if split == "rdc":
        found = independence.rdc_groups(*arguments, threshold, np.random.default_rng(0))
    else:
        found = independence.g_test_groups(*arguments, threshold)
    return sorted(group.tolist() for group in found)


@pytest.mark.parametrize(("split", "threshold"), [("rdc", [0.3]), ("gtest", 1e-5)])
@pytest.mark.parametrize("missing", [0.0, 0.3])
def test_groups_follow_nonlinear_and_mixed_dependence(split, threshold, missing):
    rng = np.random.default_rng(0)
    a, b, c, noise = rng.normal(size=(4, 3000))
    many = rng.integers(40, size=3000)
    cells = np.column_stack([a, b, a**2 + 0.1 * noise, np.digitize(b, [-1, 1]), c, many, 39 - many])
    cells[rng.random(cells.shape) < missing] = np.nan
    assert groups(split, cells, [0, 0, 0, 3, 0, 40, 40], threshold) == [[0, 2], [1, 3], [4], [5, 6]]


@pytest.mark.parametrize("seed", range(10))
def test_g_test_turns_at_scipys_p_value(seed):
    rng = np.random.default_rng(seed)
    cells = rng.integers([3, 5], size=(200, 2)).astype(float)
    cells[rng.random(cells.shape) < 0.1] = np.nan
    table = stats.contingency.crosstab(*cells[~np.isnan(cells).any(axis=1)].T).count
    p = stats.chi2_contingency(table, lambda_="log-likelihood").pvalue
    # The first column has a category that never occurs, which must not add degrees of freedom.
    assert groups("gtest", cells, [4, 5], p * 1.0001) == [[0, 1]]
    assert groups("gtest", cells, [4, 5], p * 0.9999) == [[0], [1]]


@pytest.mark.parametrize("seed", range(10))
def test_rdc_of_categories_is_their_maximal_correlation(seed):
    cells = np.random.default_rng(seed).integers([3, 5], size=(150, 2)).astype(float)
    table = stats.contingency.crosstab(*cells.T).count
    correlation = np.linalg.svd(table / np.sqrt(np.outer(table.sum(1), table.sum(0))), compute_uv=False)[1]
    assert groups("rdc", cells, [3, 5], [correlation - 1e-6]) == [[0, 1]]
    assert groups("rdc", cells, [3, 5], [correlation + 1e-6]) == [[0], [1]]


def test_a_second_threshold_groups_only_what_the_first_left_alone():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, 2000))
    cells = np.column_stack([a, a + 0.1 * b, c + 0.4 * a, d + 0.4 * c])
    assert groups("rdc", cells, [0] * 4, [0.6, 0.2]) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(("split", "threshold"), [("rdc", [0.3]), ("gtest", 0.5)])
def test_columns_never_seen_together_are_independent(split, threshold):
    cells = np.random.default_rng(0).normal(size=(100, 2))
    cells[:50, 0] = cells[50:, 1] = np.nan
    assert groups(split, cells, [0, 0], threshold) == [[0], [1]]


def clusters(values, sizes):
    variables = tuple(
        Variable(str(j), "category", tuple(range(size))) if size else Variable(str(j))
        for j, size in enumerate(sizes)
    )
    whole = Marginals.of(values, variables)
    rows, columns = np.arange(len(values)), np.arange(len(sizes))
    return bisect(whole.standardise(values), rows, columns, whole, np.random.default_rng(0))


@pytest.mark.parametrize("rows", [500, 9000])
def test_clusters_are_found_through_mixed_and_missing_cells(rows):
    rng = np.random.default_rng(1)
    truth = rng.random(rows) < 0.3
    numbers = rng.normal(size=(rows, 3)) + 4 * truth[:, None]
    values = np.column_stack([numbers, rng.integers(2, size=(rows, 3)) + 2 * truth[:, None]])
    values[rng.random(values.shape) < 0.3] = np.nan
    agreement = np.mean((clusters(values, [0, 0, 0, 4, 4, 4]).log_odds > 0) == truth)
    assert max(agreement, 1 - agreement) > 0.99


def test_gain_is_the_rise_in_log_likelihood():
    rng = np.random.default_rng(2)
    side = np.arange(3000) % 2
    number = rng.normal(size=3000) + 10 * side
    # Knowing the cluster costs one bit, and saves the bit of the category and most of the number's spread.
    expected = 3000 * np.log(number.std())
    assert clusters(np.column_stack([number, side]), [0, 2]).gain == pytest.approx(expected, rel=0.02)
    assert clusters(rng.normal(size=(3000, 3)), [0, 0, 0]).gain < 10
