"""Gives a session the loss and the evaluation metrics of Hugging Face's `Trainer`.

`Trainer` passes no loss to the optimizer, and tells its callbacks only a mean of earlier steps.
So the loss is taken from `training_step`, and a hook adds it to the optimizer's next step.
"""

import logging
import numbers
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from gradwire.adapter import Phase
from gradwire.protocol.errors import Invalid
from gradwire.session import Session
from gradwire.settings import chosen_name
from gradwire.torch.remote import RemoteCore

if TYPE_CHECKING:
    from gradwire.torch.optimizer import RemoteOptimizer

_BOOKKEEPING = re.compile(
    r"epoch|step|num_input_tokens_seen|.*_mem_[cg]pu(_\w+_delta)?"
    r"|.*_(runtime|(samples|steps|tokens)_per_second|model_preparation_time|jit_compilation_time)"
)
_OTHER_OPTIMIZER = "This Trainer has another optimizer. Give it optimizers=(optimizer, None)."
_CUTS_UNDONE = (
    "Trainer's {} scheduler sets the rate at every step, which undoes the cuts of the session's "
    'plateau schedule. Pass lr_scheduler_type="constant".'
)
_log = logging.getLogger("gradwire")


def track(trainer: Trainer, optimizer: "RemoteOptimizer", remote: RemoteCore) -> None:
    """Calling it again, or for a later `Trainer` of the same optimizer, counts nothing twice."""
    if optimizer not in (trainer.optimizer, getattr(trainer.optimizer, "optimizer", None)):
        raise Invalid(_OTHER_OPTIMIZER)
    scheduler = trainer.args.lr_scheduler_type.value
    is_plateau = chosen_name(remote.settings.get("schedule")) == "plateau"
    if is_plateau and trainer.lr_scheduler is None and not scheduler.startswith("constant"):
        raise Invalid(_CUTS_UNDONE.format(scheduler))
    if isinstance(trainer.training_step, _SummedLoss):
        return
    trainer.training_step = loss = _SummedLoss(trainer.training_step)
    trainer.add_callback(_LossSender(trainer, optimizer, loss))
    trainer.add_callback(_MetricSender(optimizer, remote))


class _SummedLoss:
    """Wraps `training_step`, whose results add up to the mean loss of the accumulated batches."""

    def __init__(self, training_step: Callable[..., Tensor]) -> None:
        self.__wrapped__ = training_step
        self._sum: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.__wrapped__(*args, **kwargs)
        share = loss.detach().float()
        self._sum = share.clone() if self._sum is None else self._sum + share
        return loss

    def take(self) -> Tensor | None:
        """The sum since the last call."""
        total, self._sum = self._sum, None
        return total


class _LossSender(TrainerCallback):  # type: ignore[misc]
    """Sends each step's loss with its gradient: the mean over all of the Trainer's processes."""

    def __init__(self, trainer: Trainer, optimizer: "RemoteOptimizer", loss: _SummedLoss) -> None:
        self._trainer, self._summed = trainer, loss
        self._due: float | None = None
        optimizer.register_step_pre_hook(self._add_loss)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._summed.take()  # An earlier run may have failed between two steps.

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if (total := self._summed.take()) is not None:
            self._due = self._trainer.accelerator.gather(total).mean().item()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._due = None  # A GradScaler may have skipped the step.

    def _add_loss(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        loss, self._due = self._due, None
        return args, kwargs if loss is None else {"loss": loss} | kwargs


class _MetricSender(TrainerCallback):  # type: ignore[misc]
    """Reports each evaluation under the number of the history's step.

    So it counts once, whether every process of a team reports it or a resumed run repeats it.
    """

    def __init__(self, optimizer: "RemoteOptimizer", remote: RemoteCore) -> None:
        self._optimizer, self._remote = optimizer, remote
        self._early: dict[int, dict[str, float]] = {}
        """The metrics from before the optimizer's first step, by the Trainer's step."""
        self._latest: dict[str, tuple[int, str]] = {}
        """By name, the step of the last report, and its value as text, since NaN equals nothing."""

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        *_: Any,
        metrics: Mapping[str, Any],
        **__: Any,
    ) -> None:
        scores, session, adapter = _scores(metrics), self._optimizer.session(), self._remote.adapter
        if not adapter.has_stepped:
            self._early.setdefault(state.global_step, {}).update(scores)
        # Otherwise the session still holds another run, which this model is no part of.
        if adapter.phase not in (Phase.UNDECIDED, Phase.LOADED):
            self._send(session, scores, state.is_world_process_zero)

    def on_step_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        """The first step may replace the history. Those of another step are of other weights."""
        scores, self._early = self._early.get(state.global_step), {}
        if scores:
            adapter = self._remote.adapter
            self._remote.before_first_step = lambda: _report(adapter.handle(), scores)

    def _send(self, session: Session, scores: Mapping[str, float], is_main: bool) -> None:
        """Another value at the same step is of other data or weights, and its number is taken."""
        step = session.settings["history_step"]
        for name, value in scores.items():
            last_step, last_value = self._latest.get(name, (None, ""))
            self._latest[name] = step, repr(value)
            if last_step != step:
                _report(session, {name: value})
            elif is_main and last_value != repr(value):
                _report(session, {name: value}, is_numbered=False)


def _scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    """`compute_metrics` may also return text or lists, which a history cannot hold."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, numbers.Real) and not _BOOKKEEPING.fullmatch(name)
    }


def _report(session: Session, scores: Mapping[str, float], is_numbered: bool = True) -> None:
    step = session.settings.get("history_step") if is_numbered else None
    for name, value in scores.items():
        try:
            session.metric(value, name, report=step)
        except Invalid as error:  # Such as one name too many, which should not end the training.
            _log.warning("The metric %r is left out of the history. %s", name, error.detail)
