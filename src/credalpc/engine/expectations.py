"""Tasks that give expectations: plain ones, posteriors of the inputs, and conditional bounds."""

import math

from credalpc.engine.frame import (
    INPUTS,
    LEVEL,
    Frame,
    attained,
    flag,
    output,
    read,
    run,
    set_input,
)
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Mask, Vector, any_lane, gather, load, maximum, splat, store, where
from credalpc.engine.structs import Bytes, Integers, Reals, Record
from credalpc.engine.wide import TOO_FAR, close, is_blurred, log, plain

# Roots are certified this far outside where Newton's steps end, relative to their size.
_MARGIN = 2.0**-44
# Past this many steps each reaches further than the last, which still ends outside the root.
_MOST_STEPS = 2000


class Evaluation(Record):
    """Read ``roots`` slots under each of ``queries`` settings of the inputs, into ``(n, queries, roots)``."""

    slots: Integers
    roots: int
    values: Reals
    queries: int
    logs: Reals
    detailed: int  # whether the two tables below are wanted
    negative: Bytes
    exact: Bytes


@Kernel
def evaluate(frame: Frame, task: Evaluation) -> None:
    run(frame, LEVEL)
    columns = task.queries * task.roots
    for query in range(task.queries):
        for slot in range(frame.inputs):
            set_input(frame, slot, splat(task.values[query * frame.inputs + slot]), splat(0.0))
        run(frame, INPUTS)
        for root in range(task.roots):
            column, value = query * task.roots + root, read(frame, task.slots[root])
            output(frame, task.logs, columns, column, log(value))
            if task.detailed:
                flag(frame, task.negative, columns, column, value[0] < 0)
                flag(frame, task.exact, columns, column, attained(frame, task.slots[root], splat(0.0) == 0))


@inline
def input_shares(frame: Frame, logs: Reals, shares: Reals) -> None:
    """For each input, the logarithm of the root with that input alone at 1, and its share of all those roots.

    The shares are NaN where all are zero. Needs a level of zero, at which a companion is a second query.
    """
    top, count = splat(-math.inf), frame.inputs
    for slot in range(count):
        set_input(frame, slot, splat(0.0), splat(0.0))
    for first in range(0, count, 2):
        second = min(first + 1, count - 1)
        set_input(frame, second, splat(0.0), splat(1.0))
        set_input(frame, first, splat(1.0), splat(1.0 * (first == second)))
        run(frame, INPUTS)
        for part in range(second - first + 1):
            mantissa, exponent = read(frame, frame.root + part * frame.companion)
            store(shares + (first + part) * LANES, mantissa)
            store(logs + (first + part) * LANES, exponent)
            top = maximum(exponent, top)
            set_input(frame, first + part, splat(0.0), splat(0.0))
    total = splat(0.0)
    for slot in range(count):
        value = (load(shares + slot * LANES), load(logs + slot * LANES))
        share = plain((value[0], value[1] - top))
        store(shares + slot * LANES, share)
        store(logs + slot * LANES, log(value))
        total += share
    for slot in range(count):
        store(shares + slot * LANES, load(shares + slot * LANES) / total)


class Posterior(Record):
    """`input_shares`, or with ``as_logs`` the logarithms, into ``(n, inputs)``."""

    as_logs: int
    table: Reals


@Kernel
def posterior(frame: Frame, task: Posterior) -> None:
    run(frame, LEVEL)
    logs, shares = frame.work, frame.work + frame.inputs * LANES
    input_shares(frame, logs, shares)
    for slot in range(frame.inputs):
        output(frame, task.table, frame.inputs, slot, load((logs if task.as_logs else shares) + slot * LANES))


class Conditional(Record):
    """The lowest ``E[values] / E[evidence]`` for rows of ``values``, into ``(n, queries)``; NaN if undefined.

    ``values`` and ``evidence`` are settings of the inputs. With ``selecting``, the queries of each row of
    data start at that row's entry in ``selection``.
    """

    values: Reals
    evidence: Reals
    spread: Reals  # per query: the size of the terms that cancel in it, or 0 if they have one sign
    queries: int
    selecting: int
    selection: Integers
    lower: Reals
    exact: Bytes


@Kernel
def ratio(frame: Frame, task: Conditional) -> None:
    """The one ratio of a precise circuit; NaN if the evidence is impossible, or too far out to divide by."""
    run(frame, LEVEL)
    for slot in range(frame.inputs):
        set_input(frame, slot, splat(task.values[slot]), splat(task.evidence[slot]))
    run(frame, INPUTS)
    a, b = read(frame, frame.root), read(frame, frame.root + frame.companion)
    output(frame, task.lower, 1, 0, where(log(b) < TOO_FAR, math.nan, plain((a[0] / b[0], a[1] - b[1]))))


@inline
def _gap(frame: Frame, task: Conditional, rows: Vector, mu: Vector, starting: bool) -> tuple[Vector, Mask]:
    """Minimise ``E[values - mu * evidence]``: that over ``E[evidence]`` there, and where it is negative.

    To start, maximise ``E[evidence]`` instead, which finds a member with evidence if there is any.
    """
    for slot in range(frame.inputs):
        value, evidence = gather(task.values + slot, rows * frame.inputs), splat(task.evidence[slot])
        set_input(
            frame, slot, -evidence if starting else value - mu * evidence, value if starting else evidence
        )
    run(frame, INPUTS)
    a, b = read(frame, frame.root), read(frame, frame.root + frame.companion)
    negative = a[0] < 0
    if starting:
        a, b = b, (-a[0], a[1])
    return where((b[0] == 0) | is_blurred(b), -math.inf, plain((a[0] / b[0], a[1] - b[1]))), negative


@inline
def _lowest_ratio(frame: Frame, task: Conditional, rows: Vector) -> tuple[Vector, Mask]:
    """Newton's steps towards the largest root in mu, and where one member attains it.

    Each step is taken from a little beyond the last ratio. At the ratio itself, the rounding error of a
    member with much evidence could hide a member with little evidence and a far lower ratio.
    """
    spread = gather(task.spread, rows)
    mu = trial = reach = origin = splat(0.0)
    active = possible = patient = mu == 0
    slope, turn = (mu, mu), 0
    while any_lane(active) and not frame.unanswered:
        gap, negative = _gap(frame, task, rows, trial, turn == 0)
        active &= negative
        possible = active if turn == 0 else possible
        patient = ~active if turn == _MOST_STEPS else patient
        # Finding the same member again, beyond its own ratio, is rounding: reach further to get past that.
        before, slope = slope, read(frame, frame.root + frame.companion)
        stalled = active & (close(slope, before) | ~patient) & (splat(turn) > 1)
        origin, mu = where(active, trial, origin), where(active, trial + gap, mu)
        least = _MARGIN * (abs(mu) + spread) + 1e-300
        reach = where(stalled, 16 * maximum(maximum(reach, -gap), least), where(active, least, reach))
        active &= abs(mu) < math.inf
        trial = where(active, mu - reach, trial)
        turn += 1
    bounded = possible & (abs(mu) < math.inf)
    exact = bounded & patient
    if frame.walk:
        # Just inside the root, by more than the last step's rounding, the best member is one that attains it.
        inside = where(bounded, mu + 16 * reach + _MARGIN * abs(origin) + 1e-280, trial)
        exact &= attained(frame, frame.root, possible & _gap(frame, task, rows, inside, turn < 0)[1])
    return where(possible, where(bounded, trial, -math.inf), math.nan), exact


@Kernel
def conditional(frame: Frame, task: Conditional) -> None:
    run(frame, LEVEL)
    for lane in range(LANES):
        frame.work[lane] = task.selection[frame.row + min(lane, frame.live - 1)] if task.selecting else 0
    for query in range(task.queries):
        lower, exact = _lowest_ratio(frame, task, load(frame.work) + query)
        output(frame, task.lower, task.queries, query, lower)
        flag(frame, task.exact, task.queries, query, exact)
