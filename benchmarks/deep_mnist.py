"""Bits per dimension on MNIST's test images, for a circuit trained by EM on the training images.

    python benchmarks/deep_mnist.py DATA [--structure QuadTree] [--units 32] [--epochs 4]

cirkit's quad-graph of 64 units reaches 1.255 in ten epochs of 235 steps. `deep_speed.py` times its step.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import credalpc as cp

TARGET, PEER_STEPS = 1.255, 2350


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--structure", default="QuadTree", choices=["QuadTree", "QuadGraph", "PoonDomingos", "ConvSPN"]
    )
    parser.add_argument("--units", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--peer-step", type=float, help="cirkit's step here, in milliseconds")
    options = parser.parse_args()
    images = np.load(options.data / "mnist.npz")
    structure = getattr(cp, options.structure)(units=options.units)
    training = structure.default_training().set_params(epochs=options.epochs)
    train, start, processor = images["x_train"], time.perf_counter(), time.process_time()
    model = cp.CircuitDensity(structure, training, random_state=0).fit(train)
    seconds, processor = time.perf_counter() - start, time.process_time() - processor
    bits = -model.score(images["x_test"]) / (784 * np.log(2))
    print(f"{structure}, {training}")
    print(f"{bits:.4f} bits per dimension, target {TARGET}: {'met' if bits <= TARGET else 'MISSED'}")
    print(f"fitted in {seconds:.0f} s ({processor:.0f} s of processor time)")
    if options.peer_step:
        allowed = options.peer_step * PEER_STEPS / 4000
        print(f"a quarter of cirkit's time is {allowed:.0f} s: {'met' if seconds <= allowed else 'MISSED'}")


if __name__ == "__main__":
    main()
