"""Random walks of two `RemoteOptimizer`s that must keep the same bits, on any wire.

One is left in peace, with overlap off. The other sends during its backward passes, loses messages,
meets Ctrl-C, and is restarted from its own state dict, at times with another number of shards.
"""

import copy
import itertools
import os
import random
import secrets
import time
from collections import Counter

import pytest
import torch
from torch import nn

from gradwire import Client
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter import test_walks
from tests.torch_adapter.test_overlap import loss_of, network
from tests.torch_adapter.twins import ADAMW, assert_same, saved

WIRES = [None, "int8", "int4", "bfloat16"]


class Walk:
    persist = test_walks.Walk.persist

    def __init__(self, seed, calm_client, client, proxy):
        self.rng = rng = random.Random(seed)
        self.client, self.proxy, self.made = client, proxy, []
        self.dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16])
        self.id = rng.choice([None, secrets.token_hex(8)])
        self.settings = {
            "wire": WIRES[seed % len(WIRES)],
            "clip": rng.choice([None, {"norm": 0.01}]),
            "accumulate": rng.choice([1, 1, 2]),
        }
        self.passes, self.layers, self.bound, self.seeds = 1, 8, None, itertools.count()
        self.early_steps = 0
        self.shard_counts = itertools.cycle([3, 1, 2] if seed % 3 == 1 else [1])
        self.shards = next(self.shard_counts)
        self.calm_model = network(self.dtype)
        self.calm = self.optimizer(self.calm_model, client=calm_client, overlap=False)
        self.construct()

    def optimizer(self, model, **more):
        return RemoteOptimizer(model.parameters(), "adamw", **ADAMW, **self.settings, **more)

    def construct(self):
        self.model = network(self.dtype)
        self.remote = self.optimizer(self.model, client=self.client, id=self.id, shards=self.shards)

    @property
    def sides(self):
        return (self.calm_model, self.calm), (self.model, self.remote)

    def backward(self):
        seeds = [*itertools.islice(self.seeds, self.passes)]
        for model, optimizer in self.sides:
            optimizer.zero_grad()
            for seed in seeds:
                loss_of(model, seed, model[: self.layers]).backward()
            if self.bound:
                nn.utils.clip_grad_norm_(model.parameters(), self.bound)

    def step(self):
        self.backward()
        if self.rng.random() < 0.1:
            self.rng.choice([Walk.schedule, Walk.edit_weights, Walk.edit_state])(self)
        before = self.remote.early_steps
        self.calm.step()
        self.persist(self.remote.step)
        self.early_steps += self.remote.early_steps > before
        assert_same(self.model, self.calm_model)

    def change_habits(self):
        self.passes = self.rng.choice([1, 1, 2])
        self.layers = self.rng.choice([8, 8, 6])
        self.bound = self.rng.choice([None, 1e9, 1e9, 1e-3])

    def schedule(self):
        for _, optimizer in self.sides:
            optimizer.param_groups[0]["lr"] *= 0.8

    def edit_weights(self):
        for model, _ in self.sides:
            model[0].bias.data.mul_(0.9)

    def edit_state(self):
        self.persist(lambda: len(self.remote.state))
        for model, optimizer in self.sides:
            if slots := optimizer.state.get(model[0].bias):
                slots["exp_avg"].mul_(0.5)

    def restart(self):
        files = [saved(self.model), self.persist(lambda: saved(self.remote))]
        if self.rng.random() < 0.5:  # What happens after the save is lost.
            self.remote.zero_grad()
            loss_of(self.model, 0).backward()
            self.remote.step()
        if self.rng.random() < 0.7:
            # Until its first update, a session refuses a script with other settings.
            if self.calm.session().info()["updates"]:
                self.shards = next(self.shard_counts)
            self.remote.close()
            self.construct()
        loads = [*zip((self.model, self.remote), files, strict=True)]
        for part, file in self.rng.sample(loads, 2):
            part.load_state_dict(copy.deepcopy(file))


MOVES = {
    Walk.step: 24,
    Walk.backward: 1,
    Walk.change_habits: 1,
    Walk.schedule: 2,
    Walk.edit_weights: 1,
    Walk.edit_state: 1,
    Walk.restart: 3,
}


@pytest.mark.slow
@pytest.mark.timeout(300 + 60 * test_walks.MINUTES)
def test_they_keep_the_same_bits(client, proxy):
    """GRADWIRE_TEST_MINUTES makes it go on through further seeds for that long."""
    deadline, done = time.monotonic() + 60 * test_walks.MINUTES, Counter()
    for seed in itertools.count(int(os.environ.get("GRADWIRE_TEST_SEED", 0))):
        if done["walks"] >= len(WIRES) and time.monotonic() > deadline:
            break
        with Client(proxy.url, patience=0, parts=True) as impatient:
            walk = Walk(seed, client, impatient, proxy)
            try:
                walk.step()
                for move in walk.rng.choices(list(MOVES), list(MOVES.values()), k=40):
                    walk.made.append(move.__name__)
                    move(walk)
            except BaseException as error:
                error.add_note(f"Seed {seed}, {walk.dtype}, {walk.settings}: {walk.made}")
                raise
            for _, optimizer in walk.sides:
                optimizer.close()
                if optimizer.id == walk.id:
                    client.session(walk.id).delete()
        done.update(walks=1, early_steps=walk.early_steps)
    assert done["early_steps"]
    print(dict(done))
