"""What format 1 has no fields for is stored in a way that release 0.1.0 reads, byte for byte."""

import json

import msgspec
import pytest

from gradwire_service.optim import Progress
from gradwire_service.sessions import events
from gradwire_service.sessions.ledger import Ledger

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
    assert events.encode(event) == stored
    assert events.decode(stored, events.EVENTS) == event


def test_an_action_in_the_roll_call_is_a_change_with_an_empty_section():
    action = events.RollAction("a", "t", "start")
    event = events.Changed({}, Progress(), step=1, time=2.0, sections=[action.as_section()])
    stored = events.encode(event)
    assert json.loads(stored)[1]["kind"] == "changed"
    assert json.loads(stored)[1]["sections"] == [
        ['roll:["a","t","start"]', 0, "2d06800538d394c2", 0]
    ]
    assert events.RollAction.within(events.decode(stored, events.EVENTS)) == action


def test_the_roll_and_the_historys_lag_survive_a_snapshot():
    ledger = Ledger(step=3, stamps=["s"])
    ledger.annex.history_lag = -2
    ledger.annex.roll.apply(events.RollAction("a", "t", "start"), {}, 1)
    annex = json.loads(json.loads(stored := ledger.stored())["keys"][0])
    starts = {"a": {"token": "t", "started_at": 1, "heard_at": 1}}
    assert annex["history_lag"] == -2
    assert annex["roll"] == {"starts": starts, "clock": 1, "first_token": "t"}
    assert msgspec.json.decode(stored, type=Ledger).annex == ledger.annex


def test_the_annex_rides_among_the_keys():
    ledger = Ledger(step=3, stamps=["s"])
    ledger.remember("report_metric k\nd", 0.5)
    ledger.annex.team.former.add("a")
    annex, key = json.loads(stored := ledger.stored())["keys"]
    assert key == "report_metric k"
    assert json.loads(annex) == {
        "repeats": {"by_route": {"report_metric": {"k": ["d", 3, "s", 0, 0.5]}}},
        "lineage": {"last_steps": {}, "start": 0, "stop": 0},
        "team": {
            "formed_at": 0,
            "former": ["a"],
            "newcomers": {},
            "left_at": None,
            "regrouping_since": None,
        },
        "copied_settings": None,
        "skipped_reports": [],
    }
    assert msgspec.json.decode(stored, type=Ledger).annex == ledger.annex
