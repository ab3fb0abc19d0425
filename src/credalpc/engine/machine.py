"""Running a program: the buffers of one thread, calls back into Python, and rows shared among threads."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints, aligned_zeros
from credalpc.data.rows import Rows
from credalpc.engine.dominance import WORK_TABLES, WORK_VECTORS
from credalpc.engine.frame import Frame, Task, sweep
from credalpc.engine.kernel import KERNEL_TYPE, Kernel
from credalpc.engine.program import Program
from credalpc.engine.simd import LANES
from credalpc.engine.structs import Record, address_of
from credalpc.engine.threads import parallel_ranges
from credalpc.engine.walk import walk

# Work is counted in operands per row, each about 0.15 ns.
_WORTH_A_THREAD = 1_500_000
# The first chunk answers Ctrl-C even if missing cells make it slow; the longest shares one read of a forest.
_CHUNK_WORK = 20_000_000, 300_000_000
_CHUNK_ROWS = 1 << 14
_IDLE_BYTES = 64 << 20
_NO_ROWS = Rows.of(np.empty((0, 0)))


@dataclass(frozen=True)
class SetArrays:
    """Each unit's local set, as kernels read it."""

    kind: NDArray[np.uint8]
    stiffness: Floats
    start: Ints
    data: Floats
    # ``foreign(unit, values)`` gives the vectors that minimise each row of values.
    foreign: Callable[[int, Floats], Floats]


def _vectors(*shape: int) -> Floats:
    return aligned_zeros(*shape, LANES)


def _as_tiles(number: tuple[Floats, Floats], rows: int) -> Floats:
    """Wide numbers with a row for each row, or one for all, laid out as slots are: (tiles, slots, 2, lanes)."""
    own = np.minimum(np.arange(-(-rows // LANES) * LANES), len(number[0]) - 1)
    return np.stack(number)[:, own].reshape(2, len(own) // LANES, LANES, -1).transpose(1, 3, 0, 2)


class Machine:
    """The buffers with which one thread runs one program."""

    def __init__(self, program: Program, sets: SetArrays, variables: int) -> None:
        self.slots = _vectors(program.slots * (2 if program.inputs else 1), 2)
        self.frame = Frame(
            steps=program.steps,
            stages=program.stages,
            slots=self.slots,
            companion=program.slots,
            scratch=_vectors(program.scratch),
            memory=_vectors(program.memory // LANES + 1).ravel(),
            work=_vectors(WORK_VECTORS + WORK_TABLES * program.inputs),
            indices=np.zeros(program.indices, dtype=np.int64),
            inputs=program.inputs,
            root=int(program.roots[0]),
            variables=variables,
            tile=_vectors(variables),
            level=_vectors(),
            python=_PYTHON_ADDRESS,
        )
        self.use_sets(sets)
        if program.walking:
            self.frame.walk, self.frame.opposite = walk.address, program.opposite
            self.frame.asked, self.frame.clean = _vectors(program.slots), _vectors()
        self._steps, self._callbacks = program.steps, program.callbacks
        self._first_step = address_of(program.steps)
        self._task = Task()
        self._query: Any = None
        self._level = 0.0
        self._error: BaseException | None = None
        self._chunk = _NO_ROWS
        self._ahead: dict[int, list[Floats]] = {}  # for each callback, its coming tiles, the next one last
        _MACHINES[self.frame.address] = self

    def use_sets(self, sets: SetArrays) -> None:
        frame, self._foreign = self.frame, sets.foreign
        frame.set_kind, frame.stiffness = sets.kind, sets.stiffness
        frame.set_start, frame.set_data = sets.start, sets.data

    def bind(self, program: Program, query: Any, level: float) -> None:
        """Write what a query keeps the same for all rows."""
        self.frame.level[:] = level
        if query is self._query and level == self._level:
            return
        self._query, self._level = query, level
        for start, setting in program.settings:
            values = setting(query).ravel()
            self.frame.memory[start : start + len(values)] = values
        for slots, fill in program.constants:
            number = fill(query, np.full((1, self.frame.variables), np.nan), np.array([level]))
            self.slots[slots] = np.stack(number).transpose(2, 0, 1)

    def run(self, kernel: Kernel, arguments: Record, rows: Rows, start: int, stop: int) -> None:
        """Run a task on some of the rows."""
        frame, data = self.frame, rows.chunk(start, stop)
        data = data if data.flags.aligned else data.copy()
        frame.point(
            data=address_of(data),
            row_stride=data.strides[0] // 8,
            column_stride=data.strides[1] // 8,
            columns=address_of(rows.columns),
            first_row=start,
            rows=len(data),
        )
        self._task.point(function=kernel.address, arguments=arguments.address)
        self._chunk = Rows.of(data, rows.columns) if self._callbacks else _NO_ROWS
        sweep.call(frame.address, self._task.address)
        self._chunk, self._ahead = _NO_ROWS, {}
        if frame.unanswered:
            raise self._error or KeyboardInterrupt

    def inputs(self) -> Floats:
        """The inputs last set in the first lane."""
        mantissas, exponents = self.slots[: self.frame.inputs, :, 0].T
        return np.asarray(mantissas * np.exp2(exponents.clip(max=1023)))

    def _fill_tile(self, callback: int) -> None:
        frame, (slots, fill) = self.frame, self._callbacks[callback]
        number = fill(self._query, frame.tile.T[: frame.live], frame.level[: frame.live])
        self.slots[slots] = _as_tiles(number, frame.live)[0]

    def _fill_ahead(self, callback: int, tiles: int) -> None:
        frame, (slots, fill), chunk = self.frame, self._callbacks[callback], self._chunk
        if not self._ahead.get(callback):
            start = frame.row - frame.first_row
            rows = Rows.of(chunk.chunk(start, start + tiles * LANES), chunk.columns)
            number = fill(self._query, rows.matrix(), np.full(len(rows), self._level))
            self._ahead[callback] = list(_as_tiles(number, len(rows)))[::-1]
        self.slots[slots] = self._ahead[callback].pop()

    def answer(self, step: int) -> None:
        """Do what a kernel has called back for. After a failure, do nothing until it returns."""
        frame = self.frame
        if frame.unanswered > 1:
            return
        try:
            record = self._steps[(step - self._first_step) // self._steps.itemsize]
            if frame.request >= 0:
                count = record["count"]
                vectors = self._foreign(frame.request, frame.scratch[:count].T.copy())
                frame.scratch[count : 2 * count] = vectors.T
            elif record["stride"] > 1:
                self._fill_ahead(record["option"], record["stride"])
            else:
                self._fill_tile(record["option"])
            frame.unanswered -= 1
        except BaseException as error:
            self._error = error


_MACHINES: weakref.WeakValueDictionary[int, Machine] = weakref.WeakValueDictionary()
_PYTHON = KERNEL_TYPE(lambda frame, step: _MACHINES[frame].answer(step))
_PYTHON_ADDRESS = ctypes.cast(_PYTHON, ctypes.c_void_p).value


@dataclass
class Job:
    """A program with its sets and the values of one query."""

    program: Program
    sets: SetArrays
    query: Any
    level: float = 0.0
    threads: int = 1

    @contextmanager
    def _machine(self, variables: int) -> Iterator[Machine]:
        program = self.program
        try:
            machine = program.idle.pop()
        except IndexError:
            machine = Machine(program, self.sets, variables)
        machine.bind(program, self.query, self.level)
        yield machine
        if machine.slots.nbytes + machine.frame.memory.nbytes < _IDLE_BYTES:
            program.idle.append(machine)

    def run(self, kernel: Kernel, arguments: Record, rows: Rows, passes: int = 1) -> None:
        """Run a task on all rows. ``passes`` is roughly how many times it repeats the program."""
        count, variables = len(rows), len(rows.columns)
        work = (self.program.cost + 8 * variables) * passes
        shares = 2 * self.threads if count * work > _WORTH_A_THREAD and self.threads > 1 else 1
        share = min(max(-(-count // shares), self.program.ahead), _CHUNK_ROWS)
        first, most = (max(-(-min(share, limit // work) // LANES), 1) * LANES for limit in _CHUNK_WORK)

        def run_chunk(start: int, stop: int) -> None:
            with self._machine(variables) as machine:
                machine.run(kernel, arguments, rows, start, stop)

        parallel_ranges(run_chunk, count, first, most, self.threads)
