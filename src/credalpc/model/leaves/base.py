"""What a leaf family must provide."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.variables import Variable
from credalpc.engine.kernel import Kernel
from credalpc.engine.program import Builder, Slots, Value
from credalpc.errors import CircuitError, IntractableError
from credalpc.model.factors import Term
from credalpc.model.leaves.fitting import Exponential, Scales
from credalpc.model.nodes import Node, numbers

# Factors by the position of their variable among the leaf's own.
Terms = Mapping[int, Term]


class LeafBounds(NamedTuple):
    """The interval ``[lower, upper] * exp(log_scale)``. Each part broadcasts to ``(rows, width)``.

    ``upper_log_scale`` replaces ``log_scale`` for the upper end, where the two ends are far apart.
    """

    lower: Any
    upper: Any
    log_scale: Any = 0.0
    upper_log_scale: Any = None


class Site(NamedTuple):
    """Where in a program a leaf is to `emit` its own steps."""

    builder: Builder
    variables: list[int]  # the leaf's own, among the circuit's
    unit: int  # the circuit's number for its first unit, or -1 if the leaf is precise here
    sets: Any  # the `InnerSets` of a leaf that holds sums, or None
    # For each category of the `keyed` variable, the slot of its weight. These may be the program's inputs.
    categories: Slots
    # The weights of a precise sum that alone reads this precise leaf: every unit may give their mean.
    pool: Floats | None


def product_of(a: Term | None, b: Term | None) -> Term | None:
    """The product of two terms, either of which may be absent."""
    return a * b if a is not None and b is not None else a or b


def as_variable(variable: str | Variable) -> Variable:
    if not isinstance(variable, (str, Variable)):
        raise CircuitError(f"a variable's name must be text, not {variable!r}")
    return Variable(variable) if isinstance(variable, str) else variable


class Leaf(Node):
    """A distribution over one or more variables. Subclass it to add a family.

    A family needs only `expectation`. `sample`, `mode` and `attaining` each open one more kind of query, and
    a ``kernel`` makes densities fast. Methods see rows with a column for each of the leaf's variables:
    numbers, positions of categories (-1 for an unknown one), and NaN where a cell is unobserved.

    Parameters
    ----------
    variables : names or Variables
        A name alone is a number.
    width : int
        The number of distributions in the block.
    """

    # When the family is imprecise: never, with ``leaves=True``, or whenever sums are.
    imprecise_with: ClassVar[Literal["never", "leaves", "sums"]] = "leaves"
    # A step that adds up log-densities from `constants`, as `credalpc.engine.leaves` describes. A family that
    # has one is over one variable and keeps all its state in ``parameters``, the same number for each unit.
    kernel: ClassVar[Kernel | None] = None
    # For EM, which otherwise uses `statistics`, `moments` and `refitted`.
    exponential: ClassVar[type[Exponential] | None] = None
    # Whether `mode` finds the true maximum.
    exact_mode: ClassVar[bool] = True
    structure: NDArray[np.int32] = np.empty(0, dtype=np.int32)

    def __init__(
        self,
        variables: Sequence[str | Variable],
        width: int = 1,
        count: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        self.variables = tuple(map(as_variable, [variables] if isinstance(variables, str) else variables))
        self.children, self.width, self.count, self.name = [], width, count, name

    def _set_columns(self, **columns: ArrayLike) -> None:
        """Store parameters that each have one value, or one per unit."""
        arrays = [numbers(values, f"the {name} of {self!r}") for name, values in columns.items()]
        widths = {array.size for array in arrays} - {1}
        if len(widths) > 1 or 0 in widths or any(array.ndim > 1 for array in arrays):
            raise CircuitError(f"{self!r} needs one {' and '.join(columns)}, or one for each unit")
        table = np.empty((widths.pop() if widths else 1, len(arrays)))
        for column, array in enumerate(arrays):
            table[:, column] = array
        self.width, self.parameters = len(table), table.ravel()

    @classmethod
    def restore(
        cls, variables: Sequence[Variable], width: int, parameters: Floats, structure: NDArray[np.int32]
    ) -> Self:
        """A leaf over flat arrays, unchecked and uncopied."""
        leaf = cls.__new__(cls)
        Leaf.__init__(leaf, variables, width)
        leaf.parameters, leaf.structure = parameters, structure
        return leaf

    @property
    def table(self) -> Floats:
        """The parameters with a row per unit."""
        return self.parameters.reshape(self.width, -1)

    def __repr__(self) -> str:
        names = [repr(variable.name) for variable in self.variables]
        details = names[:3] + ["..."] * (len(names) > 3) + [f"name={self.name!r}"] * (self.name is not None)
        return f"{type(self).__name__}({', '.join(details)})"

    def check(self) -> None:
        """Raise a CircuitError if the parameters are not valid. They may come from a damaged file."""

    def _require(self, valid: Any, what: str) -> None:
        """Raise for the first unit that is not valid, or for the whole leaf if ``valid`` is one boolean."""
        if not np.all(valid):
            found = f", not {self.table[np.argmin(valid)].tolist()}" if np.ndim(valid) else ""
            raise CircuitError(f"{self!r} needs {what}{found}")

    def _require_table(self, columns: int, kinds: tuple[str, ...] = ("number", "date")) -> None:
        fits = len(self.variables) == 1 and self.variables[0].kind in kinds
        self._require(fits, f"one variable that is a {kinds[0]}, as in every other leaf on it")
        self._require(self.parameters.size == self.width * columns, f"{columns} parameters for each unit")

    def constants(self) -> Floats:
        """What the kernel reads, with a row per unit."""
        return self.table

    @property
    def keyed(self) -> int | None:
        """The column of a categorical variable of which `emit` can take any function, if there is one."""
        return None

    def emit(self, site: Site) -> Value | None:
        """Add compiled steps that give both ends of the density, or return None to be asked `expectation`.

        Called when the query has no term on the leaf's variables, the `keyed` one aside. Steps may keep numbers
        in ``site.builder.memory`` from stage to stage. If ``site.categories`` are the inputs, only the lower end
        is read, and the step must write its companion too.
        """
        return None

    def expectation(self, rows: Floats, terms: Terms, epsilon: Floats) -> LeafBounds:
        """Bounds on the density of each row's observed cells times the conditional expectation of the terms.

        Parameters
        ----------
        rows : (n, variables) array
            NaN in the column of every term. A family with a kernel is asked only about terms.
        terms : dict from a column of ``rows`` to a `Term`
        epsilon : (n, width) array
            The level of imprecision. At 0 the two ends must be equal, and they must widen as it grows.
        """
        raise IntractableError(f"{self!r} cannot give expectations")

    def attaining(self, row: Floats, terms: Terms, epsilon: Floats, ends: Ints) -> "Leaf":
        """A precise leaf like this one whose units attain the lower (1) or upper (-1) `expectation`.

        ``row`` has shape ``(1, variables)``. A unit with an end of 0 stays as it is.
        """
        raise IntractableError(f"{self!r} cannot give the precise leaf that attains a bound")

    def sample(self, units: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        """Each row with its unobserved cells drawn from its own unit, reweighted by the terms."""
        raise IntractableError(f"{self!r} cannot be sampled")

    def mode(self, units: Ints, rows: Floats) -> tuple[Floats, Floats]:
        """Each row completed as its own unit finds most likely, and the log-density of the result."""
        raise IntractableError(f"{self!r} cannot give its most probable values")

    def guesses(self, rows: Floats, flows: Floats) -> list[Floats]:
        """For each column, the units' guesses at its missing cells, summed with the (n, width) flows as weights.

        A guess is a number's mean, (n, 1), or the probability of each category, (n, k), given the row's
        observed cells. It lets imputation fill all columns in one pass, where it would ask a query for each.
        """
        raise NotImplementedError

    def statistics(self, rows: Floats, flows: Floats, scales: Scales) -> Floats:
        """Sums over the rows, weighted by their (n, width) flows, with a row per unit and the flow itself first.

        A family that has no other statistic stays as it is under EM.
        """
        return np.asarray(flows.sum(axis=0)[:, np.newaxis])

    def moments(self, scales: Scales) -> Floats:
        """The `statistics` that each unit expects of one row of its own."""
        return np.ones((self.width, 1))

    def refitted(self, moments: Floats, counts: Floats, share: Floats, scales: Scales) -> "Leaf":
        """The most likely leaf, given each unit's mean statistics after the first, and its rows.

        This leaf is the one before training, and ``share`` is how much of a say it has in each unit.
        """
        return self


def draw(weights: Floats, rng: np.random.Generator) -> Ints:
    """An index for each row of non-negative weights."""
    totals = weights.cumsum(axis=1)
    return np.asarray((totals <= rng.random((len(weights), 1)) * totals[:, -1:]).sum(axis=1))
