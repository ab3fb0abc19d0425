"""What kernels see: the steps of a program, and the state of one thread that runs it.

A slot holds one wide number per lane. A program has three stages, so that a search repeats as little as it
can: what depends on the rows alone, then on the level of imprecision, then on the input slots. A slot of
the last stage has a companion, computed from the inputs' companions with the very same choice of weights.
"""

import math
from typing import Final

from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.simd import LANES, Mask, Vector, load, splat, store, where
from credalpc.engine.structs import Bytes, Integers, Reals, Record, SmallIntegers, call
from credalpc.engine.wide import Wide, normalized

ROWS, LEVEL, INPUTS = 0, 1, 2
LOWER, UPPER = 1, -1
# What a step does, as far as the exactness test needs to know.
TERMINAL, PRODUCT, SIGNED_PRODUCT, CORNERS, SUM = range(5)
# How a unit's local set is given.
PRECISE, SIMPLEX, GREEDY, VERTICES, FOREIGN = range(5)

SLOT: Final = 2 * LANES


class Step(Record):
    """One instruction. It writes the slots ``out`` to ``out + width``."""

    function: int
    rule: int
    out: int
    width: int
    operands: Integers  # output k reads ``count`` of them, starting at ``k * stride``
    count: int
    stride: int
    reals: Reals  # a sum's weights or a leaf's constants
    integers: SmallIntegers  # a leaf's structure
    unit: int  # the circuit's unit behind the first output, or -1 if the step is precise
    end: int  # LOWER or UPPER
    carries: int  # whether companions are computed too
    option: int  # means what the step's function says
    twin: int  # how many steps later the same units are evaluated again, or 0
    memory: int  # where the step's own numbers start in ``Frame.memory``


class Frame(Record):
    """One thread's state."""

    steps: Step
    stages: Integers  # the first step of each stage, then the number of steps
    slots: Reals
    companion: int  # added to a slot's number, gives its companion
    scratch: Reals  # for a step, until it returns
    memory: Reals  # for steps that keep numbers from one stage to the next
    work: Reals  # for the task
    indices: Integers  # likewise
    inputs: int  # the input slots are the first ones
    root: int

    data: Reals
    row_stride: int
    column_stride: int
    columns: Integers
    variables: int
    first_row: int  # of ``data``, within the whole table
    rows: int
    tile: Reals  # a vector per variable; spare lanes repeat the last row
    row: int  # of the tile's first lane, within the whole table
    live: int  # lanes that hold a row of their own

    level: Reals
    set_kind: Bytes
    stiffness: Reals
    set_start: Integers
    set_data: Reals

    python: int  # the address through which a kernel calls back
    request: int  # the unit whose foreign set is wanted, or -1 for a leaf
    unanswered: int

    walk: int  # the address of the exactness test, or 0 if every answer is exact
    opposite: Integers  # per slot, the one with the other end of the same value, or -1
    asked: Reals  # a vector per slot
    clean: Reals  # going in, the lanes to test; coming out, those without a conflict
    conflicts: Reals  # per unit, for the first lane: positive, and larger the more it matters
    choice_start: Integers  # per unit, its place in ``choices``
    choices: Reals  # the vectors picked in the first lane
    recording: int


class Task(Record):
    """What to do with each tile."""

    function: int
    arguments: Step  # any record


@inline
def read(frame: Frame, slot: int) -> Wide:
    place = frame.slots + slot * SLOT
    return load(place), load(place + LANES)


@inline
def write(frame: Frame, slot: int, number: Wide) -> None:
    place = frame.slots + slot * SLOT
    store(place, number[0])
    store(place + LANES, number[1])


@inline
def run(frame: Frame, stage: int) -> None:
    for index in range(frame.stages[stage], frame.stages[stage + 1]):
        # What Python failed to write is stale, and a step may take it for an address.
        if frame.unanswered:
            return
        step = frame.steps + index
        call(step.function, frame, step)


@inline
def set_input(frame: Frame, slot: int, value: Vector, companion: Vector) -> None:
    write(frame, slot, normalized(value, splat(0.0)))
    write(frame, slot + frame.companion, normalized(companion, splat(0.0)))


@inline
def set_level(frame: Frame, level: Vector) -> None:
    store(frame.level, level)
    run(frame, LEVEL)


@inline
def shares(frame: Frame, stiffness: float) -> tuple[Vector, Vector]:
    """The shares of a node's precise weights and of its local set.

    The second is ``level / (level + stiffness * (1 - level))``: a stiffness of 1 is contamination, a count
    of rows is the imprecise Dirichlet model, and 0 is the whole set at any positive level.
    """
    level = load(frame.level)
    if stiffness == 1.0:
        return 1.0 - level, level
    rest = stiffness * (1.0 - level)
    return where(level > 0, rest / (level + rest), 1.0), where(level > 0, level / (level + rest), 0.0)


@inline
def attained(frame: Frame, slot: int, lanes: Mask) -> Mask:
    """Among the lanes, those where some member of the credal circuit gives the slot its value."""
    if frame.walk == 0:
        return lanes
    store(frame.clean, where(lanes, 1.0, 0.0))
    store(frame.asked + slot * LANES, load(frame.clean))
    call(frame.walk, frame, frame.steps)
    return load(frame.clean) > 0


@inline
def output(frame: Frame, table: Reals, columns: int, column: int, values: Vector) -> None:
    """Write a column of the tile's rows in a table of results."""
    store(frame.scratch, values)
    place = table + frame.row * columns + column
    for lane in range(frame.live):
        place[lane * columns] = frame.scratch[lane]


@inline
def flag(frame: Frame, table: Bytes, columns: int, column: int, mask: Mask) -> None:
    """Write a column of the tile's rows in a table of booleans."""
    store(frame.scratch, where(mask, 1.0, 0.0))
    place = table + frame.row * columns + column
    for lane in range(frame.live):
        place[lane * columns] = frame.scratch[lane] > 0


@inline
def sort_lanes(values: Reals, sign: int, count: int, order: Reals) -> None:
    """In each lane, list the places of some vectors by rising ``sign * value``, the earlier first on a tie.

    Comparing all pairs has no branches, and beats sorting each lane up to hundreds of values. ``order`` needs
    room for one vector more, and no value may be NaN.
    """
    ranks = order + count * LANES
    for i in range(count):
        own, rank = load(values + i * LANES), splat(0.0)
        for j in range(count):
            other = load(values + j * LANES)
            low, high = (other, own) if sign > 0 else (own, other)
            rank += where(low <= high if j < i else low < high, 1.0, 0.0)
        store(ranks, rank)
        for lane in range(LANES):
            order[int(ranks[lane]) * LANES + lane] = i


@inline
def call_python(frame: Frame, step: Step, request: int) -> None:
    # Python counts this back down only if it finishes, so not even an interrupt can leave a stale value unseen.
    frame.unanswered += 1
    frame.request = request
    call(frame.python, frame, step)


@Kernel
def python_step(frame: Frame, step: Step) -> None:
    """Have Python write the outputs; ``option`` tells it which, and ``stride`` for how many tiles."""
    call_python(frame, step, -1)


@Kernel
def sweep(frame: Frame, task: Task) -> None:
    """Load each tile of rows, run the first stage, and hand over to the task."""
    for start in range(0, frame.rows, LANES):
        live = min(LANES, frame.rows - start)
        frame.row, frame.live = frame.first_row + start, live
        stride = frame.row_stride
        for variable in range(frame.variables):
            cells = frame.tile + variable * LANES
            if frame.columns[variable] < 0:
                store(cells, splat(math.nan))
                continue
            source = frame.data + start * stride + frame.columns[variable] * frame.column_stride
            if live == LANES:
                for lane in range(LANES):
                    cells[lane] = source[lane * stride]
            else:
                for lane in range(LANES):
                    cells[lane] = source[min(lane, live - 1) * stride]
        run(frame, ROWS)
        if frame.unanswered:
            return
        call(task.function, frame, task.arguments)
