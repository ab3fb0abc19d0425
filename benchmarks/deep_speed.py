"""Likelihood, both credal bounds and an EM step on 256 MNIST images, beside cirkit on equal circuits.

    python benchmarks/deep_speed.py DATA --peer-python VENV/bin/python

Each library runs alone in a process, whose peak memory is read after its training steps. Ours are a whole fit
by the structure's default trainer, from reading the images to the trained circuit. With
OMP_NUM_THREADS=1 both use one thread and the clock is processor time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

BATCH, STEPS = 256, 12
CLOCK = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
#: Our figure, cirkit's, and the least ratio of theirs to ours.
TARGETS = [
    ("likelihood", "eager", 4),
    ("likelihood", "compiled", 2),
    ("bounds", "eager", 1),
    ("EM step", "Adam step", 4),
    ("peak MB", "peak MB", 2),
]


def milliseconds(function, batches):
    times = []
    for batch in batches:
        start = CLOCK()
        function(batch)
        times.append(CLOCK() - start)
    return 1000 * float(np.median(times[len(times) // 3 :]))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(images, graph, units):
    import credalpc as cp

    structure = {"quad-tree-2": cp.QuadTree, "quad-graph": cp.QuadGraph}[graph](units=units)
    circuit = structure.default_training().set_params(epochs=2).fit(structure, images, random_state=0)
    found, batches, ends = {"peak MB": peak_megabytes()}, images.reshape(-1, BATCH, 784), []
    model = cp.CircuitDensity(structure, cp.EM(epochs=4, batch_size=BATCH), random_state=0)
    model.fit(images, progress=lambda task, done, total: done < total and ends.append(CLOCK()))
    found["EM step"] = 1000 * float(np.median(np.diff(ends))) / STEPS
    found["likelihood"] = milliseconds(circuit.log_likelihood, batches)
    found["bounds"] = milliseconds(circuit.credal(cp.Contamination(0.01)).log_likelihood, batches)
    return {**found, "parameters": circuit.layout.parameters.size}


def theirs(images, graph, units):
    import torch
    from adam_step import cirkit_passes

    passes = cirkit_passes(images, graph, units, False, "cpu")
    batches = torch.from_numpy(images).long().split(BATCH)[:6]
    found = {"Adam step": milliseconds(passes["step"], batches), "peak MB": peak_megabytes()}
    with torch.no_grad():
        found["eager"] = milliseconds(passes["module"], batches)
        found["compiled"] = milliseconds(torch.compile(passes["module"]), batches)
    return {**found, "parameters": passes["parameters"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has libcirkit")
    parser.add_argument("--graphs", nargs="+", default=["quad-tree-2", "quad-graph"])
    parser.add_argument("--units", nargs="+", type=int, default=[32, 64])
    parser.add_argument("--side", choices=["ours", "theirs"], help="measure one side here, and print JSON")
    options = parser.parse_args()
    if options.side:
        images = np.load(options.data / "mnist.npz")["x_train"][: STEPS * BATCH].reshape(-1, 784).copy()
        print(json.dumps(globals()[options.side](images, options.graphs[0], options.units[0])))
        return
    for graph, units in ((graph, units) for graph in options.graphs for units in options.units):
        arguments = [__file__, options.data, "--graphs", graph, "--units", str(units), "--side"]
        own, peer = (
            json.loads(subprocess.check_output([python, *arguments, side]).splitlines()[-1])
            for python, side in ((sys.executable, "ours"), (options.peer_python, "theirs"))
        )
        print(f"{graph}, {units} units: {own['parameters']:,} parameters, and cirkit {peer['parameters']:,}")
        for name, other, target in TARGETS:
            ratio = peer[other] / own[name]
            verdict = f"{ratio:5.1f} times, target {target}: {'met' if ratio >= target else 'MISSED'}"
            print(
                f"  {name:11}{own[name]:8.1f}   cirkit's {other:10}{peer[other]:8.1f}  {verdict}", flush=True
            )


if __name__ == "__main__":
    main()
