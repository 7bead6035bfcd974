"""A gradient's way through a session: is it new, may it go in, what comes of it, and the answer."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.errors import (
    Overloaded,
    PartsMissing,
    StepConflict,
    TooLarge,
    Unavailable,
    WorkersMissing,
    quoted,
)
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import admission, arithmetic, calling, events, joining, outcomes
from gradwire_service.sessions.events import Arrival
from gradwire_service.sessions.ledger import Member, Receipt
from gradwire_service.sessions.outcomes import Verdict
from gradwire_service.sessions.requests import Answer, Received, Request, StepFields
from gradwire_service.sessions.roster import Roster
from gradwire_service.sessions.session import Session, require_birth
from gradwire_service.sessions.settings import Workers
from gradwire_service.sessions.state import State
from gradwire_service.sessions.tensors import SOLVED, Cargo
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.update import Update
from gradwire_service.sessions.uploads import basis_of
from gradwire_service.sessions.vectors import Vector

_REPLACED = "The parameters were replaced after this gradient's step."
_FIRST_STANDS = "This worker has already sent a gradient at this step or a later one."
_LEFT = "This worker left while its gradient waited."
_asked_in = attrgetter(*StepFields.model_fields)


class _Wait(NamedTuple):
    seconds: float
    needs_gradient: bool = False
    """In ssp, the gradient waits in memory. In sync, it is in the session's round already."""


class Step:
    """Each attempt starts from what the ledger says, so a resend and a retry are the same thing.

    `enter` and `answer` are apart so that the request's arrays are freed while a round is open.
    """

    def __init__(
        self,
        session: Session,
        birth: str,
        fields: StepFields,
        request: Request,
        gradient: Received | None,
        upload: str | None = None,
    ) -> None:
        """Without `gradient`, this can only repeat the step that committed `upload`."""
        self._session, self._birth, self._fields, self._request = session, birth, fields, request
        self._gradient, self._upload = gradient, upload
        self._fingerprint = gradient and gradient.fingerprint
        self._selection = gradient and gradient.vector.packed.selection
        self._wire = gradient.vector.coded.wire if gradient and gradient.vector.coded else None
        # A step in parts that is sent again has a new upload id, and its commit has no body.
        content = None if getattr(fields, "upload", None) else self._fingerprint
        self._key = request.request_key([content, *_asked_in(fields)])
        self._step = 0
        self._began = time.monotonic()
        self.can_be_resent = bool(fields.step is not None or fields.stamp or self._key)
        self.has_committed = False
        self.settings_digest = ""
        self.seconds = {"wait": 0.0, "commit": 0.0}

    async def enter(self) -> "Step":
        """Go on until the gradient is no longer needed."""
        result = await self._session.transact(self._attempt)
        if isinstance(result, _Wait) and result.needs_gradient:
            with self._waiting_place() as has_place:
                if has_place:
                    self._request.release()
                while isinstance(result, _Wait):
                    result = await self._attempt_after(result)
        self._result, self._gradient = result, None
        return self

    async def answer(self) -> Answer:
        """Wait for the round, if there is one."""
        result = self._result
        while isinstance(result, _Wait):
            # Or the workers that this one waits for could get 429.
            self._request.release()
            result = await self._attempt_after(result)
        return result

    @contextmanager
    def replying(self) -> Iterator[None]:
        """A 4xx says that nothing changed. So once something has, a lack of room is a 503."""
        try:
            yield
        except (Overloaded, TooLarge) as refusal:
            if not self.has_committed:
                raise
            detail = f"The step is stored, but its reply does not fit. {refusal.detail}"
            raise Unavailable(detail, **refusal.facts) from None

    def _waiting_place(self) -> AbstractContextManager[bool]:
        """A session's memory allows for `count` waiting gradients. Any more stay in flight."""
        session = self._session
        workers = session.copy and session.copy.state.setup.settings.workers
        return session.host.in_flight.waiting_place(session.key, (workers and workers.count) or 0)

    async def _attempt_after(self, wait: _Wait) -> Answer | _Wait:
        began = time.monotonic()
        await self._session.wait(wait.seconds)
        self.seconds["wait"] += time.monotonic() - began
        return await self._session.transact(self._attempt_again, trust=True)

    async def _attempt_again(self, state: State) -> Answer | _Wait:
        """A step that waits on an open connection shows a roll call that its worker is alive."""
        result = await self._attempt(state)
        if isinstance(result, _Wait) and self._fields.worker and self._request.is_connected:
            await calling.answer_for(self._session, state, self._fields.worker)
        return result

    async def _attempt(self, state: State) -> Answer | _Wait:
        ledger, workers, fields = state.ledger, state.setup.settings.workers, self._fields
        require_birth(state, self._birth)
        self.settings_digest = state.setup.settings_digest
        first = ledger.annex.repeats.first_reply(self._key)
        worker, step = admission.place_of(state, fields, first, self._session.host.limits)
        member, self._step = ledger.members.get(worker), step
        if member and member.latest and self._repeats(member.latest):
            self._step = member.latest.step
            return await self._answer(state, member)
        if self._fingerprint is None:
            raise PartsMissing("This upload is gone. Send the step again, with a new upload id.")
        if workers is None and ledger.replaced_since(step, fields.stamp):
            return await self._with_params(state, Receipt(step, bool(first), reason=_REPLACED))
        if workers is None and step < ledger.step:
            used = "was applied already" if first else "was used with other gradients"
            raise StepConflict(
                f"step {step} {used}, and the session is at step {ledger.step}. "
                "Load its params, and go on from there.",
                step=ledger.step,
            )
        if workers and member and member.latest and step <= member.latest.step:
            return await self._answer(state, member, superseded=True)
        if member and member.left and self.seconds["wait"]:  # Applying it would undo the leaving.
            return await self._with_params(state, Receipt(step, False, reason=_LEFT))
        if (gradient := self._gradient) is None:
            raise Unavailable("The round no longer holds this gradient. Send it again.")
        arrival = await admission.arrival_of(state, fields, gradient, worker, step, self._upload)
        if workers:
            return await self._from_worker(state, workers, arrival, gradient)
        return await self._fold(state, arrival, gradient)

    def _repeats(self, latest: Arrival) -> bool:
        if self._upload is not None and self._upload == latest.upload:
            return True
        return latest.step == self._step and latest.fingerprint == self._fingerprint

    async def _from_worker(
        self, state: State, workers: Workers, arrival: Arrival, gradient: Received
    ) -> Answer | _Wait:
        ledger, worker = state.ledger, arrival.worker
        reason = admission.too_late(state, workers, arrival, self._fields.stamp)
        if reason or not state.setup.gives_deltas:
            self._request.make_room(state.setup.layout.nbytes)  # Before anything has changed.
        await self._take_place(state, workers, arrival)
        if reason:
            event: events.Event = events.Declined(
                arrival, reason, step=ledger.step, time=arrival.time
            )
            await self._commit(event, Verdict(None), None)
        elif workers.mode == "sync":
            event = events.Contributed(arrival, step=ledger.step, time=arrival.time)
            await self._commit(event, Verdict(None), None if arrival.diverged else gradient)
        elif workers.max_lead is None:
            return await self._fold(state, arrival, gradient)
        else:
            roster = Roster(ledger, workers, state.now)
            slowest, names = roster.slowest(besides=worker)
            arrival.clock = roster.clock_of(worker, slowest)
            lead = 0 if slowest is None else arrival.clock - slowest
            if lead >= workers.max_lead:
                return self._wait(workers, lambda: names, roster.unseen)
            member = ledger.members.get(worker)
            was_slowest = slowest is None or (member.clock if member else 0) < slowest
            return await self._fold(state, arrival, gradient, wake=was_slowest)
        return await self._answer(state, ledger.members[worker])

    async def _take_place(self, state: State, workers: Workers, arrival: Arrival) -> None:
        """A step from a worker that is new, or that had left, is its joining too."""
        member, worker = state.ledger.members.get(arrival.worker), arrival.worker
        if member and not member.left:
            return
        if workers.count and Roster(state.ledger, workers, state.now).is_changed_by_joining(worker):
            await joining.enrol(self._session, state, worker)
        else:
            await joining.make_room(self._session, state, worker)
        arrival.time = time.time()

    async def _fold(
        self, state: State, arrival: Arrival, gradient: Received, wake: bool = False
    ) -> Answer | _Wait:
        ledger, head, vector = state.ledger, self._session.head, gradient.vector
        if state.probing:  # The reply may have to hold the parameters.
            self._request.make_room(state.setup.layout.nbytes)
        begun = state.previews.pop(gradient.payload, None)
        effort = state.effort(0 if begun and begun.is_finished else vector.packed.values.nbytes)
        norm = gradient.norm if gradient.setup is state.setup else None
        verdict = await offload(effort, outcomes.decide, state, [arrival], [vector], norm, begun)
        event = events.Stepped(arrival, verdict.outcome, step=ledger.step + 1, time=arrival.time)
        await self._commit(event, verdict, None if arrival.diverged else gradient, wake)
        member, update = ledger.members[arrival.worker], verdict.worked_out
        if not (isinstance(update, Update) and member.receipt and state.setup.gives_deltas):
            return await self._answer(state, member)
        is_as_previewed = self._upload and update.gradient is vector
        basis = basis_of(head, update.terms) if is_as_previewed else None
        return Answer(member.receipt, ledger.step, ledger.stamp, "deltas", update.deltas, basis)

    async def _close_round(self, state: State, workers: Workers) -> _Wait | None:
        ledger, now = state.ledger, state.now
        roster = Roster(ledger, workers, now)
        if (due := roster.round_closes_at()) is None:
            return self._wait(workers, roster.missing, roster.unseen)
        if now < due:
            return _Wait(due - now)
        await self._session.settled()
        arrivals, gradients = ledger.round_in_order(), state.tensors.round
        vectors = [gradients[arrival.worker] for arrival in arrivals if not arrival.diverged]
        verdict = await offload(state.effort(0), outcomes.decide, state, arrivals, vectors)
        event = events.Closed(verdict.outcome, step=ledger.step + 1, time=time.time())
        await self._commit(event, verdict, None, wake=True)
        return None

    async def _commit(
        self, event: events.Event, verdict: Verdict, gradient: Received | None, wake: bool = False
    ) -> None:
        session, update = self._session, verdict.worked_out
        solved = update.recorded.get(SOLVED) if isinstance(update, Update) else None
        cargo = Cargo(gradient and gradient.vector, solved, update)
        payloads = [gradient.payload] if gradient else []
        if self._key and not isinstance(event, events.Closed):
            event.key = self._key.text
        if solved is None:
            await session.commit(event, payloads, cargo, wake=wake)
        else:
            async with session.payload() as solution:
                await solution.add({SOLVED: as_bytes(solved)})
                await session.commit(event, [*payloads, solution], cargo, wake=wake)
        self.has_committed = True
        self.seconds["commit"] += session.committing_seconds

    def _wait(self, workers: Workers, who: Callable[[], list[str]], unseen: int) -> _Wait:
        if (left := self._began + workers.timeout_seconds - time.monotonic()) > 0:
            return _Wait(left, needs_gradient=workers.mode == "ssp")
        missing = who()
        names = [quoted(name) for name in missing[:20]] + ["others"] * (len(missing) > 20)
        names += [f"{unseen} that never called or came back"] if unseen else []
        raise WorkersMissing(
            f"After {workers.timeout_seconds:g} s, this step still waits for "
            f"{', '.join(names) or 'more workers'}. Send it again to wait on, "
            "or DELETE the workers that are gone.",
            missing=missing,
        )

    async def _answer(
        self, state: State, member: Member, superseded: bool = False
    ) -> Answer | _Wait:
        """What came of the member's latest gradient, in a form that brings it up to date."""
        ledger, workers = state.ledger, state.setup.settings.workers
        is_current = member.latest is not None and self._step == member.latest.step
        waits = is_current and member.in_round
        if waits and workers and (wait := await self._close_round(state, workers)):
            return wait
        receipt = member.receipt if is_current and member.receipt else Receipt(ledger.step, False)
        if superseded:
            receipt = replace(receipt, applied=False, reason=_FIRST_STANDS)
        await self._session.settled()
        if receipt.step == ledger.step and state.setup.gives_deltas:
            if receipt.gives == "zeros":
                return Answer(receipt, ledger.step, ledger.stamp, "deltas", self._zeros(state))
            if receipt.gives == "deltas" and (deltas := state.tensors.deltas):
                return Answer(receipt, ledger.step, ledger.stamp, "deltas", deltas)
        return await self._with_params(state, receipt)

    def _zeros(self, state: State) -> Vector:
        return arithmetic.lazy_zeros(self._selection or state.setup.layout.everything, self._wire)

    async def _with_params(self, state: State, receipt: Receipt) -> Answer:
        ledger, layout = state.ledger, state.setup.layout
        if not ledger.has_params:
            raise StepConflict(
                f"The session has moved on to step {ledger.step}, and holds no params to bring "
                "this caller up to date. Go on from the parameters of that step.",
                step=ledger.step,
            )
        with self.replying():
            self._request.make_room(layout.nbytes)
        values = await offload(layout.nbytes, arithmetic.copy, state.tensors.optimizer.params)
        params = Vector(Packed(layout.everything, values))
        return Answer(receipt, ledger.step, ledger.stamp, "params", params)
