"""Mean test log-likelihood on the twenty binary density-estimation sets, beside the published figures.

Usage: python benchmarks/binary_sets.py DATA_FOLDER [STRUCTURE ...] [--sets NAME ...] [--tune] [--validation]

A structure is "auto" or the name of one in credalpc, such as LearnSPN. It is fitted to the training rows
with its defaults, or with --tune for each setting of a small grid, of which the validation rows choose one.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.model_selection import ParameterGrid

import credalpc as cp

#: LearnSPN, RAT-SPN and ID-SPN in Table 1 of Peharz et al., "Random Sum-Product Networks" (UAI 2019).
PUBLISHED = {
    "nltcs": (-6.11, -6.01, -6.02),
    "msnbc": (-6.11, -6.04, -6.04),
    "kdd": (-2.18, -2.13, -2.13),
    "plants": (-12.99, -13.44, -12.54),
    "jester": (-53.48, -52.97, -52.86),
    "baudio": (-40.50, -39.96, -39.79),
    "bnetflix": (-57.33, -56.85, -56.36),
    "accidents": (-30.04, -35.49, -26.98),
    "tretail": (-11.04, -10.91, -10.85),
    "pumsb_star": (-24.78, -32.53, -22.41),
    "dna": (-82.52, -97.23, -81.21),
    "kosarek": (-10.99, -10.89, -10.60),
    "msweb": (-10.25, -10.12, -9.73),
    "book": (-35.89, -34.68, -34.14),
    "tmovie": (-52.49, -53.63, -51.51),
    "cwebkb": (-158.20, -157.53, -151.84),
    "cr52": (-85.07, -87.37, -83.35),
    "c20ng": (-155.93, -152.06, -151.47),
    "bbc": (-250.69, -252.14, -248.93),
    "ad": (-19.73, -48.47, -19.05),
}
#: The published column that a structure is held against. Any other meets the best, ID-SPN.
COLUMNS = {"LearnSPN": 0, "RatSPN": 1}
GRIDS = {"LearnSPN": {"threshold": [1e-3, 1e-4, 1e-6]}}


def fit(name, rows, tune):
    """Return the model with the best validation score, and its setting."""
    best = None
    for setting in ParameterGrid(GRIDS.get(name, {}) if tune else {}):
        structure = name if name == "auto" else getattr(cp, name)(**setting)
        model = cp.CircuitDensity(structure, random_state=0).fit(rows["train"])
        score = model.score(rows["valid"])
        if best is None or score > best[0]:
            best = score, model, setting
    return best[1:]


def run(name, arguments):
    part = "valid" if arguments.validation else "test"
    print(f"{name:12}{part:>9}{'published':>11}{'seconds':>9}")
    lines = []
    for dataset in arguments.sets:
        rows = dict(np.load(arguments.data / "debd" / f"{dataset}.npz"))
        start = time.perf_counter()
        model, setting = fit(name, rows, arguments.tune)
        seconds = time.perf_counter() - start
        score, published = model.score(rows[part]), PUBLISHED[dataset][COLUMNS.get(name, 2)]
        print(f"{dataset:12}{score:9.2f}{published:11.2f}{seconds:9.1f}   {setting or ''}", flush=True)
        lines.append((score, published, seconds))
    score, published, seconds = np.mean(lines, axis=0)
    verdict = "" if arguments.validation else "met" if score >= published else "MISSED"
    print(f"{'mean':12}{score:9.2f}{published:11.2f}{seconds:9.1f}   {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("structures", nargs="*", default=["LearnSPN"])
    parser.add_argument("--sets", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--tune", action="store_true", help="choose from a grid on the validation rows")
    parser.add_argument("--validation", action="store_true", help="score validation rows, not test rows")
    arguments = parser.parse_args()
    for name in arguments.structures:
        run(name, arguments)


if __name__ == "__main__":
    main()
