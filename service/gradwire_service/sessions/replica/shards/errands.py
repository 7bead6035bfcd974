"""What a request wants of one slice, and how the replica that has the slice carries that out."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, Union, cast

import msgspec
from msgspec import msgpack

from gradwire.protocol.errors import GradwireError, Unavailable
from gradwire.protocol.slices import Slice
from gradwire_service.optim import failure_in_plugin
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.fields import MOST_PARTS, RawFields
from gradwire_service.sessions.machine.commands import Commit
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.machine.shards.answering import Remeasure, gone
from gradwire_service.sessions.machine.shards.questions import Question
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import MOST_ATTEMPTS
from gradwire_service.sessions.replica.shards.slice_session import SliceSession
from gradwire_service.sessions.replica.threads import load_kernels, offload
from gradwire_service.sessions.replica.transaction import Transaction, current
from gradwire_service.store import SessionKey

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

T = TypeVar("T")
logger = logging.getLogger("gradwire")
_USUAL_TEAM = 8


class Received(msgspec.Struct, frozen=True):
    fingerprint: str
    norm: float
    culprit: str | None
    sparse: list[int]
    """The tensors of the whole layout that have rows."""


class Finish(Question[Received], frozen=True):
    """All the slice's parts of an upload have been sent."""

    fields: dict[str, Any]
    answer = Received


class Propose(Question[None], frozen=True):
    """Store this event with the slice's own arrays, so that the session can commit it."""

    header: bytes
    commit: str
    last: questions.OfUpdate | None


class Errand(msgspec.Struct, frozen=True):
    key: SessionKey
    commit: str
    """The session's, at which the question is to be answered."""
    question: Union[tuple(Question.__subclasses__())]  # type: ignore[valid-type]  # noqa: UP007
    upload: tuple[str | None, str] | None = None
    """The worker and the tag of the upload that has the request's gradient, if that is needed."""


class Answer(msgspec.Struct, frozen=True):
    value: msgspec.Raw = msgspec.Raw(msgpack.encode(None))
    problem: dict[str, Any] | None = None
    is_outdated: bool = False
    is_declined: bool = False
    """The replica cannot help, so the caller should do the errand itself."""


@dataclass
class Offer:
    """One slice of a gradient or of new parameters, and the chunks that it is staged in."""

    vector: Vector
    payload: Payload | None = None


_read_errand = msgpack.Decoder(Errand).decode


async def serve(replica: "Replica", request: bytes) -> bytes:
    """Another replica's errand."""
    try:
        errand = _read_errand(request)
    except msgspec.DecodeError:  # It is from another release.
        return msgpack.encode(Answer(is_declined=True))
    if errand.upload and not replica.uploads.has(errand.key, *errand.upload):
        return msgpack.encode(Answer(is_declined=True))
    try:
        answer = Answer(msgspec.Raw(msgpack.encode(await run(replica, errand))))
    except Outdated:
        answer = Answer(is_outdated=True)
    except GradwireError as error:
        answer = Answer(problem=error.to_problem())
    except (Exception, SystemExit) as error:
        logger.exception("A slice failed.", extra={"session": errand.key.id})
        failure = failure_in_plugin(error) or GradwireError(
            "The replica that has a slice of this session failed. Its log has the cause."
        )
        answer = Answer(problem=failure.to_problem())
    return msgpack.encode(answer)


async def run(replica: "Replica", errand: Errand, offer: Offer | None = None) -> Any:
    """At this replica. An `offer` takes the place of an upload."""
    session, question = cast(SliceSession, replica.session(errand.key)), errand.question
    if isinstance(question, Finish):
        assert errand.upload
        return await _finish(session, RawFields(**question.fields), errand.upload[1])
    if errand.upload:
        if not (upload := replica.uploads.finished(errand.key, *errand.upload)):
            raise gone()
        offer = Offer(upload.vector, upload.payload)
    vector = offer.vector if offer else None
    if not isinstance(question, Propose):
        return await visit(session, errand.commit, partial(_answer, session, question, vector))

    async def make(state: State) -> Event:
        event = formats.read(question.header, formats.EVENTS)
        event.commit = question.commit
        effort = state.effort(vector.nbytes if vector else 0) if question.last else 0
        is_new = not (question.last and session.respondent.has_answered(state, question.last))
        fill_in = session.respondent.fill_in
        await offload(effort * is_new, fill_in, state, event, question.last, vector)
        return event

    tensors = bool(question.last or (vector and vector.packed.selection.rows))
    return await propose(session, errand.commit, question.commit, make, tensors, offer)


async def visit(session: SliceSession, commit: str, look: Callable[[State], Awaitable[T]]) -> T:
    """Run `look` on the slice's state at a commit, with its tensors."""
    async with session:
        try:
            return await look(await session.at(commit, tensors=True))
        except Remeasure:
            raise Outdated from None


async def propose(
    session: SliceSession,
    follows: str,
    commit: str,
    make: Callable[[State], Awaitable[Event]],
    tensors: bool = False,
    offer: Offer | None = None,
    nbytes: int = 0,
) -> None:
    """Append the event that `make` gives. `nbytes` is the size of its arrays, besides the offer."""
    nbytes += offer.vector.nbytes if offer else 0
    async with session, session.payload() as spare:
        # After a proposal that lost a race, a snapshot may drop the chunks that it took.
        payload = offer.payload if offer and offer.payload and offer.payload.is_open else spare
        for attempt in range(MOST_ATTEMPTS):
            if attempt or not tensors:
                state = await session.at(follows, tensors=False, read=attempt > 0)
            if tensors or await session.needs_snapshot(nbytes):
                state = await session.at(follows, tensors=True)
            assert session.copy
            if session.copy.has_proposal(commit):
                return
            try:
                event = await make(state)
            except Remeasure:
                raise Outdated from None
            event.follows = follows
            try:
                await Transaction(session, payload).store(state, Commit(event))
            except Outdated:  # Another replica has proposed something too.
                continue
            return
    raise Unavailable("Other replicas kept changing this session. Send the request again.")


async def _answer(
    session: SliceSession, question: Question[Any], offered: Vector | None, state: State
) -> Any:
    if isinstance(question, questions.Latest):
        return session.respondent.answer(state, question, None)
    if isinstance(question, questions.KeepParams):
        if not session.kept_params.get(stamp := state.ledger.stamp):
            params = await offload(state.setup.layout.nbytes, state.tensors.copy_params)
            workers = state.setup.settings.workers
            session.kept_params.add(stamp, params, (workers.count or _USUAL_TEAM) if workers else 1)
        return None
    effort = max(state.effort(offered.nbytes if offered else 0), state.setup.layout.nbytes)
    await load_kernels(state.setup)
    return await offload(effort, session.respondent.answer, state, question, offered)


async def _finish(session: SliceSession, fields: RawFields, tag: str) -> Received:
    state = await current(session, allow_stale=True)
    form, uploads = state.setup.wiring.raw_form(fields.skip, fields.exact), session.replica.uploads
    if not fields.rows and form.selection.size > MOST_PARTS * (fields.part_size or 0):
        raise gone()  # No part of that size can have been taken.
    if fields.rows and not uploads.is_complete(session.key, fields.worker, tag):
        raise gone()  # The store has only its values.
    async with uploads.use(session, state, fields, form, tag) as upload:
        gradient = await upload.finish()
    culprit = gradient.vector.first_non_finite() if gradient.norm == float("inf") else None
    rows = cast(Slice, state.setup.layout).whole_rows(gradient.vector.packed.selection)
    return Received(gradient.fingerprint, gradient.norm, culprit, list(rows))
