"""Cached compilation, for every kernel in the package."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def with_cache(compiler: Callable[[bool], Any]) -> Any:
    """Call ``compiler(cache)``, with the cache on wherever numba finds a folder to write to."""
    try:
        return compiler(True)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
        return compiler(False)


def jit(function: Function) -> Function:
    """Compile a function of arrays and numbers on first call. It is serial and releases the GIL."""
    options = {"nogil": True, "error_model": "numpy"}
    return cast(Function, with_cache(lambda cache: numba.njit(cache=cache, **options)(function)))
