"""Keeps an optimizer's parameter groups and state in agreement with its session."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.adapter import Adapter, Checkpoint, Phase
from gradwire.client import Client
from gradwire.protocol.errors import Conflict, Invalid, NotFound
from gradwire.session import Document, Session
from gradwire.torch import dummy_step, lease
from gradwire.torch.first_forward import is_gradient_under_way
from gradwire.torch.gradients import are_dense, has_rows, row_indices
from gradwire.torch.live_state import LiveState
from gradwire.torch.master_weights import MasterWeights
from gradwire.torch.members import Group, Members, by_name, is_float, is_trained, listed
from gradwire.torch.options import SETTINGS, Options
from gradwire.torch.rule import Rule
from gradwire.torch.state_dict import (
    BEFORE_TAKING,
    Extras,
    Slots,
    are_same,
    remote_part,
    slots_in,
    to_checkpoint,
)

SHAPES_ARE_FIXED = (
    "Workers share one set of parameters, which cannot change. Give the optimizer all of them at "
    "the start; those with requires_grad=False get no update until they are unfrozen."
)
_ALL_GROUPS = "If its run called add_param_group, give the constructor those groups too."
_grad_of = operator.attrgetter("grad")


class Identity(NamedTuple):
    """Which run an optimizer belongs to, and as whom."""

    id: str | None
    worker: str | int | None
    resume: bool | None


class Remote:
    """Use it under `torch.no_grad()`. Whose weights the model holds is the `Adapter`'s business."""

    adapter: Adapter

    def __init__(
        self,
        client: Client,
        rule: Rule,
        groups: Sequence[Group],
        settings: Document,
        identity: Identity,
    ) -> None:
        self.client, self.rule, self.groups = client, rule, groups
        self.is_named, self.is_shared = identity.id is not None, bool(settings.get("workers"))
        self._identity = identity
        self._settings = {"ttl_seconds": lease.default_ttl(self.is_named), **settings}
        self.options = Options(rule, groups)
        self._author = secrets.token_hex(8)
        self._exported: Checkpoint | None = None
        """The state that `export` last gave, until the next step."""
        lease.delete_dropped(client.url)
        self._open()
        self.state = LiveState(rule, self.download)
        self.is_state_hidden = False
        """True while torch saves or loads the groups, so that it leaves the state alone."""
        disposable = not self.is_named and "ttl_seconds" not in settings
        id, ttl = self.adapter.session.id, self._settings["ttl_seconds"]
        self.lease = lease.Lease(client, id, ttl, disposable)

    @property
    def weights(self) -> MasterWeights:
        return self.adapter.weights  # type: ignore[return-value]

    def drop(self) -> None:
        """The optimizer is gone. The state refers to this, which would keep the memory in use."""
        self.lease.drop()
        del self.state

    def replace_state(self, entries: Mapping[Any, Any]) -> None:
        """As in torch, the earlier dict keeps its values, and may be assigned again later."""
        if entries is not self.state:
            self.state = self.state.successor(entries)

    def step(self, fields: Document) -> None:
        groups = self.groups
        is_usual = self.adapter.has_stepped and not self.state.is_fetched and self._fits()
        if not ((is_usual and not self._would_restart_points()) or self._get_ready()):
            return
        adapter, weights = self.adapter, self.weights
        grads = list(map(_grad_of, weights.members.params))
        if not (dense := are_dense(grads)) or self.rule.needs_sparse:
            if all(grad is None for grad in grads):
                return
            weights.rows = self._prepare_sparse(grads)
        try:
            if not adapter.prepare():
                return
        finally:
            weights.rows = {}
        self._exported = None
        options = fields | self.options.for_step(adapter, groups, weights.members)
        adapter.step(weights.gradients.gather(grads, dense), **options)
        self.options.after_step(adapter, groups)

    def begin(self) -> int:
        """Apply the rule for resuming now, and return the number of steps so far."""
        self._follow_while_undecided()
        self.adapter.decide()
        return self.adapter.count()

    def take_early(self) -> None:
        """With `resume=True`, give the model the session's weights if that spoils no gradient."""
        is_open = self.adapter.will_take and not self.state.is_assigned
        if (
            is_open
            and not is_gradient_under_way(listed(self.groups))
            and self.weights.follow_storage()
        ):
            self.adapter.anticipate()

    def download(self) -> Slots:
        return slots_in(self._checkpoint(), self.weights.members, self.rule)

    def export(self) -> tuple[Slots, Extras]:
        """Copies of the state on the CPU, with any edits that have not been sent yet."""
        checkpoint, edits = self._checkpoint(), self.state.edits()
        extras = Extras.of(checkpoint)
        if edits is not None:
            self._exported = None
            return {p: {k: _copy(v) for k, v in each.items()} for p, each in edits.items()}, extras
        self._exported = checkpoint
        if self.adapter.will_take and not self.weights.match(checkpoint.params):
            extras.author = BEFORE_TAKING
        elif not self.adapter.has_stepped:
            extras.author = self._author
        return slots_in(checkpoint, self.weights.members, self.rule), extras

    def is_own(self, slots: Slots, extras: Extras) -> bool:
        """Whether this is the state that it has anyway, which Accelerate loads back into it."""
        if extras.author == BEFORE_TAKING and self.adapter.phase is Phase.UNDECIDED:
            return True
        if (exported := self._exported) is None or self.state.edits() is not None:
            return False
        if not are_same(slots, slots_in(exported, self.weights.members, self.rule)):
            return False
        if self.is_named and not self.adapter.has_stepped:
            return extras.author == self._author  # Another's, though equal, is a checkpoint.
        return extras.ledger in (None, exported.ledger) and self.adapter.is_unchanged_since(
            exported
        )

    def load(self, slots: Slots, extras: Extras, rewind: bool = False) -> None:
        weights = self._weights_for(slots)
        settings = self._settings_for(weights, slots, self._patched_settings())
        checkpoint = to_checkpoint(slots, extras, weights.members, self.rule, settings)
        self._exported = None
        self.weights.follow_storage()
        self.adapter.load(checkpoint, rewind=rewind and self.is_shared)
        if weights is not self.weights:
            self.adapter.edit(checkpoint, weights)

    def handle(self) -> Session:
        self.weights.follow_storage()
        self.adapter.flush()
        return self.adapter.handle(self._follow_patch)

    def _open(self) -> None:
        id, worker, resume = self._identity
        members = self._first_members()
        try:
            self.adapter = Adapter(
                self.client,
                MasterWeights(members),
                id=id,
                worker=worker,
                resume=resume,
                **self._origin(members),
            )
        except Conflict as error:
            is_larger = self._names_of_earlier_run() > {*members.layout.names}
            raise Conflict(error.detail + f" {_ALL_GROUPS}" * is_larger) from None
        self.options.attach(self.adapter.session)

    def _first_members(self) -> Members:
        """A resumed run has the session's parameters, whatever is frozen at the moment."""
        if self.is_shared:  # They cannot change later.
            return Members(self.groups, lambda param: is_trained(param) or is_float(param))
        names = self._names_of_earlier_run() if self._identity.resume is not False else set()
        params = by_name(self.groups)
        if names and names <= params.keys():
            return Members(self.groups, {params[name] for name in names}.__contains__)
        return Members(self.groups, is_trained)

    def _names_of_earlier_run(self) -> set[str]:
        with suppress(NotFound):
            if self._identity.id is not None:
                session = self.client.session(self._identity.id)
                return set(session.layout.names) if session.settings["updates"] else set()
        return set()

    def _fits(self) -> bool:
        return self.weights.members.match(self.groups) and self.weights.follow_storage()

    def _would_restart_points(self) -> bool:
        """New weights alone would restart such a state on the service, so it goes up with them."""
        if self.is_shared or not self.rule.keeps_points:
            return False
        return self.adapter.phase is Phase.FOLLOWING and not self.weights.are_intact()

    def _follow_while_undecided(self) -> None:
        """Until the first step, the script may still be putting its optimizer together."""
        adapter = self.adapter
        fits_layout = self.weights.follow_storage()
        may_reopen = adapter.phase is Phase.UNDECIDED and not self.is_shared
        if self.state.is_assigned and not adapter.has_stepped and (slots := self.state.edits()):
            self.load(slots, Extras())
            self.state.mark_stale(self.weights.members.params)
        elif may_reopen and (not fits_layout or (adapter.mismatch and not self._fits())):
            self.options.note_new(self.groups)
            self._open()

    def _get_ready(self) -> bool:
        """All that an ordinary step can skip. False if there is then nothing to send."""
        if all(param.grad is None for param in listed(self.groups)):
            return False
        if dummy_step.is_dummy(self.groups) and not any(self.state.values()):
            ema = self._settings.get("ema")
            made = dummy_step.state_after(self.client, self.rule, self.groups, ema)
            for param, slots in made.items():
                self.state[param].update(slots)
            return False
        self._follow_while_undecided()
        if not self.adapter.decide(has_gradient=True):
            return False
        edits = self.state.edits()
        try:
            if edits is not None or not self._fits() or self._would_restart_points():
                self._edit(edits)
        except Conflict:
            self.state.mark_stale(self.weights.members.params)  # They would be refused for ever.
            raise
        self.state.mark_stale(self.weights.members.params)
        return True

    def _edit(self, edits: Slots | None) -> None:
        """Send the state back, to another layout if the parameters have outgrown the session's."""
        base, old = self._checkpoint(), self.weights
        slots = remote_part(self.state, self.rule) if edits is None else edits
        weights, extras = self._weights_for(slots), Extras.of(base)
        if weights is not old:
            extras = extras.for_another_layout()
        settings = self._settings_for(weights, slots, base.settings)
        checkpoint = to_checkpoint(slots, extras, weights.members, self.rule, settings)
        checkpoint.updates = base.updates
        old_names = dict(zip(old.members.params, old.layout.names, strict=True))
        for param, name in zip(weights.members.params, weights.layout.names, strict=True):
            if (master := base.params.get(old_names.get(param, ""))) is not None:
                checkpoint.params.setdefault(name, master)
        self.adapter.edit(checkpoint, weights)

    def _weights_for(self, slots: Slots) -> MasterWeights:
        """The present ones if they will do, since a state dict may rename the parameters."""
        old = self.weights.members
        if self._fits() and not old.leave_out(slots):
            return self.weights
        if self.is_shared:
            raise Invalid(SHAPES_ARE_FIXED)
        self.options.note_new(self.groups)
        kept = {*old.params, *slots}
        weights = MasterWeights(Members(self.groups, lambda p: is_trained(p) or p in kept))
        self.adapter.settings = self._origin(weights.members)
        return weights

    def _prepare_sparse(self, grads: list[Any]) -> dict[int, Tensor]:
        """The rows that the step will change, of each tensor whose other rows it leaves alone."""
        members, rows = self.weights.members, {}
        for place, grad in enumerate(grads):
            if grad is not None:
                grads[place] = grad = self.rule.gradient(grad, self.groups[members.group_of[place]])
                if has_rows(grad):
                    rows[place] = row_indices(grad)
        adapter = self.adapter
        combines = self.is_shared or adapter.session.settings["accumulate"] > 1
        return rows if adapter.phase is Phase.FOLLOWING and not combines else {}

    def _checkpoint(self) -> Checkpoint:
        self.weights.follow_storage()
        checkpoint = self.adapter.checkpoint()
        self.options.after_download(self.adapter, self.groups, checkpoint.settings)
        return checkpoint

    def _follow_patch(self, patch: Document, info: Document) -> None:
        self.options.obey(self.adapter, self.groups, patch, info)

    def _origin(self, members: Members) -> Document:
        """The settings of the creation, which is how a later script joins."""
        return self._settings | self.rule.settings(self.options.first, members.names_by_group)

    def _settings_for(self, weights: MasterWeights, slots: Slots, held: Document) -> Document:
        """The groups' options, and the other settings as `held` has them."""
        groups = self.rule.keeping_slots(self.groups, self.options.first, slots)
        own = self.rule.settings(groups, weights.members.names_by_group)
        return self._settings | {key: held[key] for key in SETTINGS if key in held} | own

    def _patched_settings(self) -> Document:
        if self.adapter.mismatch:
            return {}
        with suppress(NotFound):
            self.adapter.session.info()
        return self.adapter.session.settings


def _copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
