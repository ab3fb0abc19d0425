"""Credal expectations against enumeration."""

import itertools
import json
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import reference as ref
from scipy.optimize import linprog

import credalpc as cp
from credalpc.model.nodes import in_order


def random_query(rng):
    names = rng.permutation(["A", "B", "Y"]).tolist()
    asked = rng.integers(1, 4)
    factors = {name: rng.integers(-4, 5, ref.SIZES[name]) / 2 for name in names[:asked]}
    given = {name: int(rng.integers(ref.SIZES[name])) for name in names[asked:] if rng.random() < 0.6}
    return factors, given | ({"G": float(rng.normal())} if rng.random() < 0.5 else {})


def check(credal, factors, given, truths):
    """Everything that is promised of one query's bounds. Returns whether one pass was exact."""
    if not len(truths):
        with pytest.raises(cp.ImpossibleEvidenceError):
            credal.expectation(factors, given)
        return True
    low, high = truths.min(), truths.max()
    quick, closed = credal.expectation(factors, given), credal.expectation(factors, given, exact=True)
    assert quick.lower <= low + 1e-12 and quick.upper >= high - 1e-12
    assert low - 1e-9 <= quick.inner_lower <= high + 1e-9 and low - 1e-9 <= quick.inner_upper <= high + 1e-9
    assert closed.exact
    for bounds in [closed, quick][: 1 + quick.exact]:
        assert tuple(bounds) == pytest.approx((low, high), abs=1e-9)
    for end, truth in (("lower", low), ("upper", high)):
        assert credal.witness(factors, given, end).expectation(factors, given) == pytest.approx(
            truth, abs=1e-9
        )
    return quick.exact


@pytest.mark.parametrize("zeros", [False, True])
def test_contamination_on_random_dags(zeros):
    rng, inexact = np.random.default_rng(1), 0
    for _ in range(120):
        root, epsilon = ref.random_root(rng, zeros=zeros), float(rng.choice([0.05, 0.3, 0.8, 1.0]))
        factors, given = random_query(rng)
        truths = ref.conditional(root, factors, given, ref.contaminated_members(root, epsilon))
        inexact += not check(cp.Circuit(root).credal(cp.Contamination(epsilon)), factors, given, truths)
    assert 5 < inexact < 70


class Caps(cp.LocalSet):
    """No weight grows by more than a factor of 1.5."""

    def minimize(self, values, weights):
        return np.array(
            [
                linprog(
                    row / (abs(row).max() or 1),
                    A_eq=[np.ones(len(row))],
                    b_eq=[1],
                    bounds=np.c_[0 * own, 1.5 * own],
                ).x
                for row, own in zip(values, weights, strict=True)
            ]
        )


class QuickCaps(cp.LocalSet):
    """`Caps`, by filling the smallest values first."""

    def minimize(self, values, weights):
        order = values.argsort(axis=1)
        caps, result = np.take_along_axis(1.5 * weights, order, axis=1), np.empty(values.shape)
        np.put_along_axis(result, order, np.clip(1 - caps.cumsum(axis=1) + caps, 0, caps), axis=1)
        return result


def set_and_vertices(kind, node, rng):
    weights = node.parameters
    size, eye = len(weights), np.eye(len(weights))
    if kind == "intervals":
        lower, upper = (
            np.maximum(weights - rng.uniform(0, 0.4, size), 0),
            np.minimum(weights + rng.uniform(0, 0.4, size), 1),
        )
        return cp.Intervals(lower, upper), ref.polytope_vertices(np.vstack([eye, -eye]), np.r_[upper, -lower])
    if kind == "variation":
        events = np.array(list(itertools.product([0.0, 1.0], repeat=size)))
        return cp.TotalVariation(0.2), ref.polytope_vertices(events, events @ weights + 0.2)
    if kind == "vertices":
        points = rng.dirichlet(np.ones(size), 3)
        return cp.Vertices(points), points
    if kind == "constraints":
        A = rng.normal(size=(2, size))
        return cp.Constraints(A, A @ weights + 0.1), ref.polytope_vertices(A, A @ weights + 0.1)
    if kind == "dirichlet":
        return cp.ImpreciseDirichlet(2), ref.contaminated(weights, 2 / (2 + node.count))
    if kind == "own":
        return QuickCaps(), ref.polytope_vertices(eye, 1.5 * weights)
    epsilon = rng.choice([0, 0.1, 0.6])
    return cp.Contamination(epsilon), ref.contaminated(weights, epsilon)


KINDS = ["intervals", "variation", "vertices", "constraints", "dirichlet", "own", "contamination"]


@pytest.mark.parametrize("kind", [*KINDS, "mixed"])
def test_every_kind_of_set_on_random_dags(kind):
    rng = np.random.default_rng(2)
    for _ in range(12 if kind == "constraints" else 30):
        root, vertices = ref.random_root(rng, most_sums=4), {}
        nodes = ref.sums_of(root) + [n for n in in_order(root) if isinstance(n, cp.Categorical)][:1]
        for node in nodes:
            node.imprecision, vertices[id(node)] = set_and_vertices(
                rng.choice(KINDS) if kind == "mixed" else kind, node, rng
            )
        members, credal = (
            ref.every_member(nodes, lambda node, own=vertices: own[id(node)]),
            cp.CredalCircuit(root),
        )
        factors, given = random_query(rng)
        check(credal, factors, given, ref.conditional(root, factors, given, members))
        row = {"A": 1, "G": 0.3}
        evidence = ref.value(root, ref.observed(row), members)
        assert np.exp([*credal.log_likelihood(row)]).ravel() == pytest.approx(
            [evidence.min(), evidence.max()], abs=1e-12
        )
        assert credal.predict_set(row, "Y", exact=True)[0].tolist() == ref.undominated(root, row, members)


@pytest.mark.parametrize("size", [2, 5, 9, 40])
@pytest.mark.parametrize("kind", ["intervals", "variation", "constraints", "own"])
def test_one_wide_sum_against_linprog(kind, size):
    rng = np.random.default_rng(size)
    weights, values = rng.dirichlet(np.ones(size)), rng.integers(-5, 6, size).astype(float)
    eye, A = np.eye(size), rng.normal(size=(3, size))
    # The variables are the weights and then the mass that each gains.
    local_set, rows, limits = {
        "intervals": (
            cp.Intervals(weights / 2, np.minimum(2 * weights, 1)),
            np.vstack([eye, -eye]),
            np.r_[2 * weights, -weights / 2],
        ),
        "variation": (
            cp.TotalVariation(0.3),
            np.block([[eye, -eye], [np.zeros(size), np.ones(size)]]),
            np.r_[weights, 0.3],
        ),
        "constraints": (cp.Constraints(A, A @ weights + 0.1), A, A @ weights + 0.1),
        "own": (Caps(), eye, 1.5 * weights),
    }[kind]
    rows, total = (
        np.pad(rows, [(0, 0), (0, 2 * size - rows.shape[1])]),
        [np.r_[np.ones(size), np.zeros(size)]],
    )
    truth = [
        sign * linprog(np.r_[sign * values, np.zeros(size)], rows, limits, total, [1]).fun for sign in (1, -1)
    ]
    circuit = cp.Circuit(cp.Sum([cp.Indicator("x", code) for code in range(size)], weights))
    bounds = circuit.credal(local_set).expectation({"x": values})
    assert bounds.exact and tuple(bounds) == pytest.approx(truth, abs=1e-8)
    assert local_set.minimize(values[np.newaxis], weights[np.newaxis]) @ values == pytest.approx(
        truth[0], abs=1e-8
    )


def test_imprecise_leaves():
    rng = np.random.default_rng(3)
    for _ in range(40):
        root, epsilon = ref.random_root(rng, ("A", "Y", "G"), share=0.9, most_sums=2), 0.3
        nodes = [node for node in in_order(root) if not isinstance(node, cp.Product)]
        factors, given = {"Y": rng.normal(size=3)}, {"G": float(rng.normal()), "A": 1}

        def vertices(node, x=given["G"], epsilon=epsilon):
            if not isinstance(node, cp.Gaussian):
                return ref.contaminated(node.parameters, epsilon)
            mean, std = node.parameters
            ends = [mean - epsilon * std, mean + epsilon * std]
            return [[own, std] for own in (*ends, np.clip(x, *ends))]

        if len(nodes) <= 10:
            truths = ref.conditional(root, factors, given, ref.every_member(nodes, vertices))
            check(cp.Circuit(root).credal(cp.Contamination(epsilon), leaves=True), factors, given, truths)


@pytest.mark.parametrize(
    ("factor", "reference"),
    [
        (cp.Moment(1), (1, -math.inf, math.inf)),
        (cp.Moment(2), (2, -math.inf, math.inf)),
        (cp.Moment(3), (3, -math.inf, math.inf)),
        (cp.Between(-0.5, 0.7), (0, -0.5, 0.7)),
        (cp.Between(None, 0.7), (0, -math.inf, 0.7)),
    ],
)
def test_an_imprecise_mean_has_its_extremes_inside_too(factor, reference):
    leaf = cp.Gaussian("G", 0.2, 1.5)
    means = np.c_[np.linspace(-0.55, 0.95, 151), np.full(151, 1.5)]
    truths = ref.value(leaf, {"G": reference}, {id(leaf): means})
    credal = cp.Circuit(leaf).credal(cp.Contamination(0.5), leaves=True)
    bounds = credal.expectation({"G": factor})
    assert bounds.exact and bounds.lower <= truths.min() + 1e-10 and bounds.upper >= truths.max() - 1e-10
    assert tuple(bounds) == pytest.approx((truths.min(), truths.max()), abs=1e-5)
    assert credal.witness({"G": factor}, end="upper").expectation({"G": factor}) == pytest.approx(
        bounds.upper
    )


def test_a_leaf_bounded_twice_is_not_called_exact():
    leaf = cp.Gaussian("G", 0.2, 1.5)
    means = {id(leaf): np.c_[np.linspace(-0.55, 0.95, 31), np.full(31, 1.5)]}
    truths = ref.value(leaf, {"G": (1, 0, 2)}, means) / ref.value(leaf, {"G": (0, 0, 2)}, means)
    credal = cp.Circuit(leaf).credal(cp.Contamination(0.5), leaves=True)
    bounds = credal.expectation({"G": cp.Moment(1)}, {"G": cp.Between(0, 2)}, exact=True)
    assert not bounds.exact
    assert (
        bounds.lower
        <= truths.min()
        <= bounds.inner_lower
        <= bounds.inner_upper
        <= truths.max()
        <= bounds.upper
    )


def test_moments_given_intervals_on_random_dags():
    rng = np.random.default_rng(4)
    for _ in range(15):
        root = ref.random_root(rng)
        members, seen = ref.contaminated_members(root, 0.4), ref.observed({"A": 0})
        truths = ref.value(root, {**seen, "G": (1, -1, 2)}, members) / ref.value(
            root, {**seen, "G": (0, -1, 2)}, members
        )
        check(
            cp.Circuit(root).credal(cp.Contamination(0.4)),
            {"G": cp.Moment(1)},
            {"A": 0, "G": cp.Between(-1, 2)},
            truths,
        )


def test_the_structural_check_is_never_wrong():
    rng, answers = np.random.default_rng(5), []
    for _ in range(150):
        root = ref.random_root(rng, share=0.8)
        credal, gamble, given = (
            cp.Circuit(root).credal(cp.Contamination(0.5)),
            {"Y": rng.normal(size=3)},
            {"A": 0, "G": 1.0},
        )
        answers.append(credal.is_exact_for("Y"))
        if answers[-1]:
            truths = ref.conditional(root, gamble, given, ref.contaminated_members(root, 0.5))
            bounds = credal.expectation(gamble, given)
            assert bounds.exact and tuple(bounds) == pytest.approx((truths.min(), truths.max()), abs=1e-9)
    assert 5 < sum(answers) < 145


def test_the_proven_cases_are_exact_in_one_pass():
    rng = np.random.default_rng(6)
    given = {"A": 1, "G": 0.5}
    for _ in range(30):
        signed = {name: rng.normal(size=size) for name, size in ref.SIZES.items()}
        tree, dag = ref.random_root(rng, share=0), ref.random_root(rng, share=0.9)
        parts = [ref.random_root(rng, ("A", "B", "G"), share=0.9, most_sums=2) for _ in range(3)]
        by_class = cp.Sum([cp.Product([cp.Indicator("Y", y), part]) for y, part in enumerate(parts)])
        leaf = cp.Categorical("Y", [0.2, 0.3, 0.5])
        one_leaf = cp.Sum([cp.Product([leaf, cp.Sum(parts[:2])]), cp.Product([leaf, parts[0]])])
        for root, factors, evidence in [
            (tree, signed, None),
            (dag, {name: abs(values) for name, values in signed.items()}, None),
            (by_class, {"Y": signed["Y"]}, given),
            (one_leaf, {"Y": signed["Y"]}, given),
        ]:
            assert cp.Circuit(root).credal(cp.Contamination(0.3)).expectation(factors, evidence).exact
        assert cp.Circuit(by_class).is_exact_for("Y") and cp.Circuit(one_leaf).is_exact_for("Y", leaves=True)


def test_a_spent_budget_gives_a_flagged_enclosure():
    rng, spent = np.random.default_rng(7), 0
    for _ in range(40):
        credal = cp.Circuit(ref.random_root(rng, share=0.8)).credal(cp.Contamination(0.5))
        query = {"Y": [1, -1, 0.5], "B": [-1, 2, 0]}, {"G": 0.2}
        quick, short, full = (credal.expectation(*query, exact=budget) for budget in (False, 6, True))
        assert (
            quick.lower <= short.lower <= full.lower + 1e-11
            and quick.upper >= short.upper >= full.upper - 1e-11
        )
        assert not short.exact or tuple(short) == pytest.approx(tuple(full), abs=1e-9)
        spent += not short.exact
    assert spent > 3


def test_a_table_of_queries_matches_them_one_by_one():
    rng = np.random.default_rng(8)
    circuit = cp.Circuit(ref.random_root(rng, share=0.8))
    table = pd.DataFrame(
        {name: rng.integers(size, size=45) for name, size in ref.SIZES.items()} | {"G": rng.normal(size=45)}
    )
    table = table.mask(rng.random(table.shape) < 0.5)
    factors = {"Y": [1, -2, 0.5], "G": cp.Moment(1)}
    credal = circuit.credal(cp.Contamination(0.3))
    bounds, precise = (
        pickle.loads(pickle.dumps(credal.expectation(factors, table, exact=True))),
        circuit.expectation(factors, table),
    )
    for index, row in table.iterrows():
        given = row.dropna().to_dict()
        assert tuple(bounds.at(index)) == pytest.approx(
            tuple(credal.expectation(factors, given, exact=True)), abs=1e-9
        )
        assert precise[index] == pytest.approx(circuit.expectation(factors, given))
    assert (
        bounds.exact.all()
        and (bounds.lower <= precise + 1e-12).all()
        and (precise <= bounds.upper + 1e-12).all()
    )
    assert bounds.inner_lower == pytest.approx(bounds.lower)


def test_a_member_with_little_evidence_is_not_overlooked():
    # Dropping the first branch leaves evidence of 1e-200, and a far lower probability.
    branches = [
        cp.Product([cp.Categorical("q", [1 - p, p]), cp.Gaussian("x", mean)])
        for p, mean in [(0.7, 0), (0.1, 30), (0.4, 60)]
    ]
    for local_set in (cp.Contamination(1), cp.Intervals([0, 0, 0], [1, 1, 1]), cp.Vertices(np.eye(3))):
        bounds = cp.Circuit(cp.Sum(branches)).credal(local_set).probability({"q": 1}, {"x": 0.0})
        assert bounds.exact and tuple(bounds) == pytest.approx((0.1, 0.7))


def test_a_vector_is_picked_among_values_far_below_the_largest():
    circuit = cp.Circuit(cp.Sum([cp.Gaussian("x", mean) for mean in (0, 100, 70)]))
    bounds = circuit.credal(cp.Intervals([0, 0, 0], [1, 1, 1])).log_likelihood([[0.0]])
    assert bounds.lower == pytest.approx(-5000 - math.log(2 * math.pi) / 2)


def build_case(case):
    nodes = []
    for node in case["nodes"]:
        children = [nodes[index] for index in node.get("children", [])]
        make = {
            "gaussian": lambda n, _: cp.Gaussian(n["var"], n["mean"], n["std"]),
            "categorical": lambda n, _: cp.Categorical(n["var"], n["p"]),
            "sum": lambda n, below: cp.Sum(below, n["weights"]),
            "product": lambda _, below: cp.Product(below),
        }
        nodes.append(make[node["type"]](node, children))
    return cp.Circuit(nodes[-1])


def test_reference_cases(shared):
    for case in json.loads((shared / "cases" / "bounds.json").read_text()):
        circuit = build_case(case)
        credal = circuit.credal(cp.Contamination(case["epsilon"]))
        for query in case["queries"]:
            check(credal, query["f"], query["given"], np.array([query["lower"], query["upper"]]))
            if "one_pass" in query:
                lower, upper = credal.expectation(query["f"])
                assert lower >= query["one_pass"][0] - 1e-12 and upper <= query["one_pass"][1] + 1e-12
        truth = case["classify"]
        assert credal.predict_set(truth["given"], "Y")[0].tolist() == truth["one_pass_set"]
        assert credal.predict_set(truth["given"], "Y", exact=True)[0].tolist() == truth["set"]
        (level,), (exact,) = circuit.robustness(truth["given"], "Y", return_exact=True)
        assert level <= truth["robustness"] + 1e-12
        assert level == pytest.approx(
            truth["robustness" if exact else "one_pass_robustness"], rel=1e-4, abs=1e-11
        )
        assert exact or not case["tree"]
        assert circuit.robustness(truth["given"], "Y", exact=True) == pytest.approx(
            truth["robustness"], abs=1e-9
        )


@pytest.mark.parametrize(("width", "count"), [(4, 3), (9, 12), (37, 5)])
@pytest.mark.parametrize("spread", [1.0, 60.0])
def test_blocks_of_greedy_sets_agree_with_plain_nodes(width, count, spread):
    rng = np.random.default_rng(width)
    means, rains = spread * rng.normal(size=count), rng.dirichlet([1, 1], count)
    weights, top = rng.dirichlet(np.full(count, 0.3), width), rng.dirichlet(np.ones(width))
    units = cp.Product([cp.Gaussian("x", means), cp.Categorical("y", rains)])
    plain = [
        cp.Product([cp.Gaussian("x", m), cp.Categorical("y", p)]) for m, p in zip(means, rains, strict=True)
    ]
    rows = np.column_stack([spread * rng.normal(size=70), rng.integers(2, size=70)])
    unread = np.column_stack([np.full(70, np.nan), rows[:, 1]])
    lower = rng.dirichlet(np.ones(count)) * rng.integers(2, size=count) / 3
    for local_set in cp.TotalVariation(0.3), cp.Intervals(lower, np.minimum(lower + 2 / count, 1)):
        roots = (
            cp.Sum([cp.Sum([units], weights, imprecision=local_set)], top),
            cp.Sum([cp.Sum(plain, row, imprecision=local_set) for row in weights], top),
        )
        block, nodes = (
            [
                *own.log_likelihood(rows),
                *own.predict_bounds(rows, "y"),
                *own.expectation({"x": cp.Moment(1)}, unread),
            ]
            for own in map(cp.CredalCircuit, roots)
        )
        for ours, theirs in zip(block, nodes, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)
    roots = cp.Sum([cp.Sum([units], weights)], top), cp.Sum([cp.Sum(plain, row) for row in weights], top)
    levels = [cp.Circuit(root).robustness(rows, "y", cp.TotalVariation(0.5)) for root in roots]
    np.testing.assert_allclose(*levels, rtol=3e-4, atol=1e-11)
