"""The task that follows one path down from the root for each row, to sample or to find a mode."""

import math

import numpy as np

from credalpc.engine.frame import SLOT, Frame
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES
from credalpc.engine.structs import Integers, Reals, Record

# Kinds of block. Those from LEAF on are leaf families.
PRODUCT, OUTER, SUM, MIX, LEAF = range(5)


class Descent(Record):
    """A layout's arrays. Each leaf reached leaves its unit in ``reached``, in its first variable's column."""

    blocks: int
    kinds: Integers
    widths: Integers
    link_start: Integers
    links: Integers
    parameter_start: Integers
    parameters: Reals
    unit_start: Integers
    slots: Integers  # per unit, where its value is
    evidence: int  # if not, every value is 1 and no slot is read
    greedy: int  # take each sum's largest term, not a random one
    seed: int
    reached: Integers
    variables: int


@inline
def _uniform(seed: int, row: int, unit: int) -> float:
    """A random number that depends on nothing else, so that threads and chunks do not change it."""
    state = np.uint64(seed)
    for value in (row, unit):
        state += np.uint64(0x9E3779B97F4A7C15) * np.uint64(value + 1)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return float(state >> np.uint64(11)) * 2.0**-53


@inline
def _pick_term(
    frame: Frame, task: Descent, block: int, k: int, lane: int, terms: Integers
) -> tuple[int, int]:
    """The child and its unit behind one term of a sum, in proportion to weight times value."""
    count = (task.parameter_start[block + 1] - task.parameter_start[block]) // task.widths[block]
    weights, masses = task.parameters + task.parameter_start[block] + k * count, frame.scratch
    mixing, j, top = task.kinds[block] == MIX, 0, -math.inf
    for link in range(task.link_start[block], task.link_start[block + 1]):
        child = task.links[link]
        for unit in range(k if mixing else 0, k + 1 if mixing else task.widths[child]):
            terms[2 * j], terms[2 * j + 1] = child, unit
            masses[j], masses[count + j] = weights[j], 0.0
            if task.evidence:
                value = frame.slots + task.slots[task.unit_start[child] + unit] * SLOT + lane
                masses[j], masses[count + j] = weights[j] * value[0], value[LANES]
            top = max(top, masses[count + j]) if masses[j] > 0 else top
            j += 1
    total, best = 0.0, 0
    for j in range(count):
        if masses[j] > 0 and masses[count + j] != top:
            masses[j] = math.ldexp(masses[j], int(max(masses[count + j] - top, -2000.0)))
        total += masses[j]
        best = j if masses[j] > masses[best] else best
    if not task.greedy:
        left = total * _uniform(task.seed, frame.row + lane, task.unit_start[block] + k)
        for j in range(count):
            left -= masses[j]
            if left < 0:
                best = j
                break
    return terms[2 * best], terms[2 * best + 1]


@Kernel
def descend(frame: Frame, task: Descent) -> None:
    """Needs ``Frame.indices`` to hold two numbers per block, and two more per term of the largest sum."""
    stack = frame.indices
    for lane in range(frame.live):
        stack[0], stack[1], size = task.blocks - 1, 0, 2
        while size:
            size -= 2
            block, k = stack[size], stack[size + 1]
            kind, first, last = task.kinds[block], task.link_start[block], task.link_start[block + 1]
            if kind >= LEAF:
                task.reached[(frame.row + lane) * task.variables + task.links[first]] = (
                    task.unit_start[block] + k
                )
            elif kind >= SUM:
                stack[size], stack[size + 1] = _pick_term(
                    frame, task, block, k, lane, stack + 2 * task.blocks
                )
                size += 2
            else:
                right = task.widths[task.links[last - 1]]
                for link in range(first, last):
                    unit = k if kind == PRODUCT else k // right if link == first else k % right
                    stack[size], stack[size + 1] = task.links[link], unit
                    size += 2
