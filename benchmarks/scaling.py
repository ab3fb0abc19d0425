"""Time and peak memory at ten times the usual rows, columns and classes, beside the growth the job needs.

Usage: python benchmarks/scaling.py [--models default forest ...] [--rows 2000] [--columns 20] [--classes 3]

The tables are generated. Everything runs on one thread, and memory is the peak beyond what the process held before,
which takes Linux to measure. More rows for `decide` means more rows scored by the same model.
"""

import argparse
import ctypes
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import seconds

import credalpc as cp

MODELS = {
    "default": "auto",
    "forest": cp.Forest(),
    "learnspn": cp.LearnSPN(),
    "mixture": cp.GaussianMixture(),
    "naive-bayes": cp.NaiveBayes(),
}
TREES, FULL_COVARIANCE = ("default", "forest", "learnspn"), ("default", "mixture")
#: Timings differ by this factor between runs, and as a table outgrows the processor's cache.
NOISE = 1.5
#: A smaller peak is mostly the allocator's own slack.
LEAST_MEGABYTES = 8


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def needed(model, job, axis):
    """How much longer ten times the size must take, and why. The default may also change its structure."""
    if axis == "rows" and job == "fit" and model in TREES:
        return 13, "n log n for a tree"
    if axis == "columns" and (model in FULL_COVARIANCE or (model, job) == ("learnspn", "fit")):
        return 100, "pairs of columns"
    if (model, job, axis) == ("learnspn", "decide", "classes"):
        return 100, "a pass for each rival, over a tree with parts for each class"
    return 10, "linear"


def table(rows, columns, classes, seed):
    """Overlapping classes of two clusters each, seen through correlated columns, a fifth of them categories."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    centres, mixing = fixed.normal(size=(2 * classes, 8)), fixed.normal(size=(8, columns))
    cluster = rng.integers(2 * classes, size=rows)
    X = (centres[cluster] + rng.normal(size=(rows, 8))) @ mixing + rng.normal(size=(rows, columns))
    X[:, ::5] = X[:, ::5] > 0
    return X, cluster // 2


def megabytes(entry):
    return int(re.search(rf"{entry}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(function, *arguments):
    ctypes.CDLL(None).malloc_trim(0)  # Memory that the allocator has kept would hide part of the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return Cost(seconds(lambda: function(*arguments)), megabytes("VmHWM") - before)


def classifier(name):
    return cp.CredalClassifier(MODELS[name], random_state=0, n_jobs=1)


def costs(name, usual):
    """The cost of each job at the usual size (under None), and with each axis ten times as long."""
    found, models = {}, {}
    for axis in (None, *usual):
        size = {key: value * (10 if key == axis else 1) for key, value in usual.items()}
        models[axis] = classifier(name)
        found["fit", axis] = measure(models[axis].fit, *table(**size, seed=1))
        scorer, (X, _) = models[None if axis == "rows" else axis], table(**size, seed=2)
        scorer.decide(X[:64])  # Compile what this model needs.
        found["decide", axis] = measure(scorer.decide, X)
        if name == "default":
            print(f"For {size}, the default chose {models[axis].structure_}")
    return found


def report(name, found, axes):
    for job in ("fit", "decide"):
        usual = found[job, None]
        print(f"{name:<12}{job:<8}{'usual':<14}{usual.seconds:>8.3f}{'':>8}{usual.megabytes:>8.0f}")
        for axis in axes:
            large, (growth, why) = found[job, axis], needed(name, job, axis)
            slower = large.seconds / usual.seconds
            bigger = max(large.megabytes, LEAST_MEGABYTES) / max(usual.megabytes, LEAST_MEGABYTES)
            verdict = "   MISSED" if max(slower, bigger) > NOISE * growth else ""
            print(
                f"{'':<20}{'10 x ' + axis:<14}{large.seconds:>8.3f}{slower:>7.1f}x{large.megabytes:>8.0f}"
                f"{bigger:>7.1f}x   {growth}x, {why}{verdict}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    usual = {"rows": 2000, "columns": 20, "classes": 3}
    for axis, size in usual.items():
        parser.add_argument(f"--{axis}", type=int, default=size)
    options = parser.parse_args()
    print(f"{'':<34}{'seconds':>8}{'growth':>8}{'MB':>8}{'growth':>8}   target: no more than the job needs")
    for name in options.models:
        X, y = table(300, 10, 3, seed=0)
        classifier(name).fit(X, y).decide(X)  # Compile before measuring.
        report(name, costs(name, {axis: getattr(options, axis) for axis in usual}), usual)


if __name__ == "__main__":
    main()
