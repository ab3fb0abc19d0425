"""Leaves that stand for a tree of sums and products, and so are bounded as a whole for any query."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Self

from credalpc.arrays import Floats
from credalpc.engine.program import Value
from credalpc.model.leaves.base import Leaf, Site, Terms
from credalpc.model.sets import LocalSet

# Past this log-density, a wide number's exponent has no room for the small shifts that tell classes apart.
FARTHEST: Final = -1e14


@dataclass(frozen=True, eq=False)
class InnerSets:
    """What each of a leaf's own sums ranges over, if that is not the whole simplex at one share for all.

    Attributes
    ----------
    around : Nested
        The leaf whose weights the sets lie around.
    local_set : LocalSet
        With `ImpreciseDirichlet`, each sum's share of the simplex falls with its own count.
    minimizers : function of the weights and the values, each with a line per sum
    cache : dict
        For the leaf. It lasts as long as the programs that use these sets.
    """

    around: "Nested"
    local_set: LocalSet
    minimizers: Callable[[Floats, Floats], Floats]
    cache: dict[str, Any] = field(default_factory=dict)


class Question(NamedTuple):
    """Rows and terms, with a further function of the variables for each *channel*.

    An answer is about the sum of the channels' expectations, each times an input.
    """

    rows: Floats
    terms: Terms
    channels: Sequence[Terms] = ({},)


class Asking(NamedTuple):
    """How a program comes by its questions. Columns are those of the leaf."""

    question: Callable[[Any, Floats], Question]  # from the query and the circuit's rows
    soft: set[int]  # the columns whose terms change from row to row
    split: set[int]  # those that differ between the channels


class Nested(Leaf):
    """A leaf whose inner sums are imprecise whenever the circuit's sums are, each on its own."""

    imprecise_with = "sums"

    def emit_question(self, site: Site, asking: Asking) -> Value:
        """`emit` for any terms. ``site.categories`` has a slot for each channel, or none if there is no input."""
        raise NotImplementedError

    def attaining_inputs(
        self, question: Question, inputs: Floats, sets: InnerSets | None, odds: tuple[float, float]
    ) -> Self:
        """This leaf, with the weights moved to attain one row's lower end for ``(width, channels)`` inputs.

        ``odds`` are those of the sets to the weights, in a sum that is not counted or has a count of 1.
        """
        raise NotImplementedError

    def pick(self, sets: InnerSets, request: Floats) -> Floats:
        """Answer a step that has called Python about a set that it cannot search itself."""
        raise NotImplementedError

    def outer_cuts(self, column: int) -> Floats:
        """The least and the greatest value of a number at which its sums may part."""
        raise NotImplementedError

    def sum_sizes(self) -> set[int]:
        """The numbers of terms that its sums have."""
        raise NotImplementedError

    def reweighted(self, change: Callable[[Floats], Floats]) -> Floats:
        """The parameters after ``change`` has mapped matrices with a row of weights for each sum."""
        raise NotImplementedError

    def plain_counts(self) -> dict[str, int]:
        """The sums, products, leaves, edges and parameters of the plain nodes that it stands for."""
        raise NotImplementedError
