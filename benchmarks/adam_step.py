"""Measure one library's training on MNIST, alone in this process. `adam.py` runs it and reads its JSON.

Each library is imported on use, since the peers live in an environment of their own.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np

BATCH = 256
# Five batches, once Adam has held out its tenth.
FITTED = 1422


def credalpc_passes(images, graph, units, integral, device):
    """A whole fit as users make it, from the images to the circuit, and then single steps from there."""
    import credalpc as cp

    structure = {"quad-tree-2": cp.QuadTree, "quad-graph": cp.QuadGraph}[graph](units=units)
    adam = cp.Adam(epochs=2, batch_size=BATCH, device=device)
    circuit = adam.fit(cp.PIC(structure) if integral else structure, images[:FITTED], random_state=0)
    peak = peak_megabytes(device)

    from credalpc.deep.optimizer import Stepper

    module = (circuit.integral if integral else circuit).to_torch(device=device)
    stepper = Stepper(module, lambda batch: -module(batch).mean())
    credal = circuit.credal(cp.Contamination(0.01))
    return {
        "peak": peak,
        "parameters": sum(own.numel() for own in module.parameters()),
        "step": lambda batch: stepper.step(batch.double(), 0.005),
        "likelihood": lambda rows: circuit.log_likelihood(rows, device=device),
        "both bounds": lambda rows: credal.log_likelihood(rows, device=device),
    }


def cirkit_passes(images, graph, units, integral, device):
    import torch
    from cirkit.backend.torch.parameters.pic import pc2qpc
    from cirkit.pipeline import PipelineContext
    from cirkit.templates import data_modalities, utils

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

    return {
        "module": circuit,
        "parameters": sum(map(torch.numel, circuit.parameters())),
        "step": step,
        "likelihood": from_the_host(circuit, device),
    }


def pyjuice_passes(images, graph, units, integral, device):
    """The quad-tree with CP layers, by hand. PyJuice trains by mini-batch EM, so that is its step."""
    import pyjuice as juice
    import torch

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

    return {"parameters": circuit.params.numel(), "step": step, "likelihood": from_the_host(circuit, device)}


def from_the_host(circuit, device):
    """A peer's forward pass from an array to an array, as `log_likelihood` is."""
    import torch

    return torch.no_grad()(lambda rows: circuit(torch.from_numpy(rows).to(device).long()).cpu().numpy())


def peak_megabytes(device):
    import torch

    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def median_milliseconds(function, batches, device):
    import torch

    # On one thread, processor time is the same figure without the noise of other jobs.
    clock = time.process_time if device == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    times = []
    for batch in batches:
        start = clock()
        function(batch)
        if device != "cpu":
            torch.cuda.synchronize()
        times.append(clock() - start)
    return 1000 * float(np.median(times[len(times) // 3 :]))


def measure(passes, images, device):
    import torch

    found = {
        "step": median_milliseconds(passes["step"], torch.from_numpy(images).to(device).split(BATCH), device)
    }
    found |= {"peak": passes.get("peak") or peak_megabytes(device), "parameters": passes["parameters"]}
    for name in ("likelihood", "both bounds"):
        if device != "cpu" and name in passes:
            found[name] = median_milliseconds(passes[name], images.reshape(-1, BATCH, 784), device)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a .npy file of whole batches of flattened images")
    parser.add_argument("library", choices=["credalpc", "cirkit", "pyjuice"])
    parser.add_argument("graph", choices=["quad-tree-2", "quad-graph"])
    parser.add_argument("units", type=int)
    parser.add_argument("--integral", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    images, make = np.load(options.images), globals()[f"{options.library}_passes"]
    passes = make(images, options.graph, options.units, options.integral, options.device)
    print(json.dumps(measure(passes, images, options.device)))


if __name__ == "__main__":
    main()
