"""What bounds cost for a table of queries, as multiples of the precise log-likelihood of the same rows.

Usage: python benchmarks/query_costs.py CASES_FOLDER [--rows 20000]

CASES_FOLDER holds TABLE/cdtree.json, TABLE/cddag.json and TABLE/rows.csv, as SPFlow writes them.
"""

import argparse
import time
import timeit
from pathlib import Path

import numpy as np
from exactness import shared_dag

import credalpc as cp
from credalpc.model.nodes import in_order

TARGETS = {"contamination": 3, "intervals": 8, "variation": 8, "conditional": 20, "moment": 20}


def with_intervals(circuit):
    """Intervals around each sum, or None if there are blocks, whose units would have to share one set."""
    if circuit.layout.widths.max() > 1:
        return None
    root = circuit.root()
    for node in in_order(root):
        if isinstance(node, cp.Sum):
            (weights,) = node.weights
            node.imprecision = cp.Intervals(0.8 * weights, np.minimum(weights + 0.1, 1))
    return cp.CredalCircuit(root, circuit.variables)


def report(name, circuit, rows):
    target, first = circuit.variables[-1], circuit.variables[0]
    given = rows.copy()
    given[:, [0, -1]] = np.nan
    contaminated, variation = circuit.credal(cp.Contamination(0.1)), circuit.credal(cp.TotalVariation(0.1))
    intervals = with_intervals(circuit)
    for own in filter(None, (circuit, contaminated, variation, intervals)):
        own.n_jobs = 1
    jobs = {
        "precise": lambda: circuit.log_likelihood(rows),
        "contamination": lambda: contaminated.log_likelihood(rows),
        "intervals": lambda: intervals and intervals.log_likelihood(rows),
        "variation": lambda: variation.log_likelihood(rows),
        "conditional": lambda: contaminated.probability({target: 0}, given),
        "moment": lambda: contaminated.expectation({first: cp.Moment(1)}, given),
    }
    times = {
        job: min(timeit.repeat(run, timer=time.process_time, number=1, repeat=4)) for job, run in jobs.items()
    }
    ratios = {job: times[job] / times["precise"] for job in TARGETS}
    ratios["intervals"] *= 1 if intervals else np.nan
    cells = "".join(f"{ratio:13.1f}x{'!' if ratio > TARGETS[job] else ' '}" for job, ratio in ratios.items())
    print(f"{name:18}{times['precise'] / len(rows) * 1e6:8.2f} us{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--rows", type=int, default=20_000)
    arguments = parser.parse_args()
    print(f"{'one thread':18}{'per row':>11}" + "".join(f"{job:>14} " for job in TARGETS))
    print(f"{'target; ! misses':29}" + "".join(f"{target:13}x " for target in TARGETS.values()))
    for table in ("robot", "gesture", "texture"):
        rows = np.loadtxt(arguments.cases / table / "rows.csv", delimiter=",", skiprows=1)
        for kind in ("cdtree", "cddag"):
            circuit = cp.read_spflow(arguments.cases / table / f"{kind}.json")
            report(f"{table} {kind}", circuit, np.tile(rows, (arguments.rows // len(rows), 1)))
    circuit = shared_dag(200, np.random.default_rng(0))
    report("shared, 200 sums", circuit, circuit.sample(arguments.rows, random_state=0))
    rows = np.loadtxt(arguments.cases / "robot" / "rows.csv", delimiter=",", skiprows=1)
    for name, structure in ("robot RatSPN", cp.PerClass(cp.RatSPN())), ("robot Forest", cp.Forest()):
        model = cp.CredalClassifier(structure, epsilon=0, random_state=0).fit(rows[:, :-1], rows[:, -1])
        report(name, model.circuit_, np.tile(rows, (arguments.rows // len(rows) // 10, 1)))


if __name__ == "__main__":
    main()
