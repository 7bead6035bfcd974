"""`minimize`, in the manner of SciPy's."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwire.client import Client
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Rows
from gradwire.session import Session
from gradwire.transport import progress as bars
from gradwire.trees import Tree, map_leaves, name_leaves, session_dtype, to_array, trained_leaves

_TTL_SECONDS = 7 * 86_400  # A process that is killed cannot delete its session.
# Lower torch's minimum step of 1e-6, or a steep function's gradient would never get within `gtol`.
_RPROP = {"name": "rprop", "step_sizes": [1e-20, 1e6]}
# `ftol` looks at several updates, because Rprop may cross a valley to the same height and then
# stand still for a step.
_QUIET_UPDATES = 3

_Evaluation = tuple[Any, Tree, Any]
"""The loss, the gradient, and the Hessian or None."""


@dataclass(frozen=True)
class MinimizeResult:
    """A point that `fun` has evaluated. The fields have the names of SciPy's."""

    x: Tree
    fun: float
    """The loss at `x`."""
    jac: Tree
    """The gradient at `x`."""
    nit: int
    """How many steps led to `x`."""
    success: bool = False
    message: str = "Still running."


def minimize(
    fun: Callable[..., Sequence[Any]],
    x0: Tree,
    args: Any = (),
    *,
    optimizer: str | dict[str, Any] | None = None,
    maxiter: int = 10_000,
    gtol: float = 1e-5,
    ftol: float | None = None,
    callback: Callable[[MinimizeResult], object] | None = None,
    progress: bool = True,
    client: Client | None = None,
    url: str | None = None,
    token: str | None = None,
    **settings: Any,
) -> MinimizeResult:
    """Minimize `fun(x, *args)`, which returns the loss, its gradient and perhaps its Hessian.

    Args:
        x0: The starting point, an array or a tree of arrays. It is not changed.
        args: A tuple, or else the one further argument.
        optimizer: By default `newton` if `fun` gives a Hessian, else `rprop`, which needs no rate.
        gtol: Succeed once no component of the gradient is larger than this.
        ftol: Succeed once three updates move the loss by less than this times max(|loss|, 1).
        callback: Called with the result so far at each point. It may raise StopIteration.
        client: The client to use, or else one is made from `url` and `token`.
        settings: For the session, such as `schedule` or `clip`.
    """
    x, (loss, jac, hessian) = _start(fun, x0, args, settings.get("dtype"))
    settings.setdefault("ttl_seconds", _TTL_SECONDS)
    session: Session | None = None
    earlier_losses: deque[float] = deque(maxlen=_QUIET_UPDATES)
    nit = 0
    with ExitStack() as stack:
        client = client or stack.enter_context(Client(url, token))
        advance = stack.enter_context(bars.bar("Minimizing", maxiter, progress, unit="step"))
        while True:
            now = MinimizeResult(map_leaves(np.copy, x), np.asarray(loss).item(), jac, nit)
            try:
                if callback:
                    callback(now)
            except StopIteration:
                return replace(now, message="The callback stopped the run.")
            if message := _converged(now, earlier_losses, gtol, ftol):
                return replace(now, success=True, message=message)
            if nit >= maxiter:
                return replace(now, message=f"Not converged after maxiter={maxiter} steps.")
            if session is None:
                optimizer = optimizer or (_RPROP if hessian is None else "newton")
                session = client.create(x, id=None, optimizer=optimizer, **settings)
                stack.callback(session.delete)
            rules = session.settings["optimizer"], *session.settings["groups"]
            is_used = any(rule.get("name") == "newton" for rule in rules)
            try:
                reply = session.update(x, jac, loss=loss, hessian=hessian if is_used else None)
            except Invalid as error:
                if nit == 0:
                    raise
                return replace(now, message=f"The run diverged: {error.detail}")
            if reply.restarted:
                earlier_losses.clear()
            elif reply.lr is not None:  # An accumulated gradient has no `lr`.
                earlier_losses.append(now.fun)
            nit += 1
            advance(1)
            loss, jac, hessian = _evaluate(fun, x, args)


def _start(fun: Callable[..., Any], x0: Tree, args: Any, dtype: Any) -> tuple[Tree, _Evaluation]:
    """The first point in the session's dtype, and what `fun` gives there.

    Integer arrays beside floats stay as they are, unless `fun` gives a gradient for one.
    """
    named, trained = name_leaves(x0), trained_leaves(x0)
    evaluation = _evaluate(fun, x := _converted(x0, trained, dtype), args)
    untrained = named.keys() - trained.keys()
    if untrained and untrained & name_leaves(evaluation[1]).keys():
        evaluation = _evaluate(fun, x := _converted(x0, named, dtype), args)
    return x, evaluation


def _converted(x0: Tree, chosen: dict[str, Any], dtype: Any) -> Tree:
    dtype = dtype or session_dtype(to_array(name, leaf) for name, leaf in chosen.items())
    places = {id(leaf) for leaf in chosen.values()}
    return map_leaves(lambda leaf: np.array(leaf, dtype if id(leaf) in places else None), x0)


def _evaluate(fun: Callable[..., Any], x: Tree, args: Any) -> _Evaluation:
    x = map_leaves(np.copy, x)
    match fun(x, *args) if isinstance(args, tuple) else fun(x, args):
        case (loss, jac, *hessian) if jac is not None and len(hessian) <= 1:
            return loss, jac, hessian[0] if hessian else None
    raise Invalid("`fun` must return (loss, gradient) or (loss, gradient, Hessian).")


def _converged(
    now: MinimizeResult, earlier_losses: Sequence[float], gtol: float, ftol: float | None
) -> str | None:
    if not np.isfinite(now.fun):
        return None
    leaves: list[Array] = [
        np.asarray(leaf.values if isinstance(leaf, Rows) else leaf)
        for leaf in name_leaves(now.jac).values()
    ]
    if leaves and all((np.abs(leaf) <= gtol).all() for leaf in leaves):
        return f"The gradient is within gtol={gtol:g}."
    if ftol is None or len(earlier_losses) < _QUIET_UPDATES:
        return None
    if all(abs(loss - now.fun) <= ftol * max(abs(now.fun), 1) for loss in earlier_losses):
        return f"The loss changed by less than ftol={ftol:g}."
    return None
