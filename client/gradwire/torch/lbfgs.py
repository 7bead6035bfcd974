"""`torch.optim.LBFGS`'s interface to the service's solver: several evaluations in each `step`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.client import Client
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array
from gradwire.session import Document
from gradwire.torch.parameters import Group
from gradwire.torch.remote import RemoteCore
from gradwire.torch.rule import Rule, plain

NEEDS_CLOSURE = (
    "lbfgs evaluates the loss several times in a step. Call optimizer.step(closure), where the "
    "closure zeroes the gradients, calls backward and returns the loss."
)
_ALONE = {
    "workers": "their closures would have to run in lockstep. Use one process",
    "accumulate": "each evaluation needs the whole loss. Add up the batches inside the closure",
}
_MOST_EXTRA_EVALUATIONS = 25  # As in torch's line search.
_PENALTY_ROUNDING = 1e-6


class LbfgsRule(Rule):
    """The service has a line search of its own, so `lr` and `line_search_fn` never reach it."""

    own_options = ("max_iter", "max_eval", "tolerance_grad", "tolerance_change", "line_search_fn")
    takes_step_options = False

    def __init__(
        self, client: Client, name: str, given: Mapping[str, Any], settings: Document
    ) -> None:
        for setting, cause in _ALONE.items():
            if settings.get(setting) not in (None, 1):
                raise Invalid(f"lbfgs with a closure cannot be used with {setting}: {cause}.")
        if (search := given.get("line_search_fn")) not in (None, "strong_wolfe"):
            raise Invalid(f'line_search_fn must be "strong_wolfe" or None, not {quoted(search)}.')
        super().__init__(client, name, given)
        # torch's default of 100 would be 200 copies of the model in the store.
        self.defaults["history_size"] = given.get("history_size")

    def real_changes(self, changes: Document, held: Document) -> Document:
        return super().real_changes({k: v for k, v in changes.items() if k != "lr"}, held)

    def gradient(self, grad: Tensor, group: Group) -> Tensor:
        return grad.to_dense()

    def _option(self, key: str, value: Any) -> Any:
        return 1.0 if key == "lr" else super()._option(key, value)


class ClosureStep:
    """One call of `step(closure)`, which is a short run of its own on the service.

    Each call moves the session's `stop.max_steps` on. That voids the earlier losses, which may be
    of another batch, and keeps the curvature. The reply that ends the run leads to its best point.
    """

    def __init__(self, remote: RemoteCore, closure: Callable[[], Any]) -> None:
        self._remote, self._closure, self._group = remote, closure, remote.groups[0]
        self._users_stop: Document = remote.settings.get("stop") or {}
        # A step needs one evaluation where it starts, and one where it ends.
        self._budget = max(int(self._group["max_eval"]), 2)
        self._evaluations = self._steps_before = 0
        self._first = self._lowest = math.inf
        """The objective where this call began, and at `_best`."""
        self._best: Array | None = None

    def run(self) -> Any:
        """Returns the closure's first result, as torch does."""
        first = self._evaluate()
        try:
            is_done = not plain(self._group["lr"]) or self._send(first)
            while not is_done:
                is_done = self._send(self._evaluate())
        except BaseException:
            self._return_to_best()
            raise
        return first

    def _evaluate(self) -> Any:
        with torch.enable_grad():
            loss = self._closure()
        if not is_number(loss):
            raise Invalid(f"lbfgs needs a closure that returns the loss, not {quoted(loss)}.")
        return loss

    @torch.no_grad()
    def _send(self, result: Any) -> bool:
        """Returns whether the call is over."""
        loss = plain(result)
        reply = self._remote.step({"loss": loss}, lambda: self._before_sending(loss))
        # Or an equal gradient at the next point would count as a retry of this step.
        self._remote.adapter.session.report()
        return reply is None or reply.done or not reply.applied

    def _before_sending(self, loss: float) -> None:
        point, objective = self._remote.weights.flat, self._objective(loss)
        self._evaluations += 1
        if -math.inf < objective < self._lowest:
            self._lowest, self._best = objective, point.copy()
        if self._evaluations == 1:
            self._first = objective
            self._start_run()
        extra, has_gained = self._evaluations - self._budget, self._lowest < self._first
        # Without a better point, every later call would repeat these same trials.
        if 0 <= extra < _MOST_EXTRA_EVALUATIONS and not has_gained:
            self._patch(self._stop_after(self._evaluations + 1))

    def _objective(self, loss: float) -> float:
        """What the service minimizes."""
        objective = -loss if self._group.get("maximize") else loss
        if decay := self._group.get("weight_decay"):
            point = self._remote.weights.flat
            objective += decay / 2 * float(np.dot(point, point))
        return objective

    def _start_run(self) -> None:
        info = self._remote.adapter.session.info()
        held, status = info["stop"] or {}, info.get("status") or {}
        self._steps_before = status.get("steps", 0)
        stop = self._stop_after(self._budget)
        has_same_tolerances = all(held.get(key) == stop[key] for key in ("gtol", "ftol"))
        is_solved = status.get("converged") and has_same_tolerances and self._is_best(status)
        if is_solved or stop["max_steps"] <= self._steps_before:
            return  # The step gets the same answer as the last one.
        if stop == held and status.get("done"):  # Only a change lets a run go on.
            self._patch(stop | {"max_steps": None})
        self._patch(stop)

    def _is_best(self, status: Document) -> bool:
        """Whether this call began at the last one's best loss, and so has the same function."""
        # The two sides add up a penalty in different orders.
        slack = _PENALTY_ROUNDING if self._group.get("weight_decay") else 0
        return math.isclose(status["best_loss"], self._first, rel_tol=slack)

    def _stop_after(self, evaluations: int) -> Document:
        group, most = self._group, self._users_stop.get("max_steps") or math.inf
        stop = {"gtol": group["tolerance_grad"], "ftol": group["tolerance_change"]}
        # torch's users switch a tolerance off with a negative one.
        stop = {key: max(plain(tolerance), 0) for key, tolerance in stop.items()}
        return stop | self._users_stop | {"max_steps": min(self._steps_before + evaluations, most)}

    def _patch(self, stop: Document) -> None:
        remote = self._remote
        remote.options.follow(
            remote.adapter, remote.groups, remote.adapter.session.patch(stop=stop)
        )

    @torch.no_grad()
    def _return_to_best(self) -> None:
        """Take the model off a trial point. The next step uploads it, as after any other change."""
        if self._best is not None:
            weights = self._remote.weights
            arrays = weights.layout.split(self._best).values()
            for param, array in zip(weights.param_set.params, arrays, strict=True):
                param.copy_(torch.from_numpy(array))


def is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)
