"""Objects that hold nothing but settings, and checks of those settings."""

import inspect
import math
from numbers import Integral, Real
from typing import Any, Self


class Recipe:
    """Settings that scikit-learn can clone and search over: the arguments of ``__init__``, kept as they came.

    Its own base class would bring in pandas and much of SciPy, which take more memory than most circuits.
    """

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: item.default for name, item in sorted(inspect.signature(cls).parameters.items())}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The settings by name; with ``deep``, also those of each setting, as ``structure__units``."""
        settings = {name: getattr(self, name) for name in self._defaults()}
        for name, value in list(settings.items()) if deep else ():
            if hasattr(value, "get_params") and not isinstance(value, type):
                settings |= {f"{name}__{key}": inner for key, inner in value.get_params().items()}
        return settings

    def set_params(self, **settings: Any) -> Self:
        """Change settings, named as by `get_params`."""
        # A setting is replaced before any of its own are changed.
        for key in sorted(settings, key=lambda key: key.count("__")):
            name, _, inner = key.partition("__")
            if name not in self._defaults():
                raise ValueError(f"{self!r} has no parameter {name!r}; it has {list(self._defaults())}")
            if inner:
                getattr(self, name).set_params(**{inner: settings[key]})
            else:
                setattr(self, name, settings[key])
        return self

    def __repr__(self) -> str:
        shown = ((name, repr(getattr(self, name)), repr(usual)) for name, usual in self._defaults().items())
        return f"{type(self).__name__}({', '.join(f'{name}={own}' for name, own, usual in shown if own != usual)})"


def is_auto(parameter: Any) -> bool:
    """Whether a parameter of any type is ``"auto"``."""
    return isinstance(parameter, str) and parameter == "auto"


def check_whole(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """Return a setting, or refuse it unless it is a whole number in a range."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if int(value) > most:
        raise ValueError(f"{name} is {value:,}; the limit is {most:,}")
    return int(value)


def check_range(name: str, value: object, low: float, high: float, above: bool = False) -> float:
    """Return a setting, or refuse it unless it is in a range; with ``above``, past its start."""
    if not isinstance(value, Real) or not low <= float(value) <= high or (above and value == low):
        raise ValueError(
            f"{name} must be a number in {'(' if above else '['}{low:g}, {high:g}], not {value!r}"
        )
    return float(value)
