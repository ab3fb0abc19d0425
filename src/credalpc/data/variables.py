"""What a circuit knows about each of its variables."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["number", "category", "date"]


@dataclass(frozen=True)
class Variable:
    """One column of a table.

    Inside the library every cell is a float64: a number is itself, a category is its position in
    ``categories``, a date is seconds since 1970 (UTC), and a missing cell is NaN.
    """

    name: str
    kind: Kind = "number"
    categories: tuple[Any, ...] = ()
