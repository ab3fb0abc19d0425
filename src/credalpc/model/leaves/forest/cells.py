"""The lower ends of 32 cells at a time, whatever their sets.

A *gamble* is two vectors for each class, its value and its companion, and then the pair with the least value.
"""

import math
from typing import Final

from credalpc.engine.choices import LEFT_OVER
from credalpc.engine.frame import Frame, Step, call_python
from credalpc.engine.kernel import inline
from credalpc.engine.simd import LANES, Vector, fma, gather, load, minimum, splat, store, where
from credalpc.engine.structs import Reals
from credalpc.model.leaves.forest.record import CORNER, COUNTED, MOVED, PAIRED, Forest, Odds, shares

# Cells are a vector of counts and one of rows of probabilities, then the probabilities of each class.
COUNT, _ROW, _PROBABILITIES = (index * LANES for index in range(3))
CELL_VECTORS: Final = 2
PAIR: Final = 2 * LANES


@inline
def clear_cells(forest: Forest, cells: Reals) -> None:
    for vector in range(CELL_VECTORS + forest.classes):
        store(cells + vector * LANES, splat(0.0))


@inline
def put_cell(forest: Forest, lane: Reals, row: int) -> None:
    """Write a row of probabilities in one lane of cleared cells."""
    lane[_ROW], certain = row, forest.certain[row]
    if certain >= 0:
        lane[_PROBABILITIES + certain * LANES] = 1.0
    else:
        for code in range(forest.classes):
            lane[_PROBABILITIES + code * LANES] = forest.probabilities[row * forest.classes + code]


@inline
def finish_gamble(forest: Forest, gamble: Reals) -> None:
    """Add the least pair."""
    least, partner = splat(math.inf), splat(0.0)
    for code in range(forest.classes):
        value, companion = load(gamble + code * PAIR), load(gamble + code * PAIR + LANES)
        least, partner = minimum(value, least), where(value < least, companion, partner)
    store(gamble + forest.classes * PAIR, least)
    store(gamble + forest.classes * PAIR + LANES, partner)


@inline
def _mean(classes: int, weights: Reals, gamble: Reals) -> tuple[Vector, Vector]:
    value = companion = splat(0.0)
    for code in range(classes):
        weight = load(weights + code * LANES)
        value = fma(weight, load(gamble + code * PAIR), value)
        companion = fma(weight, load(gamble + code * PAIR + LANES), companion)
    return value, companion


@inline
def _move(forest: Forest, probabilities: Reals, gamble: Reals, picked: Reals) -> None:
    """Move a mass of delta from the largest values to the least."""
    for i in range(forest.classes):
        own, before, left = load(gamble + i * PAIR), splat(0.0), splat(1.0 - forest.delta)
        for j in range(forest.classes):
            other = load(gamble + j * PAIR)
            lower = other <= own if j < i else other < own
            before, left = (
                where(lower, 1.0, before),
                left - where(lower, load(probabilities + j * LANES), 0.0),
            )
        mass = load(probabilities + i * LANES)
        rest = where(left > LEFT_OVER, minimum(left, mass), 0.0)
        store(picked + i * LANES, where(before > 0, rest, minimum(mass + forest.delta, 1.0)))


@inline
def _pick(frame: Frame, step: Step, forest: Forest, cells: Reals, gamble: Reals) -> Reals:
    """The member of each cell's set that gives the gamble the least mean."""
    picked = frame.scratch + step.count * LANES
    if forest.cell_sets == MOVED:
        _move(forest, cells + _PROBABILITIES, gamble, picked)
    elif forest.cell_sets == PAIRED:
        places = 4 * load(cells + _ROW) + where(load(gamble) <= load(gamble + PAIR), 0.0, 2.0)
        for code in range(2):
            store(picked + code * LANES, gather(forest.ends + code, places))
    else:
        for code in range(forest.classes):
            store(frame.scratch + code * LANES, load(gamble + code * PAIR))
        store(frame.scratch + forest.classes * LANES, load(cells + _ROW))
        call_python(frame, step, step.unit)
    return picked


@inline
def lower_cells(
    frame: Frame, step: Step, forest: Forest, cells: Reals, gamble: Reals, odds: Odds
) -> tuple[Vector, Vector]:
    """The lower end and its companion. ``step.count`` must be one more than the number of classes."""
    kept, free = odds[3], odds[4]
    if forest.split_sets == COUNTED:
        kept, free = shares(odds[0], odds[1] * load(cells + COUNT), odds[2])
    least = load(gamble + forest.classes * PAIR), load(gamble + forest.classes * PAIR + LANES)
    if forest.cell_sets != CORNER:
        least = _mean(forest.classes, _pick(frame, step, forest, cells, gamble), gamble)
    value, companion = _mean(forest.classes, cells + _PROBABILITIES, gamble)
    return fma(kept, value, free * least[0]), fma(kept, companion, free * least[1])
