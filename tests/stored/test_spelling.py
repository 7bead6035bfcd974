"""What format 1 has no fields for is stored in a way that release 0.1.0 reads, byte for byte."""

import json

import pytest

from gradwire_service.optim import Progress
from gradwire_service.sessions.machine.apply import remember_key
from gradwire_service.sessions.machine.workers import roll_call
from gradwire_service.sessions.records import events, formats
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.team import RollAction
from tests.machine.journal import created

DIGEST = b'"sections":[["request:d",0,"2d06800538d394c2",0]]'


@pytest.mark.parametrize(
    ("event", "stored"),
    [
        (
            events.Replaced(step=1, time=2.0, key="put_params k\nd"),
            b'[1,{"kind":"replaced","step":1,"time":2.0,"key":"put_params k",' + DIGEST + b"}]",
        ),
        (
            events.Joined("a", step=1, time=2.0, key="add_worker k\nd"),
            b'[1,{"kind":"left","worker":"a","step":1,"time":2.0,"key":"joined:add_worker k",'
            + DIGEST
            + b"}]",
        ),
        (
            events.Left("a", step=1, time=2.0),
            b'[1,{"kind":"left","worker":"a","step":1,"time":2.0}]',
        ),
    ],
    ids=["key", "joined", "left"],
)
def test_events(event, stored):
    assert formats.write(event) == stored
    assert formats.read(stored, formats.EVENTS) == event


def test_an_action_in_the_roll_call_is_a_change_with_an_empty_section():
    action = RollAction("a", "t", "start")
    event = events.RollActed(action, {}, Progress(), step=1, time=2.0)
    stored = formats.write(event)
    assert json.loads(stored)[1]["kind"] == "changed"
    assert json.loads(stored)[1]["sections"] == [
        ['roll:["a","t","start"]', 0, "2d06800538d394c2", 0]
    ]
    assert formats.read(stored, formats.EVENTS) == event


@pytest.mark.parametrize(
    "event",
    [
        events.Joined("a", step=1, time=2.0, follows="c"),
        events.RollActed(
            RollAction("a", "t", "start"), {}, Progress(), step=1, time=2.0, follows="c"
        ),
    ],
    ids=["joined", "roll"],
)
def test_a_slices_proposal_keeps_the_commit_that_it_follows(event):
    assert formats.read(formats.write(event), formats.EVENTS) == event


def test_the_roll_and_the_historys_lag_survive_a_snapshot():
    ledger = Ledger(step=3, stamps=["s"])
    ledger.history_lag = -2
    workers = created(workers={"mode": "async"}).setup.settings.workers
    roll_call.act(ledger, workers, RollAction("a", "t", "start"), 0)
    added = json.loads(json.loads(stored := formats.write_ledger(ledger))["keys"][0])
    starts = {"a": {"token": "t", "started_at": 1, "heard_at": 1}}
    assert added["history_lag"] == -2
    assert added["roll"] == {"starts": starts, "clock": 1, "first_token": "t"}
    assert formats.read_ledger(stored) == ledger


def test_what_format_1_lacks_rides_among_the_keys():
    ledger = Ledger(step=3, stamps=["s"])
    remember_key(
        created(optimizer={"name": "sgd", "lr": 0.5})._replace(ledger=ledger), "report_metric k\nd"
    )
    ledger.team.former.add("a")
    added, key = json.loads(stored := formats.write_ledger(ledger))["keys"]
    assert key == "report_metric k"
    assert json.loads(added) == {
        "repeats": {"by_route": {"report_metric": {"k": ["d", 3, "s", 0, 0.5]}}},
        "lineage": {"last_steps": {}, "start": 0, "stop": 0},
        "team": {
            "formed_at": 0,
            "former": ["a"],
            "newcomers": {},
            "left_at": None,
            "regrouping_since": None,
        },
        "roll": {},
    }
    assert formats.read_ledger(stored) == ledger
