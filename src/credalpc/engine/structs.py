"""Records that Python fills in and kernels read through a pointer.

Passing one pointer keeps calls between kernels cheap and lets each be compiled, and cached, on its own.
Nothing is bounds-checked: whoever fills a record answers for its contents.
"""

import ctypes
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_args, get_type_hints
from zlib import crc32

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

Reals = Annotated[Any, types.CPointer(types.float64)]
Integers = Annotated[Any, types.CPointer(types.int64)]
SmallIntegers = Annotated[Any, types.CPointer(types.int32)]
Bytes = Annotated[Any, types.CPointer(types.uint8)]


class _RecordType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(name=name)


class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.IntType(64).as_pointer())


class _RecordFields(AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, kind: Any, name: str) -> Any:
        return kind.fields.get(name)


def _field(context: Any, builder: Any, kind: Any, record: Any, name: str) -> Any:
    word = builder.gep(record, [ir.IntType(64)(list(kind.fields).index(name))])
    return builder.bitcast(word, context.get_value_type(kind.fields[name]).as_pointer())


def _get(context: Any, builder: Any, kind: Any, record: Any, name: str) -> Any:
    return builder.load(_field(context, builder, kind, record, name))


def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    kind, given = signature.args
    value = context.cast(builder, arguments[1], given, kind.fields[name])
    builder.store(value, _field(context, builder, kind, arguments[0], name))


def _advanced_type(pointer: Any, count: Any) -> Any:
    fits = isinstance(pointer, (types.CPointer, _RecordType)) and isinstance(count, types.Integer)
    return pointer if fits else None


def _advance(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    count = context.cast(builder, arguments[1], signature.args[1], types.int64)
    words = len(signature.args[0].fields) if isinstance(signature.args[0], _RecordType) else 1
    return builder.gep(arguments[0], [builder.mul(count, count.type(words))])


register_model(_RecordType)(_RecordModel)
infer_getattr(_RecordFields)
lower_getattr_generic(_RecordType)(_get)
lower_setattr_generic(_RecordType)(_set)
# As in C, ``pointer + n`` is n items further on.
type_callable(operator.add)(lambda context: _advanced_type)
lower_builtin(operator.add, types.CPointer, types.Integer)(_advance)
lower_builtin(operator.add, _RecordType, types.Integer)(_advance)


def _call(context: Any, address: Any, first: Any, second: Any) -> Any:
    """Call the kernel at an address with two records."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments[1:]])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])
        return ir.Constant(cgutils.voidptr_t, None)

    return types.void(types.int64, first, second), lower


call: Any = intrinsic(_call)


@cache
def _sources_digest() -> int:
    """Of all the files whose code may be compiled into a kernel."""
    package = Path(__file__).parents[1]
    paths = sorted(path for folder in ("engine", "model/leaves") for path in (package / folder).rglob("*.py"))
    return crc32(b"".join(path.read_bytes() for path in paths))


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Where an array's first item is."""
    return int(array.__array_interface__["data"][0])


class Record:
    """Subclass with annotated fields: ``int``, ``float``, a pointer alias or another record.

    Assigning an array to a field stores the address of its C-ordered form, and keeps that alive.
    Fields start at zero.
    """

    numba_type: ClassVar[Any]
    dtype: ClassVar[np.dtype[Any]]
    _struct: ClassVar[Any]
    # Within a kernel, ``record + n`` is the record n places further on in an array of them.
    __add__: ClassVar[Callable[[Any, int], Any]]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        fields = {name: _numba_type(hints[name]) for name in cls.__annotations__}
        # numba's cache misses edits to inlined code in another file, but it does compare signatures.
        cls.numba_type = _RecordType(
            f"{cls.__name__}{crc32(repr(fields).encode(), _sources_digest())}", fields
        )
        words = [
            (name, ctypes.c_double if kind == types.float64 else ctypes.c_int64)
            for name, kind in fields.items()
        ]
        cls._struct = type(cls.__name__, (ctypes.Structure,), {"_fields_": words})
        cls.dtype = np.dtype(cls._struct)

    def __init__(self, **fields: Any) -> None:
        memory = self._struct()
        vars(self).update(_memory=memory, _arrays={}, _address=ctypes.addressof(memory))
        for name, value in fields.items():
            setattr(self, name, value)

    @property
    def address(self) -> int:
        return int(self._address)

    def point(self, **fields: int) -> None:
        """Set fields to numbers or bare addresses, quickly and without keeping anything alive."""
        for name, value in fields.items():
            setattr(self._memory, name, value)

    def __getattr__(self, name: str) -> Any:
        return self._arrays[name] if name in self._arrays else getattr(self._memory, name)

    def __setattr__(self, name: str, value: Any) -> None:
        kind = self.numba_type.fields[name]
        if isinstance(value, np.ndarray):
            assert not isinstance(kind, types.CPointer) or value.itemsize * 8 == kind.dtype.bitwidth, name
            self._arrays[name] = value = np.ascontiguousarray(value)
            value = address_of(value)
        setattr(self._memory, name, value)


def _numba_type(hint: Any) -> Any:
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    return get_args(hint)[1] if get_args(hint) else hint.numba_type
