"""Every feature at 1, 1,000 and 1,000,000 rows, with and without missing cells, beside a peer or a baseline.

    python benchmarks/features.py [--parts fit classify query complete files command] [--seconds 2] [--only TEXT]

The rows come from a generator that guided no setting. Each cell gives microseconds a row, and that over the
baseline's on the same rows; "!" marks a ratio above its target. A job that would take longer than --seconds on
a million rows runs on the largest power of ten that does not, and the cell gives that power after an "@".
With OMP_NUM_THREADS=1 the clock is processor time.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.mixture import GaussianMixture
from timing import THREADS, seconds

import credalpc as cp
from credalpc.model.nodes import in_order

NUMBERS, CATEGORIES, CLASSES, TRAINING_ROWS = 16, 4, 4, 4_000
NAMES = [f"x{j}" for j in range(NUMBERS + CATEGORIES)]
WORDS = np.array(["ash", "birch", "cedar", "elm", "fir"])
MISSING = (0.0, 0.3)
STRUCTURES = {
    "default": "auto",
    "Forest": cp.Forest(),
    "KernelForest": cp.KernelForest(),
    "GaussianMixture": cp.GaussianMixture(),
    "NaiveBayes": cp.NaiveBayes(),
    "LearnSPN": cp.PerClass(cp.LearnSPN()),
    "ChowLiu": cp.PerClass(cp.ChowLiu()),
    "RatSPN": cp.PerClass(cp.RatSPN()),
    "HCLT": cp.PerClass(cp.HCLT()),
}
#: One for each way in which the engine evaluates a circuit: plain nodes, dense blocks, covariances and trees.
QUERIED = ("LearnSPN", "RatSPN", "GaussianMixture", "Forest")


class Table(NamedTuple):
    """Rows in each form. An array holds the categories' codes, and a frame their words."""

    array: np.ndarray
    labels: np.ndarray

    @property
    def frame(self):
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(np.nan_to_num(cells, nan=-1).astype(int), WORDS).astype("str")
                if j >= NUMBERS
                else cells
                for j, (name, cells) in enumerate(zip(NAMES, self.array.T, strict=True))
            }
        )


@cache
def table(rows, missing, seed=1):
    """Skewed and rounded views of six hidden causes, whose class boundary is curved and noisy."""
    mixing, rng = np.random.default_rng(0).normal(size=(6, len(NAMES))), np.random.default_rng(seed)
    causes = rng.normal(size=(rows, 6))
    cells = causes @ mixing + rng.normal(size=(rows, len(NAMES)))
    cells[:, :4] = np.exp(cells[:, :4] / 3)
    cells[:, NUMBERS:] = np.digitize(cells[:, NUMBERS:], [-2, -0.5, 0.5, 2])
    signal = causes[:, 0] + causes[:, 1] * causes[:, 2] + np.abs(causes[:, 3]) + rng.normal(0, 0.3, rows)
    cells[rng.random(cells.shape) < missing] = np.nan
    return Table(cells.round(4), np.digitize(signal, np.linspace(-0.3, 1.9, CLASSES - 1)))


@cache
def given(form, rows, missing):
    return getattr(table(rows, missing), form)


def classifier(name):
    return cp.CredalClassifier(
        STRUCTURES[name], categorical_features=range(NUMBERS, len(NAMES)), random_state=0
    )


@cache
def fitted(name, form="array"):
    training = table(TRAINING_ROWS, 0.0, seed=2)
    return classifier(name).fit(getattr(training, form), training.labels)


def random_forest(trees=100):
    return RandomForestClassifier(trees, n_jobs=THREADS, random_state=0)


@cache
def fitted_forest(trees):
    return random_forest(trees).fit(*table(TRAINING_ROWS, 0.0, seed=2))


class Job(NamedTuple):
    """``prepare(rows, missing)`` gives the call to time."""

    name: str
    prepare: Callable


class Line(NamedTuple):
    job: Job
    baseline: Job
    target: float | None = None
    sizes: tuple = (1, 1_000, 1_000_000)
    missing: tuple = MISSING
    probe: int = 1_000  # the fewest rows that may stand in for more


def on(name, function, form="array"):
    """The job of passing rows to a function."""
    return Job(name, lambda rows, missing: partial(function, given(form, rows, missing)))


def fitting(name, make, form="array"):
    return Job(
        name,
        lambda rows, missing: partial(make().fit, given(form, rows, missing), table(rows, missing).labels),
    )


def fit_lines():
    peer, sizes = fitting("random forest", random_forest), (1_000, 1_000_000)
    for name in STRUCTURES:
        yield Line(fitting(name, partial(classifier, name)), peer, 6 if name == "default" else None, sizes)
    on_array = fitting("array", partial(classifier, "NaiveBayes"))
    yield Line(
        fitting("NaiveBayes, frame", partial(classifier, "NaiveBayes"), "frame"), on_array, None, sizes
    )
    mixture = Job(
        "scikit-learn's, on complete rows",
        lambda rows, _: partial(GaussianMixture(8).fit, table(rows, 0.0).array),
    )
    yield Line(
        fitting("density, GaussianMixture(8)", lambda: cp.CircuitDensity(cp.GaussianMixture(8))),
        mixture,
        0.5,
        sizes,
    )
    yield Line(fitting("density, default", cp.CircuitDensity), peer, None, sizes)


def classify_lines():
    for name in STRUCTURES:
        model = fitted(name)
        forest = getattr(model.structure_, "forest", None) or model.structure_
        peer = on("random forest", fitted_forest(getattr(forest, "n_trees", 100)).predict_proba)
        own = on("predict_proba", model.predict_proba)
        yield Line(own._replace(name=f"{name}: predict_proba"), peer, 0.5)
        yield Line(on(f"{name}: robustness", model.robustness), peer, 5)
        for method in ("predict_set", "predict_bounds", "decide") if name in ("default", *QUERIED) else ():
            yield Line(on(f"{name}: {method}", getattr(model, method)), own)
    for name in ("default", "NaiveBayes"):
        for method in ("predict_proba", "decide"):
            job = on(f"{name}: {method}, frame", getattr(fitted(name, "frame"), method), "frame")
            yield Line(job, on("array", getattr(fitted(name), method)))
    default = fitted("default")
    yield Line(on("novelty", default.novelty), on("predict_proba", default.predict_proba))
    yield Line(on("explain", partial(cp.explain, default)), on("decide", default.decide), probe=10)


def stating(circuit, local_set):
    """A set stated around the weights of each plain sum, or None if some sums come in blocks."""
    if circuit.layout.widths.max() > 1:
        return None
    root = circuit.root()
    for node in in_order(root):
        if isinstance(node, cp.Sum):
            node.imprecision = local_set(node.weights[0])
    return cp.CredalCircuit(root, circuit.variables)


class Halves(cp.LocalSet):
    def minimize(self, values, weights):
        return weights / 2 + np.eye(values.shape[1])[values.argmin(axis=1)] / 2


def credal_circuits(circuit):
    """Each kind of local set on a circuit, with its target."""
    contaminated = cp.Contamination(0.1)
    yield "contamination", circuit.credal(contaminated), 3
    yield "imprecise leaves", circuit.credal(contaminated, leaves=True), 8
    yield "Dirichlet", circuit.credal(cp.ImpreciseDirichlet(2)), 3
    yield "total variation", circuit.credal(cp.TotalVariation(0.1)), 8
    yield "intervals", stating(circuit, lambda w: cp.Intervals(0.8 * w, np.minimum(w + 0.1, 1))), 8
    yield "vertices", stating(circuit, lambda w: cp.Vertices(0.9 * w + 0.1 * np.eye(len(w)))), 8
    yield "constraints", stating(circuit, lambda w: cp.Constraints(np.eye(len(w)), w + 0.1)), 8
    yield "a user's set", stating(circuit, lambda _: Halves()), None


def with_class(name, function, hidden=()):
    """The job of passing a circuit its rows, with the class last and some columns unobserved."""

    def prepare(rows, missing):
        cells = np.column_stack(table(rows, missing))
        cells[:, list(hidden)] = np.nan
        return partial(function, cells)

    return Job(name, prepare)


def query_lines():
    for name in QUERIED:
        circuit, target = fitted(name).circuit_, fitted(name).target_
        credal, (first, second, *_) = circuit.credal(cp.Contamination(0.1)), circuit.variables
        precise = with_class("likelihood", circuit.log_likelihood)
        for kind, own, most in credal_circuits(circuit):
            if own is not None:
                yield Line(with_class(f"{name}: bounds, {kind}", own.log_likelihood), precise, most)
        for kind, evidence in ("window", cp.Window(1)), ("noise", cp.GaussianError(1)):
            softly = partial(circuit.log_likelihood, soft={first: evidence})
            yield Line(with_class(f"{name}: likelihood, {kind}", softly), precise)
        asked = {
            "class": ({target: [1] + [0] * (CLASSES - 1)}, [-1]),
            "mean": ({first: cp.Moment(1)}, [0]),
            "interval": ({first: cp.Between(0.5, 1.5)}, [0]),
            "product": ({first: cp.Moment(1), second: cp.Moment(1)}, [0, 1]),
        }
        for kind, (factors, hidden) in asked.items():
            same = with_class("likelihood", circuit.log_likelihood, hidden)
            for how, own in ("conditional", circuit), ("conditional bounds", credal):
                yield Line(
                    with_class(f"{name}: {how}, {kind}", partial(own.expectation, factors), hidden), same, 20
                )


def complete_lines():
    training = table(TRAINING_ROWS, 0.0, seed=2).array
    mixture, imputer = GaussianMixture(8, random_state=0).fit(training), IterativeImputer().fit(training)
    drawing, peer = (
        Job("scikit-learn's mixture", lambda rows, _: partial(mixture.sample, rows)),
        imputer.transform,
    )
    for name in QUERIED:
        structure = getattr(STRUCTURES[name], "structure", STRUCTURES[name])
        density = cp.CircuitDensity(
            structure, categorical_features=range(NUMBERS, len(NAMES)), random_state=0
        )
        density.fit(training)
        scoring = Job(
            "scikit-learn's mixture", lambda rows, _: partial(mixture.score_samples, table(rows, 0.0).array)
        )
        yield Line(on(f"{name}: score_samples", density.score_samples), scoring)
        yield Line(
            Job(f"{name}: sample", lambda rows, _, own=density: partial(own.sample, rows)),
            drawing,
            missing=(0.0,),
        )
        for method in ("mean", "sample", "most_probable"):
            job = on(f"{name}: impute, {method}", partial(density.impute, method=method))
            yield Line(job, on("IterativeImputer", peer), missing=(0.3,))


def files_lines():
    folder = Path(SCRATCH.name)
    peer, pickled = fitted_forest(200), folder / "forest.pickle"
    pickled.write_bytes(pickle.dumps(peer))
    writing = Job("pickled random forest", lambda *_: lambda: pickled.write_bytes(pickle.dumps(peer)))
    reading = Job("pickled random forest", lambda *_: lambda: pickle.loads(pickled.read_bytes()))
    for name in ("default", *QUERIED):
        model, path = fitted(name), folder / name
        yield Line(
            Job(f"{name}: save", lambda *_, m=model, p=path: partial(m.save, p)), writing, None, (1,), (0.0,)
        )
        model.save(path)
        yield Line(Job(f"{name}: load", lambda *_, p=path: partial(cp.load, p)), reading, None, (1,), (0.0,))


@cache
def csv_file(rows, missing):
    path = Path(SCRATCH.name) / f"{rows}-{missing}.csv"
    given("frame", rows, missing).assign(label=table(rows, missing).labels).to_csv(path, index=False)
    return path


def process(name, *arguments):
    """The job of running Python with these arguments, then the path of the rows as CSV."""

    def prepare(rows, missing):
        command = [sys.executable, *arguments, csv_file(rows, missing)]
        return partial(subprocess.run, command, check=True, capture_output=True, cwd=SCRATCH.name)

    return Job(name, prepare)


def command_lines():
    reading = "import sys, pandas, credalpc as cp; X = pandas.read_csv(sys.argv[1]); y = X.pop('label'); "
    fit = process("fit", "-m", "credalpc", "fit", "--target", "label", "-o", "fitted")
    script = process(
        "a script", "-c", reading + "cp.CredalClassifier(random_state=0).fit(X, y).save('fitted')"
    )
    yield Line(fit, script, 1.5, (1_000,))
    for name in ("default", "NaiveBayes"):
        fitted(name, "frame").save(Path(SCRATCH.name) / name)
        script = process("a script", "-c", reading + f"cp.load({name!r}).decide(X)")
        yield Line(
            process(f"{name}: predict", "-m", "credalpc", "predict", name, "-o", "out.csv"), script, 1.5
        )


PARTS = {
    "fit": fit_lines,
    "classify": classify_lines,
    "query": query_lines,
    "complete": complete_lines,
    "files": files_lines,
    "command": command_lines,
}
SCRATCH = tempfile.TemporaryDirectory()
WARM = set()  # the jobs whose kernels are loaded


@cache
def measured(job, rows, missing):
    call = job.prepare(rows, missing)
    if job not in WARM:
        WARM.add(job)
        call()
    return seconds(call)


def cell(line, rows, missing, limit):
    """One job and its baseline, on as many of the rows as the limit allows."""
    reach = min(rows, line.probe)
    while reach < rows:
        if max(measured(job, reach, missing) for job in (line.job, line.baseline)) > limit / 10:
            break
        reach *= 10
    ours, theirs = (measured(job, reach, missing) for job in (line.job, line.baseline))
    micro, ratio, short = 1e6 * ours / reach, ours / theirs, f"@{np.log10(reach):.0f}" * (reach < rows)
    mark = "!" if line.target and ratio > line.target else " "
    return f"{micro:11,.{2 * (micro < 100)}f}{short:2}{ratio:7.{2 * (ratio < 100)}f}x{mark}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--seconds", type=float, default=2.0, help="the longest single job; inf runs them all whole"
    )
    parser.add_argument("--only", default="", help="time only the lines whose names hold this text")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    columns = [(rows, missing) for missing in MISSING for rows in (1, 1_000, 1_000_000)]
    for part in options.parts:
        heads = "".join(f"{f'{rows:,} rows' + ', holed' * bool(missing):>22}" for rows, missing in columns)
        print(f"\n{part:48}{heads}  baseline, target")
        for line in (line for line in PARTS[part]() if options.only in line.job.name):
            sizes = line.sizes
            cells = [
                cell(line, rows, missing, options.seconds)
                if rows in sizes and missing in line.missing
                else " " * 22
                for rows, missing in columns
            ]
            target = f", {line.target}" if line.target else ""
            print(f"{line.job.name:48}{''.join(cells)}  {line.baseline.name}{target}", flush=True)


if __name__ == "__main__":
    main()
