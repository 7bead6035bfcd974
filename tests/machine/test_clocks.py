"""What silence changes, on a clock that the test sets: a real one would make these flaky."""

from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.machine.apply import apply
from gradwire_service.sessions.machine.workers.policy import Blocked
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.machine.workers.ssp import Clocks
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival
from gradwire_service.sessions.records.team import Member
from tests.machine.journal import created

WORKERS = {"mode": "sync", "count": 3, "quorum": 2, "grace_seconds": 5, "timeout_seconds": 60}


class Rounds:
    def __init__(self):
        self.state = created(workers=WORKERS)

    def due(self, **times):
        """When the next round closes if these workers come at these times. It then does."""
        state, step = self.state, self.state.ledger.step
        for worker, now in times.items():
            arrival = Arrival(worker, step, "", now)
            state = apply(state, events.Contributed(arrival, step=step, time=now)).state
        closes = state.setup.policy.round_closes_at(state.ledger, now)
        if not isinstance(closes, Blocked):
            self.state = apply(state, events.Closed(step=step + 1, time=closes)).state
        return closes


def test_a_dead_worker_costs_the_grace_only_until_the_timeout():
    rounds = Rounds()
    assert rounds.due(a=0, b=1, c=2) == 2
    assert rounds.due(a=10, b=12) == 17
    assert rounds.due(a=50, b=51) == 56
    assert rounds.due(a=70, b=71) == 71
    assert isinstance(rounds.due(a=80), Blocked)


def test_a_long_pause_of_everyone_makes_nobody_silent():
    rounds = Rounds()
    rounds.due(a=0, b=0, c=0)
    assert rounds.due(a=1000, b=1001) == 1006


def test_in_ssp_a_worker_returns_from_silence_level_with_the_slowest():
    members = {"a": Member(100, clock=9), "b": Member(100, clock=7), "away": Member(0, clock=1)}
    clocks = Clocks(Roster(Ledger(members=members), Workers(mode="ssp", count=3, max_lead=3), 110))
    assert clocks.slowest(besides="a") == clocks.slowest(besides="away") == (7, ["b"])
    assert (clocks.of("away", 7), clocks.of("b", 9)) == (7, 7)
