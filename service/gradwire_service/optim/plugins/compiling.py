"""Compiles a plug-in's rule as it would be written by someone who has never seen our kernels.

Such code calls plain functions, mixes in literals, and uses `**`, `math.exp` and `math.log`. Only
the compiling process imports this.
"""

import ast
import math
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from numba import types
from numba.core.errors import NumbaError, TypingError
from numba.extending import intrinsic, lower_builtin

from gradwire.protocol.errors import PluginFailed
from gradwire_service.optim.kernels import build
from gradwire_service.optim.kernels.abi import Variant
from gradwire_service.optim.kernels.jit import inline
from gradwire_service.optim.kernels.maths import like, power
from gradwire_service.optim.plugins.source import replayed_code, tree_of
from gradwire_service.optim.rule import Floats, Rule, StepInfo

_FROM_C_LIBRARY = re.compile(r"llvm\.(pow|exp|log|a?sin|a?cos|a?tan)[a-z0-9]*\.").match
_PORTABLE = {"sqrt", "exp", "log", "pow", "floor", "ceil", "fabs", "copysign", "isnan", "isfinite"}
_NOT_AN_OPTION = (
    r"self.\1 cannot be read here. A kernel sees only the options whose defaults are numbers, "
    "booleans or tuples of them. Put constants and functions outside the class"
)
# ln 2 in two parts, so that whole multiples of the first are exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10


def plugin_object_code(variant: Variant, cpu: str) -> bytes:
    """Raises `PluginFailed`, with the line that cannot be compiled if numba names one."""
    rule = cast(type[Rule], variant.source)
    try:
        source = build.translate(variant._replace(source=_adapted(rule)))
        calls = [f.name for f in build.optimize(source, cpu).functions if _FROM_C_LIBRARY(f.name)]
        if not calls:
            return build.object_code(source, cpu)
        cause = _suspect_in(rule)
    except NumbaError as error:
        cause = _innermost_cause(str(error))
    except TypeError:  # The optimizer found that it raises, allocates or calls a library.
        cause = _suspect_in(rule)
    raise PluginFailed(
        f"The plug-in's class {rule.__name__} cannot be compiled. {cause} A kernel can use "
        "arithmetic, abs, min, max, math.sqrt, math.exp, math.log and plain functions. For "
        "anything else, subclass NumpyRule."
    )


def _adapted(rule: type[Rule]) -> type[Rule]:
    """A literal widens float32. The loop looks for overflow, so it must see what will be stored."""
    for function in replayed_code(rule).functions:
        inline(function)
    own_update, own_advance = inline(rule.update), inline(rule.advance)
    own_coefficients = inline(rule.coefficients)

    @inline
    def with_real_step(at: StepInfo) -> StepInfo:
        """numba's integers overflow, and give 0 for a negative power."""
        return StepInfo(at.lr, float(at.step), at.sparse, at.scalars)  # type: ignore[arg-type]

    def coefficients(self: Rule, at: StepInfo) -> Any:
        return own_coefficients(self, with_real_step(at))

    def advance(self: Rule, at: StepInfo) -> Any:
        return own_advance(self, with_real_step(at))

    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        delta, new = own_update(coefficients, g, w, state)
        return like(delta, g), _typed_as(new, state)

    methods = {"update": staticmethod(update), "coefficients": coefficients, "advance": advance}
    return type(rule.__name__, (rule,), {**methods, "__module__": rule.__module__})


def _cast_state(_: Any, new: Any, old: Any) -> Any:
    if not isinstance(new, types.BaseTuple) or len(new) != len(old):
        raise TypingError(f"update must return a tuple of its {len(old)} slots")

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], new, old)

    return old(new, old), generate


_typed_as: Any = intrinsic(_cast_state)


def _suspect_in(rule: type[Rule]) -> str:
    """The first thing in the source that would raise or call a library. LLVM keeps no lines."""
    for function in replayed_code(rule).functions:
        for node in ast.walk(tree_of(function)):
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Name("math"), attr=name)) if (
                    name in _PORTABLE
                ):
                    continue
                case ast.Call(func=ast.Attribute(value=ast.Name("math" | "np" | "numpy"))):
                    what = f"{ast.unparse(node.func)} needs a library, whose bits vary by machine"
                case ast.Assert() | ast.Raise():
                    what = "It cannot raise an error"
                case _:
                    continue
            return f"{Path(function.__code__.co_filename).name}, line {node.lineno}: {what}."
    return "It may raise an error, allocate memory or call a library."


def _innermost_cause(message: str) -> str:
    """numba wraps an error in another for each call that led to it."""
    *_, rest = re.split(r"(?:Failed in nopython mode.*\n|raised a specific error:\s*\w+:)", message)
    cause = re.sub(r"\x1b\[[0-9;]*m", "", rest).strip().partition("\n")[0].rstrip(".:")
    cause = re.sub(r"Unknown attribute '(\w+)' of type options\(.*", _NOT_AN_OPTION, cause)
    if "missing a required argument" in cause:
        cause = "A function has a keyword-only argument, or is given too few"
    if place := re.search(r'File "([^"]+)", line ([0-9]+)', rest):
        return f"{Path(place[1]).name}, line {place[2]}: {cause}."
    return f"{cause}."


@inline
def _exp(x: float) -> float:
    if not abs(x) < 1400:
        return x * math.inf if x > 0 else 0.0 if x < 0 else x
    twos = int(x / _LN2_HIGH + math.copysign(0.5, x))
    rest, series = x - twos * _LN2_HIGH - twos * _LN2_LOW, 1.0
    for term in range(14, 0, -1):
        series = 1 + rest * series / term
    base, half = 2.0 if twos > 0 else 0.5, abs(twos) // 2  # In halves, or it could overflow early.
    return series * power(base, half) * power(base, abs(twos) - half)


@inline
def _log(x: float) -> float:
    if not 0 < x < math.inf:
        return -math.inf if x == 0 else x if x > 0 else math.nan
    twos = 0
    while x > 1.5:
        x, twos = x / 2, twos + 1
    while x < 0.75:
        x, twos = x * 2, twos - 1
    s, series = (x - 1) / (x + 1), 0.0
    for odd in range(25, 0, -2):
        series = series * s * s + 1 / odd
    return twos * _LN2_HIGH + (2 * s * series + twos * _LN2_LOW)


@inline
def _pow(base: float, exponent: float) -> float:
    if exponent == 0.5:  # With a literal, only this line is left, and the loop stays vectorised.
        return math.sqrt(base)
    if base != base or exponent != exponent or (base < 0 and exponent != math.floor(exponent)):
        return math.nan
    size = power(abs(base), abs(exponent))
    size = -size if base < 0 and exponent / 2 != math.floor(exponent / 2) else size
    return size if exponent >= 0 else 1 / size


def _use_for(builtin: Any, function: Callable[..., float], *arguments: Any) -> None:
    """numba would call the C library, and then a replay on another machine could differ."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        typed = zip(values, signature.args, strict=True)
        wide = [context.cast(builder, value, kind, types.float64) for value, kind in typed]
        kind = context.typing_context.resolve_value_type(function)
        own = context.typing_context.resolve_function_type(kind, [types.float64] * len(wide), {})
        result = context.get_function(kind, own)(builder, wide)
        return context.cast(builder, result, types.float64, signature.return_type)

    lower_builtin(builtin, *arguments)(generate)  # type: ignore[no-untyped-call]


for _real in (types.float32, types.float64):
    _use_for(math.exp, _exp, _real)
    _use_for(math.log, _log, _real)
    for _exponent in (_real, types.int64):
        for _builtin in (operator.pow, operator.ipow, pow, math.pow):
            _use_for(_builtin, _pow, _real, _exponent)
