"""Saving, restarting and restoring, alone and in a team."""

import contextlib
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gradwire import Conflict, Invalid, LocalRounds, Unreachable, team
from gradwire.torch import module_model
from tests.client.ctrl_c import CtrlC
from tests.client.test_interruptions import pytestmark as after_ctrl_c
from tests.local_rounds.models import Net, through_pickle, through_torch
from tests.support.proxy import drop_reply, relay

pytestmark = [pytest.mark.slow, after_ctrl_c]
PAIR = {"mode": "sync", "count": 2}
STEPS, STEPS_A_ROUND = 9, 3
STREAM = {"local_steps": 4, "fragments": 2, "delay": 2}


@pytest.fixture(autouse=True)
def no_wait_for_others_to_restart(monkeypatch):
    monkeypatch.setattr(team, "_RESTART_SECONDS", 0)


def together(work, things):
    with ThreadPoolExecutor(len(things)) as pool:
        return list(pool.map(work, things))


class Job:
    """One worker's script. Its frozen base is the same in every run, and its other weights not."""

    def __init__(self, client, seed, dtype, saved=None, order="", **settings):
        torch.manual_seed(0)
        self.model, self.rank = Net().to(dtype), settings.get("worker", 0)
        self.model.embed.weight.data += seed
        self.inner = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        if order == "model first":
            self.model.load_state_dict(saved["model"])
        self.rounds = LocalRounds(client, self.model, "diloco", **settings)
        self.saved, self.order, self.step = saved, order, 0
        self.is_streamed = "local_steps" in settings

    def load(self):
        saved = self.saved
        self.inner.load_state_dict(saved["inner"])
        self.rounds.load_state_dict(saved["rounds"])
        if self.order == "model last":
            self.model.load_state_dict(saved["model"])
        self.step = saved["step"]
        return self

    def save(self):
        parts = {"model": self.model, "inner": self.inner, "rounds": self.rounds}
        return {name: part.state_dict() for name, part in parts.items()} | {"step": self.step}

    def train(self, until=STEPS):
        while self.step < until:
            generator = torch.Generator().manual_seed(2 * self.step + self.rank)
            tokens = torch.randint(4, (8, 2, 2), generator=generator)
            self.inner.zero_grad()
            torch.nn.functional.cross_entropy(self.model(tokens), tokens[:, 0, 0]).backward()
            self.inner.step()
            self.step += 1
            if self.is_streamed:
                reply = self.rounds.step()
                assert reply is None or reply.applied
            elif self.step % STEPS_A_ROUND == 0:
                assert self.rounds.sync().applied
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}


@pytest.mark.parametrize("order", ["model first", "model last"])
@pytest.mark.parametrize(
    ("saved_at", "dtype", "through", "settings"),
    [
        (3, torch.bfloat16, through_torch, {}),
        (4, torch.bfloat16, through_pickle, {"resume": True}),
        (4, torch.float32, through_torch, {"resume": False}),
        (1, torch.float32, through_torch, {"id": None}),
    ],
)
def test_a_resumed_run_ends_on_the_same_bits(client, id, order, saved_at, dtype, through, settings):
    first = Job(client, 0, dtype, id=id)
    first.train(saved_at)
    saved = through(first.save())
    expected = first.train()
    second = Job(client, 1, dtype, saved, order, **{"id": id} | settings).load()
    assert second.rounds.catch_up() == saved_at // STEPS_A_ROUND
    assert second.train() == expected
    assert [point["step"] for point in second.rounds.session.history()] == [1, 2, 3]


def test_fragments_of_a_module_on_a_device_end_on_the_hosts_bits(client, monkeypatch):
    expected = Job(client, 0, torch.float32, **STREAM).train()
    monkeypatch.setattr(module_model, "_is_on_host", lambda _: False)  # As on a GPU.
    assert Job(client, 0, torch.float32, **STREAM).train() == expected


def start_pair(client, id, seed, saved=(None, None), order="", **settings):
    settings |= {"id": id, "workers": PAIR}
    return [
        Job(client, seed, torch.bfloat16, saved[rank], order, worker=rank, **settings)
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("saved_at", "settings"),
    [
        (4, {"wire": "int8"}),
        (4, STREAM),
        (5, STREAM | {"wire": "int4"}),
        (6, STREAM | {"mix": 0.5}),
    ],
)
@pytest.mark.parametrize("who", ["alone", "the team", "one worker"])
def test_a_resume_keeps_the_rounding_error_and_the_exchange(client, id, who, saved_at, settings):
    def start(seed, saved=(None, None), order="", id=id):
        if who == "alone":
            return [Job(client, seed, torch.float32, saved[0], order, id=id, **settings)]
        return start_pair(client, id, seed, saved, order, **settings)

    undisturbed = start(0, id=uuid.uuid4().hex)
    expected = together(Job.train, undisturbed)
    jobs = start(0)
    together(lambda job: job.train(saved_at), jobs)
    saved = [through_torch(job.save()) for job in jobs]
    assert (jobs[0].rounds.session.rounding_error is not None) == ("wire" in settings)
    if who == "one worker":
        team = {"id": id, "worker": 1, "workers": PAIR, **settings}
        jobs[1] = Job(client, 1, torch.bfloat16, saved[1], "model first", **team).load()
        assert together(Job.train, jobs) == expected
    else:
        assert together(Job.train, jobs) == expected  # Saving changed nothing.
        together(lambda job: job.rounds.catch_up(), jobs)
        jobs = start(1, saved, "model last")
        assert together(lambda job: job.load().train(), jobs) == expected
    together(lambda job: job.rounds.close(), jobs + undisturbed)


@pytest.mark.parametrize("settings", [{}, {"local_steps": 1, "delay": 1}])
@pytest.mark.parametrize("way", ["set_params", "pull", "sync"])
def test_new_parameters_drop_the_rounding_error(client, way, settings):
    rounds = LocalRounds(client, model := np.zeros(100, np.float32), wire="int8", **settings)
    model += np.linspace(0, 1, 100)
    rounds.step() if settings else rounds.sync()
    assert rounds.session.rounding_error.any()
    if way == "set_params":
        model[:] = 3
        rounds.session.set_params(model)
    else:
        client.session(rounds.session.id).set_params(np.full(100, 3.0))
        getattr(rounds, way)()
    assert rounds.sync().applied
    assert (model == 3).all()


@pytest.mark.parametrize(("saved_at", "order"), [(3, "model last"), (4, "model first")])
def test_a_whole_team_goes_back_to_its_checkpoints(client, id, saved_at, order):
    jobs = start_pair(client, id, 0)
    together(lambda job: job.train(saved_at), jobs)
    saved = [through_torch(job.save()) for job in jobs]
    expected = together(Job.train, jobs)
    jobs = start_pair(client, id, 1, saved, order)
    assert together(lambda job: job.load().train(), jobs) == expected


@pytest.mark.parametrize("is_loaded_early", [False, True])
def test_a_restarted_team_waits_for_its_slowest_worker(client, id, is_loaded_early):
    jobs = start_pair(client, id, 0)
    together(lambda job: job.train(4), jobs)
    saved = [through_torch(job.save()) for job in jobs]
    expected = together(Job.train, jobs)
    quick, slow = start_pair(client, id, 1, saved, "model last")
    if is_loaded_early:
        slow.load()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(quick.load().train)
        while not (first.done() or client.session(id).settings["roster"]["waiting_for"]):
            time.sleep(0.01)
        second = (slow if is_loaded_early else slow.load()).train()
    assert [first.result(), second] == expected


def test_a_worker_that_restarts_within_a_round_goes_on_with_it(client, id):
    expected = together(Job.train, start_pair(client, uuid.uuid4().hex, 0))
    jobs = start_pair(client, id, 0)
    together(lambda job: job.train(4), jobs)
    saved = through_torch(jobs[1].save())
    settings = {"id": id, "worker": 1, "workers": PAIR}
    jobs[1] = Job(client, 1, torch.bfloat16, saved, "model first", **settings).load()
    assert together(Job.train, jobs) == expected


def add_and_sync(pair):
    rounds, model = pair
    model += 1
    return rounds.sync()


def pair_of_arrays(client, id, workers=PAIR):
    models = np.zeros(1), np.zeros(1)
    return [
        (LocalRounds(client, model, id=id, worker=rank, workers=workers), model)
        for rank, model in enumerate(models)
    ]


@pytest.mark.parametrize("pulls", [False, True])
def test_a_workers_old_checkpoint_does_not_set_its_team_back(client, id, pulls):
    pair = pair_of_arrays(client, id)
    state = pair[1][0].state_dict()
    for _ in range(3):
        together(add_and_sync, pair)
    rounds = LocalRounds(client, model := np.zeros(1), id=id, worker=1, workers=PAIR)
    rounds.load_state_dict(state)
    model[:] = 0  # The model's own checkpoint.
    if pulls:
        rounds.pull()
    assert rounds.catch_up() == 3
    replies = together(add_and_sync, [pair[0], (rounds, model)])
    assert [reply.applied for reply in replies] == [True, pulls]
    assert pair[0][1] == model == 4


def test_another_team_and_wire_can_go_on_from_a_state(client, id):
    rounds = LocalRounds(client, model := np.zeros(1), wire="bfloat16")
    add_and_sync((rounds, model))
    pair = pair_of_arrays(client, id)
    for worker, _ in pair:
        worker.load_state_dict(rounds.state_dict())
    together(add_and_sync, pair)
    assert pair[0][1] == pair[1][1] == 2


@pytest.mark.parametrize("workers", [PAIR, {"mode": "async"}])
def test_rounds_from_before_a_restore_are_turned_away(client, id, workers):
    pair = pair_of_arrays(client, id, workers)
    start = client.session(id).checkpoint()
    together(add_and_sync, pair)
    client.session(id).restore(start)
    assert not any(reply.applied for reply in together(add_and_sync, pair))
    assert pair[0][1] == pair[1][1] == 0
    assert all(reply.applied for reply in together(add_and_sync, pair))


@pytest.mark.parametrize(("resume", "begins_at", "count"), [(True, 2, 2), (False, 10, 0)])
def test_resume_chooses_between_the_runs(client, id, resume, begins_at, count):
    first = LocalRounds(client, model := np.zeros(1), id=id), model
    add_and_sync(first), add_and_sync(first)
    rounds = LocalRounds(client, model := np.full(1, 10.0), id=id, resume=resume)
    assert (model, rounds.catch_up()) == (begins_at, count)
    add_and_sync((rounds, model))
    assert model == rounds.session.params()["w"] == begins_at + 1


def test_without_resume_the_model_must_hold_the_sessions_weights(client, id):
    add_and_sync((LocalRounds(client, model := np.zeros(1), id=id), model))
    with pytest.raises(Conflict, match=r"resume=True.*resume=False"):
        add_and_sync((LocalRounds(client, other := np.full(1, 10.0), id=id), other))
    assert other == 11
    add_and_sync((LocalRounds(client, model, id=id), model))
    assert model == 2


def test_starting_over_may_change_the_method_and_the_tensors(client, id):
    add_and_sync((LocalRounds(client, model := np.zeros(1), "diloco", id=id), model))
    rounds = LocalRounds(client, model := np.zeros(2), id=id, resume=False)
    add_and_sync((rounds, model))
    assert rounds.session.params()["w"].tolist() == [1, 1]


def test_a_state_saved_after_a_lost_reply_counts_that_round_once(client, impatient, proxy):
    rounds = LocalRounds(impatient, model := np.zeros(1), "diloco")
    proxy.choose = lambda _: drop_reply
    with pytest.raises(Unreachable):
        add_and_sync((rounds, model))
    proxy.choose = lambda _: relay
    trained, state = model.copy(), rounds.state_dict()
    rounds = LocalRounds(client, model := np.zeros(1), "diloco")
    rounds.load_state_dict(state)
    model[:] = trained
    assert rounds.catch_up() == 0
    assert rounds.sync().applied
    assert (model, rounds.catch_up()) == (pytest.approx(0.7 * 1.9), 1)


@pytest.mark.parametrize("settings", [{}, {"workers": {"mode": "async"}, "worker": 0}])
def test_ctrl_c_anywhere_in_a_pull_takes_no_jump_for_training(client, settings):
    rounds = LocalRounds(client, model := np.zeros(1), **settings)
    outside = client.session(rounds.session.id)
    with CtrlC() as calm:
        rounds.pull()
    for place in range(0, calm.places, 3):
        outside.set_params([100.0 * place + 100])
        with contextlib.suppress(KeyboardInterrupt), CtrlC(place):
            rounds.pull()
        applied = add_and_sync((rounds, model)).applied
        assert model == outside.params() == 100 * place + 100 + applied


def test_a_state_that_is_not_of_this_model_is_refused(client):
    rounds = LocalRounds(client, np.zeros(2))
    state = LocalRounds(client, np.zeros(3)).state_dict()
    for given, message in [
        (state, r"'w' is \[3\] in the saved state and \[2\]"),
        (state | {"gradwire_rounds": 3}, "newer release"),
        ({"state": {}, "param_groups": []}, "not what LocalRounds"),
    ]:
        with pytest.raises(Invalid, match=message):
            rounds.load_state_dict(given)
