"""SPFlow's side of spflow.py. It runs in SPFlow's own environment, and prints its figures as JSON.

Usage: python spflow_peer.py likelihood CIRCUIT.json ROWS.npy
       python spflow_peer.py learn TRAIN.npy TEST.npy
"""

import json
import sys
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
from spn.algorithms.Inference import log_likelihood
from spn.algorithms.LearningWrappers import learn_parametric
from spn.structure.Base import Context, Product, Sum, assign_ids, rebuild_scopes_bottom_up
from spn.structure.leaves.parametric.Parametric import Categorical, Gaussian


def build(entry):
    """SPFlow writes JSON but cannot read it."""
    ((family, fields),) = entry.items()
    if family == "Gaussian":
        return Gaussian(fields["mean"], fields["stdev"], scope=fields["scope"])
    if family == "Categorical":
        return Categorical(fields["p"], scope=fields["scope"])
    children = [build(child) for child in fields["children"]]
    return Sum(fields["weights"], children) if family == "Sum" else Product(children)


def likelihood(circuit_path, rows_path):
    circuit = rebuild_scopes_bottom_up(assign_ids(build(json.loads(Path(circuit_path).read_text()))))
    rows = np.load(rows_path)
    return {
        "table": min(timeit.repeat(lambda: log_likelihood(circuit, rows), number=1, repeat=3)),
        "row": min(timeit.repeat(lambda: log_likelihood(circuit, rows[:1]), number=1, repeat=5)),
        "values": log_likelihood(circuit, rows[:200]).ravel().tolist(),
    }


def learn(train_path, test_path):
    train = np.load(train_path)
    context = Context(parametric_types=[Gaussian] * (train.shape[1] - 1) + [Categorical]).add_domains(train)
    start = time.perf_counter()
    circuit = learn_parametric(train, context)
    seconds = time.perf_counter() - start
    scores = log_likelihood(circuit, np.load(test_path))
    return {"seconds": seconds, "mean": float(scores.mean()), "median": float(np.median(scores))}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({"likelihood": likelihood, "learn": learn}[sys.argv[1]](*sys.argv[2:])))
