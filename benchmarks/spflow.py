"""Speed beside SPFlow 0.0.41 in one run, and the memory that ten million rows need.

Usage: python benchmarks/spflow.py DATA_FOLDER CASES_FOLDER SPFLOW_PYTHON [--parts queries learning memory]

DATA_FOLDER holds tables/gesture.csv, and CASES_FOLDER holds TABLE/cdtree.json and TABLE/rows.csv.
SPFlow needs Python 3.11 with numpy 1.23.5, scipy 1.10.1, scikit-learn 1.2.2, pandas 1.5.3, networkx 2.8.8,
lark-parser 0.12.0, statsmodels 0.14.1, matplotlib, sympy and tqdm; install spflow itself with --no-deps.
"""

import argparse
import json
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
import tables

import credalpc as cp

CIRCUITS = ("robot", "gesture", "texture")
ROWS = 20_000


def peer(arguments, job, *inputs):
    """Run a job of the peer script on paths and arrays, and return its figures."""
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for position, item in enumerate(inputs):
            paths.append(item if isinstance(item, Path) else Path(folder) / f"{position}.npy")
            if not isinstance(item, Path):
                np.save(paths[-1], item)
        command = [arguments.python, Path(__file__).with_name("spflow_peer.py"), job, *paths]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def fastest(function, repeat):
    """Return the best time of a few calls, after one that compiles."""
    function()
    return min(timeit.repeat(function, number=1, repeat=repeat))


def report(what, ours, theirs, target):
    verdict = "met" if theirs / ours >= target else "MISSED"
    print(
        f"{what:32} {ours * 1e3:10.3f} ms   SPFlow {theirs * 1e3:10.1f} ms"
        f"   {theirs / ours:7.1f}x   target {target}x   {verdict}",
        flush=True,
    )


def case(arguments, name, count):
    """Return a class-discriminative circuit, and its test rows repeated to ``count``."""
    rows = np.loadtxt(arguments.cases / name / "rows.csv", delimiter=",", skiprows=1)
    return cp.read_spflow(arguments.cases / name / "cdtree.json"), np.tile(rows, (count // len(rows), 1))


def compare_queries(arguments, name):
    circuit, rows = case(arguments, name, ROWS)
    target, row = circuit.variables[-1], rows[:1]
    theirs = peer(arguments, "likelihood", arguments.cases / name / "cdtree.json", rows)
    np.testing.assert_allclose(circuit.log_likelihood(rows[:200]), theirs["values"], rtol=1e-9)
    report(f"{name}: log_likelihood", fastest(lambda: circuit.log_likelihood(rows), 20), theirs["table"], 100)
    report(f"{name}: robustness", fastest(lambda: circuit.robustness(rows, target), 10), theirs["table"], 15)
    report(
        f"{name}: robustness, one row",
        fastest(lambda: circuit.robustness(row, target), 200),
        theirs["row"],
        100,
    )


def queries(arguments):
    print(f"Ours against SPFlow's log-likelihood, on {ROWS:,} rows or one")
    for name in CIRCUITS:
        compare_queries(arguments, name)


def learning(arguments):
    print("LearnSPN on gesture and its class, both with their defaults")
    X, y = tables.load(arguments.data, "gesture")
    train, test = tables.split(y, seed=0)
    features = X.to_numpy(dtype=float)
    features = (features - features[train].mean(axis=0)) / features[train].std(axis=0)
    table = np.column_stack([features, np.unique(y, return_inverse=True)[1]])
    model = cp.CircuitDensity(cp.LearnSPN(), categorical_features=[features.shape[1]], random_state=0)
    ours = fastest(lambda: model.fit(table[train]), 3)
    scores = model.score_samples(table[test])
    theirs = peer(arguments, "learn", table[train], table[test])
    report("gesture: learning", ours, theirs["seconds"], 20)
    print(
        f"gesture: test log-likelihood, mean {scores.mean():.2f} (SPFlow {theirs['mean']:.2f}),"
        f" median {np.median(scores):.2f} (SPFlow {theirs['median']:.2f})"
        f"   {'met' if scores.mean() >= theirs['mean'] else 'MISSED'}"
    )


def resident(field):
    """Return this process's current (VmRSS) or peak (VmHWM) memory in bytes, as Linux reports it."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def memory(arguments):
    print("Peak memory beyond input and output, on 10,000,000 rows of robot")
    circuit, rows = case(arguments, "robot", 10_000_000)
    jobs = {
        "log_likelihood": circuit.log_likelihood,
        "robustness": lambda X: circuit.robustness(X, circuit.variables[-1]),
    }
    for name, job in jobs.items():
        job(rows[:ROWS])
        # Start the peak afresh from the current size.
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        output = job(rows).nbytes
        extra = (resident("VmHWM") - before - output) / 1e6
        print(f"{name:32} {extra:10.1f} MB   target under 200 MB   {'met' if extra < 200 else 'MISSED'}")


def main():
    parts = {"queries": queries, "learning": learning, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", type=Path)
    parser.add_argument("python", help="the Python of an environment that has SPFlow 0.0.41")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
