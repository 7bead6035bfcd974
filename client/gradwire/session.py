"""A session. Each call is written once, as an operation, and run by `Session` or `AsyncSession`."""

from __future__ import annotations

import json
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, SupportsFloat, Unpack

import numpy as np

from gradwire import checkpoint_files, deleting, history
from gradwire.protocol import buffers, media
from gradwire.protocol.errors import Invalid, NotFound, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.settings import for_service
from gradwire.stepping.bodies import named_body
from gradwire.stepping.early import EarlyStep
from gradwire.stepping.gathering import Gathered, Gatherer
from gradwire.stepping.held_params import ATTACHED, TRUSTED, HeldParams, handed_over
from gradwire.stepping.options import StepOptions, escape, number, to_extras, to_query
from gradwire.stepping.receivers import InPlace, NewArrays
from gradwire.stepping.replies import SendReply, StepReply
from gradwire.stepping.saved_error import Feedback
from gradwire.stepping.sender import Position, Sender
from gradwire.stepping.stepper import Stepper, were_replaced
from gradwire.transport import files
from gradwire.transport.effects import Operation, awaitable, blocking
from gradwire.transport.link import Link, idempotent_headers
from gradwire.transport.messages import Request
from gradwire.trees import Structure, Tree

Document = dict[str, Any]
Report = tuple[float, str | None, int | None]
"""The arguments of `metric`."""


def new_id() -> str:
    """A random session id. The client chooses it, so that a resent creation makes one session."""
    return secrets.token_hex(16)


def session_path(id: str) -> str:
    if not (id := str(id)) or "/" in id:  # Even escaped, a slash would lead to another route.
        raise Invalid(f"A session's id cannot be empty or hold a slash, as {quoted(id)} does.")
    return f"/sessions/{escape(id)}"


def worker_path(id: str, worker: str | int) -> str:
    return f"{session_path(id)}/workers/{escape(str(worker))}"


class BaseSession:
    """One caller's handle on a session, which tracks the step that its parameters are at.

    Each gradient counts once, however often its request is resent or its call is interrupted. Use a
    handle from one thread or task at a time.
    """

    def __init__(
        self, link: Link, info: Document, worker: str | int | None, parts: bool | None
    ) -> None:
        self.id: str = info["id"]
        self.worker = None if worker is None else str(worker)
        self.layout = Layout({t["name"]: t["shape"] for t in info["layout"]}, info["dtype"])
        self.joined = True
        """False if this caller's `create` made the session, or gave it its first parameters."""
        self.check_patch: Callable[[Document], None] | None = None
        """Called with the settings of a `patch` before it is sent, to refuse them by raising."""
        self.on_metric: Callable[[Report], None] | None = None
        """Called with each metric that the session has taken."""
        self.on_patch: Callable[[Document, Document], None] | None = None
        """Called with the settings that a `patch` was given, and the description it returned."""
        self.stands_in_for: Callable[[], BaseSession | None] | None = None
        """For an `Adapter`: finds the caller whose rounding error this one's checkpoints hold."""
        self._link = link = link.pinned(self.id)
        self._parts = parts
        self._path = session_path(self.id)
        self._structure = Structure(self.layout, info["ordered"])
        self._gatherer = Gatherer(self.layout)
        self._in_place: InPlace | None = None
        self._is_bound = False
        self._sender = Sender(link, self._path, self.layout, self.worker, parts)
        self.stepper = Stepper(
            link, self._path, self.layout, self._sender, *_position_and_held(info)
        )
        self._has_params: bool = info["has_params"]
        # That of the session to delete. `settings` may come to describe a later one with this id.
        self._created_at: float = info["created_at"]
        self._note_settings(info)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} at step {self.next_step}>"

    @property
    def next_step(self) -> int:
        """The `step` that the next gradient will be sent with."""
        return self.stepper.status.position.step

    @property
    def stamp(self) -> str:
        """Identifies this caller's parameters, as distinct from any others at the same step."""
        return self.stepper.status.position.stamp

    @property
    def last(self) -> StepReply | None:
        """The fields of the latest step's reply."""
        return self.stepper.status.last

    @property
    def is_settled(self) -> bool:
        """False while an interrupted step awaits the next `update`, `step` or `settle`."""
        status = self.stepper.status
        return not (status.unanswered or status.unreported)

    @property
    def rounding_error(self) -> Array | None:
        """What a lossy `wire` has left out of this caller's gradients, to be added to the next.

        It is flat, in the layout's order, and read-only; None if there is none. Set it after
        whatever replaces the session's parameters, since that drops it.
        """
        if (error := self.stepper.status.position.carry) is not None:
            error = error.view()
            error.flags.writeable = False
        return error

    @rounding_error.setter
    def rounding_error(self, error: Array | None) -> None:
        if error is not None:
            with np.errstate(over="ignore"):
                error = np.array(error, self.layout.dtype)
            if error.shape != (self.layout.size,) or not np.isfinite(error).all():
                raise Invalid(
                    f"A rounding error must be a flat array of {self.layout.size} finite values, "
                    "one for each of the session's parameters."
                )
        norm = self.last.grad_norm if self.last else None
        self.feedback = None if error is None else Feedback(error, norm)

    @property
    def feedback(self) -> Feedback | None:
        """For an `Adapter`: `rounding_error`, and what else the next lossy step depends on."""
        return self.stepper.feedback

    @feedback.setter
    def feedback(self, feedback: Feedback | None) -> None:
        self.stepper.feedback = feedback

    def _step(self, grads: Tree, **options: Unpack[StepOptions]) -> Operation[Tree]:
        """Send a gradient and return new arrays of deltas, to be added to the parameters.

        If the service answers with parameters instead, this raises `ParamsReplaced`, which holds
        them. `update` handles both kinds of answer. The reply's fields, such as `done`, are in
        `last`.
        """
        leaves = self._structure.leaves(grads, are_params=False)
        deltas = NewArrays(self.layout, partial(self._structure.build, like=grads), leaves)
        gradient = self._gatherer.gather(leaves)
        yield from self.stepper.advance(gradient, to_query(options), to_extras(options), deltas)
        if deltas.error is not None:
            raise deltas.error
        return deltas.tree

    def _update(
        self, params: Tree, grads: Tree, **options: Unpack[StepOptions]
    ) -> Operation[StepReply]:
        """Send a gradient and change `params` in place, wholly or not at all.

        If `params` turn out not to hold the session's values, as may happen after attaching, they
        are overwritten with those. The gradient is then not applied, and the reply says so.
        """
        target = self._target(params)
        gradient = self._gatherer.gather(self._structure.leaves(grads, are_params=False))
        return self.stepper.advance(gradient, to_query(options), to_extras(options), target)

    def _send(self, grads: Tree, **options: Unpack[StepOptions]) -> Operation[SendReply]:
        """Send a gradient of the parameters that were last loaded, and wait for no result.

        It needs workers in population or async mode. Call `load` before computing the next one.
        """
        gradient = self._gatherer.gather(self._structure.leaves(grads, are_params=False))
        return self._hand_in(gradient, **options)

    def _close_round(self, step: int) -> Operation[int]:
        """Close a population's round of this step, if it is open. Returns the session's step."""
        reply = yield from self._aimed().call("POST", f"{self._path}/close", {"step": step})
        return int(reply["step"])

    def _settle(self, params: Tree) -> Operation[StepReply | None]:
        """Finish an interrupted `update` now, in place. Returns None if there was none to apply."""
        reply = yield from self.stepper.settle(self._target(params))
        self.stepper.status = self.stepper.reported()
        return reply

    def _params(self, view: str | None = None) -> Operation[Tree]:
        """New arrays of the service's parameters, or of their `view`: "eval" or "best"."""
        params = NewArrays(self.layout, self._structure.build)
        yield from self.stepper.peek(params, view)
        return params.tree

    def _load(self, params: Tree, view: str | None = None) -> Operation[None]:
        """Copy the service's parameters into `params`. Without `view`, steps go on from them."""
        leaves = self._structure.leaves(params, are_params=True)
        target = InPlace(self.layout, leaves, exact=False)
        if view is not None:
            return (yield from self.stepper.peek(target, view))
        # A worker does not finish its interrupted step first. That could wait for a whole round,
        # and the step does no harm if it arrives late.
        settles = not self.settings.get("workers")
        yield from self.stepper.load(target, is_updated=self._is_updating(leaves), settles=settles)

    def _set_params(self, params: Tree) -> Operation[None]:
        """Replace the service's parameters, keeping the optimizer's state."""
        yield from self._put_params(params, initial=False)

    def _patch(self, **settings: Any) -> Operation[Document]:
        """Change settings from the next step on, and return the session's description."""
        settings = for_service(settings, self.layout.shapes_by_name, self.settings.get("bounds"))
        if self.check_patch:
            self.check_patch(settings)
        info = self._note_settings((yield from self._aimed().call("PATCH", self._path, settings)))
        if self.on_patch:
            self.on_patch(settings, info)
        return info

    def _metric(
        self, value: SupportsFloat, name: str | None = None, report: int | None = None
    ) -> Operation[Document]:
        """Report a metric, and return `step` and `lr`. A `report` counts once for each `name`."""
        text = number("value", value)
        body: Document = {"value": float(text) if math.isfinite(float(text)) else text}
        if name is not None:
            body["name"] = name
        if report is not None:
            body["report"] = report
        reply: Document = yield from self._aimed().call("POST", f"{self._path}/metric", body)
        if self.on_metric:
            self.on_metric((float(text), name, report))
        return reply

    def _info(self) -> Operation[Document]:
        """The session's settings, layout, progress and workers, as the service now has them."""
        return self._note_settings((yield from self._link.call("GET", self._path)))

    def _history(
        self, first: int | None = None, last: int | None = None, points: int | None = None
    ) -> Operation[list[Document]]:
        """Loss, metrics, rate and norms by step, from `first` to `last` inclusive.

        It gives every step that is kept, or else about `points` for each series, the last of which
        is its latest value.
        """
        return history.read(self._link, f"{self._path}/history", first, last, points)

    def _checkpoint(self, *, history: bool = True) -> Operation[bytes]:
        """The session as a safetensors file. Without `history`, it has only an outline of that."""
        path = f"{self._path}/checkpoint"
        return checkpoint_files.download(self._link, path, self._to_save(), history)

    def _save(self, path: files.FilePath) -> Operation[None]:
        """Write a checkpoint to `path`, which keeps its old content unless all goes well."""
        return checkpoint_files.save(self._link, f"{self._path}/checkpoint", path, self._to_save())

    def _restore(self, checkpoint: files.Source) -> Operation[None]:
        """Put this session back to a checkpoint: a path, a file or bytes. Then call `load`."""
        path = f"{self._path}/checkpoint?replace=true"
        info, entries = yield from checkpoint_files.upload(self._aimed(), path, checkpoint)
        self.stepper.move(*_position_and_held(self._note_settings(info)))
        self._created_at = info["created_at"]
        self.resume_feedback(entries)

    def _fork(
        self, id: str | None = None, *, worker: str | int | None = None, **settings: Any
    ) -> Operation[Self]:
        """A copy of this session, with any settings changed."""
        settings = for_service(settings, self.layout.shapes_by_name, self.settings.get("bounds"))
        body = {"id": new_id() if id is None else id, **settings}
        info = yield from self._link.call("POST", f"{self._path}/fork", body)
        if worker is None and info.get("workers"):
            worker = self.worker
        copy = type(self)(self._link, info, worker, self._parts)
        copy._structure.skeleton = self._structure.skeleton
        copy._structure.untrained = dict(self._structure.untrained)
        if (copy.next_step, copy.worker) == (self.next_step, self.worker):
            copy.feedback = self.feedback
        return copy

    def _leave(self, worker: str | int | None = None) -> Operation[None]:
        """Stop the others waiting for this worker, or for the one named."""
        if (name := self.worker if worker is None else str(worker)) is None:
            raise Invalid("This caller is not a worker. Name the worker that is to leave.")
        request = Request("DELETE", worker_path(self.id, name), idempotent_headers())
        attempts = 0

        def attempt(request: Request, timeout_scale: float) -> Operation[Any]:
            nonlocal attempts
            attempts += 1
            return self._link.send(request, timeout_scale)

        try:
            yield from self._aimed().deliver(request, attempt)
        except NotFound:
            # After a resend, the first attempt may have worked before the session was deleted.
            if attempts == 1:
                raise

    def _delete(self) -> Operation[None]:
        """Delete the session and all that the service holds for it, unless it is gone already."""
        return deleting.delete(self._link, self._path, self._created_at, self.stamp)

    def _create_token(
        self, role: str, *, worker: str | int | None = None, ttl_seconds: float | None = None
    ) -> Operation[Document]:
        """Make a "worker" or "viewer" token for this session alone. The reply's `token` is it."""
        body = {"role": role, "worker": worker, "ttl_seconds": ttl_seconds}
        return self._aimed().call("POST", f"{self._path}/tokens", body)

    def _tokens(self) -> Operation[list[Document]]:
        """The session's tokens that still work, without their secrets."""
        return list((yield from self._link.call("GET", f"{self._path}/tokens"))["tokens"])

    def _revoke_token(self, id: str) -> Operation[None]:
        """End a token, given its `id` or the token itself."""
        path = f"{self._path}/tokens/{escape(id)}"
        yield from self._link.fetch(Request("DELETE", path, idempotent_headers()))

    def bind(self) -> None:
        """Stop checking the caller's arrays. An `Adapter` keeps them equal to the session's."""
        self._is_bound = True
        self.stepper.move(self.stepper.status.position)

    def as_worker(self, worker: str | int) -> Self:
        """For an `Adapter`: another worker's handle at this step, with no rounding error."""
        other = type(self)(self._link, self.settings, worker, self._parts)
        other.stepper.move(Position(self.next_step, self.stamp))
        return other

    def resume_feedback(self, entries: Mapping[str, Array]) -> None:
        """For an `Adapter`: take this caller's rounding error from a checkpoint's entries."""
        if feedback := Feedback.found_in(entries, self.layout, self.worker):
            self.feedback = feedback

    @property
    def settings_digest(self) -> str | None:
        """The digest of the settings, as of the latest step or description."""
        return self._sender.settings_digest

    @property
    def may_start_early(self) -> bool:
        """For an `Adapter`: whether `start_early` could pay, as things stand."""
        return self._sender.may_start_early

    @property
    def early_steps(self) -> int:
        """How many of this caller's steps were on their way before they were called."""
        return self._sender.early_steps

    def start_early(
        self, places: Sequence[int], **options: Unpack[StepOptions]
    ) -> EarlyStep | None:
        """For an `Adapter`: get ready to send the next gradient as its tensors are offered."""
        if not self.is_settled:
            return None
        return self._sender.start_early(self.stepper.status.position, places, to_query(options))

    def _advance(
        self, target: InPlace, gradient: Gathered, **options: Unpack[StepOptions]
    ) -> Operation[StepReply]:
        """For an `Adapter`: `update` without its checks.

        Until `report` is called, the same gradient is taken for a retry and is not applied again.
        """
        query, extras = to_query(options), to_extras(options)
        return self.stepper.advance(gradient, query, extras, target, reports=False)

    def _hand_in(self, gradient: Gathered, **options: Unpack[StepOptions]) -> Operation[SendReply]:
        """For an `Adapter`: `send`, for a gradient that is gathered already."""
        return self.stepper.send(gradient, to_query(options), to_extras(options))

    def _finish(self, target: InPlace) -> Operation[StepReply | None]:
        """For an `Adapter`: `settle`, except that the same gradient is still taken for a retry."""
        return self.stepper.settle(target)

    def _receive(self, target: InPlace) -> Operation[None]:
        """For an `Adapter`: `load` without its checks."""
        return self.stepper.load(target, is_updated=True, settles=not self.settings["workers"])

    def report(self) -> None:
        """For an `Adapter`: note that the user has the latest result, so the next step is new."""
        self.stepper.status = self.stepper.reported()

    def _start_from(self, params: Tree, has_params: bool) -> Operation[None]:
        """Give the service its first parameters or, if another caller was first, take theirs."""
        self.joined = has_params or not (yield from self._put_params(params, initial=True))
        if not self.joined:
            return
        leaves = self._structure.leaves(params, are_params=True)
        try:
            target = InPlace(self.layout, leaves, exact=False)
        except Invalid as error:
            theirs = NewArrays(self.layout, lambda arrays, _: arrays)
            yield from self.stepper.load(theirs, is_updated=True, settles=False)
            if not all(map(np.array_equal, theirs.tree, leaves)):
                raise Invalid(
                    f"The session {quoted(self.id)} exists with other values, which must replace "
                    f"yours. {error.detail} Or attach with session(id) and take its params()."
                ) from None
        else:
            yield from self.stepper.load(target, is_updated=False, settles=False)

    def _put_params(self, params: Tree, *, initial: bool) -> Operation[bool]:
        """Upload parameters. False if they are `initial` and the session already has some."""
        leaves = self._structure.leaves(params, are_params=True)
        gathered = self._gatherer.gather(leaves)
        if not gathered.selection.is_everything:
            whole = set(gathered.selection.tensors.tolist()) - gathered.selection.rows.keys()
            name = next(n for tensor, n in enumerate(self.layout.names) if tensor not in whole)
            raise Invalid(f"The parameters need every tensor whole, and {quoted(name)} is not.")
        kind, pieces = media.RAW, list(map(buffers.as_bytes, gathered.pieces))
        if not self._sender.ordered:
            kind, pieces = media.SAFETENSORS, named_body(gathered)
        held = TRUSTED if initial or self._is_updating(leaves) else handed_over(gathered.pieces)
        # If the upload fails, the caller's arrays may differ from the service's.
        if self._has_params:
            self.stepper.require_check()
        path = f"{self._path}/params" + "?initial=true" * initial
        reply = (yield from files.upload_pieces(self._aimed(), path, kind, pieces)).json()
        self._has_params = True
        if reply["applied"] or not initial:
            self.stepper.move(Position(reply["step"], reply["stamp"]), held)
        return bool(reply["applied"])

    def _aimed(self) -> Link:
        return self._link.aimed_at(self.settings["created_at"])

    def _to_save(self) -> checkpoint_files.EntriesFor | None:
        """What this caller adds to a checkpoint: its rounding error, if it has one."""
        caller = (self.stands_in_for and self.stands_in_for()) or self
        if (feedback := caller.feedback) is None:
            return None
        position, _, _, unanswered, _ = caller.stepper.status

        def entries_for(metadata: Mapping[str, str]) -> checkpoint_files.Entries:
            ledger = json.loads(metadata["ledger"])
            now = {**ledger, "step": ledger.get("step", 0), "stamp": ledger["stamps"][-1]}
            # An interrupted step that was applied has already delivered this error.
            is_spent = unanswered is not None and now["step"] > position.step
            if is_spent or were_replaced(position, now):
                return {}
            return feedback.entries(self.layout, self.worker)

        return entries_for

    def _is_updating(self, leaves: Sequence[Any]) -> bool:
        """Whether these are the arrays that the latest `update` changed."""
        return self._is_bound or (self._in_place is not None and self._in_place.holds(leaves))

    def _target(self, params: Tree) -> InPlace:
        leaves = self._structure.leaves(params, are_params=True)
        if self._in_place is None or not self._in_place.holds(leaves):
            self._in_place = InPlace(self.layout, leaves)
        return self._in_place

    def _note_settings(self, info: Document) -> Document:
        self.settings = info
        """The session's description, as of the last call that returned it."""
        self._has_params = info["has_params"]
        if self.stamp and info["stamp"] == self.stamp:
            self._created_at = info["created_at"]
        self._sender.configure(info)
        return info


def _position_and_held(info: Document) -> tuple[Position, HeldParams]:
    """The status of a caller that has only this description.

    If the session holds no parameters, there is nothing to check the caller's against.
    """
    return Position(info["step"], info["stamp"]), ATTACHED if info["has_params"] else TRUSTED


class Session(BaseSession):
    """A session whose calls block. Get one from `Client`."""

    step = blocking(BaseSession._step)
    update = blocking(BaseSession._update)
    send = blocking(BaseSession._send)
    close_round = blocking(BaseSession._close_round)
    settle = blocking(BaseSession._settle)
    params = blocking(BaseSession._params)
    load = blocking(BaseSession._load)
    set_params = blocking(BaseSession._set_params)
    patch = blocking(BaseSession._patch)
    metric = blocking(BaseSession._metric)
    info = blocking(BaseSession._info)
    history = blocking(BaseSession._history)
    checkpoint = blocking(BaseSession._checkpoint)
    save = blocking(BaseSession._save)
    restore = blocking(BaseSession._restore)
    fork = blocking(BaseSession._fork)
    leave = blocking(BaseSession._leave)
    delete = blocking(BaseSession._delete)
    create_token = blocking(BaseSession._create_token)
    tokens = blocking(BaseSession._tokens)
    revoke_token = blocking(BaseSession._revoke_token)
    advance = blocking(BaseSession._advance)
    hand_in = blocking(BaseSession._hand_in)
    finish = blocking(BaseSession._finish)
    receive = blocking(BaseSession._receive)


class AsyncSession(BaseSession):
    """A session whose calls are awaited. Get one from `AsyncClient`."""

    step = awaitable(BaseSession._step)
    update = awaitable(BaseSession._update)
    send = awaitable(BaseSession._send)
    close_round = awaitable(BaseSession._close_round)
    settle = awaitable(BaseSession._settle)
    params = awaitable(BaseSession._params)
    load = awaitable(BaseSession._load)
    set_params = awaitable(BaseSession._set_params)
    patch = awaitable(BaseSession._patch)
    metric = awaitable(BaseSession._metric)
    info = awaitable(BaseSession._info)
    history = awaitable(BaseSession._history)
    checkpoint = awaitable(BaseSession._checkpoint)
    save = awaitable(BaseSession._save)
    restore = awaitable(BaseSession._restore)
    fork = awaitable(BaseSession._fork)
    leave = awaitable(BaseSession._leave)
    delete = awaitable(BaseSession._delete)
    create_token = awaitable(BaseSession._create_token)
    tokens = awaitable(BaseSession._tokens)
    revoke_token = awaitable(BaseSession._revoke_token)
    advance = awaitable(BaseSession._advance)
    hand_in = awaitable(BaseSession._hand_in)
    finish = awaitable(BaseSession._finish)
    receive = awaitable(BaseSession._receive)
