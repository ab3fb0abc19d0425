"""The manual's leaf, backed by a Python model, against all the extreme members of its circuit."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import credalpc as cp

EPSILON = 0.3
PRIOR = np.array([0.3, 0.7])
TABLES = np.random.default_rng(0).dirichlet(np.ones(6), (2, 3)).reshape(2, 3, 2, 3)
VARIABLES = [cp.Variable("a", "category", (0, 1)), cp.Variable("b", "category", (0, 1, 2))]


@pytest.fixture(scope="module")
def pc():
    page = (Path(__file__).parents[2] / "docs" / "leaves.md").read_text(encoding="utf-8")
    names = {"np": np, "cp": cp}
    exec(re.search(r"```python\n(class Panel:.*?)```", page, flags=re.S)[1], names)
    leaves = [names["PanelLeaf"](VARIABLES, names["Panel"](tables)) for tables in TABLES]
    cases = [cp.Product([cp.Indicator("y", y), leaf]) for y, leaf in enumerate(leaves)]
    return cp.Circuit(cp.Sum(cases, PRIOR), ["y", "a", "b"])


def members(epsilon):
    """The joint table of (y, a, b) under each extreme member."""
    tables = (1 - epsilon) * TABLES.mean(axis=1, keepdims=True) + epsilon * TABLES
    priors = (1 - epsilon) * PRIOR + epsilon * np.eye(2)
    return np.array([prior[:, None, None] * pair for prior, *pair in itertools.product(priors, *tables)])


def test_precise_queries(pc):
    joint = members(0)[0]
    assert_allclose(pc.log_likelihood([[1, 0, np.nan]]), np.log(joint[1, 0].sum()))
    assert_allclose(pc.predict_proba({"a": 1}, "b")[0], joint[:, 1].sum(axis=0) / joint[:, 1].sum())
    soft = {"b": cp.Soft([[0.8, 0.2, 0], [0.1, 0.8, 0.1], [0, 0.2, 0.8]])}
    assert_allclose(
        pc.log_likelihood([[0, 1, 0], [0, 1, 2]], soft),
        np.log([joint[0, 1] @ soft["b"].weights[b] for b in (0, 2)]),
    )
    assert pc.most_probable({"a": 0}).log_probability == pytest.approx(np.log(joint[:, 0].max()))
    drawn = pc.sample(5000, {"b": cp.OneOf([0, 2])}, random_state=0).astype(int)
    shares = np.bincount(np.ravel_multi_index(drawn.T, joint.shape), minlength=12) / 5000
    assert_allclose(shares, (joint * [1, 0, 1]).ravel() / (joint * [1, 0, 1]).sum(), atol=0.025)


def test_bounds_and_their_witnesses(pc):
    credal, joints = pc.credal(cp.Contamination(EPSILON), leaves=True), members(EPSILON)
    signed = {"y": [1, -1], "a": [2, -1], "b": [0, 1, -3]}
    cases = [
        (signed, None, np.einsum("myab,y,a,b->m", joints, *signed.values())),
        ({"y": 1}, {"b": 2}, joints[:, 1, :, 2].sum(axis=1) / joints[..., 2].sum(axis=(1, 2))),
    ]
    for factors, given, values in cases:
        bounds = credal.expectation(factors, given)
        assert bounds.exact
        assert_allclose([bounds.lower, bounds.upper], [values.min(), values.max()])
        assert credal.witness(factors, given).expectation(factors, given) == pytest.approx(values.min())
    assert_allclose(credal.log_likelihood([[0, 1, 2]]).upper, np.log(joints[:, 0, 1, 2].max()))


def test_a_conditional_within_the_leaf_is_enclosed(pc):
    joints = members(EPSILON)[..., 0].sum(axis=1)
    values = joints[:, 1] / joints.sum(axis=1)
    bounds = pc.credal(cp.Contamination(EPSILON), leaves=True).probability({"a": 1}, {"b": 0}, exact=True)
    assert not bounds.exact
    assert (
        bounds.lower
        <= values.min()
        <= bounds.inner_lower
        <= bounds.inner_upper
        <= values.max()
        <= bounds.upper
    )


def test_sets_robustness_and_counterexamples(pc):
    for a, b in itertools.product(range(2), range(3)):
        row = {"a": a, "b": b}
        level = pc.robustness(row, "y", leaves=True)[0]
        for epsilon, size in ((level, 1), (level * 1.001, 2)):
            assert len(set(members(epsilon)[:, :, a, b].argmax(axis=1))) == size
            assert pc.credal(cp.Contamination(epsilon), leaves=True).predict_set(row, "y").sum() == size
        found = pc.counterexample(row, "y", leaves=True)
        assert found.circuit.predict_proba(row, "y")[0, found.rival] >= 0.5


def test_saving_is_refused_by_name(pc, tmp_path):
    with pytest.raises(cp.ModelFileError, match=r"PanelLeaf\('a', 'b'\)"):
        pc.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_python_leaf_answers_each_row_of_a_long_table():
    class Laplace(cp.Leaf):
        def expectation(self, rows, terms, epsilon):
            return cp.LeafBounds(1.0, 1.0, np.nan_to_num(-abs(rows) - np.log(2)))

    x = np.random.default_rng(0).normal(size=2500)
    circuit = cp.Circuit(cp.Product([Laplace(["x"]), cp.Gaussian("y")]))
    rows = np.column_stack([x, np.full(len(x), np.nan)])
    np.testing.assert_allclose(circuit.log_likelihood(rows), -abs(x) - np.log(2), rtol=1e-13)
