"""Leaves that stand for a tree of sums and products, and so are bounded as a whole for any query."""

from collections.abc import Callable, Sequence
from typing import Final, Protocol, Self

from credalpc.arrays import Floats, Ints
from credalpc.model.leaves.base import Leaf, Terms

# ``choose(values, weights, counts, rows)`` has a line for each of some sums: the values of its terms, its
# precise weights, its count, and the row of data that it serves. It gives the weights that minimise each line.
Choose = Callable[[Floats, Floats, Floats, Ints], Floats]
# Past this log-density, a wide number's exponent has no room for the small shifts that tell classes apart.
FARTHEST: Final = -1e14


class Question(Protocol):
    """Rows and terms, with a further function of the variables for each *channel*.

    An answer is about the sum of the channels' expectations, each times an input.
    """

    def lowest(self, inputs: Floats, choose: Choose) -> tuple[Floats, Floats]:
        """The lower end for ``inputs[:, 0]``, and the value of ``inputs[:, 1]`` under the same weights.

        ``inputs`` is ``(rows, 2, channels)``. Returns ``(rows, 2, width)`` values and a log-scale per row.
        """


class Nested(Leaf):
    """A leaf whose inner sums are imprecise whenever the circuit's sums are, each on its own."""

    imprecise_with = "sums"

    def ask(self, rows: Floats, terms: Terms, channels: Sequence[Terms]) -> Question:
        """Do the work that depends on neither the inputs nor the level of imprecision."""
        raise NotImplementedError

    def attaining_inputs(
        self, row: Floats, terms: Terms, channels: Sequence[Terms], inputs: Floats, choose: Choose, base: Self
    ) -> Self:
        """``base``, with the weights that matter moved to attain the lower end for ``(width, channels)`` inputs."""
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
