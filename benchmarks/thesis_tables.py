"""Accuracy of the thesis's two trees on its five tables, as means over stratified 70/30 splits.

Usage: python benchmarks/thesis_tables.py DATA_FOLDER [--splits 10]
"""

import argparse

import numpy as np
import tables

import credalpc as cp

#: What the thesis's own code scores on one split, with its Tree and its CD-Tree alike.
THESIS = {"authent": 0.976, "diabetes": 0.736, "gesture": 0.456, "robot": 0.787, "texture": 0.917}


def accuracy(structure, X, y, seed):
    train, test = tables.split(y, seed)
    classifier = cp.CredalClassifier(structure, epsilon=0.0, random_state=seed)
    return classifier.fit(X.iloc[train], y[train]).score(X.iloc[test], y[test])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--splits", type=int, default=10)
    arguments = parser.parse_args()
    print(f"{'':10}{'LearnSPN()':>12}{'PerClass(LearnSPN())':>22}{'target':>8}")
    for name, target in THESIS.items():
        X, y = tables.load(arguments.data, name)
        tree, per_class = (
            np.mean([accuracy(structure, X, y, seed) for seed in range(arguments.splits)])
            for structure in (cp.LearnSPN(), cp.PerClass(cp.LearnSPN()))
        )
        verdict = "met" if per_class >= target else "MISSED"
        print(f"{name:10}{tree:12.3f}{per_class:22.3f}{target:8.3f}   {verdict}", flush=True)


if __name__ == "__main__":
    main()
