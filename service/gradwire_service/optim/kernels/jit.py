"""numba's view of `abi.py`. Only the compiling process imports this."""

import functools
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from gradwire_service.optim.kernels import abi, maths
from gradwire_service.optim.matrix_rule import Stack
from gradwire_service.optim.rule import Rule

Kernel = tuple[Callable[..., Any], Any]  # A function and its signature.

# No fastmath, so no fused or reordered operations. "numpy" divides without checking for zero.
FLAGS: dict[str, Any] = {"error_model": "numpy"}

# Lets kernels call a function. `build.translate` has every such call inlined.
inline: Callable[[Callable[..., Any]], Any] = functools.cache(register_jitable(**FLAGS))

for function in maths.HELPERS:
    inline(function)

pointer: Any = types.CPointer
_repeated: Any = types.UniTuple
_named: Any = types.NamedTuple
INT, DOUBLE = types.int64, types.float64
INTS, DOUBLES = pointer(INT), pointer(DOUBLE)

_SEGMENT = _named([INT] * 4, abi.Segment)
_PLACEMENT = _named(
    [INT, INT, _repeated(INT, abi.SLOT_PLACES), _repeated(INT, abi.MAX_SCALARS)], abi.Placement
)
SEGMENT_TABLE = pointer(
    _named([pointer(_SEGMENT), INT, INTS, INT, pointer(types.uint8)], abi.SegmentTable)
)
_PER_SUMMARY = _repeated(INT, abi.MAX_SUMMARIES)
GEOMETRIES = pointer(_named([_named([INT] * 4, Stack), _PER_SUMMARY, _PER_SUMMARY], abi.Geometry))
_ITERATION = _named([*[DOUBLE] * 4, INT], abi.Iteration)
MATRIX_JOBS = pointer(_named([INT, INT, INT, DOUBLE, _ITERATION], abi.MatrixJob))


def memory_type(real: Any) -> Any:
    fields = [pointer(real), pointer(real), DOUBLES, INTS, pointer(_PLACEMENT)]
    return pointer(_named(fields, abi.Memory))


def ema_arrays_type(real: Any) -> Any:
    return pointer(_named([pointer(real)] * 2 + [INTS] * 4, abi.EmaArrays))


def options_type(rule: type[Rule]) -> Any:
    """What stands in for `self` in a rule's compiled methods."""
    lengths = abi.numeric_options(rule)
    fields = [_repeated(DOUBLE, length) if length else DOUBLE for length in lengths.values()]
    padding = abi.OPTIONS_WIDTH - sum(length or 1 for length in lengths.values())
    options = namedtuple("options", [*lengths, "padding"])  # type: ignore[misc]
    return pointer(_named([*fields, _repeated(DOUBLE, padding)], options))


def _cast_all(_: Any, numbers: Any, example: Any) -> Any:
    result = _repeated(example, len(numbers))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], numbers, result)

    return result(numbers, example), generate


def _or_bits(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        integer = ir.IntType(a.bitwidth)
        merged = builder.or_(*(builder.bitcast(argument, integer) for argument in arguments))
        return builder.bitcast(merged, arguments[0].type)

    return a(a, a), generate


def _shifted(_: Any, start: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return start(start, INT), generate


def _as_halves(_: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(16).as_pointer())

    return pointer(types.uint16)(words), generate


def _take_number(_: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return INT(counter), generate


def _like(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.cast(builder, arguments[0], signature.args[0], signature.return_type)


def _local_array(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    with builder.goto_entry_block():
        return builder.alloca(arguments[0].type, size=maths.LOCAL_LENGTH)


_give_type: Any = type_callable
_give_code: Any = lower_builtin
_give_type(maths.like)(lambda _: lambda number, example: example)
_give_code(maths.like, types.Number, types.Float)(_like)
_give_type(maths.local_array)(lambda _: lambda example: pointer(example))
_give_code(maths.local_array, types.Float)(_local_array)

cast_all: Any = intrinsic(_cast_all)  # A tuple of numbers, each in the type of the example.
or_bits: Any = intrinsic(_or_bits)  # Keeps a NaN as a sum would, but can be vectorised.
shifted: Any = intrinsic(_shifted)  # A pointer, moved on by so many values.
as_halves: Any = intrinsic(_as_halves)  # The same address, as a pointer to 16-bit values.
take_number: Any = intrinsic(_take_number)  # Reads a counter and adds 1, atomically.
