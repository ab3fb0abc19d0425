"""Train on MNIST with Adam, and print each target beside the figure on the 10,000 test images.

    python benchmarks/mnist_adam.py DATA [--device cuda] [--parts plain integral rival classifier] [--keep FOLDER]

No setting was chosen on the test images. With --keep, the classifier is saved there, or loaded if it
is there already, so that its robustness can be timed on another machine.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import credalpc as cp


def bits(circuit, images, device):
    logs = circuit.log_likelihood(images, device=None if device == "cpu" else device)
    return -logs.mean() / images.shape[1] / np.log(2)


def fit_density(structure, training, data, target):
    start, processor = time.perf_counter(), time.process_time()
    circuit = training.fit(structure, data["x_train"], random_state=0)
    took, processor = time.perf_counter() - start, time.process_time() - processor
    print(f"{structure}, {training}: fitted in {took:.0f} s, {processor:.0f} s of processor time")
    print(f"  {bits(circuit, data['x_test'], training.device):.4f} bits per dimension ({target})", flush=True)
    return circuit


def plain(data, options):
    training = cp.Adam(4, device=options.device, validation=0)
    circuit = fit_density(cp.QuadGraph(units=64), training, data, "target 1.255")
    if options.device != "cpu":
        compare_devices(circuit, data["x_test"], options.device)


def compare_devices(circuit, images, device):
    for name, model in (("likelihood", circuit), ("both bounds", circuit.credal(cp.Contamination(0.01)))):
        here = np.array(list(model.log_likelihood(images[:500])))
        gap = abs(np.array(list(model.log_likelihood(images[:500], device=device))) - here).max()
        model.log_likelihood(images, device=device)
        start = time.perf_counter()
        model.log_likelihood(images, device=device)
        took = time.perf_counter() - start
        print(f"  {name} of {len(images):,} images in {took:.3f} s, within {gap:.1e} of the processor's")


def integral(data, options):
    """The time to halve is that of 2,350 steps of cirkit's in `adam.py --cases integral-graph-64`."""
    training = cp.Adam(options.epochs, device=options.device, validation=0)
    circuit = fit_density(cp.PIC(cp.QuadTree(units=64)), training, data, "target 1.18")
    print(f"  {circuit.integral}")


def rival(data, options):
    """The plain circuit of the integral one's shape, at the rate that did best on held-out images."""
    for settings in (
        {"epochs": options.epochs, "validation": 0},
        {"epochs": 12, "validation": 0.02, "patience": 3},
    ):
        training = cp.Adam(learning_rate=0.1, device=options.device, **settings)
        fit_density(cp.QuadTree(units=64), training, data, "for the integral circuit to beat")


def classifier(data, options):
    path = options.keep and options.keep / "classifier.credalpc"
    if path and path.exists():
        model = cp.load(path)
    else:
        training = cp.Adam(30, discriminative=1, device=options.device, dropout=0.3, validation=0)
        structure = cp.ConvSPN(units=32, leaves="gaussian")
        model = cp.CredalClassifier(structure, training, epsilon=0.0, random_state=0, novelty_threshold=None)
        start = time.perf_counter()
        model.fit(data["x_train"], data["y_train"])
        print(f"{structure}, {training}: fitted in {time.perf_counter() - start:.1f} s")
        if path:
            model.save(path)
    right = model.predict(data["x_test"]) == data["y_test"]
    print(f"accuracy {right.mean():.4f} (target 0.98)", flush=True)
    if not options.no_robustness:
        report_robustness(model, data["x_test"], right)


def report_robustness(model, images, right):
    start, processor = time.perf_counter(), time.process_time()
    levels = model.robustness(images)
    took, processor = time.perf_counter() - start, time.process_time() - processor
    print(
        f"robustness of {len(images):,} images: {took:.0f} s (target 300), {processor:.0f} s of processor time"
    )
    for name, score in (("robustness", levels), ("probability", model.predict_proba(images).max(axis=1))):
        tenths = np.array_split(right[np.argsort(score, kind="stable")], 10)
        print(f"accuracy by tenths of {name}:", *(f"{part.mean():.3f}" for part in tenths))
    print("robustness at 1%, 50% and 99%:", *(f"{level:.1e}" for level in np.percentile(levels, [1, 50, 99])))


def main():
    parts = {part.__name__: part for part in (plain, integral, rival, classifier)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--epochs", type=int, default=10, help="of the integral circuit")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--no-robustness", action="store_true")
    parser.add_argument("--images", type=int, help="use only so many of each split, for a trial")
    options = parser.parse_args()
    data = {
        name: (array.reshape(-1, 784) if array.ndim > 1 else array)[: options.images]
        for name, array in np.load(options.data / "mnist.npz").items()
    }
    for name in options.parts:
        parts[name](data, options)


if __name__ == "__main__":
    main()
