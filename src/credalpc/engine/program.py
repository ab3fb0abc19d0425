"""Programs: lists of steps, written against unlimited slots and then packed into few."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.frame import INPUTS, LEVEL, LOWER, ROWS, TERMINAL, Step, python_step
from credalpc.engine.kernel import Kernel
from credalpc.engine.simd import LANES
from credalpc.engine.structs import address_of

Slots = list[int]
# ``fill(query, rows, levels)`` gives mantissas and exponents that broadcast to (rows, slots).
Fill = Callable[[Any, Floats, Floats], tuple[Floats, Floats]]
# A call into Python costs about as much as this many operands.
_PYTHON_COST = 20_000
_AHEAD_TILES, _AHEAD_VECTORS = 32, 2048


class Value(NamedTuple):
    """The slots of a block's lower and upper ends, one per unit. They are the same if it is precise."""

    lower: Slots
    upper: Slots

    @property
    def precise(self) -> bool:
        return self.lower == self.upper


@dataclass
class Program:
    """Everything about a query that does not change from call to call."""

    steps: Any
    stages: Ints
    slots: int
    inputs: int
    roots: Ints
    opposite: Ints
    places: Ints  # where each of the builder's slots ended up
    scratch: int
    memory: int
    costs: list[int]  # of each stage
    walking: bool
    constants: list[tuple[slice, Fill]]
    callbacks: list[tuple[slice, Fill]]
    settings: list[tuple[int, Callable[[Any], Floats]]]
    arrays: list[Any]  # what the steps point into
    ahead: int  # the most rows that share one call into Python
    indices: int = 0  # the size of ``Frame.indices``
    idle: list[Any] = field(default_factory=list)  # machines that no thread is using

    @property
    def cost(self) -> int:
        return sum(self.costs)


class _Draft(NamedTuple):
    stage: int
    reads: Sequence[int]
    operands: Sequence[int]
    twins: Hashable
    fields: dict[str, int]


class Builder:
    """Collects steps. With ``staged`` off, the level is taken to be fixed and its stage joins the first."""

    def __init__(self, inputs: int, staged: bool) -> None:
        self._staged = staged
        self._drafts: list[_Draft] = []
        self._stage: list[int] = []  # of each slot
        self._runs: list[tuple[int, int]] = []  # slots that must stay consecutive
        self._fixed: list[int] = []  # runs written from outside
        self._ends: list[Value] = []
        self._arrays: list[Any] = []
        self._constants: list[tuple[Slots, Fill]] = []
        self._callbacks: list[tuple[Slots, Fill]] = []
        self._settings: list[tuple[int, Callable[[Any], Floats]]] = []
        self._memory = self._scratch = self._most_tiles = 0
        self._costs = [0, 0, 0]
        self.inputs = self._outside(inputs, INPUTS)

    def _new(self, width: int, stage: int) -> Slots:
        start = len(self._stage)
        self._stage += [stage] * width
        self._runs.append((start, width))
        return list(range(start, start + width))

    def _outside(self, width: int, stage: int) -> Slots:
        self._fixed.append(len(self._runs))
        return self._new(width, stage)

    def step(
        self,
        kernel: Kernel,
        width: int,
        operands: Sequence[int] = (),
        *,
        data: Sequence[int] = (),
        stage: int = ROWS,
        into: Slots | None = None,
        twins: Hashable = None,
        cost: int | None = None,
        **fields: Any,
    ) -> Slots:
        """Add a step and return its outputs, which are new slots unless given as ``into``.

        ``operands`` are slots, and ``data`` is plain numbers in their place. The step runs at the latest of
        ``stage`` and its operands' stages. Steps with equal ``twins`` evaluate the same units. ``cost`` is
        counted in operands. ``fields`` are those of `Step`.
        """
        stage = max(stage, *map(self._stage.__getitem__, operands)) if len(operands) else stage
        stage = ROWS if stage == LEVEL and not self._staged else stage
        out = self._new(width, stage) if into is None else into
        for name in ("reals", "integers"):
            if name in fields:
                self._arrays.append(np.ascontiguousarray(fields[name]))
                fields[name] = address_of(self._arrays[-1])
        defaults = {"rule": TERMINAL, "unit": -1, "end": LOWER, "carries": int(stage == INPUTS), "count": 0}
        fields = {
            **defaults,
            "function": kernel.address,
            "out": out[0] if out else 0,
            "width": width,
            **fields,
        }
        self._drafts.append(_Draft(stage, operands, operands or data, twins, fields))
        self.need_scratch(3 * fields["count"] + 4 if len(operands) else 4)
        self._costs[stage] += width * (fields["count"] + 4) if cost is None else cost
        return out

    def carries(self, slot: int) -> bool:
        """Whether a slot depends on the inputs."""
        return self._stage[slot] == INPUTS

    def need_scratch(self, vectors: int) -> None:
        self._scratch = max(self._scratch, vectors)

    def memory(self, size: int, setting: Callable[[Any], Floats] | None = None) -> int:
        """Reserve numbers in ``Frame.memory``, to be set to ``setting(query)`` before each run if given."""
        start, self._memory = self._memory, self._memory + (size + 7) // 8 * 8
        if setting is not None:
            self._settings.append((start, setting))
        return start

    def constant(self, width: int, fill: Fill) -> Slots:
        """Slots that Python writes once per run."""
        self._constants.append((self._outside(width, ROWS), fill))
        return self._constants[-1][0]

    def callback(self, width: int, fill: Fill, stage: int, ahead: bool = True) -> Slots:
        """Slots that Python writes whenever the stage runs.

        A call costs so much that at the first stage it is for many tiles, unless ``ahead`` is off.
        """
        first = stage == ROWS or (stage == LEVEL and not self._staged)
        tiles = min(_AHEAD_TILES, max(1, _AHEAD_VECTORS // width)) if first and ahead else 1
        fields: dict[str, Any] = {"option": len(self._callbacks), "stride": tiles}
        out = self.step(python_step, width, stage=stage, cost=_PYTHON_COST // tiles, **fields)
        self._callbacks.append((out, fill))
        self._most_tiles = max(self._most_tiles, tiles)
        return out

    def value(self, lower: Slots, upper: Slots) -> Value:
        """Declare two lists of slots to be the ends of one value."""
        self._ends.append(Value(lower, upper))
        return self._ends[-1]

    def finish(self, roots: Slots, *, walking: bool = False, keep: bool = False) -> Program:
        """Pack the program. With ``keep`` or ``walking`` every slot still holds its value at the end."""
        drafts = sorted(self._drafts, key=lambda draft: draft.stage)
        places = np.arange(len(self._stage)) if keep or walking else self._pack(drafts, roots)
        slots = int(places.max()) + 1
        steps, operands = _assemble(drafts, places)
        opposite = np.full(slots if walking else 0, -1)
        for lower, upper in self._ends if walking else ():
            opposite[lower], opposite[upper] = upper, lower

        def placed(fills: list[tuple[Slots, Fill]]) -> list[tuple[slice, Fill]]:
            return [(slice(places[out[0]], places[out[0]] + len(out)), fill) for out, fill in fills]

        return Program(
            steps=steps,
            stages=np.searchsorted([draft.stage for draft in drafts], range(4)),
            slots=slots,
            inputs=len(self.inputs),
            roots=places[roots],
            opposite=opposite,
            places=places,
            scratch=max(self._scratch, 4),
            memory=self._memory,
            costs=self._costs,
            walking=walking,
            constants=placed(self._constants),
            callbacks=placed(self._callbacks),
            settings=self._settings,
            arrays=[*self._arrays, operands],
            ahead=LANES * self._most_tiles,
        )

    def _pack(self, drafts: list[_Draft], roots: Slots) -> Ints:
        """Reuse slots once their last reader has run, so that a tile stays in the cache."""
        starts, widths = np.array(self._runs).T
        run_of = np.repeat(np.arange(len(starts)), widths)
        runs: list[int] = run_of.tolist()
        last: dict[int, int] = {}
        lasting = {*self._fixed, *(runs[root] for root in roots)}
        for index, draft in enumerate(drafts):
            for run in set(map(runs.__getitem__, draft.reads)):
                last[run] = index
                if self._stage[self._runs[run][0]] < draft.stage:
                    lasting.add(run)
        released = defaultdict(list)
        for run in last.keys() - lasting:
            released[last[run]].append(run)
        place: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0

        def allocate(run: int) -> None:
            nonlocal end
            width = self._runs[run][1]
            if run not in place:
                place[run], end = (free[width].pop(), end) if free[width] else (end, end + width)

        for run in self._fixed:
            allocate(run)
        for index, draft in enumerate(drafts):
            if draft.fields["width"]:
                allocate(runs[draft.fields["out"]])
            for run in released[index]:
                free[self._runs[run][1]].append(place[run])
        shift = np.array([place.get(run, 0) for run in range(len(starts))]) - starts
        return np.asarray(np.arange(len(runs)) + shift[run_of])


def _assemble(drafts: list[_Draft], places: Ints) -> tuple[Any, Ints]:
    """The steps as an array of records, and the operands to which they point."""
    steps = np.zeros(len(drafts), Step.dtype)
    for name in Step.numba_type.fields:
        steps[name] = [draft.fields.get(name, 0) for draft in drafts]
    sizes = np.array([len(draft.operands) for draft in drafts], dtype=np.int64)
    operands = np.array([operand for draft in drafts for operand in draft.operands], dtype=np.int64)
    are_slots = np.repeat(np.array([len(draft.reads) > 0 for draft in drafts], dtype=bool), sizes)
    operands[are_slots] = places[operands[are_slots]]
    steps["operands"] = address_of(operands) + 8 * (np.cumsum(sizes) - sizes)
    steps["out"] = places[steps["out"]]
    previous: dict[Hashable, int] = {}
    for index, draft in enumerate(drafts):
        if draft.twins is not None:
            if draft.twins in previous:
                steps["twin"][previous[draft.twins]] = index - previous[draft.twins]
            previous[draft.twins] = index
    return steps, operands
