"""Work that follows the size of a change, and not that of the session. Counted, not timed."""

import fnmatch
import random

import pytest

from gradwire.protocol.layout import Layout
from gradwire_service.sessions import Limits, read_setup
from gradwire_service.sessions.config import rules
from gradwire_service.sessions.config.grouping import Grouping
from gradwire_service.sessions.machine import lifecycle
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.replica.room.footprints import Lists, Need
from tests.machine.journal import Journal, created, gradient_step

LIMITS = Limits(1 << 30, 1 << 30)
SHAPES = {f"layers.{n // 10}.p{n % 10}": [1] for n in range(2000)}
GROUPS = [
    {"match": ["layers.0.*"], "lr": 0.5},
    {"match": ["layers.1.*"], "name": "sgd"},
    {"match": ["layers.2.*"], "average": True},
    *({"match": [f"layers.{n}.*"], "weight_decay": n / 1000} for n in range(3, 200)),
]


def test_a_new_rate_matches_no_pattern_and_validates_no_group_again(monkeypatch):
    def read(lr):
        given = {"shapes": SHAPES, "groups": GROUPS, "optimizer": {"name": "adamw", "lr": lr}}
        return read_setup(given, LIMITS)

    before, expected = read(0.1), read(0.2)
    monkeypatch.delattr(rules, "_rule_of")
    after, _ = lifecycle.changed(State(before, Ledger()), {"optimizer": {"lr": 0.2}}, LIMITS)
    assert after.group_of is before.group_of
    assert [rule.model_dump() for rule in after.rules] == [r.model_dump() for r in expected.rules]


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_search_finds_what_fnmatch_does(seed):
    rng = random.Random(seed)

    def text(letters):
        return "".join(rng.choices(letters, k=rng.randint(1, 5)))

    names = list({text("ab.[]!\n"): None for _ in range(60)})
    matches = [[text("aab.[]!*?*") for _ in range(rng.randint(0, 2))] for _ in range(30)]

    def takes(texts, name):
        return any(t == name if t in names else fnmatch.fnmatchcase(name, t) for t in texts)

    for start in range(len(matches)):
        some = matches[start : start + 3]
        expected = [
            next((place for place, texts in enumerate(some) if takes(texts, name)), len(some))
            for name in names
        ]
        found = Grouping(Layout(dict.fromkeys(names, ()), "float64"), some).group_of
        assert found.tolist() == expected


@pytest.mark.parametrize("down", ["int8", "top_k", "low_rank"])
def test_the_room_promised_for_an_update_holds_all_that_it_records(down):
    shapes = {"matrix": [300, 300], "vector": [90_000]}
    journal = Journal(state := created(shapes=shapes, wire={"down": down}))
    journal.run(gradient_step(state, [1.0] * 180_000))
    (event,) = journal.events
    assert sum(s.size for s in event.sections) < Need.of(state.setup, Lists.of(state), 0).journal
