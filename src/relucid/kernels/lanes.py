"""A SIMD value of 128 bytes for Numba: 16 lanes of float64, or 32 of float32.

Numba vectorises loops over memory, but cannot keep an accumulator in vector registers across a loop. This type can,
and LLVM maps it onto whatever vector width the processor has. A table of lanes is a C-ordered [row, lane] array.
A third kind has 8 lanes of *double-doubles*: sums of a float64 and a far smaller one, which have about 106 bits. A row
holds the 8 large parts and then the 8 small ones. Its table has the type DOUBLE_DOUBLE, for the size alone. Products
and sums of them err by less than the square of float64's error bound; they are multiplied only by plain float64.

Indices are not checked and must not be negative.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

BYTES = 128
WIDTH = BYTES // 8  # in float64
DOUBLE_DOUBLE = "complex128"

_INT32 = ir.IntType(32)


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        super().__init__(f"Lanes({element})")
        self.element = element

    @property
    def vector(self) -> Any:
        if self.element == types.float32:
            return ir.VectorType(ir.FloatType(), 2 * WIDTH)
        return ir.VectorType(ir.DoubleType(), WIDTH)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes_type: Any) -> None:
        super().__init__(manager, lanes_type, lanes_type.vector)


_DOUBLED = _LanesType(types.complex128)


def _zeros(vector: Any) -> Any:
    return ir.Constant(vector, [0.0] * vector.count)


def _widened(builder: Any, value: Any, vector: Any) -> Any:
    """Lanes as they are, or a number in every lane."""
    if value.type == vector:
        return value
    first = builder.insert_element(_zeros(vector), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT32, vector.count), [0] * vector.count))


def _call(builder: Any, name: str, *operands: Any) -> Any:
    vector = operands[0].type
    signature = ir.FunctionType(vector, [vector] * len(operands))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _lanewise(emit: Callable[..., Any], *operands: Any, result: Any = None) -> Any:
    """Numbers among the operands take the type of the lanes among them, or else float64."""
    lanes = next((each for each in operands if isinstance(each, _LanesType)), _LanesType(types.float64))
    number = types.float32 if lanes.element == types.float32 else types.float64

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(_widened(builder, value, lanes.vector) for value in values))

    return (result or lanes)(*(each if isinstance(each, _LanesType) else number for each in operands)), generate


def _picked(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _halves(builder: Any, x: Any) -> tuple[Any, Any]:
    half = x.type.count // 2
    return _picked(builder, x, x, range(half)), _picked(builder, x, x, range(half, 2 * half))


def _two_sum(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Knuth's: the rounded sum, and exactly what the rounding lost."""
    rounded = builder.fadd(a, b)
    of_b = builder.fsub(rounded, a)
    return rounded, builder.fadd(builder.fsub(a, builder.fsub(rounded, of_b)), builder.fsub(b, of_b))


def _doubled_sum(builder: Any, x: Any, y: Any) -> Any:
    (x_large, x_small), (y_large, y_small) = _halves(builder, x), _halves(builder, y)
    large, lost = _two_sum(builder, x_large, y_large)
    return _picked(builder, large, builder.fadd(builder.fadd(x_small, lost), y_small), range(WIDTH))


def _doubled_product(builder: Any, x: Any, factor: Any) -> Any:
    (x_large, x_small), factor = _halves(builder, x), _halves(builder, factor)[0]
    large = builder.fmul(x_large, factor)
    lost = _call(builder, "fma", x_large, factor, builder.fneg(large))
    return _picked(builder, large, _call(builder, "fma", x_small, factor, lost), range(WIDTH))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, unit: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, unit.as_pointer()), [index])


@intrinsic
def load(typing: Any, table: Any, row: Any) -> Any:
    lanes = _LanesType(table.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, table, values[0], values[1], lanes.vector)
        return builder.load(address, align=4, typ=lanes.vector)

    return lanes(table, types.intp), generate


@intrinsic
def store(typing: Any, table: Any, row: Any, lanes: Any) -> Any:
    vector = _LanesType(table.dtype).vector

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, table, values[0], values[1], vector)
        value = _widened(builder, values[2], vector)
        if lanes == _DOUBLED:  # after a cancellation, the small part may be small no more
            value = _picked(builder, *_two_sum(builder, *_halves(builder, value)), range(WIDTH))
        builder.store(value, address, align=4)
        return context.get_dummy_value()

    return types.none(table, types.intp, lanes), generate


@intrinsic
def splat_at(typing: Any, vector: Any, index: Any) -> Any:
    """One element of a contiguous vector, in every lane."""
    lanes = _LanesType(vector.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, vector, values[0], values[1], lanes.vector.element)
        return _widened(builder, builder.load(address), lanes.vector)

    return lanes(vector, types.intp), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """A float64 in every lane."""
    return _lanewise(lambda builder, x: x, number)


@intrinsic
def zeros_for(typing: Any, table: Any) -> Any:
    lanes = _LanesType(table.dtype)
    return lanes(table), lambda *_: _zeros(lanes.vector)


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    """The sum of all lanes, taken by halves."""

    def emit(builder: Any, x: Any) -> Any:
        while x.type.count > 1:
            x = builder.fadd(*_halves(builder, x))
        return builder.extract_element(x, _INT32(0))

    return _lanewise(emit, lanes, result=types.float32 if lanes.element == types.float32 else types.float64)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    if b == _DOUBLED:
        return _lanewise(
            lambda builder, a, b, c: _doubled_sum(builder, _doubled_product(builder, b, a), c), a, b, c, result=b
        )
    return _lanewise(lambda builder, *operands: _call(builder, "fmuladd", *operands), a, b, c)


@intrinsic
def absolute(typing: Any, lanes: Any) -> Any:
    return _lanewise(lambda builder, x: _call(builder, "fabs", x), lanes)


@intrinsic
def where_positive(typing: Any, test: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, x: Any, yes: Any, no: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, _zeros(x.type)), yes, no)

    return _lanewise(emit, test, then, otherwise)


@intrinsic
def any_nonzero(typing: Any, lanes: Any) -> Any:
    """NaN counts as nonzero."""

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", x, _zeros(x.type)), ir.IntType(x.type.count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return _lanewise(emit, lanes, result=types.boolean)


@intrinsic
def multiply(typing: Any, a: Any, b: Any) -> Any:
    if a == _DOUBLED:
        return _lanewise(_doubled_product, a, b)
    return _lanewise(lambda builder, x, y: builder.fmul(x, y), a, b)


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    if a == _DOUBLED:
        return _lanewise(_doubled_sum, a, b)
    return _lanewise(lambda builder, x, y: builder.fadd(x, y), a, b)


@intrinsic
def subtract(typing: Any, a: Any, b: Any) -> Any:
    return _lanewise(lambda builder, x, y: builder.fsub(x, y), a, b)


@intrinsic
def divide(typing: Any, a: Any, b: Any) -> Any:
    return _lanewise(lambda builder, x, y: builder.fdiv(x, y), a, b)


@intrinsic
def clip(typing: Any, values: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""

    def emit(builder: Any, x: Any, least: Any, most: Any) -> Any:
        x = builder.select(builder.fcmp_ordered(">", least, x), least, x)
        return builder.select(builder.fcmp_ordered("<", most, x), most, x)

    return _lanewise(emit, values, low, high)
