"""`RemoteOptimizer`: all that torch and its frameworks expect of an optimizer."""

import copy
import functools
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.optim.optimizer import (
    ParamsT,
    StateDict,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

from gradwire.client import Client
from gradwire.protocol.errors import Invalid
from gradwire.session import Document, Session
from gradwire.stepping.replies import StepReply
from gradwire.torch.members import Group, listed
from gradwire.torch.options import SETTINGS, Rule, is_scheduled
from gradwire.torch.remote import SHAPES_ARE_FIXED, Remote
from gradwire.torch.states import State

_REST, _CHECKSUM = "gradwire", "gradwire_weights"
_GLOBAL_HOOKS = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)


class RemoteOptimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` whose state and arithmetic are on a Gradwire service."""

    # Lightning wraps this in a subclass that forwards reads alone, so all that changes is in here.
    _remote: Remote

    def __init__(
        self,
        params: ParamsT,
        optimizer: str = "adam",
        *,
        url: str | None = None,
        token: str | None = None,
        client: Client | None = None,
        id: str | None = None,
        workers: int | Mapping[str, Any] | None = None,
        worker: str | int | None = None,
        **options: Any,
    ) -> None:
        """Create a session for these parameters.

        Args:
            params: As for any torch optimizer: parameters, named parameters or groups.
            optimizer: A rule of the service. One that `torch.optim` has gives torch's numbers.
            url: Where the service is. With `token`, as for `Client`.
            client: A client to use in place of `url` and `token`.
            id: Names the session. If it exists, the run goes on from its weights and state.
            workers: How many processes train together in sync, or the protocol's `workers`.
            worker: This process's name among them. By default RANK, or else its host and pid.
            options: The rule's, such as `lr`, and the session's `schedule`, `clip`, `accumulate`,
                `reduce`, `ema`, `wire` and `ttl_seconds`.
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
        rule = Rule(client, optimizer, options)
        super().__init__(params, dict(rule.defaults))
        with torch.no_grad():
            self._remote = Remote(client, rule, self.param_groups, settings, id, worker)

    @property
    def id(self) -> str:
        """The session's id."""
        return self._remote.session.id

    @property
    def last(self) -> StepReply | None:
        """The fields of the latest step's reply, such as `applied` and `grad_norm`."""
        return self._remote.last

    def session(self) -> Session:
        """Attach to the session, for its `history`, `metric`, `params(view="eval")` and so on."""
        return self._remote.client.session(self.id)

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
            closure: Computes the gradients, and returns the loss, which this returns too.
            loss: For the session's history and schedule. By default the closure's.
            weight: This gradient's weight among the workers', such as its batch size.
            hessian: For `newton`.
        """
        result = None
        if closure is not None:
            with torch.enable_grad():
                result = closure()
            if loss is None and _is_number(result):
                loss = result
        matrix = None if hessian is None else hessian.numpy(force=True)
        with torch.no_grad():
            self._remote.step(
                self.param_groups, {"loss": loss, "weight": weight, "hessian": matrix}
            )
        return result

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper of `step`, but only if anyone is looking: it shows in a small step."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "RemoteOptimizer", *args: Any, **kwargs: Any) -> Any:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
            is_observed = has_hooks or any(_GLOBAL_HOOKS) or _profiler_enabled()
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def add_param_group(self, param_group: Group) -> None:
        """The next step moves the state to a session that has room for the new parameters."""
        remote: Remote | None = getattr(self, "_remote", None)
        if remote and remote.is_shared:
            raise Invalid(SHAPES_ARE_FIXED)
        super().add_param_group(param_group)
        if remote:
            remote.note_new_groups(self.param_groups)

    def state_dict(self) -> StateDict:
        """The whole state, downloaded to the CPU, as the matching `torch.optim` class has it."""

        def fill(_: Any, state_dict: StateDict) -> None:
            with torch.inference_mode(False), torch.no_grad():
                state = self._remote.export(self.param_groups)
            numbers = zip(
                listed(state_dict["param_groups"]), listed(self.param_groups), strict=True
            )
            state_dict["state"] = {n: state.by_param[p] for n, p in numbers if p in state.by_param}
            if _needs_rest(self._remote.session.settings):
                state_dict[_REST] = state.rest
            if state.weights_checksum is not None:
                state_dict[_CHECKSUM] = state.weights_checksum

        # As a hook ahead of the user's, so that theirs see the state.
        with self.register_state_dict_post_hook(fill, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict, *, rewind: bool = False) -> None:
        """Go on from this state with the model's current weights, wherever the session has got to.

        A session that workers share and have updated goes back only with `rewind`. Without it,
        this worker catches up with the others, and the model gets the session's weights.
        """
        given: StateDict = {}
        before = self.param_groups

        def withhold(_: Any, state_dict: StateDict) -> StateDict:
            given.update(state_dict)  # torch would round it, and put it on the model's device.
            return {**state_dict, "state": {}}

        def upload(_: Any) -> None:
            for group in self.param_groups:
                group |= self._remote.rule.defaults | group
            params = dict(zip(listed(given["param_groups"]), listed(before), strict=True))
            by_param = {params[n]: slots for n, slots in given["state"].items() if n in params}
            state = State(by_param, dict(given.get(_REST, {})), given.get(_CHECKSUM))
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._remote.load(self.param_groups, state, rewind)
            except BaseException:
                self.param_groups = before
                raise

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(upload, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def close(self) -> None:
        """Be done: leave the other workers, and delete the session unless it was to be kept."""
        self._remote.close()
        if self._owns_client:
            self._remote.client.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        groups, arguments, state = self._recipe()
        return self._rebuild(copy.deepcopy(groups, memo), arguments, state, self._remote.client)

    def __reduce__(self) -> tuple[Any, ...]:
        """A token is never pickled: the copy takes GRADWIRE_TOKEN."""
        return self._rebuild, (*self._recipe(), self._remote.client.url)

    def _recipe(self) -> tuple[list[Group], Document, StateDict]:
        """A copy has a session of its own, with no name and no workers."""
        rule, settings = self._remote.rule, self._remote.session.settings
        own = {key: settings[key] for key in SETTINGS if key != "ttl_seconds"}
        return (
            self.param_groups,
            {"optimizer": rule.asked, **rule.defaults, **own},
            self.state_dict(),
        )

    @classmethod
    def _rebuild(
        cls, groups: list[Group], arguments: Document, state_dict: StateDict, via: Client | str
    ) -> Self:
        optimizer = cls(groups, client=Client(via) if isinstance(via, str) else via, **arguments)
        optimizer.load_state_dict(state_dict)
        return optimizer


def _own_name() -> str:
    return os.environ.get("RANK") or f"{socket.gethostname()}-{os.getpid()}"


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _needs_rest(info: Document) -> bool:
    """Whether the session has state beyond each parameter's."""
    return is_scheduled(info) or info["accumulate"] > 1 or info["wire"] is not None
