"""One run of `minimize`: evaluate, send, and move to the point that the service names."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradwire.client import Client
from gradwire.minimizer.domain import Domain
from gradwire.minimizer.local_stop import LocalStop
from gradwire.minimizer.objective import Evaluation, Objective
from gradwire.minimizer.result import MinimizeResult, Status
from gradwire.protocol.errors import Invalid
from gradwire.session import Document, Session
from gradwire.trees import Tree, map_leaves, name_leaves, trained_leaves

_TTL_SECONDS = 7 * 86_400  # A process that is killed cannot delete its session.
_MOST_STEPS = 2**31
# Lower torch's minimum step of 1e-6, or a steep function's gradient would never get within `gtol`.
_RPROP = {"name": "rprop", "step_sizes": [1e-20, 1e6]}


@dataclass(frozen=True)
class Limits:
    maxiter: int
    gtol: float | None
    ftol: float | None


class Run:
    """Making one evaluates the start. It holds the latest evaluation and the best."""

    _latest: Evaluation
    _best: Evaluation

    def __init__(
        self, objective: Objective, x0: Tree, bounds: Any, limits: Limits, settings: Document
    ) -> None:
        self._objective, self._limits, self._settings = objective, limits, settings
        named, trained = name_leaves(x0), trained_leaves(x0)
        self._begin(x0, Domain(trained, settings.get("dtype"), bounds))
        # Integer arrays beside floats stay as they are, unless `fun` gives a gradient for one.
        untrained = named.keys() - trained.keys()
        if untrained and untrained & name_leaves(self._latest.jac).keys():
            self._begin(x0, Domain(named, settings.get("dtype"), bounds))
        self._nit = 0

    def open(self, client: Client, optimizer: str | Document | None) -> Session:
        """The first of the possible sessions that the service accepts.

        Some settings rule out `lbfgs`, as `clip` does, and some `stop`, as `wire` does.
        """
        defaults = ["lbfgs", _RPROP] if self._latest.hessian is None else ["newton"]
        settings = {"id": None, "ttl_seconds": _TTL_SECONDS, **self._settings}
        settings |= {"bounds": self._domain.bounds} if self._domain.bounds else {}
        *preferred, last = [
            {"optimizer": rule, **settings, **stop}
            for rule in ([optimizer] if optimizer else defaults)
            for stop in ({"stop": self._stop()}, {})
        ]
        for choice in preferred:
            with suppress(Invalid):
                return client.create(self._x, **choice)
        return client.create(self._x, **last)

    def solve(
        self,
        session: Session,
        callback: Callable[[MinimizeResult], object] | None,
        advance: Callable[[int], object],
    ) -> MinimizeResult:
        info, limits = session.settings, self._limits
        rules: Sequence[Document] = info["optimizer"], *info["groups"]
        takes_hessian = any(rule.get("name") == "newton" for rule in rules)
        sign = -1 if info["optimizer"].get("maximize") else 1
        local = None if info.get("stop") else LocalStop(self._domain, limits.gtol, limits.ftol)
        out_of_steps = f"Not converged after maxiter={limits.maxiter} steps."
        while True:
            found = self._latest
            if math.isfinite(found.loss) and not sign * found.loss >= sign * self._best.loss:
                self._best = found
            try:
                if callback:  # It gets a copy, which it may change.
                    callback(self._result(found._replace(x=map_leaves(np.copy, found.x))))
            except StopIteration:
                return self._ended(self._best, Status.STOPPED, "The callback stopped the run.")
            if local and (reason := local.convergence(found)):
                return self._ended(found, Status.CONVERGED, reason)
            try:
                hessian = found.hessian if takes_hessian else None
                reply = session.update(self._x, found.jac, loss=found.loss, hessian=hessian)
            except Invalid as error:
                if self._nit == 0:
                    raise
                return self._ended(self._best, Status.GAVE_UP, f"The run diverged: {error.detail}")
            if self._nit >= limits.maxiter and not reply.converged:
                return self._ended(self._best, Status.OUT_OF_STEPS, out_of_steps)
            if reply.done:
                status = Status.CONVERGED if reply.converged else Status.GAVE_UP
                return self._ended(self._at_x(), status, reply.reason or "")
            if local:
                local.note(found, reply)
            self._nit += 1
            advance(1)
            self._latest = self._objective.at(self._x, self._domain)

    def _begin(self, x0: Tree, domain: Domain) -> None:
        self._domain, self._x = domain, domain.start(x0)
        self._latest = self._best = self._objective.at(self._x, domain)

    def _stop(self) -> Document:
        """`max_steps` counts the start too. A `stop` among the settings has the last word."""
        limits = self._limits
        stop = {"gtol": limits.gtol, "ftol": limits.ftol}
        stop["max_steps"] = min(limits.maxiter + 1, _MOST_STEPS)
        return stop | (self._settings.get("stop") or {})

    def _at_x(self) -> Evaluation:
        """At the service's best point. With weight decay, that need not have the lowest loss."""
        leaves = name_leaves(self._x).values()
        for found in (self._latest, self._best):
            if all(map(np.array_equal, name_leaves(found.x).values(), leaves)):
                return found
        return self._objective.at(self._x, self._domain)

    def _result(self, found: Evaluation) -> MinimizeResult:
        calls, evaluations = self._objective.calls, self._objective.evaluations
        return MinimizeResult(
            found.x, found.loss, found.jac, self._nit, nfev=calls, njev=evaluations
        )

    def _ended(self, found: Evaluation, status: Status, message: str) -> MinimizeResult:
        success = status is Status.CONVERGED
        return replace(self._result(found), success=success, message=message, status=status.value)
