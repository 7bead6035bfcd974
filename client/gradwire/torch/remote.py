"""Keeps a model, its parameter groups and its session in agreement."""

import logging
import operator
import weakref
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.client import Client
from gradwire.protocol.errors import Conflict, Invalid, NotFound
from gradwire.protocol.layout import Array
from gradwire.session import Document, Session
from gradwire.stepping.replies import StepReply
from gradwire.torch import lease
from gradwire.torch.gradients import are_dense, has_rows, row_indices
from gradwire.torch.members import Group, Members
from gradwire.torch.options import SETTINGS, Held, Rule
from gradwire.torch.session import ModelSession
from gradwire.torch.states import State, form_of, from_checkpoint, to_checkpoint
from gradwire.torch.weights import Weights

SHAPES_ARE_FIXED = (
    "Workers share one set of parameters, which cannot change. Give the optimizer all of them at "
    "the start; those with requires_grad=False are not sent until they are unfrozen."
)
_ALL_GROUPS = "If its run called add_param_group, give the constructor those groups too."
_NOT_REWOUND = (
    "Workers have updated the session %s, so this one goes on from their weights and state. "
    "To take them all back to the loaded state, call load_state_dict with rewind=True."
)
_NOT_SENT = (
    "The weights changed before this worker's first step in the session %s, which others have "
    "updated, so it takes theirs and skips that step. To set them back, load the optimizer's state "
    "with rewind=True."
)
_log = logging.getLogger("gradwire")
_grad_of = operator.attrgetter("grad")


class _Displaced(NamedTuple):
    """The weights that a model had before it joined. They may be half of a checkpoint."""

    checksum: int
    values: Array


class Remote:
    """Use it under `torch.no_grad()`."""

    _held: Held
    _is_catching_up: bool
    _just_loaded: dict[Tensor, set[str]] | None
    """Until the next step, the slots that each parameter was given."""
    _displaced: _Displaced | None

    def __init__(
        self,
        client: Client,
        rule: Rule,
        groups: Sequence[Group],
        settings: Document,
        id: str | None,
        worker: str | int | None,
    ) -> None:
        """Creates the session, or joins the one with this `id` and loads its weights."""
        self.client, self.rule = client, rule
        self.is_shared = bool(settings.get("workers"))
        self._is_named = id is not None
        self._settings = {"ttl_seconds": lease.default_ttl(self._is_named), **settings}
        self._exported_at: str | None = None
        self.last: StepReply | None = None
        weights = Weights(self._members(groups, ()), {})
        lease.delete_dropped(client.url)
        self._first_options = rule.options(groups)
        origin = self._origin(weights.members)
        try:
            session = client.create(weights.named, id=id, worker=worker, **origin)
        except Conflict as error:
            hint = f" {_ALL_GROUPS}" * ("absent here" in error.detail)
            raise Conflict(error.detail + hint) from None
        self._go_on_with(session, weights)
        if session.joined:
            self._displaced = _Displaced(weights.checksum(), weights.with_changes(weights.named))
            self._is_catching_up = self.is_shared and bool(session.settings["updates"])
            weights.replace(weights.flat)
        disposable = id is None and "ttl_seconds" not in settings
        self._lease = lease.Lease(client, session.id, session.settings["ttl_seconds"], disposable)
        weakref.finalize(self, self._lease.drop)

    def step(self, groups: Sequence[Group], fields: Document) -> None:
        self._follow(groups)
        grads = list(map(_grad_of, self._weights.members.params))
        rows = {}
        if not (dense := are_dense(grads)):
            if all(grad is None for grad in grads):
                return
            rows = self._prepare_sparse(groups, grads)
        if not self._weights.are_intact(rows):
            if self._is_catching_up:
                # The model's half of a checkpoint came second. The gradient is of those weights.
                self.session.adopt(self._weights)
                self._is_catching_up, self.last = False, None
                _log.warning(_NOT_SENT, self.session.id)
                return
            self._send_changes(groups)
        self._forget_loading()
        if (overrides := self._held.overrides(groups)) is None:
            self._patch(groups)
        self.last = self._advance(grads, dense, fields | (overrides or {}))

    def export(self, groups: Sequence[Group]) -> State:
        self._follow(groups)
        self._settle()
        self._exported_at = self.session.stamp
        state = self._download()
        if self._is_named:
            state.weights_checksum = self._weights.checksum()
        return state

    def load(self, groups: Sequence[Group], state: State, rewind: bool) -> None:
        displaced = self._displaced_by_joining(state)
        if displaced is None and self._already_has(groups, state):
            return
        if self.is_shared and not rewind and self._has_updated():
            self._follow(groups)
            self.session.adopt(self._weights)
            self._held, self._is_catching_up = Held(self.rule, self.session.settings), True
            _log.warning(_NOT_REWOUND, self.session.id)
        else:
            if displaced is not None:
                self._weights.replace(displaced)
            self._upload(groups, state)
            if not self.is_shared:
                self._just_loaded = {param: set(slots) for param, slots in state.by_param.items()}

    def note_new_groups(self, groups: Sequence[Group]) -> None:
        """Before a scheduler changes their options, which a later script will have to repeat."""
        known = self._first_options[: len(groups)]
        self._first_options = known + self.rule.options(groups[len(known) :])

    def close(self) -> None:
        self._lease.end()
        if self.is_shared:
            with suppress(NotFound):
                self.session.leave()

    def _advance(self, grads: list[Any], dense: bool, options: Document) -> StepReply:
        session, weights = self.session, self._weights
        for _ in range(1 + self._workers):
            reply = session.advance(weights, weights.gradients.gather(grads, dense), **options)
            # A worker that uploads weights cancels the open round. If they are the ones that this
            # gradient was computed at, as when all made the same change, it is still good.
            if reply.applied or not reply.replaced or reply.restarted or weights.moved:
                break
        return reply

    def _follow(self, groups: Sequence[Group]) -> None:
        """Move the state to another layout, if the parameters have outgrown the session's."""
        if not (self._weights.members.match(groups) and self._weights.follow_storage()):
            if self.is_shared:
                raise Invalid(SHAPES_ARE_FIXED)
            self._settle()
            self._upload(groups, self._download().for_another_layout())

    def _settle(self) -> None:
        """Finish an interrupted step, unless that would undo a change made since."""
        if self._weights.follow_storage() and self._weights.are_intact({}):
            self.session.finish(self._weights)

    def _prepare_sparse(self, groups: Sequence[Group], grads: list[Any]) -> dict[int, Tensor]:
        """The rows that the step will change, of each tensor whose other rows it leaves alone."""
        members, rows = self._weights.members, {}
        for place, grad in enumerate(grads):
            if grad is not None and has_rows(grad):
                if self.rule.moves_every_row(groups[members.group_of[place]]):
                    grads[place] = grad.to_dense()
                else:
                    rows[place] = row_indices(grad)
        combines = self.is_shared or self.session.settings["accumulate"] > 1
        return {} if combines else rows

    def _send_changes(self, groups: Sequence[Group]) -> None:
        """Give the service what something other than the optimizer did to the weights."""
        weights, session = self._weights, self.session
        # Other workers may have moved the weights on, and must not be set back.
        changed = weights.with_changes(session.params() if self.is_shared else weights.named)
        if self._just_loaded is not None:
            # The model's half of a checkpoint. As new parameters, it would restart loaded averages.
            named = session.layout.split(changed).values()
            masters = dict(zip(weights.members.params, map(torch.from_numpy, named), strict=True))
            self._upload(groups, self._download().with_only(self._just_loaded), masters)
        else:
            session.set_params(session.layout.split(changed))
            weights.replace(changed)

    def _patch(self, groups: Sequence[Group]) -> None:
        settings = self.rule.settings(groups, self._weights.members.names_by_group)
        self._held = Held(self.rule, self.session.patch(**self._held.patch(settings)))

    def _has_updated(self) -> bool:
        try:
            return bool(self.session.info()["updates"])
        except NotFound:
            return False

    def _displaced_by_joining(self, state: State) -> Array | None:
        """The weights saved with `state`, if the model had them first, as under Lightning."""
        if self._displaced is None or self._displaced.checksum != state.weights_checksum:
            return None
        is_as_joined = self._weights.follow_storage() and self._weights.are_intact({})
        return self._displaced.values if is_as_joined else None

    def _already_has(self, groups: Sequence[Group], state: State) -> bool:
        if self._exported_at != self.session.stamp or not self._weights.members.match(groups):
            return False
        try:
            unmoved = self.session.info()["stamp"] == self._exported_at
        except NotFound:
            return False
        return unmoved and state.is_within(self._download())

    def _download(self) -> State:
        return from_checkpoint(self.session.checkpoint(), self._weights.members, self.rule.asked)

    def _upload(
        self, groups: Sequence[Group], state: State, masters: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        old, id, worker = self._weights.members, self.session.id, self.session.worker
        members = old  # If it will do, since a state dict may rename the parameters.
        if not (old.match(groups) and old.fit_layout() and state.by_param.keys() <= {*old.params}):
            members = self._members(groups, {*old.params, *state.by_param})
        weights = Weights(members, masters or state.masters())
        settings = self._settings_now() | self.rule.settings(groups, members.names_by_group)
        checkpoint, draft = to_checkpoint(state, weights, settings), None
        if not members.lay_out_as(old):
            if self.is_shared:
                raise Invalid(SHAPES_ARE_FIXED)
            # A session's shapes are fixed. By way of a draft, the run is stored at every moment.
            outgrown, draft = self.session, self.client.restore(checkpoint)
            self._go_on_with(draft, weights)
            outgrown.delete()
        self.note_new_groups(groups)
        if self._is_named:  # If it is gone, it must come back as joiners will ask for it.
            with suppress(Conflict):
                self.client.create(id=id, **form_of(members.layout), **self._origin(members))
        session = self.client.restore(checkpoint, id=id, worker=worker, replace=True)
        self._go_on_with(session, weights)
        if draft:
            draft.delete()

    def _origin(self, members: Members) -> Document:
        """The settings of the creation, which is how a later script joins."""
        return self._settings | self.rule.settings(self._first_options, members.names_by_group)

    def _settings_now(self) -> Document:
        """With whatever has been patched since."""
        with suppress(NotFound):
            self.session.info()
        return self._settings | {key: self.session.settings[key] for key in SETTINGS}

    def _members(self, groups: Sequence[Group], also: Container[Tensor]) -> Members:
        # A session that others find by name has the same shapes whatever is frozen at the time.
        return Members(groups, also, frozen=self._is_named)

    def _go_on_with(self, session: Session, weights: Weights) -> None:
        self.session = ModelSession.take_over(self.client, session)
        self._weights = weights
        self._held = Held(self.rule, session.settings)
        self._workers: int = (session.settings.get("workers") or {}).get("count") or 1
        self._forget_loading()

    def _forget_loading(self) -> None:
        self._is_catching_up = False
        self._just_loaded = self._displaced = None
