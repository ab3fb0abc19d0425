"""The default classifier beside scikit-learn's forests and boosting, with each figure's target.

Usage: python benchmarks/classifiers.py DATA_FOLDER [--parts quality speed scale coverage max-error cost]

Every model gets the same number of threads, one by default. With one, times are processor times.
"""

import argparse
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import caution
import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from tables import BENCHMARK, as_codes, knock_out, load, split
from threadpoolctl import threadpool_limits

import credalpc as cp

RIVALS = {
    "forest": lambda seed, threads: RandomForestClassifier(random_state=seed, n_jobs=threads),
    "extra": lambda seed, threads: ExtraTreesClassifier(random_state=seed, n_jobs=threads),
    "boosting": lambda seed, threads: HistGradientBoostingClassifier(random_state=seed),
}


def timed(threads, function, *arguments, repeats=1):
    """The shortest of some runs, in seconds."""
    clock, seconds = time.process_time if threads == 1 else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        function(*arguments)
        seconds.append(clock() - start)
    return min(seconds)


def verdict(what, value, relation, target):
    met = value >= target if relation == "at least" else value <= target
    print(f"{what:58} {value:8.3f}   target {relation} {target:g}: {'met' if met else 'MISSED'}", flush=True)


def each_split(arguments):
    for name in arguments.tables:
        X, y = load(arguments.data, name)
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.splits):
            yield name, seed, X, y, *split(y, seed)


def expected_u65_sets(probabilities):
    """The most probable classes, as many as give the highest expected u65."""
    order, sizes = np.argsort(-probabilities, axis=1), np.arange(1, probabilities.shape[1] + 1)
    utilities = np.take_along_axis(probabilities, order, axis=1).cumsum(axis=1) * (
        1.6 / sizes - 0.6 / sizes**2
    )
    return np.argsort(order, axis=1) <= utilities.argmax(axis=1)[:, np.newaxis]


def scores(model, threads, X, holed, y, train, test):
    seconds = timed(threads, model.fit, X[train], y[train])
    X, holed, y = X[test], holed[test], y[test]
    probabilities, ours = model.predict_proba(X), isinstance(model, cp.CredalClassifier)
    correct = model.classes_[probabilities.argmax(axis=1)] == y
    by_probability = cp.metrics.risk_coverage_area(correct, probabilities.max(axis=1))
    sets = model.predict_set(X) if ours else expected_u65_sets(probabilities)
    return {
        "accuracy": correct.mean(),
        "30% missing": np.mean(model.predict(holed) == y),
        "AURC": cp.metrics.risk_coverage_area(correct, model.robustness(X)) if ours else by_probability,
        "AURC by probability": by_probability,
        "u65": cp.metrics.u65(y, sets, model.classes_),
        "fit seconds": seconds,
    }


def warm_up():
    """Compile, or load compiled code, before anything is timed."""
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 4)) < 0.05, np.nan, rng.normal(size=(300, 4)))
    for structure in "auto", cp.KernelForest(), cp.GaussianMixture():
        cp.CredalClassifier(structure).fit(X, X[:, 0] > X[:, 1]).decide(X)


def quality(arguments):
    rows, threads = [], arguments.threads
    for name, seed, X, y, train, test in each_split(arguments):
        holed, model = knock_out(X, 0.3, seed), cp.CredalClassifier(random_state=seed, n_jobs=threads)
        rows.append(
            {"table": name, "model": "ours", **scores(model, threads, X.iloc, holed.iloc, y, train, test)}
        )
        print(f"{name} {seed}: {model.description_}", file=sys.stderr)
        for rival in arguments.rivals:
            own = scores(RIVALS[rival](seed, threads), threads, as_codes(X), as_codes(holed), y, train, test)
            rows.append({"table": name, "model": rival, **own})
    table = pd.DataFrame(rows).groupby(["table", "model"], sort=False).mean()
    for measure in table:
        print(f"\n{measure}\n{table[measure].unstack(sort=False).round(3).to_string()}")
    means = table.groupby("model", sort=False).mean()
    print(f"\nMeans\n{means.round(4).to_string()}\n")
    ours, theirs = means.loc["ours"], means.drop("ours")
    if len(theirs):
        for measure, target in ("accuracy", 1.0), ("30% missing", 2.5), ("u65", 0.5):
            lead = 100 * (ours[measure] - theirs[measure].max())
            verdict(f"{measure}: points above the best rival", lead, "at least", target)
        verdict(
            "AURC by robustness, over the best rival's", ours["AURC"] / theirs["AURC"].min(), "at most", 0.95
        )
        print(
            f"{'AURC by our top probability, likewise':58} {ours['AURC by probability'] / theirs['AURC'].min():8.3f}"
        )
    if "forest" in theirs.index:
        verdict(
            "fit time over the random forest's",
            ours["fit seconds"] / theirs["fit seconds"]["forest"],
            "at most",
            6,
        )


def trees_in(structure):
    structure = getattr(structure, "forest", structure)
    return getattr(structure, "n_trees", 100)


def speed(arguments, count=50_000):
    """Both `Forest` and the default model, each against a random forest with as many trees."""
    rows, threads = [], arguments.threads
    for name in arguments.tables:
        X, y = load(arguments.data, name)
        X, (train, test) = as_codes(X), split(y, 0)
        many = X[np.random.default_rng(0).choice(test, count)]
        for label, structure in ("Forest()", cp.Forest()), ("default", "auto"):
            ours = cp.CredalClassifier(structure, random_state=0, n_jobs=threads).fit(X[train], y[train])
            theirs = RandomForestClassifier(trees_in(ours.structure_), random_state=0, n_jobs=threads)
            theirs.fit(X[train], y[train])
            ours.robustness(many[:100])
            rows.append(
                {
                    "model": label,
                    "table": name,
                    "proba": timed(threads, ours.predict_proba, many, repeats=2),
                    "their proba": timed(threads, theirs.predict_proba, many, repeats=2),
                    "robustness": timed(threads, ours.robustness, many),
                    "one row": timed(threads, ours.predict_proba, many[:1], repeats=100),
                    "their one row": timed(threads, theirs.predict_proba, many[:1], repeats=10),
                }
            )
    for label, table in pd.DataFrame(rows).groupby("model", sort=False):
        table = table.drop(columns="model").set_index("table")
        print(
            f"\n{label}: milliseconds for {count:,} rows, and for one\n{(1000 * table).round(2).to_string()}\n"
        )
        total = table.sum()
        verdict("predict_proba: times as fast", total["their proba"] / total["proba"], "at least", 2)
        verdict("one row: times as fast", total["their one row"] / total["one row"], "at least", 20)
        verdict(
            "robustness over their predict_proba", total["robustness"] / total["their proba"], "at most", 5
        )


def fit_long_table(rows, threads):
    """The seconds, peak gigabytes, test accuracy and model of one fit on noisy classes in 50 columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows + 20_000, 50))
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + (X[:, 3] > 1) + X[:, 4:10].sum(axis=1) / 3
    y = np.digitize(signal + rng.normal(0, 0.5, len(X)), [-0.5, 0.7])
    model = cp.CredalClassifier(random_state=0, n_jobs=threads)
    with threadpool_limits(threads):
        warm_up()
        seconds = timed(threads, model.fit, X[:rows], y[:rows])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e9, model.score(X[rows:], y[rows:]), model.description_


def scale(arguments):
    results = []
    for rows in arguments.rows // 10, arguments.rows:
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
            results.append(fresh.submit(fit_long_table, rows, arguments.threads).result())
        print("{:,} rows: {:.1f} s, {:.2f} GB, accuracy {:.3f}, {}".format(rows, *results[-1]), flush=True)
    verdict("peak GB, with the table itself", results[1][1], "at most", 8)
    print(f"{'time for ten times the rows':58} {results[1][0] / results[0][0]:8.3f}   target about 10")


PARTS = {"quality": quality, "speed": speed, "scale": scale}
PARTS |= {name: caution.PARTS[name] for name in ("coverage", "max-error", "cost")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tables", nargs="+", default=BENCHMARK)
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0, help="the defaults were developed on 100 and up")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the long table")
    parser.add_argument("--runs", type=int, default=20, help="calibrations for each split of max-error")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cp.UnseenCategoryWarning)
    with threadpool_limits(arguments.threads):
        warm_up()
        for part in arguments.parts:
            PARTS[part](arguments)
