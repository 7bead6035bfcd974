"""The clients of a random walk that send and go away, and the rounds that nobody waits in."""

import pytest
from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.commands import Wait
from gradwire_service.sessions.records import events
from tests.machine.callers import APPLIED, Callers
from tests.machine.choices import TIMEOUT
from tests.machine.journal import LIMITS


class Visitors(Callers):
    def visit(self):
        """A client takes the present parameters, and sends a gradient at them."""
        if (name := self.name()) in self.callers and self.callers[name].waits_since is None:
            del self.callers[name]
        self.pick([self.step, self.send_and_go])(name)

    def send_and_go(self, name=None):
        caller = self.caller(name := name or self.name())
        if caller.waits_since is not None:
            return
        caller.last, caller.gradient = self.new_step(name, caller, is_bad=False)
        caller.expects = caller.forecast = None
        command = replace(caller.last, fields=caller.last.fields.model_copy(update={"wait": False}))
        if self.mode not in ("population", "async"):
            del self.callers[name]
            with pytest.raises(Invalid, match="without waiting"):
                self.journal.run(command)
            return
        result = self.journal.run(command)
        self.follow_overdue_round()
        self.place(name, caller, Wait(0))
        self.follow_roster()
        self.follow_round(is_waiting=name in self.model.round)
        assert (result.step, result.receipt is None) == (self.model.step, name in self.model.round)
        if result.receipt:
            assert result.receipt.applied == (caller.expects in APPLIED)
            del self.callers[name]
        else:  # It may come back for the result.
            caller.waits_since = self.journal.wall
        self.seen[f"went away from {self.mode}"] += 1

    def resend_forgotten(self):
        if self.forgotten:
            try:
                result = self.journal.run(self.pick(self.forgotten))
            except Invalid:  # Its rows or Hessian may not fit the rule of today.
                assert not self.journal.events
                return
            assert not result.receipt.applied
            self.follow_overdue_round()
            assert not self.journal.events

    def look(self):
        """As before any read."""
        workers, arrivals = self.workers, self.journal.live.ledger.round
        is_due = len(arrivals) >= (quorum := workers.get("quorum", workers["count"])) and (
            self.journal.steady >= arrivals[quorum - 1].time + workers["grace_seconds"]
            or self.journal.steady >= arrivals[0].time + TIMEOUT
        )
        self.journal.run(commands.CloseRound(None, limits=LIMITS))
        assert bool(self.journal.events) == is_due
        self.follow_overdue_round()

    def close_round(self):
        step = max(0, self.model.step - self.pick([0, 0, 1]))
        must_close = step == self.model.step and bool(self.model.round)
        reply = self.journal.run(commands.CloseRound(step, limits=LIMITS))
        assert [type(event) for event in self.journal.events] == [events.Closed] * must_close
        if must_close:
            self.take_round()
            self.seen["closed on request"] += 1
        assert reply == {"step": self.model.step}
