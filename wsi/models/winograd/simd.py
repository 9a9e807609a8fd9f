"""A 16-element SIMD vector type for Numba, for loops that it does not vectorize automatically.

Vectors support +, -, * and >> with vectors and scalars; integers wrap on overflow. Arrays must be
contiguous. Offsets are in elements and are not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

WIDTH = 16
CPU_FEATURES = "avx2", "fma"
_HALF = WIDTH // 2
_INT8, _INT16, _INT32, _FLOAT = *map(ir.IntType, (8, 16, 32)), ir.FloatType()
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class SimdVector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, value_type: SimdVector) -> None:
        element = manager.lookup(value_type.dtype).get_value_type()
        super().__init__(manager, value_type, ir.VectorType(element, WIDTH))


def _get_pointer(
    context: Any, builder: Any, value_type: Any, address: Any, pointee_type: Any
) -> Any:
    array, offset = address
    data = context.make_array(value_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), pointee_type.as_pointer())


def _shuffle_vectors(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(indices))(indices))


def _broadcast_scalar(builder: Any, value: Any, count: int) -> Any:
    single_element = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    return _shuffle_vectors(builder, single_element, single_element, [0] * count)


def _call_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _call_on_halves(builder: Any, instruction: str, vector: Any, *arguments: Any) -> Any:
    """Call the 8-element `instruction` on each half of `vector`, and concatenate the results."""
    count = vector.type.count // 2
    halves = (
        _shuffle_vectors(builder, vector, vector, [*range(start, start + count)])
        for start in (0, count)
    )
    return_type = ir.VectorType(_INT32, _HALF)
    low, high = (
        _call_intrinsic(builder, instruction, return_type, half, *arguments) for half in halves
    )
    return _shuffle_vectors(builder, low, high, [*range(WIDTH)])


@intrinsic
def create_zeros(_: Any) -> Any:
    return SimdVector(types.int32)(), lambda *_: ir.VectorType(_INT32, WIDTH)(None)


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector at `offset` of `array`. uint8 elements are widened to int16."""
    stored_type = SimdVector(array.dtype)
    is_widened = array.dtype == types.uint8

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        llvm_type = context.get_value_type(stored_type)
        vector = builder.load(_get_pointer(context, builder, array, values, llvm_type), align=1)
        return builder.zext(vector, ir.VectorType(_INT16, WIDTH)) if is_widened else vector

    return (SimdVector(types.int16) if is_widened else stored_type)(
        array, types.intp
    ), generate_code


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> None:
        *address, llvm_vector = values
        builder.store(
            llvm_vector, _get_pointer(context, builder, array, address, llvm_vector.type), align=1
        )

    return types.void(array, types.intp, SimdVector(array.dtype)), generate_code


@intrinsic
def multiply_add_pairs(
    _: Any, weights: Any, weight_offset: Any, inputs: Any, input_offset: Any
) -> Any:
    """Return the int32 dot products of 16 pairs of int16 `weights` with one pair of `inputs`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs_type = ir.VectorType(_INT16, 2 * WIDTH)
        factors = builder.load(
            _get_pointer(context, builder, weights, values[:2], pairs_type), align=1
        )
        input_pair = builder.load(
            _get_pointer(context, builder, inputs, values[2:], _INT32), align=1
        )
        broadcast_pair = builder.bitcast(
            _broadcast_scalar(builder, input_pair, _HALF), ir.VectorType(_INT16, WIDTH)
        )
        return _call_on_halves(builder, "llvm.x86.avx2.pmadd.wd", factors, broadcast_pair)

    return SimdVector(types.int32)(weights, types.intp, inputs, types.intp), generate_code


@intrinsic
def accumulate_quads(
    _: Any, halves: Any, weights: Any, weight_offset: Any, inputs: Any, input_offset: Any
) -> Any:
    """Add the products of 16 quads of int8 `weights` with one quad of uint8 `inputs` to `halves`.

    Each int32 element of `halves` holds two int16 sums, which receive two products each.
    """

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        bytes_type, sums_type = ir.VectorType(_INT8, 2 * WIDTH), ir.VectorType(_INT16, WIDTH)
        quad = builder.load(_get_pointer(context, builder, inputs, values[3:], _INT32), align=1)
        quads = builder.bitcast(_broadcast_scalar(builder, quad, _HALF), bytes_type)
        pointer = _get_pointer(context, builder, weights, values[1:3], bytes_type)
        low, high = (
            _call_intrinsic(
                builder,
                "llvm.x86.avx2.pmadd.ub.sw",
                sums_type,
                quads,
                builder.load(builder.gep(pointer, [_INT32(half)]), align=1),
            )
            for half in range(2)
        )
        products = _shuffle_vectors(builder, low, high, [*range(2 * WIDTH)])
        sums = builder.add(builder.bitcast(values[0], products.type), products)
        return builder.bitcast(sums, values[0].type)

    return halves(halves, weights, types.intp, inputs, types.intp), generate_code


@intrinsic
def add_halves(_: Any, halves: Any) -> Any:
    """Return the int32 sum of the two int16 halves of each element of `halves`."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pairs = builder.bitcast(values[0], ir.VectorType(_INT16, 2 * WIDTH))
        ones = ir.VectorType(_INT16, WIDTH)([1] * WIDTH)
        return _call_on_halves(builder, "llvm.x86.avx2.pmadd.wd", pairs, ones)

    return halves(halves), generate_code


@intrinsic
def to_float(_: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.sitofp(values[0], ir.VectorType(_FLOAT, WIDTH))

    return SimdVector(types.float32)(vector), generate_code


@intrinsic
def multiply_add(_: Any, vector: Any, factor: Any, term: Any) -> Any:
    """Return `vector` * `factor` + `term`, with a single rounding."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        first, factors = values[0], _broadcast_scalar(builder, values[1], WIDTH)
        return _call_intrinsic(
            builder, f"llvm.fma.v{WIDTH}f32", first.type, first, factors, values[2]
        )

    return vector(vector, types.float32, vector), generate_code


@intrinsic
def round_to_int(_: Any, vector: Any) -> Any:
    """Round `vector` to int32, with ties to even."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _call_on_halves(builder, "llvm.x86.avx.cvt.ps2dq.256", values[0])

    return SimdVector(types.int32)(vector), generate_code


@intrinsic
def to_uint8(_: Any, vector: Any) -> Any:
    """Convert `vector` to uint8, clipping to 0-255."""

    def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
        llvm_vector = values[0]
        for bound, limit in ("smax", 0), ("smin", 255):
            limits = llvm_vector.type([limit] * WIDTH)
            llvm_vector = _call_intrinsic(
                builder, f"llvm.{bound}.v{WIDTH}i32", llvm_vector.type, llvm_vector, limits
            )
        return builder.trunc(llvm_vector, ir.VectorType(_INT8, WIDTH))

    return SimdVector(types.uint8)(vector), generate_code


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, vector: Any, other: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, values: Any) -> Any:
            first, second = values
            if not isinstance(other, SimdVector):
                scalar = context.cast(builder, second, other, vector.dtype)
                second = _broadcast_scalar(builder, scalar, WIDTH)
            name = f"f{instruction}" if vector.dtype == types.float32 else instruction
            return getattr(builder, name)(first, second)

        return vector(vector, other), generate_code

    @overload(operation)
    def select_implementation(vector, other):  # type: ignore[no-untyped-def]
        return (
            (lambda vector, other: apply_instruction(vector, other))
            if isinstance(vector, SimdVector)
            else None
        )


_register_operator(operator.add, "add")
_register_operator(operator.sub, "sub")
_register_operator(operator.mul, "mul")
_register_operator(operator.rshift, "ashr")
