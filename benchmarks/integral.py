"""Integral circuits on tables: the error of each rule, how bounds settle, and a classifier beside a RAT-SPN.

python benchmarks/integral.py DATA [--parts rules bounds tables]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import stats
from tables import THESIS, load, split

import credalpc as cp

RULES = ("trapezoid", "midpoint", "simpson", "gauss-legendre")
CLASSIFIERS = {
    "PIC(HCLT)": cp.PIC(cp.HCLT()),
    "PIC(PerClass(RatSPN))": cp.PIC(cp.PerClass(cp.RatSPN())),
    "PerClass(RatSPN)": cp.PerClass(cp.RatSPN()),
}


def rules(options):
    """A latent root with two latent children, each of the three observed with noise."""

    def reading(name):
        return lambda z: cp.Gaussian(name, z, 0.5)

    def child(name, slope, noise):
        return cp.Integral([reading(name)], lambda z, parent: stats.norm.logpdf(z, slope * parent, noise))

    root = cp.Integral([reading("a"), child("b", 0.8, 0.6), child("c", -0.6, 0.8)], stats.norm.logpdf)
    latent = np.array([[1, 0.8, -0.6], [0.8, 1, -0.48], [-0.6, -0.48, 1]])
    exact = stats.multivariate_normal(cov=latent + 0.25 * np.eye(3), seed=0)
    X, counts = exact.rvs(1000), (8, 16, 32, 64, 128)
    print("Largest error of 1,000 log-likelihoods on (-8, 8), with", counts, "points")
    for rule in RULES:
        errors = [
            abs(root.materialize(n, rule, (-8, 8)).log_likelihood(X) - exact.logpdf(X)).max() for n in counts
        ]
        print(f"{rule:15}", *(f"{error:9.1e}" for error in errors))


def classifier(structure):
    training = cp.Adam(discriminative=0.9) if isinstance(structure, cp.PIC) else "auto"
    return cp.CredalClassifier(structure, training, epsilon=0.0, novelty_threshold=None, random_state=0)


def bounds(options):
    X, y = load(options.data, "diabetes")
    train, test = split(y, 0)
    model = classifier(cp.PIC(cp.HCLT(16))).fit(X.iloc[train], y[train])
    rows, found = X.iloc[test].assign(**{model.target_: None}), {}
    for points in (8, 16, 32, 64, 128, 256, 512):
        circuit = model.integral_.materialize(points)
        credal = circuit.credal(cp.Contamination(0.01))
        found[points] = [*credal.log_likelihood(rows), circuit.robustness(rows, model.target_)]
    print(
        "diabetes, trained on 16 points, epsilon 0.01: mean (largest) distance from the values at 512 points"
    )
    print(f"{'points':>6}{'lower log-likelihood':>22}{'upper':>22}{'robustness':>22}")
    finest = found.pop(512)
    for points, values in found.items():
        gaps = abs(np.subtract(values, finest))
        print(f"{points:6}", *(f"{gap.mean():11.1e} ({gap.max():.1e})" for gap in gaps))
    print(
        f"at 512 points: mean width {np.mean(finest[1] - finest[0]):.3f}, robustness {finest[2].mean():.3f}"
    )


def tables(options):
    print("One stratified 70/30 split. Risk is the area under the risk-coverage curve: lower is better.")
    print(f"{'':32}{'accuracy':>9}{'risk by robustness':>20}{'by probability':>16}{'exact':>7}{'fit':>7}")
    for name in options.tables:
        X, y = load(options.data, name)
        train, test = split(y, 0)
        for label, structure in CLASSIFIERS.items():
            model = classifier(structure)
            start = time.process_time()
            model.fit(X.iloc[train], y[train])
            took, rows = time.process_time() - start, X.iloc[test]
            right = model.predict(rows) == y[test]
            levels, exact = model.class_queries().robustness(model.encode(rows))
            risks = [
                cp.metrics.risk_coverage_area(right, s)
                for s in (levels, model.predict_proba(rows).max(axis=1))
            ]
            figures = f"{right.mean():9.3f}{risks[0]:20.4f}{risks[1]:16.4f}{exact.mean():7.2f}{took:6.0f}s"
            print(f"{name:10}{label:22}{figures}", flush=True)


def main():
    parts = {part.__name__: part for part in (rules, bounds, tables)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--tables", nargs="+", default=THESIS)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
