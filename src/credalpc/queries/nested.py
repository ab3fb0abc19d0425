"""Leaves that hold sums of their own: what a query asks of them, and the members that attain its answer."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from credalpc.arrays import Bools, Floats
from credalpc.data.rows import Rows
from credalpc.engine.program import Builder, Value
from credalpc.model.factors import GaussianError
from credalpc.model.leaves.base import Leaf, Site, Terms
from credalpc.model.leaves.nested import Asking, Nested, Question
from credalpc.queries.query import Channel, Query, Shape
from credalpc.queries.settable import SetTable

# In nats. A forest drops evidence that is some 670 below the most.
FAINT = 500.0


def may_lose_evidence(table: SetTable, level: float, query: Query, rows: Rows) -> Bools:
    """Where a member might put all of a leaf's weight so far from noisy readings that its evidence underflows."""
    noisy = {variable: own.std for variable, own in query.soft.items() if isinstance(own, GaussianError)}
    keeps_weights = not table.sets or level == 0 or (table.dialled and level < 1 and not table.inner)
    nats = np.zeros(len(rows))
    for leaf, variables, _ in table.layout.stacks[0] if noisy and not keeps_weights else ():
        for variable in noisy.keys() & {*variables}:
            if isinstance(leaf, Nested):
                cells = Rows(len(rows), rows.columns[[variable]], rows.chunk).matrix()
                reach = abs(cells - leaf.outer_cuts(variables.index(variable))).max(axis=1) / noisy[variable]
                nats += np.nan_to_num(reach.clip(max=FAINT)) ** 2 / 2
    return nats > FAINT


@dataclass(frozen=True, eq=False)
class NestedBlock:
    """One such leaf within a table of sets."""

    table: SetTable
    block: int

    @property
    def _leaf(self) -> Nested:
        stacks, places = self.table.layout.stacks
        leaf = stacks[places[self.block][0]].leaf
        assert isinstance(leaf, Nested)
        return leaf

    def _question(self, channel: Channel, carried: bool, query: Query, rows: Floats) -> Question:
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
        return Question(own, terms, channels)

    def value(self, builder: Builder, shape: Shape, channel: Channel, carried: bool = False) -> Value:
        """Both ends or, if ``carried``, the lower end for the inputs: one choice of weights serves all channels."""
        table, variables = self.table, self.table.layout.children[self.block]
        unit = table.layout.unit_start[self.block] if self.block in table.sets else -1
        site = Site(builder, variables, unit, table.inner.get(self.block), builder.inputs * carried, None)
        soft, split = (
            {j for j, v in enumerate(variables) if bits >> v & 1} for bits in (shape.soft, shape.split)
        )
        return self._leaf.emit_question(site, Asking(partial(self._question, channel, carried), soft, split))

    def attaining(self, query: Query, row: Floats, level: float, inputs: Floats, ends: Floats) -> Leaf:
        """The precise leaf that attains the lower end for the inputs or, if it does not carry them, the ends.

        ``ends`` has 1 for a unit that was asked for its lower end, -1 for its upper end, and otherwise 0.
        """
        table, layout, split = self.table, self.table.layout, query.shape().split
        carried = bool(split) and layout.scopes[self.block] & split == split
        inputs = np.tile(inputs, (len(ends), 1)) if carried else ends[:, np.newaxis]
        odds = level, table.arrays.stiffness[layout.unit_start[self.block]] * (1 - level)
        question = self._question(None if carried else 0, carried, query, row)
        return self._leaf.attaining_inputs(question, inputs, table.inner.get(self.block), odds)
