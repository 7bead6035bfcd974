"""Random walks of a `torch.optim` class and `RemoteOptimizer` side by side.

torch works on master weights of at least float32, and is given the gradients that ours gets.
"""

import copy
import itertools
import os
import random
import secrets
import time
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from torch import nn, optim

from gradwire import Client, Conflict, Unavailable
from gradwire.torch import RemoteOptimizer
from tests.client.ctrl_c import CtrlC
from tests.support.proxy import drop_reply, drop_request, relay
from tests.torch_adapter.twins import saved

MINUTES = float(os.environ.get("GRADWIRE_TEST_MINUTES", 0))
SHAPES = [(3, 2), (4,), (), (2, 2), (5,)]
PLACES = range(len(SHAPES))
GROUPS = [([0, 1], {}), ([2, 3], {"lr": 0.03}), ([4], {"maximize": True})]
DECAY = {"lr": 0.05, "weight_decay": 0.2}
DAMPED = DECAY | {"eps": 0.01}  # Or rounding would decide the step of a gradient near zero.
RULES = [
    (optim.AdamW, DAMPED | {"betas": (0.7, 0.8), "amsgrad": True}),
    (optim.Adam, DAMPED),
    (optim.SGD, DECAY | {"momentum": 0.6, "dampening": 0.2}),
    (optim.SGD, DECAY),
    (optim.RMSprop, DAMPED | {"momentum": 0.5, "alpha": 0.7}),
    (optim.NAdam, DAMPED | {"momentum_decay": 0.3}),
    (optim.Adamax, DAMPED),
    (optim.Adadelta, DAMPED),
    (optim.ASGD, DECAY | {"t0": 1, "lambd": 0.1}),
    (optim.Rprop, {"lr": 0.05}),
]


class Model(nn.Module):
    def __init__(self, dtype, trained):
        super().__init__()
        self.each = nn.ParameterList(torch.randn(shape).to(dtype) for shape in SHAPES)
        self.each[3].data = self.each[3].data.t()  # This one goes the way of a GPU's.
        for param, flag in zip(self.each, trained, strict=True):
            param.requires_grad_(flag)

    def forward(self, places):
        self.seen = self.values()
        return sum(
            (self.each[p] * (self.each[p] / 4 + torch.randn(SHAPES[p]))).sum() for p in places
        )

    def values(self):
        return [param.detach().clone() for param in self.each]

    def trained(self):
        return [param.requires_grad for param in self.each]


class Moment(NamedTuple):
    """torch's side of a run."""

    masters: list
    weights: list
    state: dict
    trained: list
    updates: int | None


class Walk:
    def __init__(self, seed, client, proxy, watcher):
        torch.manual_seed(seed)
        self.rng = rng = random.Random(seed)
        self.client, self.proxy, self.watcher = client, proxy, watcher
        self.kind, self.options = rng.choice(RULES)
        self.dtype = rng.choice([torch.float64, torch.float32, torch.bfloat16, torch.float16])
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.id = rng.choice([None, secrets.token_hex(8), secrets.token_hex(8)])
        self.shards, self.shard_counts = 1, itertools.cycle([3, 1, 2] if seed % 3 == 2 else [1])
        self.files, self.sent, self.made = [], None, []
        self.model = Model(self.dtype, [True, rng.random() < 0.5, True, True, True])
        self.construct(1, None)

    def construct(self, groups, resume):
        def made(make, params):
            listed = [{"params": [params[p] for p in places], **own} for places, own in GROUPS]
            optimizer = make(listed[:at_once], **self.options)
            for group in listed[at_once:groups]:
                optimizer.add_param_group(group)
            return optimizer

        def remote(params, **options):
            run = {"id": self.id, "resume": resume, "shards": self.shards}
            return RemoteOptimizer(params, self.kind.__name__, client=self.client, **run, **options)

        if resume is False or not self.made:  # Only a run that starts over can be cut anew.
            self.shards = next(self.shard_counts)
        at_once = groups if resume else self.rng.randint(1, groups)
        self.settled = self.model.values()
        self.masters = [value.to(self.wide, copy=True) for value in self.settled]
        self.local, self.remote = made(self.kind, self.masters), made(remote, self.model.each)
        self.schedulers = [optim.lr_scheduler.ExponentialLR(o, 0.9) for o in self.optimizers]
        self.updates = 0
        if self.rng.random() < 0.5:
            self.persist(lambda: self.remote.load_state_dict(self.remote.state_dict()))
        torch.testing.assert_close(self.model.values(), self.settled, rtol=0, atol=0)

    @property
    def optimizers(self):
        return self.local, self.remote

    def moment(self):
        state = copy.deepcopy(self.local.state_dict())
        return Moment(self.edited(), self.model.values(), state, self.model.trained(), self.updates)

    def edited(self):
        """The masters, but with each value that something else has changed in the model."""
        each = zip(self.masters, self.model.values(), self.settled, strict=True)
        return [torch.where(value != old, value, master) for master, value, old in each]

    def go_to(self, moment, places=PLACES):
        self.local.load_state_dict(copy.deepcopy(moment.state))
        for place in places:
            self.masters[place].copy_(moment.masters[place])
            self.settled[place] = moment.weights[place]
        self.updates = moment.updates

    def persist(self, call):
        """Repeat a call until it returns, with a lost message or Ctrl-C in its way now and then."""
        rng, ctrl_c = self.rng, None
        if (luck := rng.random()) < 0.15:
            faults = iter(
                [*[relay] * rng.randrange(4), *[rng.choice([drop_reply, drop_request])] * 2]
            )
            self.proxy.choose = lambda _: next(faults, relay)
        elif luck < 0.3:
            ctrl_c = CtrlC(*(int(rng.expovariate(1 / 300)) for _ in range(rng.randint(1, 2))))
        try:
            while True:
                try:
                    if ctrl_c is None:
                        return call()
                    with ctrl_c:
                        return call()
                except (KeyboardInterrupt, Unavailable):
                    self.made.append(ctrl_c.pressed[-1] if ctrl_c else "lost")
                    if rng.random() < 0.3:
                        self.proxy.choose = lambda _: relay
                        self.remote.state_dict()
        finally:
            self.proxy.choose = lambda _: relay

    def assert_near(self, actual, expected):
        rtol = max(2 * torch.finfo(actual[0].dtype).eps, 2e-4 if self.wide.itemsize == 4 else 1e-6)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol / 10, check_dtype=False)

    def step(self):
        listed = [p for places, _ in GROUPS[: len(self.local.param_groups)] for p in places]
        places = [p for p in listed if self.model.each[p].requires_grad and self.rng.random() < 0.9]
        self.model.zero_grad()
        self.model(places or [0]).backward()
        for master, param, edited in zip(self.masters, self.model.each, self.edited(), strict=True):
            master.copy_(edited)
            master.grad = None if param.grad is None else param.grad.to(self.wide)
        self.assert_near(self.model.seen, self.masters)
        self.local.step()
        self.persist(self.remote.step)
        self.settled = self.model.values()
        self.assert_near(self.settled, self.masters)
        self.updates = None if self.updates is None else self.updates + 1
        self.sent = self.moment()
        session = self.watcher.session(self.remote.id)
        assert session.settings["shards"] == self.shards
        held = {int(name): torch.from_numpy(array) for name, array in session.params().items()}
        self.assert_near(list(held.values()), [self.masters[place] for place in held])
        if self.updates is not None:
            steps = [point["step"] for point in session.history()]
            assert session.settings["updates"] == self.updates >= len(set(steps)) == len(steps)

    def schedule(self):
        for scheduler in self.schedulers:
            scheduler.step()

    def add_group(self):
        for places, own in GROUPS[len(self.local.param_groups) :][:1]:
            for optimizer, params in zip(
                self.optimizers, (self.masters, self.model.each), strict=True
            ):
                optimizer.add_param_group({"params": [params[p] for p in places], **own})

    def freeze(self):
        param = self.rng.choice(list(self.model.each)[1:])
        param.requires_grad_(not param.requires_grad)

    def edit_weights(self):
        param = self.rng.choice(list(self.model.each))
        new = torch.where(torch.rand(param.shape) < 0.6, torch.randn_like(param), param.detach())
        if self.rng.random() < 0.5:
            param.data = new
        else:
            param.data.copy_(new)

    def edit_state(self):
        place, choice = self.rng.randrange(len(SHAPES)), self.rng.random()
        self.persist(lambda: len(self.remote.state))
        for optimizer, params in zip(self.optimizers, (self.masters, self.model.each), strict=True):
            if choice < 0.2:
                optimizer.state.clear()
            elif choice < 0.4:
                optimizer.state.pop(params[place], None)
            else:
                for slot, value in optimizer.state.get(params[place], {}).items():
                    if slot not in ("step", "master_weight"):
                        value.mul_(0.5)

    def read_state(self):
        self.persist(lambda: len(self.remote.state))
        for master, param in zip(self.masters, self.model.each, strict=True):
            theirs, ours = self.local.state.get(master, {}), self.remote.state.get(param, {})
            assert ours.keys() - {"master_weight"} == theirs.keys()
            for slot, value in theirs.items():
                self.assert_near([ours[slot].clone()], [value])

    def save(self):
        is_ours = self.rng.random() < 0.7
        state = self.persist(lambda: saved(self.remote)) if is_ours else saved(self.local)
        moment = self.moment()
        masters = [
            master if "master_weight" in state["state"].get(place, {}) else moment.weights[place]
            for place, master in enumerate(moment.masters)
        ]
        updates = moment.updates if is_ours and self.id else None
        self.files.append(
            (saved(self.model), state, moment._replace(masters=masters, updates=updates))
        )

    def load(self):
        groups = len(self.local.param_groups)
        if files := [file for file in self.files if len(file[1]["param_groups"]) == groups]:
            self.load_in_any_order(*self.rng.choice(files))

    def load_in_any_order(self, weights, state, moment):
        loads = [lambda: self.persist(lambda: self.remote.load_state_dict(state))]
        if weights:
            loads.insert(self.rng.randrange(2), lambda: self.model.load_state_dict(weights))
        for load in loads:
            load()
        self.go_to(moment)

    def restart_from_a_file(self):
        if not self.files:
            return
        weights, state, moment = self.rng.choice(self.files)
        self.model = Model(self.dtype, moment.trained)
        if model_first := self.rng.random() < 0.4:
            self.model.load_state_dict(weights)
        groups = len(state["param_groups"])
        try:
            self.construct(groups, self.rng.choice([None, False, True]) if self.id else None)
        except Conflict:  # The session has other parameters than the file.
            self.construct(groups, False)
        self.load_in_any_order(None if model_first else weights, state, moment)

    def restart_afresh(self):
        self.model = Model(self.dtype, self.model.trained())
        self.construct(self.rng.randint(1, len(GROUPS)), False)

    def restart_from_the_session(self):
        if not (self.id and (sent := self.sent)):
            return
        self.model = Model(self.dtype, sent.trained)
        resume = self.rng.choice([None, True])
        self.shards = self.watcher.session(self.id).settings["shards"]
        self.construct(len(sent.state["param_groups"]), resume)
        held = list(map(int, self.watcher.session(self.id).layout.names))
        if not resume:
            self.model([0]).backward()
            with pytest.raises(Conflict, match="resume=False"):
                self.remote.step()
            for place in held:
                self.model.each[place].data.copy_(sent.weights[place])
        self.go_to(sent, held)
        for theirs, ours in zip(self.local.param_groups, self.remote.param_groups, strict=True):
            ours["lr"] = theirs["lr"]
        if self.rng.random() < 0.5:
            assert sent.updates in (self.persist(self.remote.catch_up), None)
        else:
            self.step()


MOVES = {
    Walk.step: 10,
    Walk.schedule: 2,
    Walk.add_group: 1,
    Walk.freeze: 1,
    Walk.edit_weights: 2,
    Walk.edit_state: 2,
    Walk.read_state: 2,
    Walk.save: 3,
    Walk.load: 2,
    Walk.restart_from_a_file: 2,
    Walk.restart_from_the_session: 2,
    Walk.restart_afresh: 0.5,
}


@pytest.mark.slow
@pytest.mark.timeout(300 + 60 * MINUTES)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_they_agree(client, proxy):
    """GRADWIRE_TEST_MINUTES makes it go on through further seeds for that long."""
    deadline, done = time.monotonic() + 60 * MINUTES, Counter()
    for seed in itertools.count(int(os.environ.get("GRADWIRE_TEST_SEED", 0))):
        if done["walks"] >= 12 and time.monotonic() > deadline:
            break
        # With parts, gradients go up during the backward pass.
        with Client(proxy.url, patience=0, parts=seed % 2 == 1 or None) as impatient:
            walk = Walk(seed, impatient, proxy, client)
            made = walk.made
            try:
                for move in walk.rng.choices(list(MOVES), list(MOVES.values()), k=40):
                    made.append(move.__name__)
                    move(walk)
            except BaseException as error:
                error.add_note(
                    f"Seed {seed}, {walk.kind.__name__}, {walk.dtype}, {walk.id}: {made}"
                )
                raise
            client.session(walk.remote.id).delete()
        done.update(["walks", *("Ctrl-C" if "line" in each else each for each in made)])
    print(dict(done))
