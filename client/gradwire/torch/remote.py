"""Keeps an optimizer's parameter groups and state in agreement with its session."""

import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.adapter import Adapter, Checkpoint, Phase
from gradwire.bounds import Setting, to_setting
from gradwire.client import Client
from gradwire.narrow_floats import check_narrow_floats
from gradwire.protocol.errors import Conflict, Invalid, NotFound
from gradwire.session import Document, Session
from gradwire.stepping.replies import StepReply
from gradwire.torch import dummy_step, lease
from gradwire.torch.first_forward import is_gradient_under_way
from gradwire.torch.gradients import are_dense, has_rows, row_indices
from gradwire.torch.live_state import LiveState
from gradwire.torch.master_weights import MasterWeights
from gradwire.torch.options import SETTINGS, Options
from gradwire.torch.overlap import Overlap
from gradwire.torch.parameters import Group, ParamSet, by_name, is_float, is_trained, listed
from gradwire.torch.rule import Rule
from gradwire.torch.state_dict import (
    BEFORE_TAKING,
    RunProgress,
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


class RunIdentity(NamedTuple):
    """The session's id, this worker's name, and how to resume."""

    id: str | None
    worker: str | int | None
    resume: bool | None


class RemoteCore:
    """Does the work of a `RemoteOptimizer`: steps, and saving and loading the state.

    It keeps the groups, the options and `optimizer.state` in agreement with the session, and leaves
    the weights to its `Adapter`. Use it under `torch.no_grad()`.
    """

    adapter: Adapter

    def __init__(
        self,
        client: Client,
        rule: Rule,
        groups: Sequence[Group],
        settings: Document,
        identity: RunIdentity,
        overlap: Overlap | None,
    ) -> None:
        self.client, self.rule, self.groups = client, rule, groups
        self.is_named, self.is_shared = identity.id is not None, bool(settings.get("workers"))
        self._identity, self.overlap = identity, overlap
        self.settings = {"ttl_seconds": lease.default_ttl(self.is_named), **settings}
        """As the constructor was given them."""
        if settings.get("bounds") is not None:
            self.settings["bounds"] = _bounds_setting(settings["bounds"], groups)
        self.options = Options(rule, groups)
        self._author = secrets.token_hex(8)
        self._exported: Checkpoint | None = None
        """The checkpoint that `export` last used, until the next step."""
        self.before_first_step: Callable[[], Any] = tuple
        """Called once the session holds this run, which may have replaced an earlier history."""
        lease.delete_dropped(client.url)
        if "ttl_seconds" not in settings and not self.is_shared and identity.resume is not False:
            lease.extend_if_unnamed(client, identity.id)
        self._open()
        self.state = LiveState(rule, self.download)
        self.is_state_hidden = False
        """True while torch saves or loads the groups, so that it leaves the state alone."""
        disposable = not self.is_named and "ttl_seconds" not in settings
        id, ttl = self.adapter.session.id, self.settings["ttl_seconds"]
        self.lease = lease.Lease(client, id, ttl, disposable)

    @property
    def weights(self) -> MasterWeights:
        return self.adapter.weights  # type: ignore[return-value]

    def drop(self) -> None:
        """Release the session and memory of an optimizer that has been garbage collected.

        `state` refers back to this object, and that cycle would keep the memory in use.
        """
        self.lease.drop()
        self.stop_overlap()
        del self.state

    def stop_overlap(self) -> None:
        overlap, self.overlap = self.overlap, None
        if overlap:
            overlap.close()

    def replace_state(self, entries: Mapping[Any, Any]) -> None:
        """Assign `optimizer.state`. As in torch, the old dict keeps its values for later reuse."""
        if entries is not self.state:
            self.state = self.state.successor(entries)

    def step(
        self, fields: Document, before_sending: Callable[[], None] | None = None
    ) -> StepReply | None:
        """Returns None if nothing was sent.

        `before_sending` runs once the session has the weights and the options.
        """
        groups, overlap = self.groups, self.overlap
        if overlap:
            overlap.before_step()
        is_usual = self.adapter.has_stepped and not self.state.is_fetched and self._fits()
        if not ((is_usual and not self._must_upload_state_with_weights()) or self._get_ready()):
            return None
        adapter, weights = self.adapter, self.weights
        grads = list(map(_grad_of, weights.param_set.params))
        if not (dense := are_dense(grads)) or self.rule.needs_sparse:
            if all(grad is None for grad in grads):
                return None
            weights.rows = self._prepare_sparse(grads)
        try:
            if not adapter.prepare():
                return None
        finally:
            weights.rows = {}
        self._exported = None
        options = fields | self.options.for_step(adapter, groups, weights.param_set)
        if not adapter.has_stepped:
            self.before_first_step()
        if before_sending:
            before_sending()
        reply = adapter.step(weights.gradients.gather(grads, dense), **options)
        self.options.after_step(adapter, groups)
        if overlap and adapter.session.may_start_early:
            predict = partial(self.options.predict, adapter, groups)
            overlap.after_step(adapter, weights.param_set.params, options, predict)
        return reply

    def begin(self) -> int:
        """Apply the rule for resuming now, and return the number of steps so far."""
        self._follow_while_undecided()
        self.adapter.decide()
        return self.adapter.count(is_binding=True)

    def take_early(self) -> None:
        """With `resume=True`, take the session's weights, unless a gradient is under way."""
        is_open = self.adapter.will_take and not self.state.is_assigned
        if (
            is_open
            and not is_gradient_under_way(listed(self.groups))
            and self.weights.follow_storage()
        ):
            self.adapter.take_early()

    def download(self) -> Slots:
        return slots_in(self._checkpoint(), self.weights.param_set, self.rule)

    def export(self) -> tuple[Slots, RunProgress]:
        """Copies of the state on the CPU, with any edits that have not been sent yet."""
        checkpoint, edits = self._checkpoint(), self.state.edits()
        progress = RunProgress.of(checkpoint)
        if edits is not None:
            self._exported = None
            return {
                p: {k: _copy(v) for k, v in each.items()} for p, each in edits.items()
            }, progress
        self._exported = checkpoint
        if self.adapter.will_take and not self.weights.match(checkpoint.params):
            progress.author = BEFORE_TAKING
        elif not self.adapter.has_stepped:
            progress.author = self._author
        return slots_in(checkpoint, self.weights.param_set, self.rule), progress

    def is_own(self, slots: Slots, progress: RunProgress) -> bool:
        """Whether a state being loaded is the one that this optimizer already has.

        Accelerate saves an optimizer's state and loads it straight back. That must not count as
        loading a checkpoint.
        """
        if progress.author == BEFORE_TAKING and self.adapter.phase is Phase.UNDECIDED:
            return True
        if (exported := self._exported) is None or self.state.edits() is not None:
            return False
        if not are_same(slots, slots_in(exported, self.weights.param_set, self.rule)):
            return False
        if self.is_named and not self.adapter.has_stepped:
            # An equal state that another optimizer wrote is a checkpoint.
            return progress.author == self._author
        return progress.ledger in (None, exported.ledger) and self.adapter.is_unchanged_since(
            exported
        )

    def load(self, slots: Slots, progress: RunProgress, rewind: bool = False) -> None:
        weights = self._weights_for(slots)
        settings = self._settings_for(weights, slots, self._patched_settings())
        checkpoint = to_checkpoint(slots, progress, weights.param_set, self.rule, settings)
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
        param_set = self._first_param_set()
        try:
            self.adapter = Adapter(
                self.client,
                MasterWeights(param_set),
                id=id,
                worker=worker,
                resume=resume,
                **self._creation_settings(param_set),
            )
        except Conflict as error:
            is_larger = self._names_of_earlier_run() > {*param_set.layout.names}
            raise Conflict(error.detail + f" {_ALL_GROUPS}" * is_larger) from None
        self.options.attach(self.adapter.session)

    def _first_param_set(self) -> ParamSet:
        """The parameters to start with. A resumed run takes the session's, even if now frozen."""
        if self.is_shared:  # Workers cannot add parameters later, so include the frozen ones.
            return ParamSet(self.groups, lambda param: is_trained(param) or is_float(param))
        names = self._names_of_earlier_run() if self._identity.resume is not False else set()
        params = by_name(self.groups)
        if names and names <= params.keys():
            return ParamSet(self.groups, {params[name] for name in names}.__contains__)
        return ParamSet(self.groups, is_trained)

    def _names_of_earlier_run(self) -> set[str]:
        with suppress(NotFound):
            if self._identity.id is not None:
                session = self.client.session(self._identity.id)
                return set(session.layout.names) if session.settings["updates"] else set()
        return set()

    def _fits(self) -> bool:
        return self.weights.param_set.match(self.groups) and self.weights.follow_storage()

    def _must_upload_state_with_weights(self) -> bool:
        """Whether the weights were changed under a rule that keeps points in parameter space.

        The service restarts such a state when it gets new weights alone, and torch does not.
        """
        if self.is_shared or not self.rule.keeps_points:
            return False
        return self.adapter.phase is Phase.FOLLOWING and not self.weights.are_intact()

    def _follow_while_undecided(self) -> None:
        """Follow changes to the parameters or state that the script makes before its first step."""
        adapter = self.adapter
        fits_layout = self.weights.follow_storage()
        may_reopen = adapter.phase is Phase.UNDECIDED and not self.is_shared
        if self.state.is_assigned and not adapter.has_stepped and (slots := self.state.edits()):
            self.load(slots, RunProgress())
            self.state.mark_stale(self.weights.param_set.params)
        elif may_reopen and (not fits_layout or (adapter.mismatch and not self._fits())):
            self.options.note_new(self.groups)
            self._open()

    def _get_ready(self) -> bool:
        """The slow path, for a first step or after a change. False if nothing is to be sent."""
        if all(param.grad is None for param in listed(self.groups)):
            return False
        if dummy_step.is_dummy(self.groups) and not any(self.state.values()):
            ema = self.settings.get("ema")
            made = dummy_step.state_after(self.client, self.rule, self.groups, ema)
            for param, slots in made.items():
                self.state[param].update(slots)
            return False
        self._follow_while_undecided()
        if not self.adapter.decide(has_gradient=True):
            return False
        edits = self.state.edits()
        try:
            if edits is not None or not self._fits() or self._must_upload_state_with_weights():
                self._edit(edits)
        except Conflict:
            # Drop the edits, or every later step would be refused too.
            self.state.mark_stale(self.weights.param_set.params)
            raise
        self.state.mark_stale(self.weights.param_set.params)
        return True

    def _edit(self, edits: Slots | None) -> None:
        """Upload the state, with a new layout if the parameters no longer fit the session's."""
        base, old = self._checkpoint(), self.weights
        slots = remote_part(self.state, self.rule) if edits is None else edits
        weights, progress = self._weights_for(slots), RunProgress.of(base)
        if weights is not old:
            progress = progress.for_another_layout()
        settings = self._settings_for(weights, slots, base.settings)
        checkpoint = to_checkpoint(slots, progress, weights.param_set, self.rule, settings)
        checkpoint.updates = base.updates
        old_names = dict(zip(old.param_set.params, old.layout.names, strict=True))
        for param, name in zip(weights.param_set.params, weights.layout.names, strict=True):
            if (master := base.params.get(old_names.get(param, ""))) is not None:
                checkpoint.params.setdefault(name, master)
        self.adapter.edit(checkpoint, weights)

    def _weights_for(self, slots: Slots) -> MasterWeights:
        """Weights whose layout covers the groups and `slots`.

        The current ones are kept if they fit, since a loaded state dict may have renamed the
        parameters.
        """
        old = self.weights.param_set
        if self._fits() and not old.leave_out(slots):
            return self.weights
        if self.is_shared:
            raise Invalid(SHAPES_ARE_FIXED)
        self.options.note_new(self.groups)
        kept = {*old.params, *slots}
        weights = MasterWeights(ParamSet(self.groups, lambda p: is_trained(p) or p in kept))
        check_narrow_floats(weights, settings := self._creation_settings(weights.param_set))
        self.adapter.settings = settings
        return weights

    def _prepare_sparse(self, grads: list[Any]) -> dict[int, Tensor]:
        """Convert `grads` in place to the form that the rule needs.

        Returns the row indices of each tensor in which the step will change only those rows.
        """
        param_set, rows = self.weights.param_set, {}
        for place, grad in enumerate(grads):
            if grad is not None:
                grads[place] = grad = self.rule.gradient(
                    grad, self.groups[param_set.group_of[place]]
                )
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
        self.options.follow_own_patch(self.adapter, self.groups, patch, info)

    def _creation_settings(self, param_set: ParamSet) -> Document:
        """The settings that create the session, and with which a rerun of the script joins it."""
        return self.settings | self.rule.settings(self.options.first, param_set.names_by_group)

    def _settings_for(self, weights: MasterWeights, slots: Slots, held: Document) -> Document:
        """The groups' options, and the other settings as `held` has them."""
        groups = self.rule.keeping_slots(self.groups, self.options.first, slots)
        own = self.rule.settings(groups, weights.param_set.names_by_group)
        return self.settings | {key: held[key] for key in SETTINGS if key in held} | own

    def _patched_settings(self) -> Document:
        if self.adapter.mismatch:
            return {}
        with suppress(NotFound):
            self.adapter.session.info()
        return self.adapter.session.settings


def _bounds_setting(given: Any, groups: Sequence[Group]) -> Setting:
    """A key may be the parameter itself, since torch's parameters often have no names."""
    params = by_name(groups)
    if isinstance(given, Mapping):
        names = {id(param): name for name, param in params.items()}
        if any(isinstance(key, Tensor) and id(key) not in names for key in given):
            raise Invalid("bounds has a tensor as a key that is not one of the parameters.")
        given = {names.get(id(key), key): pair for key, pair in given.items()}
    return to_setting(given, {name: tuple(p.shape) for name, p in params.items() if is_trained(p)})


def _copy(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value
