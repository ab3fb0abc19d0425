"""Separately compiled functions of two records, which call each other by address."""

import ctypes
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast, get_type_hints

import numba

from credalpc.engine.jit import Function, with_cache

# Kernels allocate nothing, so they need no reference counting.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Kernel:
    """Decorator for ``function(a: SomeRecord, b: OtherRecord)``, compiled when its address is first needed."""

    def __init__(self, function: Callable[[Any, Any], None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        hints = get_type_hints(self._function)
        signature = numba.void(*(hint.numba_type for name, hint in hints.items() if name != "return"))
        return with_cache(lambda cache: numba.cfunc(signature, cache=cache, **_OPTIONS)(self._function))

    @cached_property
    def address(self) -> int:
        return int(self._compiled.address)

    @cached_property
    def call(self) -> Callable[[int, int], None]:
        """The kernel as a function of two records' addresses. It releases the GIL."""
        return KERNEL_TYPE(self.address)


def inline(function: Function) -> Function:
    """Decorator for a helper that is compiled into the kernels that call it."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))
