"""A numba type for one number per row of a tile, with the usual operators.

Kernels written on it read like scalar code and always vectorise: LLVM splits a `Vector` over whatever
registers the processor has. A plain number mixes with a vector as if it stood in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, Final

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Four 512-bit registers: enough independent work to hide the latency of an accumulating loop.
LANES: Final = 32

Vector = Any
Mask = Any

_REALS = ir.VectorType(ir.DoubleType(), LANES)
_BITS = ir.VectorType(ir.IntType(64), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_SUFFIX = f"v{LANES}f64"


class _LanesType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name=name)


_vector, _mask = _LanesType("Vector"), _LanesType("Mask")


class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _REALS if kind == _vector else _FLAGS)


register_model(_LanesType)(_LanesModel)


def _repeat(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``emit(builder, *arguments)`` so that it receives numbers as vectors."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        spread = (
            _repeat(builder, context.cast(builder, value, kind, types.float64))
            if isinstance(kind, (types.Number, types.Boolean))
            else value
            for value, kind in zip(arguments, signature.args, strict=True)
        )
        return emit(builder, *spread)

    return lower


def _primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn ``emit(builder, *arguments)`` into a function of ``arguments`` that kernels can call."""

    def define(emit: Callable[..., Any]) -> Any:
        def typed(*kinds: Any) -> Any:
            return result(*kinds), _lowering(emit)

        # numba reads the number of arguments from the signature.
        typer = (
            lambda context, a: typed(a),
            lambda context, a, b: typed(a, b),
            lambda context, a, b, c: typed(a, b, c),
        )[emit.__code__.co_argcount - 2]
        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _binary(function: Any, operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    def typer(a: Any, b: Any) -> Any:
        fits = all(kind == operand or isinstance(kind, types.Number) for kind in (a, b))
        return result if fits and operand in (a, b) else None

    type_callable(function)(lambda context: typer)
    for pair in ((operand, operand), (operand, types.Number), (types.Number, operand)):
        lower_builtin(function, *pair)(_lowering(emit))


def _unary(function: Any, operand: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda a: operand if a == operand else None)
    lower_builtin(function, operand)(_lowering(emit))


def _llvm(builder: Any, name: str, *arguments: Any) -> Any:
    kind = ir.FunctionType(_REALS, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def _comparison(symbol: str) -> Callable[..., Any]:
    # As in Python, only != is true of NaN.
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, a, b: compare(builder, symbol, a, b)


def _define_operators() -> None:
    build = ir.IRBuilder
    arithmetic = {"add": build.fadd, "sub": build.fsub, "mul": build.fmul, "truediv": build.fdiv}
    for operand, table in ((_vector, arithmetic), (_mask, {"and": build.and_, "or": build.or_})):
        for name, emit in table.items():
            for spelling in (f"__{name}__", f"__i{name}__"):
                _binary(getattr(operator, spelling), operand, operand, emit)
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
        _binary(getattr(operator, name), _vector, _mask, _comparison(symbol))
    _unary(operator.neg, _vector, build.fneg)
    _unary(abs, _vector, lambda builder, a: _llvm(builder, f"fabs.{_SUFFIX}", a))
    _unary(operator.invert, _mask, build.not_)


_define_operators()


@_primitive(_vector)
def splat(builder: Any, number: Any) -> Any:
    """A number in every lane."""
    return number


@_primitive(_vector)
def load(builder: Any, pointer: Any) -> Any:
    """The next `LANES` numbers at a pointer."""
    return builder.load(builder.bitcast(pointer, _REALS.as_pointer()), align=8)


@_primitive(types.void)
def store(builder: Any, pointer: Any, vector: Any) -> Any:
    """Write a vector at a pointer."""
    builder.store(vector, builder.bitcast(pointer, _REALS.as_pointer()), align=8)
    return ir.Constant(cgutils.voidptr_t, None)


@_primitive(_vector)
def gather(builder: Any, pointer: Any, index: Any) -> Any:
    """``pointer[index]`` in each lane. Every index must be a whole number in range."""
    offsets = builder.fptosi(index, ir.VectorType(ir.IntType(32), LANES))
    result = ir.Constant(_REALS, ir.Undefined)
    for lane in map(ir.IntType(32), range(LANES)):
        item = builder.load(builder.gep(pointer, [builder.extract_element(offsets, lane)]))
        result = builder.insert_element(result, item, lane)
    return result


@_primitive(_vector)
def where(builder: Any, mask: Any, yes: Any, no: Any) -> Any:
    """``yes`` in the lanes where the mask holds, ``no`` elsewhere."""
    return builder.select(mask, yes, no)


@_primitive(_vector)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger in each lane; ``b`` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_primitive(_vector)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller in each lane; ``b`` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_primitive(_vector)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c``, fused where the processor can."""
    return _llvm(builder, f"fmuladd.{_SUFFIX}", a, b, c)


@_primitive(_vector)
def nearest(builder: Any, a: Any) -> Any:
    """The nearest whole number."""
    return _llvm(builder, f"rint.{_SUFFIX}", a)


@_primitive(types.boolean)
def any_lane(builder: Any, mask: Any) -> Any:
    """Whether the mask holds anywhere."""
    return builder.icmp_unsigned("!=", builder.bitcast(mask, ir.IntType(LANES)), ir.IntType(LANES)(0))


def _every(kind: Any, number: float) -> Any:
    return ir.Constant(kind, [number] * LANES)


# Adding 2**52 to a small whole number leaves that number in the low bits of the result.
_SHIFTED_BIAS = 2.0**52 + 1023


@_primitive(_vector)
def power_of_two(builder: Any, exponent: Any) -> Any:
    """``2 ** exponent`` for whole exponents up to 1023 and down to -1022; -1023 gives 0."""
    bits = builder.bitcast(builder.fadd(exponent, _every(_REALS, _SHIFTED_BIAS)), _BITS)
    return builder.bitcast(builder.shl(bits, _every(_BITS, 52)), _REALS)


@_primitive(_vector)
def exponent_of(builder: Any, a: Any) -> Any:
    """The binary exponent of a normal number; -1023 for zero and subnormal numbers."""
    field = builder.and_(builder.lshr(builder.bitcast(a, _BITS), _every(_BITS, 52)), _every(_BITS, 2047))
    shifted = builder.bitcast(builder.or_(field, _every(_BITS, 0x4330 << 48)), _REALS)
    return builder.fsub(shifted, _every(_REALS, _SHIFTED_BIAS))
