"""Sets, robustness and class bounds against enumeration."""

import numpy as np
import pytest
import reference as ref

import credalpc as cp
from credalpc.queries.asking import rows_of
from credalpc.queries.classes import ClassQueries

COSTS = np.array([[0, 1, 2], [5, 0, 1], [1, 0.5, 0]])


def random_case(rng, **options):
    root = ref.random_root(rng, most_sums=4, **options)
    return root, cp.Circuit(root), {"A": int(rng.integers(2)), "G": float(rng.normal())}


def queries_on(circuit, given, **options):
    return ClassQueries(circuit.layout, circuit.variables.index("Y"), **options), rows_of(
        circuit.layout, given
    )


@pytest.mark.parametrize("costs", [None, COSTS])
def test_sets_and_bounds_on_random_dags(costs):
    rng = np.random.default_rng(1)
    for _ in range(80):
        (root, circuit, given), epsilon = random_case(rng, share=0.8), float(rng.choice([0, 0.1, 0.4, 0.9]))
        members = ref.contaminated_members(root, epsilon)
        truth, (queries, row) = (
            ref.undominated(root, given, members, costs),
            queries_on(circuit, given, costs=costs),
        )
        (quick,), (exact,) = queries.sets(row, epsilon)
        assert (quick >= truth).all() and (not exact or quick.tolist() == truth)
        assert [part[0].tolist() for part in queries.sets(row, epsilon, exact=True)] == [truth, True]
        joint = ref.joints(root, given, members)
        shares = joint / joint.sum(axis=1, keepdims=True)
        bounds = queries.bounds(row, epsilon, exact=True)
        assert np.vstack([*bounds]) == pytest.approx(
            np.array([shares.min(axis=0), shares.max(axis=0)]), abs=1e-9
        )
        assert queries.bounds(row, epsilon, np.array([2])).upper == queries.bounds(row, epsilon).upper[:, 2]
        gains = shares if costs is None else -shares @ costs
        overlapping = gains.max(axis=0) >= gains.min(axis=0).max() - 1e-12
        assert queries.sets(row, epsilon, "interval", exact=True)[0][0].tolist() == overlapping.tolist()


@pytest.mark.parametrize("costs", [None, COSTS])
@pytest.mark.parametrize("imprecision", ["contamination", "dirichlet"])
def test_robustness_and_entry_levels(imprecision, costs):
    rng = np.random.default_rng(2)
    for _ in range(10):
        root, circuit, given = random_case(rng, share=0.7)

        def truth_at(level, root=root, given=given):
            def vertices(node):
                rows = node.count if imprecision == "dirichlet" else 1
                return ref.contaminated(node.parameters, level / (level + rows * (1 - level)))

            return ref.undominated(root, given, ref.every_member(ref.sums_of(root), vertices), costs)

        queries, row = queries_on(circuit, given, imprecision=imprecision, costs=costs)
        entries = np.array([ref.first_level(lambda level, y=y: truth_at(level)[y]) for y in range(3)])
        truth = min(np.sort(entries)[1], 1)
        (level,), (exact,) = queries.robustness(row)
        assert level <= truth + 1e-12 and (not exact or level == pytest.approx(truth, rel=1e-4))
        assert [part[0] for part in queries.robustness(row, exact=True)] == [
            pytest.approx(truth, abs=1e-9),
            True,
        ]
        (found,) = queries.entry_levels(row)
        assert (found <= entries * (1 + 1e-4) + 1e-11).all()
        assert not circuit.is_exact_for("Y") or found == pytest.approx(entries, rel=1e-4, abs=1e-11)
        for y in range(3):
            assert queries.entry_levels(row, np.array([y])) == pytest.approx(found[y], rel=2e-4)
            assert queries.sets(row, min(found[y], 1))[0][0, y] == (found[y] <= 1)


def test_many_classes_have_robustness_at_the_edge_of_the_sets():
    rng, count = np.random.default_rng(3), 12
    parts = [
        cp.Sum([cp.Gaussian("x", rng.normal(), 0.7) for _ in range(3)], rng.dirichlet([0.3] * 3))
        for _ in range(count)
    ]
    root = cp.Sum(
        [cp.Product([cp.Indicator("y", y), part]) for y, part in enumerate(parts)], rng.dirichlet([1] * count)
    )
    circuit, rows = cp.Circuit(root), 3 * rng.normal(size=(70, 1))
    for row, level in zip(rows, circuit.robustness(rows, "y"), strict=True):
        sizes = [
            circuit.credal(cp.Contamination(min(e, 1))).predict_set([row], "y").sum()
            for e in (level, level * 1.000101)
        ]
        assert sizes[0] == 1 and (sizes[1] > 1 or level == 1)


def test_a_counterexample_overturns_the_prediction():
    rng, found = np.random.default_rng(4), 0
    for _ in range(25):
        _, circuit, given = random_case(rng, share=0.8)
        (level,), example = circuit.robustness(given, "Y", exact=True), circuit.counterexample(given, "Y")
        assert (example is None) == (level == 1)
        if example is not None:
            found += 1
            (shares,) = example.circuit.predict_proba(given, "Y")
            assert example.prediction == circuit.predict_proba(given, "Y").argmax()
            assert shares[example.rival] >= shares[example.prediction] and example.epsilon == pytest.approx(
                level, rel=1e-3
            )
            assert (
                example.circuit.layout.parameters >= (1 - example.epsilon) * circuit.layout.parameters - 1e-15
            )[circuit.layout.parameters >= 0].all()
            assert circuit.credal(cp.Contamination(level * 0.99)).counterexample(given, "Y") is None
    assert found > 10


def test_a_set_as_the_dial():
    class Anything(cp.LocalSet):
        def minimize(self, values, weights):
            return np.eye(values.shape[1])[values.argmin(axis=1)]

    rng = np.random.default_rng(5)
    for _ in range(8):
        _, circuit, given = random_case(rng)
        expected = circuit.robustness(given, "Y", exact=True)
        for local_set in (Anything(), cp.TotalVariation(1)):
            assert circuit.robustness(given, "Y", local_set, exact=True) == pytest.approx(expected, abs=1e-9)


def test_a_failing_set_raises_its_own_error():
    class Broken(cp.LocalSet):
        def minimize(self, values, weights):
            raise KeyError("inside the set")

    class Heavy(cp.LocalSet):
        def minimize(self, values, weights):
            return 2 * weights

    _, circuit, given = random_case(np.random.default_rng(6))
    with pytest.raises(KeyError, match="inside the set"):
        circuit.robustness(given, "Y", Broken())
    with pytest.raises(cp.CircuitError, match=r"Sum.*Heavy.minimize"):
        circuit.credal(Heavy())


def test_maximality_is_sharper_than_interval_dominance():
    # Zaffalon, "The naive credal classifier" (2002).
    points = [[0.40, 0.35, 0.25], [0.40, 0.25, 0.35], [0.50, 0.35, 0.15], [0.50, 0.45, 0.05]]
    credal = cp.CredalCircuit(cp.Categorical("c", cp.Vertices(points)))
    assert credal.predict_set({}, "c").tolist() == [[True, False, False]]
    assert credal.predict_set({}, "c", "interval").tolist() == [[True, True, False]]


@pytest.mark.parametrize("criterion", ["maximality", "interval"])
def test_certain_tied_and_void(criterion):
    def sets(probabilities):
        return (
            cp.Circuit(cp.Categorical("y", probabilities))
            .credal(cp.Contamination(0))
            .predict_set({}, "y", criterion)
        )

    assert sets([0, 0, 1]).tolist() == [[False, False, True]]
    assert (
        sets([0.5, 0.5, 0]).tolist() == sets([0.5 + 1e-14, 0.5 - 1e-14, 0]).tolist() == [[True, True, False]]
    )
    branches = [cp.Product([cp.Indicator("e", e), cp.Categorical("y", [0.9, 0.1])]) for e in (0, 1)]
    credal = cp.CredalCircuit(cp.Sum(branches, cp.Intervals([0, 0.6], [0.4, 1])))
    assert credal.predict_set([[0], [1]], "y", criterion).tolist() == [[True, True], [True, False]]


def test_naive_bayes_robustness():
    # Detavernier and De Bock (ISIPTA 2025) give this case in closed form.
    branches = [
        cp.Product([cp.Indicator("y", y), cp.Categorical("x", [1 - p, p])]) for y, p in enumerate([0.6, 0.1])
    ]
    level = cp.Circuit(cp.Sum(branches)).robustness([[1]], "y", leaves=True, exact=True)
    assert level == pytest.approx(0.220635, abs=1e-6)


@pytest.mark.parametrize("lead", [1e-3, 1e-6, 1e-9, 0])
def test_a_tiny_robustness_is_resolved(lead):
    circuit = cp.Circuit(
        cp.Sum([cp.Indicator("y", 0), cp.Indicator("y", 1)], [(1 + lead) / 2, (1 - lead) / 2])
    )
    (level,) = circuit.robustness({}, "y")
    assert level <= lead / (1 + lead) and level == pytest.approx(lead / (1 + lead), rel=1e-4, abs=2e-12)


def test_one_class_is_always_robust():
    circuit = cp.Circuit(cp.Product([cp.Categorical("y", [1.0]), cp.Gaussian("x")]))
    assert circuit.robustness([[0.3]], "y").tolist() == [1]


def test_a_counterexample_without_a_budget_does_not_branch(monkeypatch):
    from credalpc.queries.branching import Branching

    root = ref.random_root(np.random.default_rng(3), most_sums=5)
    budgets, start = [], Branching.start
    monkeypatch.setattr(
        Branching, "start", lambda self, row: (start(self, row), budgets.append(self.passes_left))
    )
    cp.Circuit(root).counterexample({"A": 1, "G": 0.3}, "Y", exact=False)
    assert budgets and not any(budgets)
