"""A SIMD value of 16 float64 lanes for Numba.

Numba vectorises loops over memory, but cannot keep an accumulator in vector registers across a loop. This type can,
and LLVM maps it onto whatever vector width the processor has. A table of lanes is a C-ordered [row, WIDTH] array.
Indices are not checked and must not be negative.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 16

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_ZERO = ir.Constant(_VECTOR, [0.0] * WIDTH)
_INT32 = ir.IntType(32)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes_type: Any) -> None:
        super().__init__(manager, lanes_type, _VECTOR)


def _widened(builder: Any, value: Any) -> Any:
    """Lanes as they are, or a float64 in every lane."""
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(_ZERO, value, _INT32(0))
    return builder.shuffle_vector(first, _ZERO, ir.Constant(ir.VectorType(_INT32, WIDTH), [0] * WIDTH))


def _call(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(_VECTOR, [_VECTOR] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{WIDTH}f64"), operands)


def _lanewise(emit: Callable[..., Any], *operands: Any, result: Any = _LANES) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_widened(builder, value) for value in values))

    return result(*(operand if operand == _LANES else types.float64 for operand in operands)), generate


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, unit: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, unit.as_pointer()), [index])


@intrinsic
def load(typing: Any, table: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, table, values[0], values[1], _VECTOR), align=8, typ=_VECTOR)

    return _LANES(table, types.intp), generate


@intrinsic
def store(typing: Any, table: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, table, values[0], values[1], _VECTOR)
        builder.store(_widened(builder, values[2]), address, align=8)
        return context.get_dummy_value()

    return types.none(table, types.intp, lanes), generate


@intrinsic
def splat_at(typing: Any, vector: Any, index: Any) -> Any:
    """One element of a contiguous vector, in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widened(
            builder, builder.load(_address(context, builder, vector, values[0], values[1], ir.DoubleType()))
        )

    return _LANES(vector, types.intp), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return _lanewise(lambda builder, x: x, number)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *operands: _call(builder, "fmuladd", *operands), a, b, c)


@intrinsic
def absolute(typing: Any, lanes: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "fabs", x), lanes)


@intrinsic
def where_positive(typing: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, _ZERO), yes, no)

    return _lanewise(emit, test, then, otherwise)


@intrinsic
def any_nonzero(typing: Any, lanes: Any) -> Any:
    """NaN counts as nonzero."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", x, _ZERO), ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _lanewise(emit, lanes, result=types.boolean)


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Any:
    return _lanewise(lambda builder, x, y: builder.fmul(x, y), a, b)


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    return _lanewise(lambda builder, x, y: builder.fadd(x, y), a, b)
