"""A training step on 256 MNIST images beside cirkit's, on equal circuits and equal integral circuits.

    python benchmarks/adam.py DATA --peer-python VENV/bin/python [--device cuda] [--pyjuice]

Peak memory is that of the whole process, or on a GPU what torch allocated there. "Model" leaves out what the
imports took.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

CASES = {
    "plain": [(graph, units) for graph in ("quad-tree-2", "quad-graph") for units in ("32", "64")],
    "integral": [("quad-tree-2", units, "--integral") for units in ("32", "64")],
}


def measure(python, library, case, options):
    script = Path(__file__).with_name("adam_step.py")
    command = [python, script, options.data, library, *case, "--device", options.device]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has libcirkit")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--pyjuice", action="store_true", help="add PyJuice's EM step, which needs a GPU")
    options = parser.parse_args()
    print("Targets: the step at least 2 times as fast as cirkit's, in at most 0.5 of its peak memory.")
    for case in CASES[options.only] if options.only else [*CASES["plain"], *CASES["integral"]]:
        ours = measure(sys.executable, "credalpc", case, options)
        peers = ["cirkit"] + ["pyjuice"] * (options.pyjuice and case in CASES["plain"][:2])
        for peer in peers:
            theirs = measure(options.peer_python, peer, case, options)
            print(f"{' '.join(case)}: credalpc against {peer}")
            for name, unit in (("step", "ms"), ("forward", "ms"), ("peak", "MB"), ("model", "MB")):
                ratio = theirs[name] / ours[name]
                verdict = f"{ratio:.1f} times as fast" if unit == "ms" else f"{1 / ratio:.2f} of it"
                print(f"  {name:8}{ours[name]:9.1f}{theirs[name]:9.1f} {unit}  {verdict}")
            print(f"  parameters {ours['parameters']:,} and {theirs['parameters']:,}", flush=True)


if __name__ == "__main__":
    main()
