"""bfloat16 for kernels, as LLVM IR: conversions, and one tile of a matrix product.

Matrices are held in 32-bit words of two values. A matrix in *rows* is row-major, so a word holds
two neighbours in a row. A matrix in *panels* is cut into strips of `PANEL` columns, and a word
holds a column's values from two neighbouring rows, the even row's in its low half.
"""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils as _cgutils
from numba.extending import intrinsic

from gradwire_service.optim.kernels.abi import PANEL, TILE_ROWS

cgutils: Any = _cgutils

_LANES = 16
_FLOATS, _WORDS, _HALVES = (
    ir.VectorType(element, _LANES) for element in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
)

# sums + the dot product of two words, in each lane. `build` swaps in `NATIVE_DOT` where it can run.
DOT = "gradwire_dot_pairs"
NATIVE_DOT = f"""
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)

define <16 x float> @{DOT}(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) alwaysinline {{
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %new
}}
"""


def _portable_dot(module: Any) -> Any:
    if DOT not in module.globals:
        function = ir.Function(module, ir.FunctionType(_FLOATS, [_FLOATS, _WORDS, _WORDS]), DOT)
        function.linkage = "weak"  # Keeps numba from inlining it.
        builder, (sums, a, b) = ir.IRBuilder(function.append_basic_block()), function.args
        for left, right in zip(_unpacked(builder, a), _unpacked(builder, b), strict=True):
            sums = builder.fadd(sums, builder.fmul(left, right))
        builder.ret(sums)
    return module.globals[DOT]


def _unpacked(builder: Any, words: Any) -> list[Any]:
    """The low and the high halves, as floats."""
    halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-1 << 16))
    return [builder.bitcast(half, _FLOATS) for half in halves]


def _rounded(builder: Any, floats: Any, words: Any) -> Any:
    """The nearest bfloat16, ties to even, in the low half of each word."""
    bits = builder.bitcast(floats, words)
    is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    return builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), is_odd), words(16))


def _broadcast(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _narrow(_: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        single = context.cast(builder, arguments[0], number, types.float32)
        return builder.trunc(_rounded(builder, single, ir.IntType(32)), ir.IntType(16))

    return types.uint16(number), generate


def _widen(_: Any, half: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word = builder.zext(arguments[0], ir.IntType(32))
        return builder.bitcast(builder.shl(word, word.type(16)), ir.FloatType())

    return types.float32(types.uint16), generate


def _multiply_tile(
    _: Any, left: Any, right: Any, pairs: Any, addend: Any, factors: Any, panel: Any, rows: Any
) -> Any:
    """factors[0] left right + factors[1] addend, for `TILE_ROWS` by `PANEL` values.

    `left` is (pointer, words between rows, words between pairs of columns). `right` and `addend`
    point into panels. The result is rounded once, and is written both to `panel` and to `rows`,
    which is (pointer, words between rows).
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        left, right, pairs, addend, factors, panel, rows = arguments
        sums = _sums_of_products(builder, cgutils.unpack_tuple(builder, left), right, pairs)
        scale, keep = (
            _broadcast(builder, f, _FLOATS) for f in cgutils.unpack_tuple(builder, factors)
        )
        rows, row_stride = cgutils.unpack_tuple(builder, rows)
        for even in range(0, TILE_ROWS, 2):
            for column in range(0, PANEL, _LANES):
                place, results = even // 2 * PANEL + column, []
                olds = _unpacked(builder, builder.load(_at(builder, addend, place), align=4))
                for row, old in enumerate(olds, even):
                    product = builder.fmul(scale, builder.load(sums[row, column]))
                    new = _rounded(builder, builder.fadd(builder.fmul(keep, old), product), _WORDS)
                    start = builder.gep(rows, [builder.mul(row_stride, row_stride.type(row))])
                    in_row = _at(builder, start, column // 2, _HALVES)
                    builder.store(builder.trunc(new, _HALVES), in_row, align=4)
                    results.append(new)
                words = builder.or_(results[0], builder.shl(results[1], _WORDS(16)))
                builder.store(words, _at(builder, panel, place), align=4)
        return context.get_dummy_value()

    return types.void(left, right, pairs, addend, factors, panel, rows), generate


def _sums_of_products(builder: Any, left: Any, right: Any, pairs: Any) -> dict[Any, Any]:
    """Variables, by row and first column, that stay in registers throughout the loop."""
    (words, row_stride, pair_stride), dot = left, _portable_dot(builder.module)
    columns = range(0, PANEL, _LANES)
    sums = {
        (row, column): cgutils.alloca_once_value(builder, _FLOATS(None))
        for row in range(TILE_ROWS)
        for column in columns
    }
    with cgutils.for_range(builder, pairs) as loop:
        line = builder.gep(right, [builder.mul(loop.index, pairs.type(PANEL))])
        vectors = [builder.load(_at(builder, line, column), align=4) for column in columns]
        first = builder.gep(words, [builder.mul(loop.index, pair_stride)])
        for row in range(TILE_ROWS):
            word = builder.load(builder.gep(first, [builder.mul(row_stride, pairs.type(row))]))
            repeated = _broadcast(builder, word, _WORDS)
            for column, vector in zip(columns, vectors, strict=True):
                total = sums[row, column]
                builder.store(builder.call(dot, [builder.load(total), vector, repeated]), total)
    return sums


def _at(builder: Any, words: Any, offset: int, vector: Any = _WORDS) -> Any:
    return builder.bitcast(builder.gep(words, [ir.IntType(64)(offset)]), vector.as_pointer())


narrow: Any = intrinsic(_narrow)  # The bits of the nearest bfloat16.
widen: Any = intrinsic(_widen)  # The float32 that those bits stand for.
multiply_tile: Any = intrinsic(_multiply_tile)
