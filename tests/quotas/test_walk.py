"""Two names do all sorts of things on two replicas, and their usage is counted independently."""

import os
import random

import numpy as np
import pytest

from gradwire import GradwireError, TooLarge
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

SLOTS = {"sgd": 0, "adagrad": 1, "adam": 2}


class Walk:
    """One name's sessions, by what the test itself has seen succeed."""

    def __init__(self, replicas, admin, rng):
        self.replicas, self.rng, self.refusals = replicas, rng, set()
        self.sessions, self.files = {}, []
        self.admin, self.other = admin, self
        self.quota = replicas[0].usage()

    def move(self):
        self.client = self.rng.choice(self.replicas).client
        moves = [self.create] * 3
        if self.sessions:
            moves += [
                self.fork,
                self.patch,
                self.patch,
                self.restore,
                self.delete,
                self.take_over,
                *[self.train] * 4,
            ]
        before = self.replicas[0].in_store()
        try:
            self.rng.choice(moves)()
        except TooLarge as refusal:
            self.refusals.add(limit := refusal.facts["limit"])
            assert limit == "max_stored_bytes" or len(self.sessions) == self.quota["max_sessions"]
            assert self.replicas[1].in_store() == before

    def create(self):
        rng, id = self.rng, self._free_id()
        shape = {"size": rng.choice([50, 20_000, 60_000]), "rule": rng.choice(list(SLOTS))}
        settings = rng.choice(
            [{}, {"shards": 2}, {"wire": "int8"}, {"accumulate": 2}, {"workers": {"mode": "async"}}]
        )
        params = np.ones(shape["size"], np.float32)
        self.client.create(params, id=id, optimizer=shape["rule"], **settings)
        self.sessions[id] = shape | {"has_workers": "workers" in settings}

    def fork(self):
        source, id = self._any_id(), self._free_id()
        self.client.session(source).fork(id=id)
        self.sessions[id] = self.sessions[source]

    def patch(self):
        id, rule = self._any_id(), self.rng.choice(list(SLOTS))
        self.files.append((id, self.client.session(id).checkpoint(), self.sessions[id]))
        self.client.session(id).patch(optimizer={"name": rule}, ema=self.rng.choice([None, 0.9]))
        self.sessions[id] = self.sessions[id] | {"rule": rule}

    def restore(self):
        if self.files:
            id, file, shape = self.rng.choice(self.files)
            if id in self.sessions and self.rng.random() < 0.7:
                self.client.session(id).restore(file)
            else:
                self.client.restore(file, id=(id := self._free_id()))
            self.sessions[id] = shape

    def delete(self):
        self.client.session(id := self._any_id()).delete()
        self._forget(id)

    def take_over(self):
        if (other := self.other).sessions:
            old, new, name = other._any_id(), self._free_id(), self.quota["owner"]
            path = f"/owners/{other.quota['owner']}/v1/sessions/{old}/reassign"
            reply = self.admin.http.post(path, json={"owner": name, "id": new})
            if reply.is_error:
                raise GradwireError.from_problem(reply.json())
            self.sessions[new] = other._forget(old)

    def train(self):
        shape = self.sessions[id := self._any_id()]
        worker = f"w{self.rng.randrange(3)}" if shape["has_workers"] else None
        try:
            session = self.client.session(id, worker=worker)
            session.load(params := np.empty(shape["size"], np.float32))
            for _ in range(self.rng.randrange(1, 6)):
                session.update(params, params + 1)
            session.metric(1.0, name="accuracy")
        except TooLarge as refusal:
            raise AssertionError("A run that was admitted was refused.") from refusal

    def check(self):
        usage = self.rng.choice(self.replicas).usage()
        assert usage["sessions"] == len(self.sessions) <= (self.quota["max_sessions"] or 99)
        # Parameters, deltas, a gradient and the rule's slots, and at most a few more of those.
        least = sum(4 * s["size"] * (3 + SLOTS[s["rule"]]) for s in self.sessions.values())
        assert 0.7 * least <= usage["stored_bytes"] <= 2.5 * least + 800_000 * len(self.sessions)
        assert usage["stored_bytes"] <= self.quota["max_stored_bytes"] + 30_000 * len(self.sessions)

    def _forget(self, id):
        self.files = [(own if own != id else "", *rest) for own, *rest in self.files]
        return self.sessions.pop(id)

    def _any_id(self):
        return self.rng.choice(sorted(self.sessions))

    def _free_id(self):
        return next(id for number in range(99) if (id := f"s{number}") not in self.sessions)


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRADWIRE_TEST_RUNS", 1))))
def test_usage_is_what_the_sessions_come_to_and_the_store_holds_no_more(as_name, store, seed):
    rng = random.Random(seed)
    root = as_name("root")
    walks = {name: Walk([as_name(name), as_name(name, 1)], root, rng) for name in ("ann", "bob")}
    walks["ann"].other, walks["bob"].other = walks["bob"], walks["ann"]
    for _ in range(60):
        walk = rng.choice(list(walks.values()))
        walk.move()
        walk.check()
    assert walks["ann"].refusals | walks["bob"].refusals
    kept = {name: walk.replicas[0].usage()["stored_bytes"] for name, walk in walks.items()}
    store.forget_charges()
    for name, walk in walks.items():
        # Worked out afresh from what is stored. A ledger's size is rounded in steps of 8 KiB.
        assert walk.replicas[1].usage()["stored_bytes"] == pytest.approx(kept[name], abs=30_000)
        quota = walk.quota["max_stored_bytes"]
        wait_until(lambda n=name, q=quota: store.bytes_of(n) <= q, "its journals are short enough")
        while walk.sessions:
            walk.delete()
        assert walk.replicas[0].usage()["stored_bytes"] == store.bytes_of(name) == 0
