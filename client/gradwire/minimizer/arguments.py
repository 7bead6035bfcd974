"""`minimize` itself: from its arguments to a run."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradwire.client import Client
from gradwire.minimizer import as_scipy_method
from gradwire.minimizer.objective import Function, Objective
from gradwire.minimizer.result import MinimizeResult
from gradwire.minimizer.run import Limits, Run
from gradwire.protocol.errors import Invalid
from gradwire.transport import progress as bars
from gradwire.transport.endpoint import Urls
from gradwire.trees import Tree

_GTOL, _MAXITER = 1e-5, 10_000
_NO_SHARDS = (
    "minimize cannot be used with shards: its solvers, and the stop that it sets, need the whole "
    "model in one place. Leave shards out."
)


def minimize(
    fun: Function,
    x0: Tree,
    args: Any = (),
    *,
    jac: Function | bool | str | None = True,
    hess: Function | None = None,
    bounds: Any = None,
    optimizer: str | dict[str, Any] | None = None,
    maxiter: float | None = None,
    gtol: float | None = None,
    ftol: float | None = None,
    tol: float | None = None,
    callback: Callable[[MinimizeResult], object] | None = None,
    progress: bool = True,
    client: Client | None = None,
    url: Urls | None = None,
    token: str | None = None,
    **settings: Any,
) -> MinimizeResult:
    """Minimize `fun(x, *args)`, which returns the loss, its gradient and perhaps its Hessian.

    The result is the best point that was evaluated. This function also works as the `method` of
    `scipy.optimize.minimize`, whose `options` are then these keyword arguments.

    Args:
        x0: The starting point, an array or a tree of arrays. It is not changed.
        args: A tuple, or else the one further argument.
        jac: If `fun` gives the loss alone: the gradient's function, or None for finite differences.
        hess: The Hessian's function, if `fun` does not give it.
        bounds: As for SciPy, or `(low, high)`, or those by name. A start outside is clipped.
        optimizer: By default `newton` with a Hessian, else `lbfgs`, or `rprop` if the settings
            rule that out.
        maxiter: Give up after this many steps, each of one evaluation; by default 10,000.
        gtol: Succeed once no free component of the gradient is larger; by default `tol`, or 1e-5.
        ftol: Succeed once the loss changes by less than this times max(|loss|, 1).
        callback: Called with the result so far at each point. It may raise StopIteration.
        client: The client to use, or else one is made from `url` and `token`.
        settings: For the session, such as `schedule` or `clip`. Also L-BFGS-B's `maxfun`,
            `maxcor`, `eps` and `disp`.
    """
    if is_scipy := as_scipy_method.take_arguments(settings):
        callback = callback and as_scipy_method.on_each_iteration(callback)
    if (history_size := settings.pop("maxcor", None)) is not None:
        optimizer = optimizer or {"name": "lbfgs", "history_size": history_size}
    if client is not None and (url, token) != (None, None):
        raise Invalid("Give either `client`, or `url` and `token`.")
    if "method" in settings:
        raise Invalid('minimize takes no `method`. Name an `optimizer`, such as "lbfgs".')
    if settings.get("shards") not in (None, 1):
        raise Invalid(_NO_SHARDS)
    gtol = next(each for each in (gtol, tol, _GTOL) if each is not None)
    limits = Limits(_most_steps(maxiter, settings.pop("maxfun", None)), gtol, ftol)
    objective = Objective(fun, args, jac, hess, settings.pop("eps", None))
    is_shown = settings.pop("disp", False)
    run = Run(objective, x0, bounds, limits, settings)
    with ExitStack() as stack:
        session = run.open(client or stack.enter_context(Client(url, token)), optimizer)
        stack.callback(session.delete)
        advance = stack.enter_context(bars.bar("Minimizing", None, progress, unit="step"))
        result = run.solve(session, callback, advance)
    if is_shown:
        print(f"{result.message} The loss is {result.fun:g}, after {result.nfev} evaluations.")
    return as_scipy_method.result_of(result) if is_scipy else result


def _most_steps(maxiter: float | None, maxfun: float | None) -> int:
    """`maxfun` counts the start too. Either may be a float, such as 1e4 or infinity."""
    given = [each for each in (maxiter, maxfun and maxfun - 1) if each is not None]
    return int(max(min([*given, sys.maxsize]), 0)) if given else _MAXITER
