"""A gradient's way through a session: is it new, may it go in, what comes of it, and the answer."""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.errors import PartsMissing, StepConflict, WorkersMissing, quoted
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import admission, arithmetic, events, outcomes
from gradwire_service.sessions.events import Arrival
from gradwire_service.sessions.ledger import Member, Receipt
from gradwire_service.sessions.outcomes import Verdict
from gradwire_service.sessions.requests import Answer, Received, StepFields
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


class _Wait(NamedTuple):
    until: float


class Step:
    """Each attempt starts from what the ledger says, so a resend and a retry are the same thing."""

    def __init__(
        self,
        session: Session,
        birth: str,
        fields: StepFields,
        gradient: Received | None,
        upload: str | None = None,
    ) -> None:
        """Without `gradient`, this can only repeat the step that committed `upload`."""
        self._session, self._birth, self._fields = session, birth, fields
        self._gradient, self._upload = gradient, upload
        self._began = time.time()
        self._seconds = {"wait": 0.0, "commit": 0.0}

    async def run(self) -> Answer:
        result = await self._session.transact(self._attempt)
        while isinstance(result, _Wait):
            if self._gradient:  # Or the waiting could keep out the workers that they wait for.
                self._gradient.release()
            began = time.time()
            await self._session.wait(result.until - began)
            self._seconds["wait"] += time.time() - began
            result = await self._session.transact(self._attempt, trust=True)
        return Answer(*result[:-1], self._seconds)

    async def _attempt(self, state: State) -> Answer | _Wait:
        ledger, workers, fields = state.ledger, state.setup.settings.workers, self._fields
        require_birth(state, self._birth)
        worker, step = admission.place_of(state, fields, self._session.host.limits)
        member = ledger.members.get(worker)
        if member and member.latest and self._repeats(member.latest, step):
            return await self._answer(state, member)
        if (gradient := self._gradient) is None:
            raise PartsMissing("This upload is gone. Send the step again, with a new upload id.")
        if workers is None and ledger.replaced_since(step, fields.stamp):
            return await self._with_params(state, Receipt(step, False, reason=_REPLACED))
        if workers is None and step < ledger.step:
            raise StepConflict(
                f"step {step} was used with other gradients, and the session is at step "
                f"{ledger.step}. Load its params, and go on from there.",
                step=ledger.step,
            )
        if workers and member and member.latest and step <= member.latest.step:
            return await self._answer(state, member, superseded=True)
        arrival = await admission.arrival_of(state, fields, gradient, worker, step, self._upload)
        if workers:
            return await self._from_worker(state, workers, arrival, gradient)
        return await self._fold(state, arrival, gradient)

    def _repeats(self, latest: Arrival, step: int) -> bool:
        if self._upload is not None and self._upload == latest.upload:
            return True
        gradient = self._gradient
        return latest.step == step and bool(gradient and gradient.fingerprint == latest.fingerprint)

    async def _from_worker(
        self, state: State, workers: Workers, arrival: Arrival, gradient: Received
    ) -> Answer | _Wait:
        ledger, now = state.ledger, arrival.time
        if arrival.worker not in ledger.members:
            await self._make_room(state, workers, now)
        if reason := admission.too_late(state, workers, arrival):
            await self._session.commit(events.Declined(arrival, reason, step=ledger.step, time=now))
        elif workers.mode == "sync":
            event = events.Contributed(arrival, step=ledger.step, time=now)
            await self._commit(event, Verdict(None), None if arrival.diverged else gradient)
        elif workers.max_lead is None:
            return await self._fold(state, arrival, gradient)
        else:
            roster = Roster(ledger, workers, now)
            slowest, names = roster.slowest(besides=arrival.worker)
            arrival.clock = roster.clock_of(arrival.worker, slowest)
            lead = 0 if slowest is None else arrival.clock - slowest
            if lead >= workers.max_lead:
                return self._wait(workers, lambda: names, roster.unseen)
            member = ledger.members.get(arrival.worker)
            was_slowest = slowest is None or (member.clock if member else 0) < slowest
            return await self._fold(state, arrival, gradient, wake=was_slowest)
        return await self._answer(state, ledger.members[arrival.worker])

    async def _make_room(self, state: State, workers: Workers, now: float) -> None:
        ledger, limits = state.ledger, self._session.host.limits
        if len(ledger.members) >= limits.max_workers and (
            gone := Roster(ledger, workers, now).longest_gone()
        ):
            await self._session.commit(events.Left(gone, True, step=ledger.step, time=now))
            await self._session.settled()
        limits.check("max_workers", len(ledger.members) + 1, "The number of workers")

    async def _fold(
        self, state: State, arrival: Arrival, gradient: Received, wake: bool = False
    ) -> Answer | _Wait:
        ledger, head, vector = state.ledger, self._session.head, gradient.vector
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
        ledger, now = state.ledger, time.time()
        roster = Roster(ledger, workers, now)
        if (due := roster.round_closes_at()) is None:
            return self._wait(workers, roster.missing, roster.unseen)
        if now < due:
            return _Wait(due)
        await self._session.settled()
        arrivals, gradients = ledger.round_in_order(), state.tensors.round
        vectors = [gradients[arrival.worker] for arrival in arrivals if not arrival.diverged]
        verdict = await offload(state.effort(0), outcomes.decide, state, arrivals, vectors)
        event = events.Closed(verdict.outcome, step=ledger.step + 1, time=now)
        await self._commit(event, verdict, None, wake=True)
        return None

    async def _commit(
        self, event: events.Event, verdict: Verdict, gradient: Received | None, wake: bool = False
    ) -> None:
        session, update = self._session, verdict.worked_out
        solved = update.solved if isinstance(update, Update) else None
        cargo = Cargo(gradient and gradient.vector, solved, update)
        payloads = [gradient.payload] if gradient else []
        if solved is None:
            await session.commit(event, payloads, cargo, wake=wake)
        else:
            async with session.payload() as solution:
                await solution.add({SOLVED: as_bytes(solved)})
                await session.commit(event, [*payloads, solution], cargo, wake=wake)
        self._seconds["commit"] += session.committing_seconds

    def _wait(self, workers: Workers, who: Callable[[], list[str]], unseen: int) -> _Wait:
        if time.time() < (deadline := self._began + workers.timeout_seconds):
            return _Wait(deadline)
        missing = who()
        names = [quoted(name) for name in missing[:20]] + ["others"] * (len(missing) > 20)
        names += [f"{unseen} that never called"] if unseen else []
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
        is_current = member.latest is not None and self._fields.step in (None, member.latest.step)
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
        sent = self._gradient and self._gradient.vector
        selection = sent.packed.selection if sent else state.setup.layout.everything
        return arithmetic.lazy_zeros(selection, sent.coded.wire if sent and sent.coded else None)

    async def _with_params(self, state: State, receipt: Receipt) -> Answer:
        ledger, layout = state.ledger, state.setup.layout
        if not ledger.has_params:
            raise StepConflict(
                f"The session has moved on to step {ledger.step}, and holds no params to bring "
                "this caller up to date. Go on from the parameters of that step.",
                step=ledger.step,
            )
        values = await offload(layout.nbytes, arithmetic.copy, state.tensors.optimizer.params)
        params = Vector(Packed(layout.everything, values))
        return Answer(receipt, ledger.step, ledger.stamp, "params", params)
