"""Each cell of docs/support.md says what a small fitted model does."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import credalpc as cp

PAGE = Path(__file__).resolve().parents[1] / "docs" / "support.md"
SMALL = {"n_trees": 3, "components": 2, "units": 2, "repetitions": 2, "depth": 2, "pieces": 2}
#: A cell's word, by the answers for a table of numbers and for one of categories.
WORDS = {(True, True): "yes", (False, True): "categories", (False, False): "no"}


def stated_cells():
    """By structure, and then by the heading of the column."""
    cells = defaultdict(dict)
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(encoding="utf-8"), flags=re.M):
        (_, *headings), _, *rows = (re.split(r" *\| *", line)[1:-1] for line in table.splitlines())
        for structures, *words in rows:
            for structure in re.findall("`(.*?)`", structures):
                cells[structure] |= zip(headings, words, strict=True)
    return cells


class Fitted:
    """A small model of 16 dependent columns, which also serve as the pixels of an image."""

    def __init__(self, text, categories):
        rng = np.random.default_rng(0)
        self.y = np.arange(120) % 2
        self.X = rng.normal(size=(120, 16)).cumsum(axis=1) + 2 * self.y[:, np.newaxis] - 1
        self.X = (self.X > 0).astype(int) if categories else self.X
        self.signed = [1, -1] if categories else cp.Moment(1)
        structure = eval(text, {name: getattr(cp, name) for name in re.findall(r"\w+", text)})
        sizes = {key: SMALL.get(key.rpartition("__")[2]) for key in structure.get_params()}
        structure.set_params(**{key: size for key, size in sizes.items() if size})
        self.settings = {"structure": structure, "training": None, "n_jobs": 1, "random_state": 0}
        classifier = cp.CredalClassifier(**self.settings, epsilon=0.0, novelty_threshold=None)
        self.circuit = classifier.fit(self.X, self.y).circuit_
        *self.features, self.target = self.circuit.variables
        self.rows = np.column_stack([self.X, self.y])

    def credal(self, leaves=False):
        return self.circuit.credal(cp.Contamination(0.5), leaves=leaves)

    def factors(self, count):
        return dict.fromkeys(self.features[:count], self.signed)


def works(call, refusal=cp.IntractableError):
    try:
        call()
    except refusal:
        return False
    return True


COLUMNS = {
    "Density": lambda m: works(lambda: cp.CircuitDensity(**m.settings).fit(m.X), ValueError),
    "Adam": lambda m: works(lambda: cp.Adam(1, len(m.rows)).fit(m.circuit, m.rows, random_state=0)),
    "Intervals on many columns": lambda m: works(
        lambda: m.circuit.probability(dict.fromkeys(m.features[:3], cp.Between(0, 0.5)))
    ),
    "Imprecise leaves, several factors": lambda m: works(lambda: m.credal(True).expectation(m.factors(2))),
    "The class": lambda m: m.circuit.is_exact_for(m.target),
    "The class, imprecise leaves": lambda m: m.circuit.is_exact_for(m.target, leaves=True),
    "One feature": lambda m: all(map(m.circuit.is_exact_for, m.features)),
    "Most probable row": lambda m: m.circuit.most_probable().exact,
}


def ask_what_all_answer(model, path):
    circuit, credal, rows, target = model.circuit, model.credal(), model.rows[:2], model.target
    first, second = model.features[:2]
    assert credal.log_likelihood(rows).exact.all()
    bounds = credal.expectation(model.factors(1), given={second: 1})
    witness = credal.witness(model.factors(1), given={second: 1}, exact=10)
    for member in (circuit, witness):
        assert bounds.lower - 1e-9 <= member.expectation(model.factors(1), given={second: 1}) <= bounds.upper
    soft = {first: cp.Soft([0.8, 0.2]) if circuit.categories(first) else cp.Window(1)}
    alone = credal.predict_set(rows, target, soft=soft).sum(axis=1) == 1
    assert np.array_equal(alone, circuit.robustness(rows, target, soft=soft) > 0.5)
    credal.counterexample(rows[:1], target, exact=10)
    circuit.save(path)
    assert np.isfinite(cp.load(path).log_likelihood(circuit.sample(2, random_state=0))).all()


@pytest.mark.parametrize(("structure", "stated"), stated_cells().items(), ids=list(stated_cells()))
def test_row(structure, stated, tmp_path):
    pytest.importorskip("torch")
    models = [Fitted(structure, categories) for categories in (False, True)]
    found = {heading: WORDS[tuple(map(ask, models))] for heading, ask in COLUMNS.items()}
    for model in models:
        ask_what_all_answer(model, tmp_path / "model")
        assert stated["One feature"] != "yes" or model.credal().expectation(model.factors(3)).exact
    assert found == stated


def test_every_structure_has_a_row():
    # A blend is as its members are.
    structures = {name for name in cp.__all__ if hasattr(getattr(cp, name), "default_training")} - {"Blend"}
    assert structures == set(re.findall(r"\w+", " ".join(stated_cells())))
