"""A forest's queries beside scikit-learn's random forest, with equal numbers of trees and threads.

Usage: python benchmarks/forest_speed.py DATA_FOLDER [--tables NAME ...] [--trees 100] [--threads 1] [--cpu]

The rows are drawn, with repeats, from each table's test rows. Ratios are the random forest's predict_proba
time over ours where a target asks us to be faster, and ours over its time otherwise.
"""

import argparse
import time
import timeit
import warnings

import numpy as np
import tables
from sklearn.ensemble import RandomForestClassifier

import credalpc as cp

TABLES = ("wdbc", "german", "gesture", "texture", "winequality_white", "phishing", "electricity", "splice")
ROWS, FEWER, FEWEST = 50_000, 2_000, 256


def measure(arguments, name):
    """Return seconds per row for each query."""
    frame, y = tables.load(arguments.data, name)
    X, (train, test) = tables.as_codes(frame), tables.split(y, 0)
    categorical = [j for j, column in enumerate(frame) if frame[column].dtype == "category"]
    shared = {"n_jobs": arguments.threads, "random_state": 0}
    theirs = RandomForestClassifier(arguments.trees, **shared).fit(X[train], y[train])
    ours = cp.CredalClassifier(
        cp.Forest(arguments.trees),
        epsilon=0.05,
        categorical_features=categorical,
        novelty_threshold=None,
        **shared,
    ).fit(X[train], y[train])
    rng = np.random.default_rng(0)
    rows = X[rng.choice(test, ROWS)]
    holed = np.where(rng.random(rows.shape) < 0.3, np.nan, rows)[:FEWEST]
    timer = time.process_time if arguments.cpu else time.perf_counter

    def per_row(query, table, repeat=3):
        query(table[:64])
        return min(timeit.repeat(lambda: query(table), timer=timer, number=1, repeat=repeat)) / len(table)

    return {
        "theirs": per_row(theirs.predict_proba, rows),
        "theirs, one row": per_row(theirs.predict_proba, rows[:1], 20),
        "proba": per_row(ours.predict_proba, rows),
        "proba, one row": per_row(ours.predict_proba, rows[:1], 100),
        "robustness": per_row(ours.robustness, rows, 2),
        "entry levels": per_row(
            lambda part: ours.class_queries().entry_levels(ours.encode(part)), rows[:FEWER]
        ),
        "bounds": per_row(ours.predict_bounds, rows[:FEWER]),
        "missing: proba": per_row(ours.predict_proba, holed, 2),
        "missing: robustness": per_row(ours.robustness, holed, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--tables", nargs="+", default=TABLES)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="time the processor, for a busy machine")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cp.UnseenCategoryWarning)
    for name in arguments.tables:
        times = measure(arguments, name)
        many, one = times["theirs"] / times["proba"], times["theirs, one row"] / times["proba, one row"]
        robustness = times["robustness"] / times["theirs"]
        verdict = "met" if many >= 2 and one >= 20 and robustness <= 5 else "MISSED"
        print(
            f"{name}: predict_proba {many:.1f}x faster (target 2), on one row {one:.0f}x (target 20), "
            f"robustness {robustness:.1f}x as long (target 5): {verdict}"
        )
        print(
            "  us per row:",
            "; ".join(f"{what} {1e6 * value:.1f}" for what, value in times.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
