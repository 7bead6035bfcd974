"""A stamp of any age is never vouched for wrongly, whatever the store loses and whoever writes."""

import random

import msgspec
import pytest

from gradwire_service.sessions import events, lineage
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.names import Writer, unique_name


@pytest.mark.parametrize("writers_kept", [1024, 4])
@pytest.mark.parametrize("seed", range(5))
def test_stamps_against_the_whole_history(monkeypatch, seed, writers_kept):
    monkeypatch.setattr(lineage, "_WRITERS_KEPT", writers_kept)
    rng, birth = random.Random(seed), unique_name()
    ledger, history, told = Ledger(stamps=[birth]), [birth], [(0, birth)]
    writers, dump = [Writer(), Writer()], ledger.stored()
    for _ in range(2000):
        chance = rng.random()
        if chance < 0.01:
            dump = ledger.stored()
        elif chance < 0.015:  # The store goes back to its dump, and each process loads that.
            ledger, writers = msgspec.json.decode(dump, type=Ledger), [Writer(), Writer()]
            del history[ledger.step + 1 :]
        elif chance < 0.03:
            writers[0] = Writer()
        history.append(commit := rng.choice(writers).next_commit())
        ledger.apply(events.Closed(step=ledger.step + 1, time=0), commit, False)
        told.append((ledger.step, commit))
    verdicts = {
        (ledger.holds(step, stamp), history[step : step + 1] == [stamp]) for step, stamp in told
    }
    unknown = {(None, True), (None, False)} if writers_kept == 4 else set()
    assert {(True, True), (False, False)} <= verdicts <= {(True, True), (False, False)} | unknown


def test_stamps_that_an_older_release_dropped_are_unknown_and_not_lost():
    ledger = Ledger(step=1000, stamps=[unique_name() for _ in range(256)], keys=["patch k"])
    oldest = ledger.stamps[0]
    ledger.apply(events.Closed(step=1001, time=0), unique_name(), False)
    assert [ledger.holds(step, oldest) for step in (745, 746)] == [True, False]
    assert [ledger.holds(step, unique_name()) for step in (744, 745)] == [None, False]
