"""numba's view of `abi.py`. Only the compiling process imports this."""

import functools
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.extending import intrinsic, register_jitable

from gradwire_service.optim.kernels import abi, maths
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
    [INT, INT, _repeated(INT, abi.MAX_SLOTS), _repeated(INT, abi.MAX_SCALARS)], abi.Placement
)
SEGMENT_TABLE = pointer(
    _named([pointer(_SEGMENT), INT, INTS, INT, pointer(types.uint8)], abi.SegmentTable)
)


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


def _stack_doubles(_: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(ir.DoubleType(), size=count.literal_value)

    return DOUBLES(count), generate


cast_all: Any = intrinsic(_cast_all)  # A tuple of numbers, each in the type of the example.
or_bits: Any = intrinsic(_or_bits)  # Keeps a NaN as a sum would, but can be vectorised.
stack_doubles: Any = intrinsic(prefer_literal=True)(_stack_doubles)
