"""The caller's function, however it gives its derivatives."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire.minimizer.differences import central_differences
from gradwire.minimizer.domain import Domain
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Rows
from gradwire.trees import Tree, map_leaves

Function = Callable[..., Any]

_NO_GRADIENT = (
    "`fun` must return (loss, gradient) or (loss, gradient, Hessian). For the loss alone, give the "
    "gradient's function as `jac`, or jac=None for finite differences."
)


class Evaluation(NamedTuple):
    """It shares no memory with the run or with `fun`, apart from the Hessian."""

    x: Tree
    loss: float
    jac: Tree
    hessian: Any


class Objective:
    """Calls the caller's functions on copies of the point, and counts the calls."""

    def __init__(
        self, fun: Function, args: Any, jac: Any, hess: Any, difference_step: float | None
    ) -> None:
        """`jac` is a function, True if `fun` gives the gradient, or else finite differences."""
        self._fun, self._args = fun, args if isinstance(args, tuple) else (args,)
        self._jac, self._hess = jac, hess if callable(hess) else None
        self._difference_step = difference_step
        self.calls = self.evaluations = 0

    def at(self, x: Tree, domain: Domain) -> Evaluation:
        self.evaluations += 1
        loss, jac, hessian = self._call_fun(x)
        if math.isfinite(loss):
            jac = self._gradient(x, loss, domain) if jac is None else jac
            hessian = self._call(self._hess, x) if self._hess else hessian
        elif jac is None:  # The other functions may well raise here.
            jac = domain.like_gradient(x, lambda _, leaf: np.full_like(leaf, np.nan))
        if hasattr(hessian, "toarray"):  # One of SciPy's sparse matrices.
            hessian = hessian.toarray()
        return Evaluation(map_leaves(np.copy, x), loss, map_leaves(_own_copy, jac), hessian)

    def _gradient(self, x: Tree, loss: float, domain: Domain) -> Tree:
        if callable(self._jac):
            return self._call(self._jac, x)
        if self._jac is True:
            raise Invalid(_NO_GRADIENT)
        return central_differences(
            lambda point: self._call_fun(point)[0], x, loss, domain, self._difference_step
        )

    def _call_fun(self, x: Tree) -> tuple[float, Tree, Any]:
        self.calls += 1
        match self._call(self._fun, x):
            case (loss, jac, *hessian) if len(hessian) <= 1:
                return _one_number(loss), jac, hessian[0] if hessian else None
            case _ if self._jac is True:
                raise Invalid(_NO_GRADIENT)
            case loss:
                return _one_number(loss), None, None

    def _call(self, function: Function, x: Tree) -> Any:
        return function(map_leaves(np.copy, x), *self._args)


def _one_number(loss: Any) -> float:
    try:
        return float((loss if hasattr(loss, "item") else np.asarray(loss)).item())
    except (TypeError, ValueError, RuntimeError):
        raise Invalid(f"The loss must be one number, not {quoted(loss)}.") from None


def _own_copy(leaf: Any) -> Any:
    """`fun` may write each gradient into the same memory."""
    return copy.deepcopy(leaf) if isinstance(leaf, Rows) else np.asarray(leaf).copy()
