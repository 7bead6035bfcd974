"""A stamp of any age is never vouched for wrongly, whatever the store loses and whoever writes."""

import random

import pytest

from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.apply import apply
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import events, formats, lineage
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.replica.names import Writer, unique_name
from tests.machine.journal import LIMITS, Journal, created, gradient_step

SETUP = created().setup


def stepped(ledger, commit):
    event = events.Closed(step=ledger.step + 1, time=0)
    event.commit = commit
    return apply(State(SETUP, ledger), event).state.ledger


@pytest.mark.parametrize("writers_kept", [1024, 4])
@pytest.mark.parametrize("seed", range(5))
def test_stamps_against_the_whole_history(monkeypatch, seed, writers_kept):
    monkeypatch.setattr(lineage, "_WRITERS_KEPT", writers_kept)
    rng, epoch = random.Random(seed), unique_name()
    ledger, history, told = Ledger(stamps=[epoch]), [epoch], [(0, epoch)]
    writers, dump = [Writer(), Writer()], formats.write_ledger(ledger)
    for _ in range(2000):
        chance = rng.random()
        if chance < 0.01:
            dump = formats.write_ledger(ledger)
        elif chance < 0.015:  # The store goes back to its dump, and each process loads that.
            ledger, writers = formats.read_ledger(dump), [Writer(), Writer()]
            del history[ledger.step + 1 :]
        elif chance < 0.03:
            writers[0] = Writer()
        history.append(commit := rng.choice(writers).next_commit())
        ledger = stepped(ledger, commit)
        told.append((ledger.step, commit))
    verdicts = {
        (ledger.holds(step, stamp), history[step : step + 1] == [stamp]) for step, stamp in told
    }
    unknown = {(None, True), (None, False)} if writers_kept == 4 else set()
    assert {(True, True), (False, False)} <= verdicts <= {(True, True), (False, False)} | unknown


def test_stamps_that_an_older_release_dropped_are_unknown_and_not_lost():
    ledger = Ledger(step=1000, stamps=[unique_name() for _ in range(256)], keys=["patch k"])
    oldest = ledger.stamps[0]
    ledger = stepped(ledger, unique_name())
    assert [ledger.holds(step, oldest) for step in (745, 746)] == [True, False]
    assert [ledger.holds(step, unique_name()) for step in (744, 745)] == [None, False]


def test_seeding_the_global_generator_repeats_no_commit_id():
    ids = set()
    for _ in range(2):
        random.seed(0)
        ids.add(Writer().next_commit())
    assert len(ids) == 2


def test_updates_that_the_store_lost_stay_spent():
    privacy = {"noise_multiplier": 0.5, "delta": 1e-5}
    known, kept = (Journal(created(clip={"each": 1}, privacy=privacy)) for _ in range(2))
    for journal in (kept, known, known, known):
        journal.run(gradient_step(journal.live, [1.0]))
    assert kept.run(commands.MarkLoss(known.live.ledger, True, limits=LIMITS))
    assert kept.live.ledger.spending.total == 3 * 4


def test_rounds_that_the_store_lost_are_not_in_a_populations_count():
    known, kept = (Journal(created(workers={"mode": "population", "count": 1})) for _ in range(2))
    for journal in (kept, known, known, known):
        journal.run(gradient_step(journal.live, [1.0], worker="a"))
    assert kept.run(commands.MarkLoss(known.live.ledger, True, limits=LIMITS))
    assert (kept.live.ledger.step, kept.live.ledger.history_step) == (4, 1)
