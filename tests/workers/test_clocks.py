"""What silence changes, on a clock that the test sets: a real one would make these flaky."""

from gradwire_service.sessions import events
from gradwire_service.sessions.events import Arrival
from gradwire_service.sessions.ledger import Ledger, Member
from gradwire_service.sessions.roster import Roster
from gradwire_service.sessions.settings import Workers

WORKERS = Workers(mode="sync", count=3, quorum=2, grace_seconds=5, timeout_seconds=60)


def due(ledger, **times):
    """When the next round closes if these workers come at these times. It then does."""
    for worker, now in times.items():
        arrival = Arrival(worker, ledger.step, "", now)
        ledger.apply(events.Contributed(arrival, step=ledger.step, time=now), "", False)
    closes = Roster(ledger, WORKERS, now).round_closes_at()
    if closes is not None:
        ledger.apply(events.Closed(step=ledger.step + 1, time=closes), "", False)
    return closes


def test_a_dead_worker_costs_the_grace_only_until_the_timeout():
    ledger = Ledger()
    assert due(ledger, a=0, b=1, c=2) == 2
    assert due(ledger, a=10, b=12) == 17
    assert due(ledger, a=50, b=51) == 56
    assert due(ledger, a=70, b=71) == 71
    assert due(ledger, a=80) is None


def test_a_long_pause_of_everyone_makes_nobody_silent():
    ledger = Ledger()
    due(ledger, a=0, b=0, c=0)
    assert due(ledger, a=1000, b=1001) == 1006


def test_in_ssp_a_worker_returns_from_silence_level_with_the_slowest():
    members = {"a": Member(100, clock=9), "b": Member(100, clock=7), "away": Member(0, clock=1)}
    roster = Roster(Ledger(members=members), Workers(mode="ssp", count=3, max_lead=3), 110)
    assert roster.slowest(besides="a") == roster.slowest(besides="away") == (7, ["b"])
    assert (roster.clock_of("away", 7), roster.clock_of("b", 9)) == (7, 7)
