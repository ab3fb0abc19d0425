"""The forest block gives the answers of the plain nodes that it stands for."""

import numpy as np
import pytest
from forests import both, random_rows, random_trees
from numpy.testing import assert_allclose, assert_array_equal

import credalpc as cp
from credalpc.data.rows import Rows
from credalpc.model.leaves.forest import steps
from credalpc.queries.classes import ClassQueries

SETS = [cp.Contamination(0.15), cp.Contamination(1), cp.ImpreciseDirichlet(2)]


def same(ours, plain, rtol=1e-9):
    assert_allclose(ours.lower, plain.lower, rtol=rtol, atol=1e-11)
    assert_allclose(ours.upper, plain.upper, rtol=rtol, atol=1e-11)


@pytest.mark.parametrize(("classes", "exponent"), [(0, 1.0), (2, 0.0), (3, 0.5)])
def test_likelihoods_and_their_bounds(classes, exponent):
    block, plain = both(random_trees(classes, classes, exponent=exponent))
    X = random_rows(1, classes=classes)
    assert_allclose(block.log_likelihood(X), plain.log_likelihood(X), rtol=1e-11, atol=1e-12)
    assert block.log_likelihood(X)[0] == pytest.approx(0, abs=1e-12)
    for local_set in SETS:
        same(*(pc.credal(local_set).log_likelihood(X) for pc in (block, plain)))


@pytest.mark.parametrize("imprecision", ["contamination", "dirichlet"])
@pytest.mark.parametrize(("classes", "costed"), [(2, False), (4, False), (3, True)])
def test_class_queries(imprecision, classes, costed):
    costs = np.random.default_rng(0).uniform(1, 5, (3, 3)) * (1 - np.eye(3)) if costed else None
    ours, plain = (
        ClassQueries(pc.layout, 4, imprecision, costs=costs) for pc in both(random_trees(classes, classes))
    )
    rows = Rows.of(random_rows(2, classes=classes))
    assert_allclose(ours.log_joint(rows), plain.log_joint(rows), rtol=1e-11)
    assert_allclose(ours.posterior(rows), plain.posterior(rows), rtol=1e-11)
    levels, exact = ours.robustness(rows)
    assert exact.all()
    assert_allclose(levels, plain.robustness(rows)[0], rtol=3e-4)
    assert_allclose(ours.entry_levels(rows), plain.entry_levels(rows), rtol=3e-4)
    for epsilon in (0.0, 0.05, 0.4, 1.0):
        members, exact = ours.sets(rows, epsilon)
        assert exact.all()
        assert_array_equal(members, plain.sets(rows, epsilon)[0])
        assert ours.bounds(rows, epsilon).exact.all()
        same(ours.bounds(rows, epsilon), plain.bounds(rows, epsilon))


def test_forks_that_find_no_room_are_listed_anew(monkeypatch):
    X, trees = random_rows(3, missing=0.7), random_trees(3, depth=4)
    expected = both(trees)[0].credal(SETS[0]).predict_bounds(X, "y")
    for room in (0, 100):
        monkeypatch.setattr(steps, "_TAPE", room)
        same(both(trees)[0].credal(SETS[0]).predict_bounds(X, "y"), expected, rtol=0)
