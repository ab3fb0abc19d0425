"""The answer to an imprecise query."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np


class Bounds:
    """A lower and an upper end that enclose the truth. Unpacks as ``lower, upper``.

    Attributes
    ----------
    lower, upper : float or array
    exact : bool or array
        Whether members of the credal circuit are known to attain both ends.
    inner_lower, inner_upper : float or array
        Values that members do attain, worked out when first read. The true lower end lies between ``lower``
        and ``inner_lower``.
    """

    def __init__(
        self, lower: Any, upper: Any, exact: Any, inner: Callable[[], tuple[Any, Any]] | None = None
    ) -> None:
        self.lower, self.upper, self.exact = lower, upper, exact
        self._find_inner = inner

    @cached_property
    def _inner(self) -> tuple[Any, Any]:
        return (self.lower, self.upper) if self._find_inner is None else self._find_inner()

    @property
    def inner_lower(self) -> Any:
        """A value that some member attains, at or above the true lower end."""
        return self._inner[0]

    @property
    def inner_upper(self) -> Any:
        """A value that some member attains, at or below the true upper end."""
        return self._inner[1]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.lower, self.upper))

    def at(self, index: Any) -> "Bounds":
        """The bounds at an index into the arrays, as plain numbers if that leaves one."""

        def part(array: Any) -> Any:
            value = array[index]
            return value if np.ndim(value) else value.item()

        return Bounds(
            part(self.lower),
            part(self.upper),
            part(self.exact),
            lambda: (part(self.inner_lower), part(self.inner_upper)),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": self._inner, "_find_inner": None}

    def __repr__(self) -> str:
        return f"Bounds(lower={self.lower!r}, upper={self.upper!r}, exact={self.exact!r})"
