"""A training step on 256 MNIST images beside cirkit's, on equal circuits and equal integral circuits.

    python benchmarks/adam.py DATA --peer-python VENV/bin/python [--device cuda] [--pyjuice] [--cases ...]

Peak memory is that of the whole process, or on a GPU what torch allocated there. Ours covers a whole
`Adam(epochs=2).fit` of ten steps, with validation and the finished circuit; a peer's covers ten steps. On a GPU,
likelihoods are timed too, from an array on the host to an array on the host.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CASES = {
    f"{prefix}{name}-{units}": (graph, str(units), *flags)
    for prefix, flags in (("", ()), ("integral-", ("--integral",)))
    for name, graph in (("tree", "quad-tree-2"), ("graph", "quad-graph"))
    for units in (32, 64)
}
IMPORTS = {"credalpc": "credalpc.learn.pic, credalpc.deep.training", "cirkit": "cirkit.pipeline"}
UNITS = {"step": "ms", "likelihood": "ms", "both bounds": "ms", "peak": "MB", "past imports": "MB"}


def output(*command):
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def measure(python, library, case, images, device):
    found = output(
        python, Path(__file__).with_name("adam_step.py"), images, library, *case, "--device", device
    )
    if device == "cpu":
        code = (
            f"import resource, {IMPORTS[library]}; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
        )
        found["past imports"] = found["peak"] - output(python, "-c", code) / 1024
    return found


def compare(ours, theirs):
    # The peers have no bounds, so ours stand beside their likelihood.
    theirs["both bounds"] = theirs.get("likelihood")
    for name, unit in UNITS.items():
        if name in ours:
            ratio = theirs[name] / ours[name]
            verdict = f"{ratio:.1f} times as fast" if unit == "ms" else f"{1 / ratio:.2f} of it"
            print(f"  {name:13}{ours[name]:9.2f}{theirs[name]:9.2f} {unit}  {verdict}")
    print(f"  parameters {ours['parameters']:,} and {theirs['parameters']:,}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has libcirkit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:6])
    parser.add_argument("--pyjuice", action="store_true", help="add PyJuice's EM step, which needs a GPU")
    options = parser.parse_args()
    print("Targets: the step at least 2 times as fast as cirkit's, in at most 0.5 of its peak memory.")
    with tempfile.TemporaryDirectory() as folder:
        images, count = Path(folder, "images.npy"), 256 * (10 if options.device == "cpu" else 60)
        np.save(images, np.load(options.data / "mnist.npz")["x_train"][:count].reshape(count, -1))
        for name in options.cases:
            ours = measure(sys.executable, "credalpc", CASES[name], images, options.device)
            for peer in ["cirkit"] + ["pyjuice"] * (options.pyjuice and name.startswith("tree")):
                print(f"{name}: credalpc against {peer}")
                compare(ours, measure(options.peer_python, peer, CASES[name], images, options.device))


if __name__ == "__main__":
    main()
