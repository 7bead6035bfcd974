"""Sends gradients while the backward pass is still computing the others.

What a step will send is predicted from the step before. The step itself compares its gradient with
what was sent, by value, so a wrong prediction costs traffic and never changes a result.
"""

import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradwire.adapter import Adapter
from gradwire.protocol.layout import Array
from gradwire.session import Document, Session
from gradwire.stepping.early import EarlyStep
from gradwire.stepping.options import to_query
from gradwire.torch.host_copies import HostCopies

_MOST_PROOF = 16  # Steps. So however irregular a loop is, it wastes about one upload in this many.
_log = logging.getLogger("gradwire")


class _Habit(NamedTuple):
    """What a step looked like. The next is expected to look the same."""

    places: frozenset[int]
    """The tensors that had gradients."""
    passes: list[int]
    """For each tensor, how many times autograd finished its gradient since the step before."""


class Overlap:
    """Offers each gradient to an early step when the last backward pass of a step finishes it.

    Predictions are made and checked at every step, but acted on only after enough of them in a row
    were right. That number grows with each wasted upload.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._copies = HostCopies()
        self._params: Sequence[Tensor] = ()
        self._hooks: dict[int, RemovableHandle] = {}
        self._passes: list[int] = []
        self._habit: _Habit | None = None
        self._adapter: Adapter | None = None
        self._session: Session | None = None
        self._predict_options: Callable[[], Document | None] = dict
        self._weight: float | None = None
        self._is_due = False
        """Whether this step's prediction has yet to be made."""
        self._options: Document | None = None
        """The options that were predicted for this step."""
        self._early: EarlyStep | None = None
        self._has_sent = False
        self._right_in_a_row = self._proof_needed = 0

    def before_step(self) -> None:
        """Wait until every finished gradient has been offered."""
        self._copies.wait()

    def after_step(
        self,
        adapter: Adapter,
        params: Sequence[Tensor],
        options: Document,
        predict_options: Callable[[], Document | None],
    ) -> None:
        """Learn from a step that was sent with these options, and get ready for the next.

        `predict_options` gives the options of the groups that a step would send at that moment.
        """
        grads = {place: p.grad for place, p in enumerate(params) if p.grad is not None}
        is_dense = all(grad.layout == torch.strided for grad in grads.values())
        with self._lock:
            self.cancel()
            habit = _Habit(frozenset(grads), self._passes) if params is self._params else None
            if self._habit:
                # An upload of the state spoils an early step, and its new session forgets that.
                is_alike = habit == self._habit and adapter.session is self._session
                self._judge(is_alike and _are_same(self._options, options))
            if params is not self._params:
                self._unhook()
            can_go_early = is_dense and options["hessian"] is None
            self._habit = habit if can_go_early else None
            self._params, self._passes = params, [0] * len(params)
            self._adapter, self._session = adapter, adapter.session
            self._predict_options = predict_options
            self._weight = None if (weight := options["weight"]) is None else float(weight)
            self._is_due, self._options, self._has_sent = True, None, False
            for place in grads.keys() - self._hooks.keys():
                if (param := params[place]).requires_grad and param.is_leaf:
                    hook = partial(_on_gradient, weakref.ref(self), place)
                    self._hooks[place] = param.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Remove the hooks, and stop any upload. The garbage collector may call this."""
        self._habit, self._params = None, ()
        self._unhook()
        self.cancel()
        self._copies.close()

    def cancel(self) -> None:
        """Stop this step's upload, if there is one."""
        early, self._early = self._early, None
        if early:
            early.cancel()

    def note_gradient(self, place: int, param: Tensor) -> None:
        """Count a finished gradient, and offer it if it is expected to be final."""
        with self._lock:
            self._passes[place] += 1
            if not (habit := self._habit) or self._passes[place] < habit.passes[place]:
                return
            if self._passes[place] > habit.passes[place]:
                self._is_due = False
                self.cancel()
                return
            if self._is_due:
                self._start(habit)
            if place in habit.places:  # Else the caller drops this gradient before the step.
                self._offer(place, param)

    def _start(self, habit: _Habit) -> None:
        self._is_due = False
        if (adapter := self._adapter) is None or (options := self._predict_options()) is None:
            return
        self._options = options = {"weight": self._weight} | options
        # No pass reaches these, as when `zero_grad(set_to_none=False)` clears an unused tensor.
        unreached = [place for place in habit.places if not habit.passes[place]]
        has_all = all(self._params[place].grad is not None for place in unreached)
        if has_all and self._right_in_a_row >= self._proof_needed:
            self._early = adapter.start_early(sorted(habit.places), **options)
            self._has_sent = self._early is not None
            for place in unreached:
                self._offer(place, self._params[place])

    def _offer(self, place: int, param: Tensor) -> None:
        if not (early := self._early):
            return
        if (grad := param.grad) is None or grad.layout != torch.strided:
            self.cancel()
        else:
            self._copies.deliver(grad, partial(_offer_or_cancel, early, place))

    def _judge(self, was_right: bool) -> None:
        self._right_in_a_row = self._right_in_a_row + 1 if was_right else 0
        if self._has_sent and not was_right:
            self._proof_needed = min(2 * self._proof_needed + 1, _MOST_PROOF)
        elif self._right_in_a_row >= 2 * _MOST_PROOF:
            self._proof_needed = 0

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()


def _on_gradient(owner: "weakref.ref[Overlap]", place: int, param: Tensor) -> None:
    if torch.compiler.is_compiling() or (overlap := owner()) is None:
        return
    try:
        overlap.note_gradient(place, param)
    except Exception:  # The backward pass must go on. The step will report any lasting fault.
        _log.debug("A gradient could not be sent early.", exc_info=True)
        overlap.cancel()


def _offer_or_cancel(early: EarlyStep, place: int, values: Array) -> None:
    """A CUDA gradient arrives on another thread, whose errors the hook does not see."""
    try:
        early.offer(place, values)
    except Exception:
        _log.debug("A gradient could not be sent early.", exc_info=True)
        early.cancel()


def _are_same(predicted: Document | None, sent: Document) -> bool:
    """Whether a step had the predicted options. Its loss need not be known in advance."""
    known = sent | {"loss": None, "hessian": None}
    return predicted is not None and to_query(predicted) == to_query(known)
