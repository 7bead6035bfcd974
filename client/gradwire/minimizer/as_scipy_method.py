"""What differs when `scipy.optimize.minimize` is the caller. SciPy is never imported."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

from gradwire.minimizer.result import MinimizeResult
from gradwire.protocol.errors import Invalid
from gradwire.session import Document

_ALWAYS_PASSED = ("hessp", "constraints")
_WITHOUT_EFFECT = ("iprint", "maxls")  # Options of L-BFGS-B that change no minimum.


def take_arguments(options: Document) -> bool:
    """Remove from `options` those that only SciPy has, and say whether SciPy passed them."""
    is_scipy = all(name in options for name in _ALWAYS_PASSED)
    if options.get("constraints"):
        raise Invalid(
            "Gradwire takes bounds, but no constraints. Add a penalty to the loss, or use "
            "SciPy's SLSQP or trust-constr."
        )
    for name in (*_ALWAYS_PASSED, *_WITHOUT_EFFECT):
        options.pop(name, None)
    return is_scipy


def result_of(result: MinimizeResult) -> Any:
    """SciPy's own class, since callers such as `basinhopping` index and change the result."""
    optimize = sys.modules.get("scipy.optimize")
    return optimize.OptimizeResult(vars(result)) if optimize else result


def on_each_iteration(callback: Callable[..., object]) -> Callable[[MinimizeResult], None]:
    """SciPy's callbacks see each new best point, and no start or rejected trial.

    They take the point, or the whole result if their parameter is named `intermediate_result`.
    """
    try:
        takes_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # Some built-in functions have no signature.
        takes_result = False
    lowest = math.inf

    def call(now: MinimizeResult) -> None:
        nonlocal lowest
        if not -math.inf < now.fun < lowest:
            return
        lowest = now.fun
        if now.nit and takes_result:
            callback(intermediate_result=result_of(now))
        elif now.nit:
            callback(now.x)

    return call
