"""How often one pass is exact on shared DAGs, how wide the gap is, and how long branching takes.

Usage: python benchmarks/exactness.py [--sums 50 200 1000] [--circuits 5] [--rows 20]

Each circuit is a random layered DAG over a binary tree of Gaussian variables. Every region has the same number
of sums, each mixing products of sums drawn at random from its two halves, and all three classes draw on the same
top regions. Rows are sampled from the circuit.
"""

import argparse
import time

import numpy as np

import credalpc as cp
from credalpc.queries.asking import rows_of
from credalpc.queries.branching import Branching
from credalpc.queries.classes import ClassQueries
from credalpc.queries.query import Query
from credalpc.queries.settable import dial_table

CLASSES, PER_REGION, TERMS = 3, 4, 3
LIMIT = 1.0  # seconds for one comparison


def shared_dag(sums, rng):
    """A circuit with about this many sums. Its last variable is the class."""

    def mixture(term):
        return cp.Sum([term() for _ in range(TERMS)], rng.dirichlet(np.full(TERMS, 2.0)))

    def region(names, count):
        if len(names) == 1:
            return [mixture(lambda: cp.Gaussian(names[0], rng.normal(0, 2), 1)) for _ in range(count)]
        halves = [region(half, PER_REGION) for half in (names[: len(names) // 2], names[len(names) // 2 :])]
        return [mixture(lambda: cp.Product([h[rng.integers(len(h))] for h in halves])) for _ in range(count)]

    for variables in range(2, sums):
        names = [f"x{index}" for index in range(variables)]
        tops = region(names, CLASSES)
        root = cp.Sum([cp.Product([top, cp.Indicator("y", y)]) for y, top in enumerate(tops)])
        circuit = cp.Circuit(root, [*names, "y"])
        if circuit.stats()["sums"] >= sums - PER_REGION:
            return circuit
    raise ValueError(f"no circuit has {sums} sums")


def comparisons(circuit, rows):
    """The seconds to settle the best class against each rival, 10% above the one-pass robustness."""
    target = len(circuit.variables) - 1
    table = dial_table(circuit.layout, "contamination", False)
    queries = ClassQueries(circuit.layout, target, table)
    branching = Branching(table, Query(target=target), 10**9)
    best = circuit.predict_proba(rows, "y").argmax(axis=1)
    for row, winner, level in zip(rows, best, circuit.robustness(rows, "y"), strict=True):
        for rival in set(range(CLASSES)) - {winner}:
            branching.start(rows_of(circuit.layout, row[np.newaxis]))
            queries.lead(branching, winner, rival, 0.0)
            start = time.process_time()
            branching.passes_left = 200
            lead = queries.lead(branching, winner, rival, min(1.1 * level, 1.0))
            if not lead.exact:
                branching.passes_left = int(200 * LIMIT / (time.process_time() - start))
                start = time.process_time()
                lead = queries.lead(branching, winner, rival, min(1.1 * level, 1.0))
            seconds = time.process_time() - start
            yield seconds if lead.exact else np.inf, branching.passes_left < 199


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sums", type=int, nargs="+", default=[50, 200, 1000])
    parser.add_argument("--circuits", type=int, default=5)
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(
        "sums   one pass exact   outer width   inner-outer gap   settled in 1 s   of those left open   median, 95%"
    )
    for sums in arguments.sums:
        rng, exact, widths, gaps, results = np.random.default_rng([arguments.seed, sums]), [], [], [], []
        for _ in range(arguments.circuits):
            circuit = shared_dag(sums, rng)
            rows = circuit.sample(arguments.rows, random_state=rng)
            bounds = circuit.credal(cp.Contamination(0.01)).predict_bounds(rows, "y")
            exact.append(bounds.exact)
            widths.append(bounds.upper - bounds.lower)
            gaps.append(bounds.upper - bounds.inner_upper + bounds.inner_lower - bounds.lower)
            results += comparisons(circuit, rows)
        seconds, branched = np.array(results).T
        hard = seconds[branched > 0]
        median, most = np.quantile(hard, [0.5, 0.95], method="higher") * 1e3
        print(
            f"{sums:4}   {np.mean(exact):14.0%}   {np.mean(widths):11.4f}   {np.mean(gaps):15.4f}"
            f"   {np.mean(seconds <= LIMIT):14.1%}   {np.mean(hard <= LIMIT):11.1%} of {len(hard):3}"
            f"   {median:.1f} ms, {most:.0f} ms",
            flush=True,
        )
    print("Bounds are on class probabilities at epsilon 0.01. Target: 95% settled at 200 sums.")


if __name__ == "__main__":
    main()
