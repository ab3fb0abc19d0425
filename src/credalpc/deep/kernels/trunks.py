"""A network with one trunk, on a panel of its inputs at a time. No layer's values are kept for the gradients.

``outer`` and ``inner`` hold the cosines and then the sines of two angles, whose sums are those of the features.
`credalpc.deep.networks` has the same in plain torch.
"""

import numpy as np

from credalpc.deep.kernels.singles import Singles, aligned, single, tanh
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import LANES, dots, multiply
from credalpc.tiles.tile import ONE, ZERO, total_of

_PANEL = 4 * LANES


@jit
def _hidden(
    outer: Singles, inner: Singles, weights: Singles, biases: Singles, left: int, hidden: Singles
) -> int:
    """Fill ``hidden`` with the features and then each layer, from the input ``left`` on. Return how many fit."""
    (width, points), half = inner.shape, len(inner) // 2
    count, done = min(hidden.shape[1], outer.shape[1] * points - left), 0
    while done < count:
        j, k = divmod(left + done, points)
        run = min(points - k, count - done)
        for f in range(half):
            cosine, sine, cosines, sines = outer[f, j], outer[half + f, j], inner[f, k:], inner[half + f, k:]
            first, second = hidden[f, done:], hidden[half + f, done:]
            for t in range(run):
                first[t] = cosine * cosines[t] - sine * sines[t]
            for t in range(run):
                second[t] = sine * cosines[t] + cosine * sines[t]
        done += run
    for layer in range(len(weights)):
        place = (layer + 1) * width
        multiply(weights[layer].ravel(), ZERO, width, ONE, width, width, hidden, place - width, hidden, place)
        for unit in range(width):
            values, bias = hidden[place + unit], biases[layer, unit]
            for t in range(len(values)):
                values[t] = tanh(values[t] + bias)
    return int(count)


@jit
def _lanes(inputs: int) -> int:
    return min(_PANEL, -(-inputs // LANES) * LANES)


@jit
def network_values(
    outer: Singles,
    inner: Singles,
    weights: Singles,
    biases: Singles,
    heads: Singles,
    shifts: Singles,
    out: Singles,
) -> None:
    """``out = heads @ trunk(features) + shifts``."""
    (depth, width), lanes = biases.shape, _lanes(out.shape[1])
    hidden, found = aligned((depth + 1) * width, lanes), aligned(len(heads), lanes)
    for left in range(0, out.shape[1], lanes):
        count = _hidden(outer, inner, weights, biases, left, hidden)
        multiply(heads.ravel(), ZERO, width, ONE, len(heads), width, hidden, depth * width, found, ZERO)
        for head in range(len(heads)):
            given, taken, shift = found[head], out[head, left:], shifts[head]
            for t in range(count):
                taken[t] = given[t] + shift


@jit
def _add_gradients(
    flow: Singles, hidden: Singles, place: int, pairs: Singles, matrix: Singles, biases: Singles
) -> None:
    """Add to the gradients of a layer that reads ``hidden`` from ``place`` on."""
    (units, width), flat = matrix.shape, matrix.ravel()
    dots(flow, ZERO, units, hidden, place, width, pairs)
    for index in range(len(flat)):
        flat[index] += pairs[index]
    for unit in range(units):
        biases[unit] += total_of(flow[unit], ZERO, flow.shape[1])


@jit
def network_gradients(
    outer: Singles,
    inner: Singles,
    weights: Singles,
    biases: Singles,
    heads: Singles,
    flows: Singles,
    of_weights: Singles,
    of_biases: Singles,
    of_heads: Singles,
    of_shifts: Singles,
) -> None:
    """Add up the gradients of `network_values`."""
    (depth, width), lanes = biases.shape, _lanes(flows.shape[1])
    most = max(len(heads), width)
    hidden, flow, below = aligned((depth + 1) * width, lanes), aligned(most, lanes), aligned(width, lanes)
    pairs = np.empty(most * width + 16, single)
    for left in range(0, flows.shape[1], lanes):
        count = _hidden(outer, inner, weights, biases, left, hidden)
        for head in range(len(heads)):
            given, taken = flows[head, left:], flow[head]
            for t in range(count):
                taken[t] = given[t]
            for t in range(count, lanes):
                taken[t] = 0
        _add_gradients(flow, hidden, depth * width, pairs, of_heads, of_shifts)
        above = heads
        for layer in range(depth - 1, -1, -1):
            multiply(above.ravel(), ZERO, ONE, width, width, len(above), flow, ZERO, below, ZERO)
            for unit in range(width):
                given, taken, values = below[unit], flow[unit], hidden[(layer + 1) * width + unit]
                for t in range(lanes):
                    taken[t] = given[t] * (single(1) - values[t] * values[t])
            _add_gradients(flow, hidden, layer * width, pairs, of_weights[layer], of_biases[layer])
            above = weights[layer]
