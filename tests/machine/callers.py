"""The callers of a random walk: their steps and resends, checked against the model.

Who is waited for depends on much that the model does not follow. So it is told when a round closes
or a worker is forgotten, and checks that against the bounds that the settings promise.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from msgspec.structs import replace

from gradwire.protocol.coding import Coding
from gradwire.protocol.errors import Invalid, TooLarge, WorkersMissing
from gradwire.protocol.layout import Rows
from gradwire_service.sessions import (
    RawFields,
    StepFields,
    Vector,
    vector_of,
)
from gradwire_service.sessions.arrays.arithmetic import scatter, zeros
from gradwire_service.sessions.machine import commands, forecast
from gradwire_service.sessions.machine.commands import Wait
from gradwire_service.sessions.machine.forecast import Forecast, Share
from gradwire_service.sessions.records import events
from tests.machine.choices import TIMEOUT
from tests.machine.journal import LIMITS
from tests.machine.model import PLACES, SHAPES, SIZE, Gradient

APPLIED = ("gathered", "updated", "moved", "ended")
# As a share of the largest value.
LARGEST_ERRORS = {"bfloat16": 1 / 250, "int8": 1 / 250, "int4": 1 / 13, "top_k": 1, "low_rank": 3}


@dataclass
class Caller:
    """A program that keeps its own parameters, as the protocol says."""

    params: np.ndarray
    step: int
    stamp: str
    last: commands.Step | None = None
    gradient: Gradient | None = None
    """That of `last`, until the model has taken it."""
    expects: str | None = None
    deltas: bytes = b""
    waits_since: float | None = None
    share: Share | None = None
    """Keeps its forecast in the session, as an upload does."""
    forecast: Forecast | None = None
    previewed: bytes = b""


class Callers:
    """The half of `Walk` that sends gradients."""

    @property
    def mode(self):
        return self.workers and self.workers["mode"]

    def name(self):
        if not self.workers:
            return None
        if self.mode == "population":
            return self.pick("abcdefghij")
        if self.is_calm or self.random.random() < 0.9:
            return self.pick("abc"[: self.workers.get("count", 3)])
        return self.pick("defg")

    def caller(self, name):
        if name not in self.callers:
            state = self.journal.live
            params = state.tensors.optimizer.params.copy()
            self.callers[name] = Caller(params, state.ledger.step, state.ledger.stamp)
        return self.callers[name]

    @property
    def takes_bad_gradients(self):
        return self.model.is_searching or self.model.can_back_off

    def step(self, name=None):
        caller = self.caller(name := name or self.name())
        if caller.waits_since is None:
            is_bad = self.takes_bad_gradients and self.random.random() < 0.05
            caller.last, caller.gradient = self.new_step(name, caller, is_bad)
            caller.expects = None
            if not is_bad and self.random.random() < 0.6:
                self.preview(name, caller)
                self.meddle()
        self.send(name, caller)

    def preview(self, name, caller):
        """Work out the update ahead of the commit, as the parts of a step do."""
        state, now, vector = self.journal.live, self.journal.steady, caller.last.gradient.vector
        norm = state.setup.norm(vector.packed, state.setup.clip_value).finish()
        given = caller.last.fields.model_dump() | {"clip_norm": norm, "duplex": "params"}
        fields, caller.share, caller.forecast = RawFields(**given), None, None
        if not state.setup.duplex or not (share := forecast.share_of(state, vector, fields, "tag")):
            return
        caller.share = share
        if state.setup.duplex != "round":
            caller.forecast = forecast.of_one(state, share, fields, now)
        elif state.setup.policy.is_whole_round(state.ledger, {name, *self.model.round}, now):
            caller.forecast = forecast.of_round(state, {name: share})
        size = len(vector.packed.values)
        if caller.forecast and (deltas := caller.forecast.work_out(0, size)):
            caller.previewed = deltas.packed.values.tobytes()
            if state.setup.duplex == "params":
                caller.previewed = caller.forecast.params_after(state, 0, size).tobytes()

    def resend(self):
        caller = self.caller(name := self.name())
        if caller.last and caller.waits_since is None:
            result = self.journal.run(caller.last)
            assert not self.journal.events
            if result.kind == "params":
                assert self.flat(result).tobytes() == self.live_params().tobytes()
            else:
                assert (result.step, self.flat(result).tobytes()) == (caller.step, caller.deltas)
            self.seen[f"resend gave {result.kind}"] += 1
        elif caller.last:
            caller.waits_since = self.journal.wall
            self.send(name, caller)

    def send_another(self):
        """A second gradient at one step is never used."""
        caller = self.caller(name := self.name())
        if caller.last and caller.waits_since is None and name in self.latest:
            fields = caller.last.fields.model_copy(
                update={"step": self.latest[name], "stamp": None}
            )
            if fields.step >= self.journal.live.ledger.lost_at and name not in self.model.round:
                result = self.journal.run(replace(caller.last, fields=fields, fingerprint="other"))
                assert not (result.receipt.applied or self.journal.events)

    def spoil(self):
        caller = self.caller(name := self.name())
        is_new = caller.step > self.latest.get(name, -1) and caller.step >= self.model.replaced_at
        if is_new and caller.stamp not in self.replaced and not self.takes_bad_gradients:
            with pytest.raises(Invalid, match="NaN"):
                self.journal.run(self.new_step(name, caller, is_bad=True)[0])
            assert not self.journal.events

    def new_step(self, name, caller, is_bad):
        setup, model = self.journal.live.setup, self.model
        values, covers = self.normal(SIZE).astype(self.dtype), np.ones(SIZE, bool)
        named = {t: values[place].reshape(SHAPES[t]) for t, place in PLACES.items()}
        if is_bad:
            values[9] = np.nan
        if skipped := self.pick([None, None, None, "table", "buffer"]):
            del named[skipped]
            covers[PLACES[skipped]] = False
        has_rows = "table" in named and not model.needs_whole_tensors and self.random.random() < 0.3
        if has_rows:
            rows = np.array(sorted(self.random.sample(range(4), 2)))
            named["table"] = Rows(rows, named["table"][rows])
            covers[:8] = np.isin(np.arange(4), rows).repeat(2)
        hessian = None
        if model.needs_hessian:
            hessian = (root := self.normal((SIZE, SIZE))) @ root.T / SIZE + np.eye(SIZE)
        vector = vector_of(setup.layout, named, {} if hessian is None else {"hessian": hessian})
        if (
            setup.wiring.up
            and not (has_rows or vector.extras or is_bad)
            and self.random.random() < 0.7
        ):
            values, selection = vector.packed.values, vector.packed.selection
            is_marked = self.random.random() < 0.3
            exact = np.array([self.random.random() < 0.5 for _ in setup.layout.names])
            coding = Coding(setup.wiring.up, selection, exact if is_marked else None)
            vector = Vector.blank(selection, coding)
            scratch = {"new_error": np.empty_like(values), "rounded": np.empty_like(values)}
            coding.encode_with_feedback(values, vector.coded.data, error=None, **scratch)
            vector.decode(0, len(values))
        weight, loss = self.pick([1, 1, 1, 0.5, 3, 0]), self.random.uniform(1, 5)
        is_lbfgs = model.settings["optimizer"]["name"] == "lbfgs"
        lr = (
            None
            if is_lbfgs or (is_bad and model.can_back_off)
            else self.pick([None, None, None, 0.004])
        )
        fields = StepFields(
            worker=name, step=caller.step, stamp=caller.stamp, weight=weight, loss=loss, lr=lr
        )
        fingerprint, (packed, _, coded) = f"{self.random.getrandbits(64):x}", vector
        gradient = commands.Gradient(vector, fingerprint, setup.norm(packed).finish(), setup)
        values = scatter(packed, zeros(setup.layout.everything)).values.astype(float)
        own = lr and (lr, model.settings["groups"])
        return (
            commands.Step(
                fields, gradient, fingerprint, setup.wiring.maker_of_zeros(vector), limits=LIMITS
            ),
            Gradient(
                values, covers, has_rows, hessian, weight, loss, own, bool(coded), worker=name
            ),
        )

    def send(self, name, caller):
        """Send the caller's last step, or let it look again if it waits."""
        journal, command = self.journal, caller.last
        if caller.waits_since is not None:
            waited = max(0, journal.wall - caller.waits_since)
            command = replace(command, waited=waited, is_connected=True)
        try:
            result = journal.run(command)
        except WorkersMissing:
            assert command.waited >= TIMEOUT
            result, caller.waits_since = Wait(0), journal.wall  # It sends the step again.
        except (Invalid, TooLarge) as refusal:
            assert self.mode == "ssp"
            # A gradient that waits in memory may not fit new settings, and a name may be one more.
            assert caller.waits_since is not None or len(self.members()) == LIMITS.max_workers, (
                refusal
            )
            self.follow_roster()
            del self.callers[name]
            return
        if caller.gradient:
            self.follow_overdue_round()
            self.place(name, caller, result)
        self.follow_roster()
        self.follow_round(is_waiting=isinstance(result, Wait))
        if isinstance(result, Wait):
            self.seen["wait"] += 1
            caller.waits_since = journal.wall if caller.waits_since is None else caller.waits_since
        else:
            self.receive(caller, result)

    def place(self, name, caller, result):
        """The model's side of a gradient that it has not taken yet."""
        model, workers, gradient = self.model, self.workers or {}, caller.gradient
        mode, staleness = workers.get("mode"), model.staleness(caller.step)
        is_late = caller.step < model.replaced_at or caller.stamp in self.replaced
        is_late |= mode in ("sync", "population") and caller.step < model.step
        is_late |= staleness > workers.get("max_staleness", staleness)
        if mode == "ssp" and not is_late:
            slowest = min(self.sent[other] for other in "abc")
            if isinstance(result, Wait):
                assert not self.is_calm or self.sent[name] - slowest >= workers["max_lead"]
                return
            assert not self.is_calm or self.sent[name] - slowest < workers["max_lead"]
        caller.gradient = None
        if caller.step <= self.latest.get(name, -1) or self.left_while_waiting(name, result):
            caller.expects, caller.last = "unused", None
            return
        if is_late and mode == "population":
            assert not self.journal.events
            caller.last = None  # It left no trace to resend against.
        elif name:
            self.latest[name] = caller.step
        if is_late:
            caller.expects = "declined"
        elif mode in ("sync", "population"):
            model.round[name] = gradient
        else:
            self.sent[name] += 1
            gradient.scale = 1 / (1 + staleness) if "staleness_scaling" in workers else 1
            gradient.lr = gradient.lr and (gradient.lr[0], model.settings["groups"])
            caller.expects = model.take([gradient], self.rounded)
        self.seen[caller.expects or "held"] += 1

    def left_while_waiting(self, name, result):
        has_left = not isinstance(result, Wait) and "left while" in (result.receipt.reason or "")
        assert not has_left or self.members()[name].left
        return has_left

    def follow_round(self, is_waiting):
        model, workers = self.model, self.workers
        if any(isinstance(event, events.Closed) for event in self.journal.events):
            assert not self.is_calm or len(model.round) >= workers.get("quorum", workers["count"])
            self.take_round()
        elif is_waiting and self.mode in ("sync", "population"):
            ledger = self.journal.live.ledger
            assert len(model.round) < workers["count"] or ledger.team.regrouping_since is not None
            if self.is_calm and len(model.round) >= workers.get("quorum", workers["count"]):
                assert self.journal.steady < ledger.round[-1].time + workers["grace_seconds"]

    def follow_overdue_round(self):
        """A population's round that was due closes before a request does anything else."""
        first = next(iter(self.journal.events), None)
        if self.mode == "population" and isinstance(first, events.Closed):
            self.follow_round(is_waiting=False)
            del self.journal.events[0]
            self.seen["overdue"] += 1

    def take_round(self):
        model = self.model
        round, model.round = dict(sorted(model.round.items())), {}
        outcome = model.take(list(round.values()), self.rounded)
        self.settle(round, outcome)
        self.seen[outcome] += 1

    def follow_roster(self):
        model, is_population = self.model, self.mode == "population"
        for event in self.journal.events:
            if isinstance(event, events.Left) and event.forget:
                assert event.worker not in model.round
                step = self.latest.pop(event.worker, None)
                if step is not None and not is_population:
                    model.replaced_at = max(model.replaced_at, min(step + 1, event.step))
                if (caller := self.callers.pop(event.worker, None)) and caller.last:
                    self.forgotten.append(caller.last)
                self.seen["forgotten"] += 1
        assert not is_population or len(self.members()) <= 2 * self.workers["count"]

    def settle(self, names, outcome):
        for name in names:
            if name in self.callers:
                self.callers[name].expects = outcome

    def receive(self, caller, result):
        receipt, values = result.receipt, self.flat(result)
        assert receipt.applied == (caller.expects in APPLIED), caller.expects
        assert result.notes.get("done", False) == self.model.is_done
        assert bool(receipt.restarted) == (caller.expects == "restarted")
        assert result.step == self.model.step
        if caller.forecast:
            is_final = result.basis == caller.forecast.basis
            assert not is_final or result.vector.packed.values.tobytes() == caller.previewed
            self.seen[f"{self.journal.live.setup.policy.duplex} previews held: {is_final}"] += 1
        caller.params = values if result.kind == "params" else caller.params + values
        assert caller.params.tobytes() == self.live_params().tobytes()
        caller.step, caller.stamp, caller.deltas = result.step, result.stamp, values.tobytes()
        caller.waits_since = None
        if not self.workers and caller.expects == "declined":
            caller.last = None  # It left no trace to resend against.

    def rounded(self, exact):
        """The deltas that were sent must be the exact ones, to within the codec's step."""
        deltas = self.journal.live.tensors.deltas
        assert deltas.coded
        sent = scatter(deltas.packed, zeros(self.journal.live.setup.layout.everything)).values
        step = LARGEST_ERRORS[deltas.coded.coding.codec.name]
        assert np.abs(sent - exact).max() <= step * np.linalg.norm(exact, np.inf) + self.tolerance
        for name, is_exact in (
            zip(PLACES, deltas.exact, strict=True) if deltas.exact is not None else ()
        ):
            assert not is_exact or np.abs(sent - exact)[PLACES[name]].max() <= self.tolerance
        return sent

    def flat(self, result):
        return scatter(
            result.vector.packed, zeros(self.journal.live.setup.layout.everything)
        ).values

    def live_params(self):
        return self.journal.live.tensors.optimizer.params + 0  # A delta of 0 turns -0.0 into 0.0.

    def members(self):
        return self.journal.live.ledger.members
