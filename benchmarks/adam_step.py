"""Time one library's training step on MNIST, alone in this process. `adam.py` runs it and reads its JSON.

Each library is imported on use, since the peers live in an environment of their own.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np
import torch

BATCH = 256


def credalpc_passes(images, graph, units, integral, device):
    import credalpc as cp
    from credalpc.data.variables import Variable
    from credalpc.deep.optimizer import Stepper
    from credalpc.train.data import TrainingSet

    variables = tuple(Variable(f"x{j}", "category", tuple(range(256))) for j in range(784))
    data, rng = TrainingSet(images[:BATCH].astype(float), variables), np.random.default_rng(0)
    structure = {"quad-tree-2": cp.QuadTree, "quad-graph": cp.QuadGraph}[graph](units=units)
    yield
    if integral:
        module = cp.PIC(structure).initial(data, rng).to_torch(device=device)
    else:
        module = cp.Circuit(structure.build(data, rng), variables).to_torch(device=device)
    stepper = Stepper(module, lambda batch: -module(batch).mean())
    yield (
        module,
        lambda batch: stepper.step(batch.double(), 0.005),
        sum(map(torch.numel, module.parameters())),
    )


def cirkit_passes(images, graph, units, integral, device):
    from cirkit.backend.torch.parameters.pic import pc2qpc
    from cirkit.pipeline import PipelineContext
    from cirkit.templates import data_modalities, utils

    yield
    weights = utils.Parameterization(activation="none" if integral else "softmax", initialization="normal")
    symbolic = data_modalities.image_data(
        (1, 28, 28),
        region_graph=graph,
        input_layer="categorical",
        num_input_units=units,
        sum_product_layer="cp",
        num_sum_units=units,
        sum_weight_param=weights,
        **({"input_params": {"probs": weights}} if integral else {}),
    )
    circuit = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True).compile(symbolic)
    if integral:
        pc2qpc(circuit, integration_method="trapezoidal", net_dim=256)
    optimiser = torch.optim.Adam(circuit.to(device).parameters(), lr=0.005)

    def step(batch):
        optimiser.zero_grad()
        (-circuit(batch.long()).mean()).backward()
        optimiser.step()

    yield lambda batch: circuit(batch.long()), step, sum(map(torch.numel, circuit.parameters()))


def pyjuice_passes(images, graph, units, integral, device):
    """The quad-tree with CP layers, by hand. PyJuice trains by mini-batch EM, so that is its step."""
    import pyjuice as juice

    yield

    def merge(*parts):
        parts = [part for part in parts if part is not None]
        if len(parts) == 1:
            return parts[0]
        return juice.multiply(*(juice.summate(part, num_nodes=units, block_size=units) for part in parts))

    pixels = juice.distributions.Categorical(num_cats=256)
    grid = {
        divmod(j, 28): juice.inputs(j, num_nodes=units, block_size=units, dist=pixels) for j in range(784)
    }
    while len(grid) > 1:
        grid = {
            (i, j): merge(
                *(
                    merge(grid[y, 2 * j], grid.get((y, 2 * j + 1)))
                    for y in (2 * i, 2 * i + 1)
                    if (y, 0) in grid
                )
            )
            for i, j in {(i // 2, j // 2) for i, j in grid}
        }
    root = juice.summate(grid[0, 0], num_nodes=1, block_size=1)
    root.init_parameters()
    circuit = juice.compile(root, verbose=False).to(torch.device(device, 0))

    def step(batch):
        circuit(batch.long(), record_cudagraph=True).mean().backward()
        circuit.mini_batch_em(step_size=0.1, pseudocount=0.01)

    yield lambda batch: circuit(batch.long()), step, circuit.params.numel()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def median_milliseconds(function, batches, device, clock):
    times = []
    for batch in batches:
        start = clock()
        function(batch)
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(clock() - start)
    return 1000 * float(np.median(times[len(times) // 3 :]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("library", choices=["credalpc", "cirkit", "pyjuice"])
    parser.add_argument("graph", choices=["quad-tree-2", "quad-graph"])
    parser.add_argument("units", type=int)
    parser.add_argument("--integral", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    device, steps = options.device, 9 if options.device == "cpu" else 60
    images = np.load(options.data / "mnist.npz")["x_train"][: steps * BATCH].reshape(-1, 784).copy()
    batches = torch.from_numpy(images).to(device).split(BATCH)
    passes = globals()[f"{options.library}_passes"](
        images, options.graph, options.units, options.integral, device
    )
    next(passes)
    imported = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
    forward, step, parameters = next(passes)
    # On one thread, processor time is the same figure without the noise of other jobs.
    clock = time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    found = {"parameters": parameters, "step": median_milliseconds(step, batches, device, clock)}
    found["peak"] = peak_megabytes() if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20
    found["model"] = found["peak"] - imported * (device == "cpu")
    with torch.no_grad():
        found["forward"] = median_milliseconds(forward, batches[: steps // 2], device, clock)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
