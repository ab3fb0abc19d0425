"""Guarantees, costs, novelty and memory of the default classifier, beside their targets.

Usage: python benchmarks/caution.py DATA_FOLDER [--parts coverage max-error cost novelty memory] [--splits 3]
"""

import argparse
import time
import tracemalloc
import warnings

import numpy as np
import pandas as pd
from mapie.classification import SplitConformalClassifier
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from tables import BENCHMARK, as_codes, knock_out, load, split

import credalpc as cp


def report(title, rows, *targets):
    table = pd.DataFrame(rows).groupby("table", sort=False).mean()
    table.loc["mean"] = table.mean()
    print(
        f"\n{title}\n{table.round(3).to_string()}", *(f"target: {t}" for t in targets), sep="\n", flush=True
    )


def each_split(arguments):
    for name in arguments.tables:
        X, y = load(arguments.data, name)
        for seed in range(arguments.splits):
            yield name, seed, X, y, *split(y, seed)


def mapie_sets(codes, y, fitted, held, test, seed):
    """Split conformal sets on a random forest, with its top class added to the empty ones."""
    forest = RandomForestClassifier(random_state=seed, n_jobs=-1).fit(codes[fitted], y[fitted])
    known = held[np.isin(y[held], forest.classes_)]
    conformal = SplitConformalClassifier(forest, confidence_level=0.9).conformalize(codes[known], y[known])
    top, sets = conformal.predict_set(codes[test])
    sets = sets[:, :, 0]
    return sets | ((top[:, None] == forest.classes_) & ~sets.any(axis=1, keepdims=True)), forest.classes_


def coverage(arguments):
    rows = []
    for name, seed, X, y, train, test in each_split(arguments):
        fitted, held = train_test_split(train, test_size=0.2, random_state=seed)
        model = cp.CredalClassifier(epsilon=0, random_state=seed, novelty_threshold=None)
        model = model.fit(X.iloc[fitted], y[fitted]).calibrated(X.iloc[held], y[held], cp.Coverage(0.9))
        ours, (theirs, classes) = (
            model.predict_set(X.iloc[test]),
            mapie_sets(as_codes(X), y, fitted, held, test, seed),
        )
        rows.append(
            {
                "table": name,
                "coverage": cp.metrics.coverage(y[test], ours, model.classes_),
                "size": cp.metrics.set_size(ours),
                "MAPIE coverage": cp.metrics.coverage(y[test], theirs, classes),
                "MAPIE size": cp.metrics.set_size(theirs),
            }
        )
    report("Coverage(0.9)", rows, "coverage at least 0.9 less sampling error", "size at most MAPIE's")


def max_error(arguments, rate=0.05, held_rows=1000):
    """The test rows stand for the population, so each run's true error is known exactly."""
    rows = []
    for name, seed, X, y, train, test in each_split(arguments):
        model = cp.CredalClassifier(epsilon=0, random_state=seed, novelty_threshold=None)
        model.fit(X.iloc[train], y[train])
        X, y, rng = X.iloc[test], y[test], np.random.default_rng(seed)
        robustness, wrong = model.robustness(X), model.predict(X) != y
        curve = cp.metrics.risk_coverage_curve(~wrong, robustness)
        possible = curve.coverage[curve.risk <= rate].max(initial=0)
        for _ in range(arguments.runs):
            held = rng.integers(len(y), size=held_rows)
            try:
                level = model.calibrated(X.iloc[held], y[held], cp.MaxError(rate)).epsilon_
            except cp.GuaranteeError:
                level = np.inf
            answered = robustness > level
            violated = wrong[answered].sum() > rate * answered.sum()
            rows.append(
                {
                    "table": name,
                    "violated": violated,
                    "refused": level > 1,
                    "answered": answered.mean(),
                    "possible": possible,
                }
            )
    report(f"MaxError({rate}) from {held_rows} held-out rows", rows, "violated at most 0.05")


def cost(arguments):
    X, y = load(arguments.data, "german")
    costs, rows = {("2", "1"): 5}, []
    for seed in range(max(arguments.splits, 10)):
        train, test = split(y, seed)
        row = {"table": "german"}
        for name, given in ("with costs", costs), ("without", None):
            model = cp.CredalClassifier(costs=given, random_state=seed).fit(X.iloc[train], y[train])
            row[name] = cp.metrics.mean_cost(y[test], model.predict(X.iloc[test]), costs)
        rows.append(row)
    report("Mean cost where a missed bad credit costs 5", rows, "at most 0.55 with costs")


def novelty(arguments):
    cp.CredalClassifier(cp.NaiveBayes()).fit(*load(arguments.data, "miceprotein"))  # compile before timing
    rows = []
    for name, seed, X, y, train, test in each_split(arguments):
        seconds = []
        for threshold in None, 2.5:
            model = cp.CredalClassifier(
                cp.NaiveBayes(), epsilon=0, random_state=seed, novelty_threshold=threshold
            )
            start = time.process_time()
            model.fit(X.iloc[train], y[train])
            seconds.append(time.process_time() - start)
        rng, ordinary = np.random.default_rng(seed), X.iloc[test].reset_index(drop=True)
        # Every value is an ordinary one for its column; only the combinations are new.
        shuffled = ordinary.apply(
            lambda column, rng=rng: column.take(rng.permutation(len(column))).reset_index(drop=True)
        )
        row = {"table": name, "fit seconds": seconds[1] - seconds[0]}
        for share in 0, 0.3, 0.7:
            row[f"ordinary {share:.0%}"] = model.is_novel(knock_out(ordinary, share, seed)).mean()
        for share in 0, 0.3:
            row[f"shuffled {share:.0%}"] = model.is_novel(knock_out(shuffled, share, seed)).mean()
        numbers = [c.name for c in model.columns_ if c.kind == "number" and not c.set_aside]
        if numbers:
            column = rng.choice(numbers)
            far = ordinary.assign(**{column: X[column].max() + 2 * (X[column].max() - X[column].min())})
            row["one far cell"] = model.is_novel(far).mean()
        both, labels = pd.concat([ordinary, shuffled]), np.repeat([0, 1], len(test))
        peer = IsolationForest(random_state=seed).fit(np.nan_to_num(as_codes(X.iloc[train])))
        row["AUC"] = roc_auc_score(labels, model.novelty(both))
        row["IsolationForest"] = roc_auc_score(labels, -peer.score_samples(np.nan_to_num(as_codes(both))))
        rows.append(row)
    report("Share of rows called novel, by share of cells missing; AUC on shuffled rows", rows)


def memory(arguments, count=10_000_000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 5)).astype(np.float32)
    X[:, 4] = rng.choice([10, 20, 30], count)
    frame = pd.DataFrame(X[:, :4], copy=False).add_prefix("x").assign(x4=pd.Categorical(X[:, 4]))
    y = X[:2000, 0] + X[:2000, 1] > 0
    model = cp.CredalClassifier(cp.PerClass(cp.LearnSPN()), categorical_features=[4], random_state=0)
    model.fit(X[:2000], y).decide(X[:10])
    print(f"\nPeak MB beyond input and output for {count:,} rows (target: under 200)")
    for method in (
        "predict",
        "predict_proba",
        "predict_set",
        "predict_bounds",
        "robustness",
        "novelty",
        "decide",
    ):
        for kind, table in ("array", X), ("frame", frame):
            tracemalloc.start()
            answer = getattr(model, method)(table)
            kept, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            del answer
            print(f"{method:15} {kind} {(peak - kept) / 1e6:6.0f}", flush=True)


PARTS = {"coverage": coverage, "max-error": max_error, "cost": cost, "novelty": novelty, "memory": memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tables", nargs="+", default=BENCHMARK)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--runs", type=int, default=20, help="calibrations for each split of max-error")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cp.UnseenCategoryWarning)
    for part in arguments.parts:
        PARTS[part](arguments)
