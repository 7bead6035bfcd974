"""After any calls, a replica that has only the store reaches the bits of the one that served."""

import numpy as np
import pytest

from tests.service.calls import (
    ADAMW,
    DTYPES,
    JSON,
    RAW,
    SAFETENSORS,
    Parts,
    Rows,
    bits,
    follow,
    ok,
    open_file,
    refused,
    without_traffic,
)
from tests.service.test_checkpoints import rewritten

SHAPES = {"table": (40, 8), "bias": (8,), "scale": (), "empty": (0, 2), "buffer": (3,)}
CHOICES = {
    "optimizer": [
        ADAMW,
        {"name": "adam", "lr": 0.02, "amsgrad": True},
        {"name": "sgd", "lr": 0.05, "momentum": 0.9},
        {"name": "nesterov", "lr": 0.05},
        {"name": "rmsprop", "lr": 0.01},
        {"name": "fedadam", "eps": 0.1},
        {"name": "fedyogi"},
        {"name": "fedadagrad", "betas": [0.5, 0]},
    ],
    "schedule": [
        None,
        {"name": "cosine", "total_steps": 30, "warmup_steps": 3},
        {"name": "plateau", "patience": 0, "factor": 0.9},
        {"name": "plateau", "patience": 0, "factor": 0.9, "every": 2},
        {"name": "hunt", "probe_steps": 4, "max_probes": 3},
    ],
    "groups": [
        [],
        [{"match": ["buffer"], "average": True}],
        [{"match": ["b*"], "lr": 0.003}, {"match": ["table"], "name": "adagrad"}],
        [{"match": ["bias"], "name": "lamb"}],
    ],
    "clip": [None, {"norm": 5}, {"value": 1, "norm": 5}],
    "accumulate": [1, 1, 2, 3],
    "reduce": ["mean", "sum"],
    "ema": [None, 0.9],
}
TRIMMED = [{"name": "trimmed_mean", "fraction": share} for share in (0.1, 0.4)]


class Walk:
    """A caller that makes random calls, and keeps its own parameters as the protocol says."""

    def __init__(self, create, seed, shapes=SHAPES, encodings=(JSON, RAW, SAFETENSORS)):
        self.random, self.encodings = np.random.default_rng(seed), encodings
        # A window cannot change between these two kinds of aggregator, so a walk keeps to one.
        self.choices = CHOICES | ({"reduce": TRIMMED} if seed % 3 == 2 else {})
        self.session = create(
            shapes=[{"name": name, "shape": shape} for name, shape in shapes.items()],
            dtype=self.pick(DTYPES),
            wire=self.pick([None, None, "bfloat16", "int8"]),
            **{key: self.pick(choices) for key, choices in self.choices.items()},
        )
        self.params = self.session.random(self.random)
        ok(self.session.send_params(self.params, RAW))
        self.position, self.saved = {"step": 0}, self.session.checkpoint()
        self.resend, self.keyed = None, []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def go(self, calls):
        kinds = [self.step] * 10 + [self.patch, self.metric, self.spoil] * 2
        for _ in range(calls):
            self.pick(
                [*kinds, self.put_params, self.save, self.restore, self.resume, self.repeat]
            )()
        self.step()  # It may only bring the caller up to date.
        self.step()
        assert bits(self.params) == bits(self.session.params())

    def step(self):
        session, random = self.session, self.random
        grads = session.random(random)
        grads.pop(self.pick([*SHAPES, None, None, None]), None)
        fields = self.position | {
            "loss": random.uniform(1, 5),
            "weight": self.pick([1, 1, 0.3, 7, 0]),
        }
        fields |= self.pick([{}, {}, {"lr": 0.004}, {"optimizer": {"weight_decay": 0.2}}])
        in_parts = random.random() < 0.5
        if "stamp" in fields and not in_parts and random.random() < 0.3:
            del fields["step"]
        encoding, accept = self.pick(self.encodings), self.pick(self.encodings)
        if encoding != RAW and random.random() < 0.5:
            grads["table"] = Rows(random.integers(40, size=5), random.standard_normal((5, 8)))
        if encoding == RAW and in_parts:
            size = 256 * (1 + sum(grad.size for grad in grads.values()) // 1000)
            (parts := Parts(session, grads, size, **fields)).put_all()
            self.resend = parts.commit
        else:
            self.resend = lambda replica: replica.send(grads, encoding, accept, **fields)
        reply = session.read(self.resend(session))
        self.params = follow(self.params, reply)
        self.position = {key: reply[key] for key in ("step", "stamp")}

    def patch(self):
        key = self.pick(list(CHOICES))
        self.send_keyed("PATCH", "", json={key: self.pick(self.choices[key])})

    def metric(self):
        value = self.pick([self.random.normal(), "NaN", "Infinity", "-Infinity"])
        self.send_keyed("POST", "/metric", json={"value": value})

    def spoil(self):
        refused(self.session.send({"bias": [1.0]}, self.pick([JSON, SAFETENSORS])), 422)

    def put_params(self):
        self.params = self.session.random(self.random)
        reply = ok(self.session.send_params(self.params, self.pick(self.encodings))).json()
        if reply["step"] and self.random.random() < 0.5:
            self.params = {}  # As if someone else had replaced them.
        else:
            self.position = {key: reply[key] for key in ("step", "stamp")}

    def save(self):
        self.saved = self.session.checkpoint()

    def restore(self):
        self.send_keyed("PUT", "/checkpoint?replace=true", content=self.saved)

    def resume(self):
        updates = int(self.random.integers(8))
        metadata = {"updates": str(updates)}
        if self.random.random() < 0.5:
            metadata["ledger"] = None
        pending = [name for name in open_file(self.saved)[0] if name.startswith("pending")]
        file = rewritten(self.saved, dict.fromkeys(pending * ("ledger" in metadata)), **metadata)
        self.send_keyed("PUT", "/checkpoint?replace=true", content=file)
        shown = self.session.show()
        assert shown["updates"] == updates
        assert all(point["step"] <= shown["history_step"] for point in self.session.history())

    def send_keyed(self, method, route, **body):
        headers = {"idempotency-key": str(len(self.keyed))}

        def send(session):
            reply = ok(session.request(method, route, headers=headers, **body)).json()
            return [reply.get(field) for field in ("step", "stamp", "lr")]

        self.keyed.append((send, send(self.session)))

    def repeat(self, session=None):
        for send, first in self.keyed[-3:]:
            assert send(session or self.session) == first

    def assert_followed_by(self, replica):
        session, follower = self.session, self.session.on(replica)
        self.repeat(follower)
        assert without_traffic(follower.show()) == without_traffic(session.show())
        assert follower.history() == session.history()
        assert follower.checkpoint() == session.checkpoint()
        assert bits(follower.params(view="eval")) == bits(session.params(view="eval"))
        here, there = (session.read(self.resend(each)) for each in (session, follower))
        kind = "deltas" if "deltas" in here else "params"
        assert bits(here.pop(kind)) == bits(there.pop(kind))
        assert here == there


def snapshot_number(redis, session):
    with redis.client() as client:
        return int(client.hget(f"gradwire:{{:{session.id}}}", "base"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(14))
def test_a_cold_replica_replays_the_journal_and_then_keeps_up(create, replica, seed):
    walk = Walk(create, seed)
    for _ in range(2):
        walk.go(25)
        walk.assert_followed_by(replica)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 105))
def test_a_cold_replica_starts_from_a_snapshot(create, replica, redis, seed):
    walk, snapshot = Walk(create, seed, SHAPES | {"ballast": (200_000,)}, (RAW, SAFETENSORS)), 0
    for _ in range(2):  # The second time, the records that the replica missed are gone.
        while snapshot_number(redis, walk.session) == snapshot:
            walk.go(3)
        snapshot = snapshot_number(redis, walk.session)
        walk.assert_followed_by(replica)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 204))
def test_two_replicas_can_take_turns(create, replica, seed):
    walk, calm = Walk(create, seed), Walk(create, seed)
    both = [walk.session, walk.session.on(replica)]
    for turn in range(10):
        walk.session = both[turn % 2]
        walk.go(1)
        calm.go(1)
    assert walk.session.state() == calm.session.state()
