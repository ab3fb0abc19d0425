"""The forest block gives the answers of the plain nodes that it stands for."""

import itertools
import math
import pickle

import numpy as np
import pytest
from forests import SIZES, both, random_bins, random_rows, random_trees
from numpy.testing import assert_allclose, assert_array_equal

import credalpc as cp
from credalpc.data.rows import Rows
from credalpc.data.variables import Variable
from credalpc.model.checks import restored
from credalpc.model.factors import Term
from credalpc.model.leaves import binned
from credalpc.model.leaves.forest import steps, targets
from credalpc.model.leaves.forest.trees import Splits, Trees
from credalpc.model.leaves.histogram import bin_integrals
from credalpc.queries.classes import ClassQueries
from credalpc.queries.likelihood import log_likelihood
from credalpc.queries.query import soft_query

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


class Squeezed(cp.LocalSet):
    """A user's set that does not hold the weights: they are first pulled towards equal ones."""

    def minimize(self, values, weights):
        return 0.6 * weights + 0.2 / values.shape[1] + 0.2 * np.eye(values.shape[1])[values.argmin(axis=1)]


QUESTIONS = [
    ({"x": cp.Moment(1)}, None, None),
    ({"y": [1, -2, 0.5]}, None, None),
    ({"x": cp.Moment(1), "z": cp.Moment(1), "y": [1, -2, 0.5], "colour": [0, 1, -1, 2]}, None, None),
    ({"y": [1, -2, 0.5]}, {"x": cp.Between(-0.2, 0.9), "colour": cp.Soft([1, 0, 2, 1]), "flag": 1}, None),
    ({"colour": [0, 1, -1, 2]}, {"y": 1, "z": 0.3}, None),
    ({"z": cp.Moment(2)}, {"y": cp.OneOf([0, 2]), "x": 4.0}, None),
    ({"z": cp.Between(0, None)}, {"z": cp.Between(-1, 1), "x": 0.1}, {"x": cp.GaussianError(0.4)}),
    ({"y": 0}, {"x": 0.1, "z": 3000.0}, {"x": cp.Window(1), "z": cp.Window(1)}),
    ({"y": 2, "flag": 1}, {"z": -0.4}, None),
]


@pytest.mark.parametrize(("factors", "given", "soft"), QUESTIONS)
@pytest.mark.parametrize("local_set", [SETS[0], SETS[2], cp.TotalVariation(0.1), Squeezed()])
def test_expectations_and_their_witnesses(factors, given, soft, local_set):
    block, plain = both(random_trees(5, trees=2, depth=2))
    ask = {"given": given, "soft": soft}
    assert block.expectation(factors, **ask) == pytest.approx(plain.expectation(factors, **ask), rel=1e-9)
    credal = block.credal(local_set)
    ours, theirs = credal.expectation(factors, **ask), plain.credal(local_set).expectation(factors, **ask)
    assert ours.exact
    if theirs.exact:
        same(ours, theirs)
    assert theirs.lower - 1e-9 <= ours.lower <= theirs.inner_lower + 1e-9
    assert theirs.inner_upper - 1e-9 <= ours.upper <= theirs.upper + 1e-9
    for end in ("lower", "upper"):
        attained = credal.witness(factors, end=end, **ask).expectation(factors, **ask)
        assert attained == pytest.approx(getattr(ours, end), rel=1e-9, abs=1e-11)


def test_a_function_of_features_and_class_is_exact_where_plain_nodes_must_branch():
    block, plain = (pc.credal(SETS[0]) for pc in both(random_trees(1, trees=1, depth=2)))
    factors, given = QUESTIONS[-1][:2]
    expected = plain.expectation(factors, given, exact=True)
    assert expected.exact
    same(block.expectation(factors, given), expected)


@pytest.mark.parametrize("target", ["y", "colour"])
@pytest.mark.parametrize("imprecision", ["dirichlet", cp.TotalVariation(0.5), Squeezed()])
def test_any_target_under_soft_evidence_and_any_set(target, imprecision, monkeypatch):
    monkeypatch.setattr(steps, "_TAPE", 0 if target == "y" else 1000)
    block, plain = both(random_trees(7, trees=2, depth=2))
    X, soft = random_rows(4, 20), {"x": cp.Window(0.8), "flag": cp.Soft([[0.9, 0.1], [0.3, 0.7]])}
    assert block.is_exact_for(target)
    assert_allclose(block.predict_proba(X, target, soft), plain.predict_proba(X, target, soft), rtol=1e-10)
    levels, exact = block.robustness(X, target, imprecision, leaves=True, soft=soft, return_exact=True)
    assert exact.all()
    assert_allclose(levels, plain.robustness(X, target, imprecision, soft=soft), rtol=3e-4)


@pytest.mark.parametrize(
    ("classes", "local_set"),
    [
        (0, cp.Intervals([0.2, 0.3], [0.6, 0.9])),
        (2, cp.Vertices([[0.1, 0.9], [0.5, 0.5], [1, 0]])),
        (2, cp.Constraints([[1, -1]], [0.2])),
        (2, cp.TotalVariation(0.3)),
        (4, cp.TotalVariation(0.3)),
    ],
)
def test_each_built_in_set_on_a_table(classes, local_set):
    circuits, X = both(random_trees(18, classes, trees=2, depth=4)), random_rows(5, classes=classes)
    block, plain = (pc.credal(local_set) for pc in circuits)
    same(block.log_likelihood(X), plain.log_likelihood(X))
    same(*(pc.probability({"colour": 1}, X) for pc in (block, plain)))
    if classes:
        same(block.predict_bounds(X, "y"), plain.predict_bounds(X, "y"))
        assert_allclose(*(pc.robustness(X, "y", local_set) for pc in circuits), rtol=3e-4)


@pytest.mark.parametrize("local_set", [SETS[0], SETS[2], cp.TotalVariation(0.1)])
def test_the_table_of_a_fixed_level_changes_no_bit(local_set, monkeypatch):
    X, trees = random_rows(6, 70), random_trees(19, depth=6)
    pc = both(trees)[0]
    pc.credal(cp.Contamination(0.5)).log_likelihood(X)
    expected = pc.credal(local_set).log_likelihood(X)
    monkeypatch.setattr(steps, "_FIXABLE", 0)
    monkeypatch.setattr(steps, "_TOGETHER", 1)
    found = both(trees)[0].credal(local_set).log_likelihood(X)
    assert_array_equal([found.lower, found.upper], [expected.lower, expected.upper])


@pytest.mark.parametrize("reading", [cp.GaussianError(0.08), cp.GaussianError(30), cp.Window(0.5)])
def test_a_table_of_soft_readings_keeps_both_tails(reading):
    X, soft = random_rows(7, 70), {"x": reading, "z": cp.GaussianError(0.3)}
    block, plain = both(random_trees(20, trees=1, depth=5))
    assert_allclose(
        block.predict_proba(X, "y", soft), plain.predict_proba(X, "y", soft), rtol=1e-9, atol=1e-250
    )
    same(*(pc.credal(SETS[0]).log_likelihood(X, soft=soft) for pc in (block, plain)))


def test_a_factor_whose_mean_is_zero_still_has_bounds():
    block, plain = both(random_trees(21, depth=5))
    masses = block.root().children[0].arrays.partition.bins.masses[SIZES[0] :]
    factor = {"colour": [masses[1], -masses[0], 0, 0]}
    same(*(pc.credal(SETS[0]).expectation(factor) for pc in (block, plain)))


def test_the_precise_member_lies_in_sets_that_do_not_hold_the_weights():
    block, plain = (pc.credal(Squeezed()).precise() for pc in both(random_trees(2)))
    assert_allclose(block.log_likelihood(random_rows(0)), plain.log_likelihood(random_rows(0)), atol=1e-12)


def test_a_set_of_the_wrong_size_is_refused_by_name():
    with pytest.raises(cp.CircuitError, match=r"Trees.*stated for 2 weights, but there are 3"):
        both(random_trees(2, trees=2))[0].credal(cp.Intervals([0.2, 0.2], [0.8, 0.8]))


def test_a_counterexample_overturns_the_prediction():
    block = both(random_trees(4))[0]
    for row in random_rows(5, 9)[:, np.newaxis]:
        found = block.counterexample(row, "y")
        assert found.epsilon == pytest.approx(block.robustness(row, "y")[0], rel=1e-3)
        shares = found.circuit.predict_proba(row, "y")[0]
        assert shares[found.prediction] - 1e-9 <= shares[found.rival] < shares[found.prediction] + 1e-2


def test_a_forest_shared_under_a_signed_factor_branches_to_the_truth():
    def around(units, weights):
        forest = cp.Sum(units, weights)
        return cp.Sum([cp.Product([forest, cp.Indicator("s", side)]) for side in (0, 1)], [0.4, 0.6])

    block, plain = (pc.credal(SETS[0]) for pc in both(random_trees(6, trees=2, depth=1), around))
    for factors, given in [
        ({"s": [1, -1], "y": 1}, None),
        ({"s": [1, -1], "flag": 1}, {"x": 0.2}),
        ({"s": [1, -1], "y": 1}, {"x": 0.2}),
    ]:
        ours, theirs = (
            block.expectation(factors, given, exact=True),
            plain.expectation(factors, given, exact=True),
        )
        assert ours.lower <= theirs.inner_lower + 1e-9 and ours.upper >= theirs.inner_upper - 1e-9
        assert theirs.lower - 1e-9 <= ours.inner_lower and ours.inner_upper <= theirs.upper + 1e-9
        assert ours.exact or given
        assert block.precise().expectation(factors, given) == pytest.approx(
            plain.precise().expectation(factors, given)
        )


@pytest.mark.parametrize(
    ("given", "soft"),
    [
        (None, None),
        ({"y": 1, "z": 0.3}, None),
        ({"x": 0.5, "z": cp.Between(1, 2)}, {"x": cp.GaussianError(1)}),
    ],
)
def test_samples_follow_the_distribution(given, soft):
    block, count = both(random_trees(8))[0], 6000
    x, colour, z, flag, y = block.sample(count, given, 0, soft).T
    events = [
        ({"x": cp.Between(None, -1.8)}, x <= -1.8),
        ({"x": cp.Between(0.2, None), "y": 1}, (x >= 0.2) & (y == 1)),
        ({"colour": 2, "flag": 0}, (colour == 2) & (flag == 0)),
        ({"colour": 0, "z": cp.Between(0.1, 1.7)}, (colour == 0) & (z >= 0.1) & (z <= 1.7)),
    ]
    for event, hits in events:
        expected = block.probability(event, given, soft)
        assert abs(hits.mean() - expected) <= 4 * np.sqrt(expected * (1 - expected) / count) + 1e-12


@pytest.mark.parametrize("classes", [0, 3])
def test_one_tree_gives_the_exact_mode(classes):
    block, X = both(random_trees(9, classes, trees=1, depth=4))[0], random_rows(6, 12, classes, missing=0.6)
    numbers = [np.nextafter(np.linspace(-1.5, 1.5, size), side) for size in (5, 4) for side in (-9, 9)]
    axes = [np.hstack(numbers[:2]), range(4), np.hstack(numbers[2:]), range(2), range(3)][: X.shape[1]]
    grid = np.array(np.meshgrid(*axes)).reshape(X.shape[1], -1).T
    best = [block.log_likelihood(np.where(np.isnan(row), grid, row)).max() for row in X]
    found = block.most_probable(X)
    assert found.exact.all()
    assert_allclose(found.log_probability, best, rtol=1e-10)


def test_the_mode_of_several_trees_is_that_of_their_expansion():
    block, plain = both(random_trees(10))
    X = random_rows(7, 12, missing=0.6)
    assert_allclose(block.most_probable(X).log_probability, plain.most_probable(X).log_probability)


@pytest.mark.parametrize("classes", [0, 3])
def test_counts_are_those_of_the_expansion(classes):
    block, plain = both(random_trees(11, classes))
    assert block.stats() == {**plain.stats(), "parameters": plain.stats()["parameters"] + sum(SIZES)}


def test_a_far_value_leaves_the_class_probabilities_alone():
    block = both(random_trees(12))[0]
    X = np.array([[far, 1, 0.2, 0, np.nan] for far in (5.0, 1e12, 1e300)])
    for soft in (None, {"z": cp.Window(1)}):
        shares = block.predict_proba(X, "y", soft)
        assert_allclose(shares, shares[[0, 0, 0]], rtol=1e-12)


def test_saving_and_pickling_change_nothing(tmp_path):
    block, X = both(random_trees(13))[0], random_rows(8)
    expected = block.robustness(X, "y", "dirichlet")
    block.save(tmp_path / "forest")
    for copy in (cp.load(tmp_path / "forest"), pickle.loads(pickle.dumps(block)), cp.Circuit(block.root())):
        assert_array_equal(copy.robustness(X, "y", "dirichlet"), expected)


def test_damaged_arrays_are_refused_or_still_a_distribution():
    layout, X = both(random_trees(14, depth=2))[0].layout, Rows.of(random_rows(9, 8))
    damages = {"structure": [-2, -1, 0, 1, 3, 7, 2**31 - 1], "parameters": [np.nan, -1.0, 0.0, np.inf]}
    refused = 0
    for name, values in damages.items():
        for index, value in itertools.product(range(len(layout.arrays()[name])), values):
            arrays = {key: array.copy() for key, array in layout.arrays().items()}
            arrays[name][index] = value
            try:
                damaged = restored(layout.variables, layout.header(), arrays)
            except cp.CircuitError:
                refused += 1
                continue
            logs = log_likelihood(damaged, X)
            assert logs[0] == pytest.approx(0, abs=1e-9) and not np.isnan(logs).any()
    assert refused > 500


@pytest.mark.parametrize(("exponent", "categories"), [(0.0, 32), (0.5, 32), (0.5, 0)])
def test_batches_groups_and_crowns_do_not_change_the_pooled_mean(exponent, categories, monkeypatch):
    """Trees deeper than their crowns, more of them than one group holds, and rows for several batches."""
    monkeypatch.setattr(steps, "_BATCH", 1000)
    monkeypatch.setattr(targets, "_CROWN_CATEGORIES", categories)
    trees = random_trees(15, trees=19, depth=12, exponent=exponent)
    X = np.vstack([random_rows(1, 150, missing=0), random_rows(2, 150, missing=0.5)])
    pooled = cp.Circuit(cp.Sum([trees]))
    # A block with two readers is evaluated tree by tree.
    apart = cp.Circuit(cp.Sum([cp.Sum([trees]), cp.Sum([trees])]))
    assert_allclose(pooled.predict_proba(X, "y"), apart.predict_proba(X, "y"), rtol=1e-11)
    assert_allclose(pooled.log_likelihood(np.asfortranarray(X)), apart.log_likelihood(X), atol=1e-11)
    assert_array_equal(pooled.log_likelihood(X[149:150]), pooled.log_likelihood(X)[149])


def test_repeated_rows_keep_their_own_classes():
    block, plain = (pc.credal(SETS[0]) for pc in both(random_trees(16)))
    X = random_rows(3, 12, missing=0.6).repeat(5, axis=0)
    X[:, -1] = np.arange(len(X)) // 2 % 3
    same(block.log_likelihood(X), plain.log_likelihood(X))
    same(block.predict_bounds(X, "y"), plain.predict_bounds(X, "y"))


def test_an_unknown_category_is_impossible():
    layout, rows = (
        both(random_trees(17))[0].layout,
        Rows.of(np.array([[0.1, -1, 0.2, 0, 1], [0.1, 1, 0.2, 0, -1]])),
    )
    for soft in (None, {"x": cp.Window(1)}):
        assert_array_equal(log_likelihood(layout, rows, 1, soft_query(layout, soft)), -np.inf)


@pytest.mark.parametrize("limits", [{}, {"low": -0.3, "high": 1.1}])
def test_compiled_readings_are_the_integrals_of_a_histogram(limits):
    edges, centres = np.array([[-2, -0.5, 0, 1e-7, 1, 3]]), np.array([[0.2], [np.nan], [-40.0]])
    term = Term(centre=centres, spread=0.3, **limits)
    with np.errstate(divide="ignore"):
        parts = (own(edges[:, :-1], edges[:, 1:], term) for own in (binned._readings, bin_integrals))
        assert_allclose(*(np.log(values) + logs for values, logs in parts), rtol=1e-10)


@pytest.mark.parametrize("power", [1, 8, 32])
def test_the_moments_of_a_tail_are_factorials(power):
    values, log_scale = binned._tail_expectation(0.0, 2.0, Term(power=power))
    assert values * np.exp(log_scale) == pytest.approx(math.factorial(power) * 2.0 ** (power + 1), rel=1e-12)


def test_a_mean_of_zero_within_an_interval_is_divided_out_exactly():
    """The bins are symmetric, and the first split cuts off only some that the interval rules out."""
    splits = Splits([0], [0, -1, 0, -1, -1], [0, 0, 3, 0, 0], [1, 0, 3, 0, 0], [9] * 5)
    for rng in map(np.random.default_rng, range(10)):
        half, ends = rng.dirichlet(np.ones(4)) / 2, np.sort(rng.random(3))
        masses, edges = np.append(half, half[::-1]), np.concatenate([-ends[::-1], [0], ends, [0]])
        bins = binned.Bins((Variable("x"),), np.array([0, 8]), masses, edges, np.ones(1))
        circuits = both(Trees(bins, None, splits, weight=[0.3, 0, 0.8, 0, 0]))
        question = {"x": cp.Moment(1)}, {"x": cp.Between(-ends[1], ends[1])}
        same(*(pc.credal(SETS[0]).expectation(*question) for pc in circuits))


def parity(count):
    """The mean of a product of fair signs, under a tree whose one full path gives its last sign -1."""
    variables = tuple(Variable(f"s{j}", "category", (0, 1)) for j in range(count))
    bins = binned.Bins(
        variables, 2 * np.arange(count + 1), np.full(2 * count, 0.5), np.zeros(2 * count), np.zeros(count)
    )
    nodes = np.arange(2 * count + 1)
    feature = np.where((nodes % 2 == 0) & (nodes < 2 * count), nodes // 2, -1)
    splits = Splits([0], feature, 0 * nodes, nodes + 1, nodes)
    trees = Trees(bins, None, splits, weight=np.where(feature == count - 1, 1.0, 0.0))
    return cp.Circuit(cp.Sum([trees])).expectation({variable.name: [-1, 1] for variable in variables})


def test_many_factors_whose_mean_is_zero_are_right_or_refused():
    assert parity(12) == pytest.approx(-1)
    with pytest.raises(cp.IntractableError, match="mean is 0"):
        parity(20)


def test_a_witness_keeps_a_branch_at_no_weight():
    block = both(random_trees(5, trees=2, depth=3))[0]
    trees = block.root().children[0]
    trees.arrays.count[trees.arrays.partition.starts[:-1]] = 0
    credal, factors = both(trees)[0].credal(SETS[2]), {"y": [1, -2, 0.5]}
    for row in random_rows(1, 6, missing=0)[1:, :4]:
        given = dict(zip(block.variables, row, strict=False))
        for end in ("lower", "upper"):
            attained = credal.witness(factors, given, end).expectation(factors, given)
            assert attained == pytest.approx(getattr(credal.expectation(factors, given), end), abs=1e-9)


def test_a_failing_function_stops_the_pass_before_the_evidence_is_read():
    def failing(values):
        raise KeyError("mine")

    credal = both(random_trees(1))[0].credal(SETS[0])
    credal.expectation({"x": np.sin})
    (plan,) = credal._table.plans.values()
    (machine,) = plan.program.idle
    # As if the last evidence had been freed: reading it would crash.
    machine.slots[plan.program.callbacks[0][0]] = 8.0
    with pytest.raises(KeyError, match="mine"):
        credal.expectation({"x": failing})


@pytest.mark.parametrize(("noise", "exact"), [(0.1, True), (0.01, False)])
def test_a_member_far_from_a_noisy_reading_is_not_overlooked(noise, exact):
    """The branch with the reading can get no weight, and the other has none of the first class."""
    splits, target = (
        Splits([0], [0, -1, -1], [2, 0, 0], [1, 0, 1], [9] * 3),
        Variable("y", "category", (0, 1)),
    )
    trees = Trees(random_bins(np.random.default_rng(0)), target, splits, np.eye(2), weight=0.2)
    credal, soft = both(trees)[0].credal(cp.TotalVariation(0.25)), {"x": cp.GaussianError(noise)}
    found = credal.probability({"y": 0}, {"x": -1.0}, True, soft)
    assert (found.lower, found.upper, found.exact) == (0, 1, exact)
    assert found.inner_lower == pytest.approx(0 if exact else 0.75)
    table = credal.predict_bounds([[-1, 0, 0, 0], [np.nan, 0, 0, 0]], "y", soft=soft)
    assert_allclose([table.lower[0], table.upper[0]], [[0, 0], [1, 1]], atol=1e-12)
    assert table.exact[1].all()
    mean = both(trees)[0].credal(SETS[1]).expectation({"x": cp.Moment(1)}, {"x": -1.0}, soft=soft)
    assert mean.upper > 0 and mean.exact == exact
