"""`RemoteOptimizer`: all that torch and its frameworks expect of an optimizer."""

import copy
import functools
import os
import socket
import weakref
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import ParamsT, StateDict

from gradwire.adapter import counts_once
from gradwire.client import Client
from gradwire.protocol.errors import Invalid
from gradwire.session import Document, Session
from gradwire.settings import chosen_name
from gradwire.stepping.replies import StepReply
from gradwire.torch import saving
from gradwire.torch.eval_mode import EvalMode, is_training
from gradwire.torch.first_forward import before_forward
from gradwire.torch.lbfgs import NEEDS_CLOSURE, ClosureStep, LbfgsRule, is_number
from gradwire.torch.options import SETTINGS
from gradwire.torch.overlap import Overlap
from gradwire.torch.parameters import Group, listed
from gradwire.torch.private import is_step_observed
from gradwire.torch.remote import SHAPES_ARE_FIXED, RemoteCore, RunIdentity
from gradwire.torch.rule import Rule
from gradwire.torch.schedulers import advance
from gradwire.transport.endpoint import Urls

if TYPE_CHECKING:
    from transformers import Trainer

_NOT_TRAINING = "The model is at the point to evaluate. Call optimizer.train() before a step."


class RemoteOptimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose state and arithmetic are on a Gradwire service.

    A step changes the parameters wholly or not at all, and counts once if it is retried. This class
    is torch's interface, and `RemoteCore` does the work.
    """

    # Keep everything mutable inside these two. Lightning wraps the optimizer in a subclass that
    # forwards attribute reads, but not writes.
    _remote: RemoteCore
    _eval_mode: EvalMode

    def __init__(
        self,
        params: ParamsT,
        optimizer: str = "adam",
        *,
        url: Urls | None = None,
        token: str | None = None,
        client: Client | None = None,
        id: str | None = None,
        resume: bool | None = None,
        workers: int | Mapping[str, Any] | None = None,
        worker: str | int | None = None,
        overlap: bool = True,
        **options: Any,
    ) -> None:
        """Create a session for these parameters.

        Args:
            params: As for any torch optimizer: parameters, named parameters or groups.
            optimizer: A rule of the service. One that `torch.optim` has gives torch's numbers.
            url: Where the service is. With `token`, as for `Client`.
            client: A client to use in place of `url` and `token`.
            id: Names the session, so that a later script can go on from it.
            resume: If that session has had updates and no checkpoint is loaded: True goes on from
                its weights and state, and False starts over from the model's weights.
            workers: How many processes train together in sync, or the protocol's `workers`.
            worker: This process's name among them. By default RANK, or else its host and pid.
            overlap: Whether to send gradients during the backward pass, on links where that pays.
                It changes no result.
            options: The rule's, such as `lr`, and the session's `schedule`, `clip`, `accumulate`,
                `reduce`, `ema`, `wire`, `bounds`, `stop`, `shards`, `tags` and `ttl_seconds`.
        """
        if client is not None and (url, token) != (None, None):
            raise Invalid("Give either `client`, or `url` and `token`.")
        settings = {key: options.pop(key) for key in SETTINGS if key in options}
        if workers is not None:
            if id is None:
                raise Invalid("Workers find their session by name: give them all the same `id`.")
            is_count = not isinstance(workers, Mapping)
            settings["workers"] = {"mode": "sync", "count": workers} if is_count else workers
            worker = _own_name() if worker is None else worker
        self._owns_client, client = client is None, client or Client(url, token)
        if chosen_name(optimizer) == "lbfgs":
            rule: Rule = LbfgsRule(client, optimizer, options, settings)
            overlap = False  # Its deltas depend on the loss and on the whole gradient.
        else:
            rule = Rule(client, optimizer, options)
        super().__init__(params, dict(rule.defaults))
        identity, sender = RunIdentity(id, worker, resume), Overlap() if overlap else None
        with torch.no_grad():
            remote = RemoteCore(client, rule, self.param_groups, settings, identity, sender)
        self._remote, self._eval_mode = remote, EvalMode()
        saving.reserve_entry(remote)
        weakref.finalize(self, remote.drop)
        self._stop_watching: Callable[[], Any] = tuple
        if remote.adapter.will_take:
            undo = before_forward(listed(self.param_groups), self._take_early)
            self._stop_watching = weakref.finalize(self, undo)

    @property
    def id(self) -> str:
        """The session's id."""
        return self._remote.adapter.session.id

    @property
    def last(self) -> StepReply | None:
        """The fields of the latest step's reply, such as `applied` and `grad_norm`."""
        return self._remote.adapter.last

    @property  # type: ignore[override]
    def state(self) -> dict[Any, Any]:
        """As in torch. Touching it downloads it, and the next step uploads any change."""
        return {} if self._remote.is_state_hidden else self._remote.state

    @state.setter
    def state(self, state: Mapping[Any, Any]) -> None:
        if hasattr(self, "_remote") and not self._remote.is_state_hidden:
            self._synced().replace_state(state)

    @property
    def early_steps(self) -> int:
        """How many steps were sent during their backward pass."""
        return self._remote.adapter.early_steps

    def session(self) -> Session:
        """Attach to the session, for its `history`, `metric`, `params(view="eval")` and so on."""
        with torch.no_grad():
            return self._synced().handle()

    def track(self, trainer: "Trainer") -> None:
        """Put the loss and the evaluation metrics of a Hugging Face `Trainer` in the history."""
        from gradwire.torch.trainer import track  # It imports transformers.

        track(trainer, self, self._remote)

    def catch_up(self, *schedulers: LRScheduler) -> int:
        """Apply the rule for resuming now, and return the number of steps that the run has had.

        Each scheduler is advanced to that step. It must be one that steps once for each optimizer
        step, or a `ReduceLROnPlateau`.
        """
        with torch.no_grad():
            steps = self._synced().begin()
        self._stop_watching()
        advance(schedulers, steps, self.param_groups, self._remote.adapter)
        return steps

    def eval(self) -> None:
        """Under `schedule_free_adamw`, give the model the weights to evaluate or save."""
        if self._remote.rule.is_schedule_free and is_training(self.param_groups):
            self._take_early()
            with torch.no_grad():
                self._eval_mode.enter(self.param_groups, self.state)

    def train(self) -> None:
        """Undo `eval`."""
        if not is_training(self.param_groups):
            with torch.no_grad():
                self._eval_mode.leave(self.param_groups, self.state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._take_early()
        super().zero_grad(set_to_none)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        loss: SupportsFloat | None = None,
        weight: SupportsFloat | None = None,
        hessian: Tensor | None = None,
    ) -> Any:
        """Send the gradients and update the parameters, wholly or not at all.

        Args:
            closure: Computes the gradients, and returns the loss, which this returns too. `lbfgs`
                needs one, calls it several times, and returns the first loss.
            loss: For the session's history and schedule. By default the closure's.
            weight: This gradient's weight among the workers', such as its batch size.
            hessian: For `newton`.
        """
        if not is_training(self.param_groups):
            raise Invalid(_NOT_TRAINING)
        if isinstance(self._remote.rule, LbfgsRule):
            if closure is None:
                raise Invalid(NEEDS_CLOSURE)
            self._take_early()
            return ClosureStep(self._synced(), closure).run()
        result = None
        if closure is not None:
            self._take_early()
            with torch.enable_grad():
                result = closure()
            if loss is None and is_number(result):
                loss = result
        matrix = None if hessian is None else hessian.numpy(force=True)
        with torch.no_grad():
            self._synced().step({"loss": loss, "weight": weight, "hessian": matrix})
        return result

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step`, using torch's slower wrapper only when a hook or the profiler needs it."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @counts_once(attrgetter("_remote.adapter"))
        @functools.wraps(func)
        def step(self: "RemoteOptimizer", *args: Any, **kwargs: Any) -> Any:
            return (observed if is_step_observed(self) else func)(self, *args, **kwargs)

        return step

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. The next step moves the state to a session that has the new parameters."""
        remote: RemoteCore | None = getattr(self, "_remote", None)
        if remote and remote.is_shared:
            raise Invalid(SHAPES_ARE_FIXED)
        super().add_param_group(param_group)
        if remote:
            remote.options.note_new(self.param_groups)

    def state_dict(self) -> StateDict:
        """A copy of the whole state, on the CPU, as the matching `torch.optim` class has it."""

        def fill(_: Any, state_dict: StateDict) -> None:
            saving.save(state_dict, self._remote, self._eval_mode)

        return saving.between_hooks(
            self._synced(),
            (self.register_state_dict_pre_hook, lambda _: None),
            super().state_dict,
            (self.register_state_dict_post_hook, fill),
        )

    def load_state_dict(self, state_dict: StateDict, *, rewind: bool = False) -> None:
        """Go on from this state and the model's weights, which may be loaded before or after.

        A worker whose team is still training joins it instead, unless told to `rewind` it.
        """
        given: StateDict = {}
        before = self.param_groups

        def withhold(_: Any, state_dict: StateDict) -> StateDict:
            given.update(state_dict)
            return {**state_dict, "state": {}}

        def load(_: Any) -> None:
            try:
                saving.load(given, self._synced(), self._eval_mode, rewind)
            except BaseException:
                self.param_groups = self._remote.groups = before
                raise

        saving.between_hooks(
            self._remote,
            (self.register_load_state_dict_pre_hook, withhold),
            functools.partial(super().load_state_dict, state_dict),
            (self.register_load_state_dict_post_hook, load),
        )

    def close(self) -> None:
        """Leave the team, and delete the session unless it was given an `id` or `ttl_seconds`."""
        self._remote.stop_overlap()
        self._remote.lease.end()
        self._remote.adapter.close()
        if self._owns_client:
            self._remote.client.close()

    def _synced(self) -> RemoteCore:
        """The core, given the current `param_groups`, which any code may have replaced."""
        self._remote.groups = self.param_groups
        return self._remote

    def _take_early(self) -> None:
        if self._remote.adapter.will_take:
            with torch.inference_mode(False), torch.no_grad():
                self._synced().take_early()
        if not self._remote.adapter.will_take:
            self._stop_watching()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "state"})
        if "state" in state:
            self.state = state["state"]

    def __copy__(self) -> Self:
        """A shallow copy shares the session, so it keeps the original optimizer alive."""
        twin = type(self).__new__(type(self))
        twin.__dict__ |= self.__dict__ | {"_original": self}
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        groups, arguments, state = self._rebuild_arguments()
        return self._rebuild(copy.deepcopy(groups, memo), arguments, state, self._remote.client)

    def __reduce__(self) -> tuple[Any, ...]:
        """A token is never pickled: the copy takes GRADWIRE_TOKEN."""
        return self._rebuild, (*self._rebuild_arguments(), self._remote.client.url)

    def _rebuild_arguments(self) -> tuple[list[Group], Document, StateDict]:
        """The arguments for `_rebuild`. A copy gets its own unnamed session, without workers."""
        rule, settings = self._remote.rule, self._remote.adapter.session.info()
        own = {key: settings[key] for key in SETTINGS if key in settings and key != "ttl_seconds"}
        if isinstance(rule, LbfgsRule):  # The session's `stop` is only that of the latest call.
            own["stop"] = self._remote.settings.get("stop")
        own["overlap"] = self._remote.overlap is not None
        return (
            self.param_groups,
            {"optimizer": rule.asked, **rule.given, **own},
            self.state_dict(),
        )

    @classmethod
    def _rebuild(
        cls, groups: list[Group], arguments: Document, state_dict: StateDict, via: Client | str
    ) -> Self:
        optimizer = cls.__new__(cls)  # A subclass's constructor may take other arguments.
        client = Client(via) if isinstance(via, str) else via
        RemoteOptimizer.__init__(optimizer, groups, client=client, **arguments)
        optimizer.load_state_dict(state_dict)
        return optimizer


def _own_name() -> str:
    return os.environ.get("RANK") or f"{socket.gethostname()}-{os.getpid()}"
