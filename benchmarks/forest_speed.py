"""A forest's queries beside scikit-learn's random forest, with equal numbers of trees and threads.

Usage: python benchmarks/forest_speed.py DATA_FOLDER [--tables NAME ...] [--default] [--threads 1] [--cpu]

The rows are drawn, with repeats, from each table's test rows. Ratios are the random forest's predict_proba
time over ours where a target asks us to be faster, and ours over its time otherwise. The last line for each
table has the cost of bounds and of soft evidence over the precise likelihood with the same cells missing.
"""

import argparse
import functools
import time
import timeit
import warnings

import numpy as np
import tables
from sklearn.ensemble import RandomForestClassifier

import credalpc as cp

TABLES = ("wdbc", "german", "gesture", "texture", "winequality_white", "phishing", "electricity", "splice")
ROWS, FEWER, FEWEST = 50_000, 2_000, 128
QUERIES = ("predict_proba", "robustness", "predict_bounds", "novelty", "decide")


def fitted(arguments, name):
    """Our classifier, the random forest, and the rows to time them on."""
    frame, y = tables.load(arguments.data, name)
    X, (train, test) = tables.as_codes(frame), tables.split(y, 0)
    categorical = [j for j, column in enumerate(frame) if frame[column].dtype == "category"]
    shared = {"n_jobs": arguments.threads, "random_state": 0}
    structure = "auto" if arguments.default else cp.Forest()
    ours = cp.CredalClassifier(structure, categorical_features=categorical, **shared).fit(X[train], y[train])
    trees = getattr(getattr(ours.structure_, "forest", ours.structure_), "n_trees", 100)
    theirs = RandomForestClassifier(trees, **shared).fit(X[train], y[train])
    return ours, theirs, X[np.random.default_rng(0).choice(test, ROWS)]


def per_row(timer, query, rows, repeat=2):
    """Microseconds."""
    query(rows[:64])
    return 1e6 * min(timeit.repeat(lambda: query(rows), timer=timer, number=1, repeat=repeat)) / len(rows)


def compare(time_of, ours, theirs, rows):
    many, one = (
        [time_of(model.predict_proba, own, repeat) for model in (theirs, ours)]
        for own, repeat in ((rows, 2), (rows[:1], 10))
    )
    faster, sooner = many[0] / many[1], one[0] / one[1]
    robustness = time_of(ours.robustness, rows[:FEWER]) / many[0]
    verdict = "met" if faster >= 2 and sooner >= 20 and robustness <= 5 else "MISSED"
    print(
        f"  predict_proba {faster:.1f}x faster (target 2), on one row {sooner:.0f}x (target 20), robustness "
        f"{robustness:.1f}x as long (target 5): {verdict}"
    )
    holed = np.where(np.random.default_rng(0).random(rows.shape) < 0.3, np.nan, rows)
    times = [f"random forest {many[0]:.1f} / {time_of(theirs.predict_proba, holed[: 5 * FEWER]):.1f}"]
    for name in QUERIES:
        query = getattr(ours, name)
        complete = many[1] if name == "predict_proba" else time_of(query, rows[:FEWER], 1)
        times.append(f"{name} {complete:.1f} / {time_of(query, holed[:FEWEST], 1):.0f}")
    print("  us per row, complete / 30% missing:", "; ".join(times))


def costs(time_of, ours, rows):
    circuit, cells = ours.circuit_, ours.encode(rows[:FEWER]).matrix()
    variables, hidden = circuit.layout.variables, cells.copy()
    first = next((j for j, variable in enumerate(variables) if variable.kind == "number"), None)
    if first is None or any(variable.categories for variable in variables[:-1]):
        return
    name, hidden[:, first] = variables[first].name, np.nan
    contaminated, variation = (circuit.credal(own(0.1)) for own in (cp.Contamination, cp.TotalVariation))
    circuit.n_jobs = contaminated.n_jobs = variation.n_jobs = ours.n_jobs
    soft = {name: cp.GaussianError(np.nanstd(cells[:, first]) / 4)}
    whole, partial = (time_of(circuit.log_likelihood, own, 4) for own in (cells, hidden))
    ratios = {
        "contamination (3)": time_of(contaminated.log_likelihood, cells, 4) / whole,
        "total variation (8)": time_of(variation.log_likelihood, cells, 4) / whole,
        "a feature's mean (20)": time_of(
            lambda own: contaminated.expectation({name: cp.Moment(1)}, own), hidden
        )
        / partial,
        "one noisy feature": time_of(lambda own: circuit.log_likelihood(own, soft=soft), cells[:FEWEST])
        / partial,
    }
    print(
        "  over the likelihood (target):", "; ".join(f"{what} {ratio:.1f}x" for what, ratio in ratios.items())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--default", action="store_true", help="the default classifier in place of Forest()")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="time the processor, for a busy machine")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cp.UnseenCategoryWarning)
    time_of = functools.partial(per_row, time.process_time if arguments.cpu else time.perf_counter)
    for name in arguments.tables:
        ours, theirs, rows = fitted(arguments, name)
        print(name, flush=True)
        compare(time_of, ours, theirs, rows)
        if not arguments.default:
            costs(time_of, ours, rows)


if __name__ == "__main__":
    main()
