"""Leaves that hold sums of their own, under the queries and the local sets that they have no kernels for."""

import threading
from dataclasses import dataclass, field

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.frame import INPUTS, LEVEL, ROWS
from credalpc.engine.program import Builder, Slots, Value
from credalpc.engine.wide import widen
from credalpc.errors import CircuitError
from credalpc.model.layout import Layout
from credalpc.model.leaves.base import Leaf, Terms
from credalpc.model.leaves.nested import FARTHEST, Choose, Nested, Question
from credalpc.model.sets import ImpreciseDirichlet
from credalpc.queries.query import Channel, Query
from credalpc.queries.settable import SetTable, inner_members


def _leaf(layout: Layout, block: int) -> Nested:
    stacks, places = layout.stacks
    leaf = stacks[places[block][0]].leaf
    assert isinstance(leaf, Nested)
    return leaf


@dataclass(frozen=True, eq=False)
class NestedBlock:
    """One such leaf within a table of sets."""

    table: SetTable
    block: int
    _last: threading.local = field(default_factory=threading.local)

    def _choose(self, levels: Floats) -> Choose:
        """The same function for as long as the levels stay the same, so that a leaf can keep its answers."""
        if getattr(self._last, "levels", None) != levels.tobytes():
            self._last.choose, self._last.levels = self._chooser(levels.copy()), levels.tobytes()
        choose: Choose = self._last.choose
        return choose

    def _chooser(self, levels: Floats) -> Choose:
        table, local_set = self.table, self.table.sets.get(self.block)

        def choose(values: Floats, weights: Floats, counts: Floats, rows: Ints) -> Floats:
            if local_set is None or weights.shape[1] == 1 or not len(weights):
                return weights
            level, held = levels[rows], table.arrays.stiffness[table.layout.unit_start[self.block]]
            held = held * (1 - level) * (counts if type(local_set) is ImpreciseDirichlet else 1.0)
            free = np.divide(level, level + held, out=np.zeros(len(level)), where=level > 0)[:, np.newaxis]
            if self.block not in table.general:
                vectors = np.eye(weights.shape[1])[values.argmin(axis=1)]
            elif table.dialled or local_set.centred or level.any():
                vectors = table.minimizers(local_set, weights, values)
            else:
                return inner_members(local_set, weights)
            return np.asarray((1 - free) * weights + free * vectors)

        return choose

    def _parts(
        self, query: Query, channel: Channel, rows: Floats, carried: bool
    ) -> tuple[Floats, Terms, list[Terms]]:
        """The leaf's rows, its terms, and the further terms that go with each input."""
        layout, variables = self.table.layout, self.table.layout.children[self.block]
        own, terms = query.at_leaf(layout, variables, channel, rows)
        channels: list[Terms] = [{}]
        if carried and query.target is None:
            channels = [{variables.index(v): term for v, term in query.numerator.items()}, {}]
        elif carried and query.target is not None:
            count, column = len(layout.variables[query.target].categories), variables.index(query.target)
            channels = [
                {column: term} for c in range(count) if (term := query.fixed_term(query.target, c, count))
            ]
        return own, terms, channels

    def _question(self, query: Query, channel: Channel, rows: Floats, carried: bool) -> Question:
        """A search asks about one tile many times, so each thread keeps its last question."""
        key, last = (query, rows.tobytes()), self._last
        if getattr(last, "key", None) != key:
            leaf = _leaf(self.table.original, self.block)
            last.question, last.key = leaf.ask(*self._parts(query, channel, rows, carried)), key
        question: Question = last.question
        return question

    def _wide(self, values: Floats, log_scale: Floats) -> tuple[Floats, Floats]:
        if not np.isfinite(values).all():
            raise CircuitError(
                f"the expectation of {self.table.layout.label(self.block)} is not a finite number"
            )
        # Scaling afterwards keeps the ratios of the values exact, however far out the row is.
        (mantissas, exponents), scale = (
            widen(values.reshape(len(values), -1)),
            widen(1.0, log_scale[:, np.newaxis]),
        )
        return mantissas * scale[0], exponents + scale[1]

    def value(self, builder: Builder, channel: Channel) -> Value:
        """Both ends, when nothing in the leaf depends on the inputs."""
        width, signs = (
            self.table.layout.width_list[self.block],
            (1.0, -1.0)[: 1 + (self.block in self.table.sets)],
        )

        def fill(query: Query, rows: Floats, levels: Floats) -> tuple[Floats, Floats]:
            question, choose = self._question(query, channel, rows, False), self._choose(levels)
            ends = [question.lowest(np.full((len(rows), 2, 1), sign), choose) for sign in signs]
            return self._wide(
                np.hstack([s * end[0][:, 0] for s, end in zip(signs, ends, strict=True)]), ends[0][1]
            )

        slots = builder.callback(width * len(signs), fill, LEVEL if len(signs) > 1 else ROWS)
        return builder.value(slots[:width], slots[-width:])

    def carried(self, builder: Builder) -> Slots:
        """The lower end for the inputs. It is exact, since one choice of weights serves all channels."""

        def fill(query: Query, rows: Floats, levels: Floats, inputs: Floats) -> tuple[Floats, Floats]:
            # A lane whose search has ended may hold anything.
            inputs = np.where(np.isfinite(inputs), inputs, 0.0)
            values, log_scale = self._question(query, None, rows, True).lowest(inputs, self._choose(levels))
            return self._wide(values, np.where(log_scale > -np.inf, log_scale.clip(FARTHEST), log_scale))

        return builder.callback(self.table.layout.width_list[self.block], fill, INPUTS)

    def attaining(self, query: Query, row: Floats, level: float, inputs: Floats, ends: Floats) -> Leaf:
        """The precise leaf that attains the lower end for the inputs or, if it does not carry them, the ends.

        ``ends`` has 1 for a unit that was asked for its lower end, -1 for its upper end, and otherwise 0.
        """
        layout, split = self.table.layout, query.shape().split
        carried = bool(split) and layout.scopes[self.block] & split == split
        inputs = np.tile(inputs, (len(ends), 1)) if carried else ends[:, np.newaxis]
        parts = self._parts(query, None if carried else 0, row, carried)
        source, base = _leaf(self.table.original, self.block), _leaf(layout, self.block)
        return source.attaining_inputs(*parts, inputs, self._choose(np.array([level])), base)
