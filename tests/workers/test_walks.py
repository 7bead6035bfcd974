"""Random joins, leavings, steps, resends and changes, against a plain model of a sync team."""

import random

import pytest

from tests.service.calls import without_traffic
from tests.workers.team import FOREVER, gist, problem

pytestmark = pytest.mark.slow
NAMES = "abc"


class Walk:
    """Each gradient is a power of two and each rate differs, so a delta shows which were used."""

    def __init__(self, team, seed):
        self.team, self.random = team, random.Random(seed)
        self.step, self.total, self.gradients = 0, 0, iter(2.0**n for n in range(50))
        self.away, self.replies = set(), {}
        self.followers, self.rate = set(), None
        self.rates = iter(self.random.sample(range(1, 999), 99))

    def round(self):
        """All who have not left take part, and nobody gets an answer before the last has come."""
        names = self.random.sample(present := sorted({*NAMES} - self.away), len(present))
        grads = {name: next(self.gradients) for name in names}
        rates = {name: next(self.rates) for name in names}
        waiting = [self.team.enter(n, self.step, grads[n], lr=rates[n]) for n in names[:-1]]
        last = self.team.send(names[-1], self.step, grads[names[-1]], lr=rates[names[-1]])
        if counted := {*names} - self.followers:
            self.rate = rates[min(counted)]
        change = self.rate * sum(grads.values())
        expected = (True, self.step + 1, "deltas", -change)
        assert {gist(reply) for reply in [last, *(w.result() for w in waiting)]} == {expected}
        self.replies |= {name: (self.step, grads[name]) for name in names}
        self.step, self.total = self.step + 1, self.total + change

    def leave(self):
        self.away.add(name := self.random.choice(sorted({*NAMES} - self.away)))
        assert self.team.leave(name) == {}
        self.followers.discard(name)
        if self.away == {*NAMES}:
            self.away.clear()
        self.round()

    def disband(self):
        for name in self.random.sample(NAMES, 3):
            self.team.leave(name)
        self.away, self.followers = set(), set()
        self.round()

    def join(self):
        self.away.discard(name := self.random.choice(NAMES))
        assert self.team.join(name) == {}
        self.round()

    def restart(self):
        name, token = self.random.choice(sorted({*NAMES} - self.away)), f"process{self.step}"
        self.team.act(name, token, "start")
        self.team.act(name, token, action := self.random.choice(["join", "follow", "follow"]))
        self.followers = self.followers - {name} | ({name} if action == "follow" else set())
        self.round()

    def resend(self):
        name = self.random.choice(sorted(self.replies))
        assert gist(self.team.send(name, *self.replies[name]))[:2] == (True, self.step)

    def wrong_stamp(self):
        reply = self.team.send("a", self.step, 1, stamp="0" * 16)
        assert problem(reply) == (409, "lost-data")

    def patch(self):
        self.team.patch(workers={"timeout_seconds": FOREVER + self.step})


@pytest.mark.parametrize("seed", range(6))
def test_a_team_follows_the_model_on_any_replica(form, replica_url, seed):
    team = form("sync", settings={"reduce": "sum"}, count=3)
    walk = Walk(team, seed)
    walk.round()
    moves = [walk.leave, walk.leave, walk.join, walk.disband, walk.resend, walk.wrong_stamp]
    for _ in range(15):
        walk.random.choice([*moves, walk.patch, walk.restart, walk.restart])()
    assert team.params() == {"w": [-walk.total]}
    assert without_traffic(team.call("GET", url=replica_url)) == without_traffic(team.call("GET"))
    assert team.roll("a", "any", replica_url) == team.roll("a", "any")
