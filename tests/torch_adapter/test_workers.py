"""Data-parallel training, with a thread standing for each process."""

import copy
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, StepLR

from gradwire import Client, Conflict, Invalid, WorkersMissing
from gradwire.torch import RemoteOptimizer
from tests.support.redis_servers import wait_until
from tests.torch_adapter.twins import ADAMW, assert_close, assert_same, perceptron, train

INPUTS = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHARDS = INPUTS.split([1, 2, 3])
ASYNC = {"mode": "async"}


@pytest.fixture(autouse=True)
def _quick_roll_calls(monkeypatch):
    monkeypatch.setattr("gradwire.team._PAUSES_TO_ANSWER", 8)
    monkeypatch.setattr("gradwire.team._RESTART_SECONDS", 0)


def join(client, id, worker, workers=3, **more):
    """Each starts from other weights, so all but the first must take the session's."""
    model = perceptron(seed=worker)
    run = {"id": id, "workers": workers, "worker": worker, **more}
    return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)


def team(client, size=3, workers=None, **more):
    id = secrets.token_hex(8)
    return [join(client, id, worker, workers or size, **more) for worker in range(size)]


def together(members, work):
    with ThreadPoolExecutor(len(members)) as pool:
        jobs = [
            pool.submit(work, *each)
            for each in zip(*zip(*members, strict=True), SHARDS, strict=True)
        ]
        return [job.result() for job in jobs]


def fit(model, optimizer, inputs, steps=3, after_step=lambda model: None):
    fields = {"weight": len(inputs)} if isinstance(optimizer, RemoteOptimizer) else {}
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step(**fields)
        after_step(model)


def alone():
    model = perceptron()
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


def assert_all_match(members, expected):
    for model, _ in members:
        assert_same(model, members[0][0])
        assert_close(model, expected)


def test_workers_match_one_process_on_the_whole_batch(client):
    def scheduled(model, optimizer, inputs):
        scheduler = StepLR(optimizer, 1, 0.5)
        fit(model, optimizer, inputs, after_step=lambda _: scheduler.step())

    members, (model, optimizer) = team(client), alone()
    together(members, scheduled)
    scheduled(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_a_change_that_all_make_costs_no_gradient(client):
    def clamped(model, optimizer, inputs):
        fit(model, optimizer, inputs, 5, lambda m: m[0].weight.data.clamp_(-0.1, 0.1))

    members, (model, optimizer) = team(client), alone()
    together(members, clamped)
    clamped(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_a_new_session_starts_from_the_state_that_all_load(client):
    def resume(model, optimizer, inputs):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        fit(model, optimizer, inputs)

    model, optimizer = alone()
    fit(model, optimizer, INPUTS)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    together(members := team(client), resume)
    fit(model, optimizer, INPUTS)
    assert_all_match(members, model)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_restarted_worker_does_not_rewind_the_others(client, caplog, model_first):
    members = team(client)
    together(members, fit)
    weights, state = copy.deepcopy((members[2][0].state_dict(), members[2][1].state_dict()))
    together(members, fit)
    model, optimizer = members[2] = join(client, members[0][1].id, 2)
    loads = [(model, weights), (optimizer, state)]
    for target, loaded in loads if model_first else reversed(loads):
        target.load_state_dict(loaded)
        optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does in between.
    if not model_first:
        fit(model, optimizer, SHARDS[2], steps=1)
        assert optimizer.last is None
    assert "rewind=True" in caplog.text
    together(members, fit)
    expected, local = alone()
    fit(expected, local, INPUTS, 9)
    assert_all_match(members, expected)


def test_all_go_back_on_request(client):
    def rewind(model, optimizer, inputs):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state, rewind=True)
        fit(model, optimizer, inputs)

    members = team(client)
    together(members, fit)
    weights, state = copy.deepcopy((members[0][0].state_dict(), members[0][1].state_dict()))
    together(members, fit)
    together(members, rewind)
    expected, local = alone()
    fit(expected, local, INPUTS, 6)
    assert_all_match(members, expected)


def test_an_async_workers_change_does_not_undo_the_others_steps(client):
    (slow_model, slow), (model, optimizer) = team(client, 2, {"mode": "async"})
    train(model, optimizer, range(3))
    slow_model[2].bias.data.fill_(9)
    slow.param_groups[0]["lr"] = 0.0
    train(slow_model, slow, [0])
    model[2].bias.data.fill_(9)
    assert_same(slow_model, model)


def test_a_worker_that_closes_is_not_waited_for(client):
    (model, optimizer), (_, finished) = team(client, 2)
    finished.close()
    train(model, optimizer, [0])
    assert optimizer.last.applied


def test_parameters_can_be_unfrozen_but_not_added(client, monkeypatch):
    monkeypatch.setenv("RANK", "7")
    model, (expected, local) = perceptron(), alone()
    model[0].requires_grad_(False)
    optimizer = RemoteOptimizer(
        model.parameters(), "adamw", client=client, id="unfreezes", workers=1, **ADAMW
    )
    with pytest.raises(Invalid, match="all of them at the start"):
        optimizer.add_param_group({"params": torch.zeros(1)})
    train(model.requires_grad_(True), optimizer, [0])
    train(expected, local, [0])
    assert_close(model, expected)
    assert [each["name"] for each in optimizer.session().info()["roster"]["members"]] == ["7"]


def test_a_restarted_worker_that_loads_only_its_model_sets_nobody_back(client, caplog):
    id = secrets.token_hex(8)
    model, optimizer = join(client, id, 0, {"mode": "async"})
    train(model, optimizer, range(3))
    restarted, its_optimizer = join(client, id, 1, {"mode": "async"})
    restarted.load_state_dict(perceptron().state_dict())
    train(restarted, its_optimizer, [3])
    assert_same(restarted, model)
    assert "takes theirs" in caplog.text


@pytest.mark.parametrize("schedule", [None, {"name": "exponential", "steps": 1, "factor": 0.9}])
def test_a_restarted_workers_scheduler_leaves_the_rate_alone(client, schedule):
    def scheduled(model, optimizer, inputs):
        if optimizer not in schedulers:
            schedulers[optimizer] = LambdaLR(optimizer, lambda step: (step + 1) / 8)
        fit(model, optimizer, inputs, after_step=lambda _: schedulers[optimizer].step())

    members, schedulers = team(client, schedule=schedule), {}
    together(members, scheduled)
    members[0] = join(client, members[0][1].id, 0, schedule=schedule)
    together(members, scheduled)
    rates = [point["lr"] for point in members[0][1].session().history()]
    factor = schedule["factor"] if schedule else 1
    assert rates == pytest.approx([ADAMW["lr"] * (k + 1) / 8 * factor**k for k in range(6)])


@pytest.mark.parametrize(
    "order", ["model, make, state", "make, model, state", "make, state, model"]
)
@pytest.mark.parametrize("saved_after", [3, 6])
def test_a_team_that_restarts_whole_goes_back_to_its_checkpoint(client, order, saved_after):
    def restart(worker):
        model = perceptron(seed=7 + worker)
        if order.startswith("model"):
            model.load_state_dict(weights)
        run = {"id": id, "workers": 3, "worker": worker}
        return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)

    def resume(model, optimizer, inputs):
        if order == "make, model, state":
            model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        if order.endswith("model"):
            model.load_state_dict(weights)
        fit(model, optimizer, inputs)

    members = team(client)
    for done in (3, 6):
        together(members, fit)
        if done == saved_after:
            weights, state = copy.deepcopy([each.state_dict() for each in members[0]])
    id = members[0][1].id
    together(members := list(map(restart, range(3))), resume)
    expected, local = alone()
    fit(expected, local, INPUTS, saved_after + 3)
    assert_all_match(members, expected)
    steps = [point["step"] for point in client.session(id).history()]
    assert steps == list(range(1, saved_after + 4))


def test_a_team_that_starts_over_from_unlike_weights_stays_in_step(client):
    together(members := team(client), fit)
    id = members[0][1].id
    for _, optimizer in members:
        optimizer.close()
    together(members := [join(client, id, worker, resume=False) for worker in range(3)], fit)
    assert client.session(id).info()["updates"] == 3
    assert_all_match(members, members[0][0])


def test_an_edit_of_the_state_that_all_make_counts_once(client):
    def halving(model, optimizer, inputs):
        def halve(model):
            optimizer.state[model[0].weight]["exp_avg"].mul_(0.5)
            model[2].bias.data.mul_(0.5)

        fit(model, optimizer, inputs, 4, halve)

    members, (model, optimizer) = team(client), alone()
    together(members, halving)
    halving(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_an_edit_of_the_state_that_could_undo_others_steps_is_refused_once(client):
    (model, optimizer), _ = team(client, 2, {"mode": "async"})
    train(model, optimizer, [0])
    optimizer.state.clear()
    with pytest.raises(Conflict, match="rewind=True"):
        train(model, optimizer, [1])
    train(model, optimizer, [1])
    assert optimizer.state[model[0].bias]["step"] == 2


def test_a_single_caller_cannot_start_a_teams_run_over(client):
    (_, optimizer), _ = team(client, 2)
    with pytest.raises(Conflict, match="workers"):
        RemoteOptimizer(
            perceptron().parameters(),
            "adamw",
            client=client,
            id=optimizer.id,
            resume=False,
            **ADAMW,
        )


def deafen(optimizer):
    """It answers no roll call, as if its process were dead or paused."""
    optimizer._remote.adapter.team.close()


def saved(member):
    return copy.deepcopy([each.state_dict() for each in member])


def load(member, checkpoint):
    for target, state in zip(member, copy.deepcopy(checkpoint), strict=True):
        target.load_state_dict(state)
    return member


def fit_all(members, steps):
    """Each steps in a thread of its own, on its shard."""
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda member, shard: fit(*member, shard, steps), members, SHARDS))


def rates(optimizer):
    return [point["lr"] / ADAMW["lr"] for point in optimizer.session().history()]


def test_a_silent_survivor_is_not_set_back(client, caplog):
    fit_all(members := team(client, 2), 3)
    survivor, session = members[0], members[0][1].session()
    deafen(survivor[1])
    restarted = join(client, session.id, 1, 2, resume=False)
    session.patch(workers={"timeout_seconds": 0.1})
    with pytest.raises(WorkersMissing, match=r"'0'.*rewind=True") as raised:
        fit(*restarted, SHARDS[1], 1)
    assert raised.value.facts["missing"] == ["0"]
    session.patch(workers={"timeout_seconds": 60})
    caplog.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fit, *restarted, SHARDS[1], 2)
        wait_until(lambda: "waits up to" in caplog.text, "it waits")
        fit(*survivor, SHARDS[0], 2)
        waiting.result()
    assert session.info()["updates"] == 5
    assert_same(restarted[0], survivor[0])


@pytest.mark.parametrize(
    "workers", [ASYNC, {"mode": "sync", "count": 2, "quorum": 1, "grace_seconds": 0}]
)
def test_a_rerun_worker_does_not_undo_what_another_has_finished(client, caplog, workers):
    finished, crashed = team(client, 2, workers | {"timeout_seconds": 0.1})
    train(*crashed, [0])
    checkpoint = saved(crashed)
    train(*finished, range(4))
    finished[1].close()
    updates = (session := client.session(finished[1].id)).info()["updates"]
    rerun = load(join(client, session.id, 1, workers | {"timeout_seconds": 0.1}), checkpoint)
    train(*rerun, [1])
    assert session.info()["updates"] == updates
    assert_same(rerun[0], finished[0])
    assert "is not set back" in caplog.text


def test_a_team_that_is_set_back_says_so(client, caplog):
    fit_all(members := team(client, 2), 2)
    id = members[0][1].id
    for _, optimizer in members:
        optimizer.close()
    fit_all([join(client, id, worker, 2, resume=False) for worker in range(2)], 1)
    assert "set back from 2 steps to 0" in caplog.text


def test_a_team_that_restarts_too_far_apart_is_told_so(client):
    fit_all(members := team(client, 2), 1)
    checkpoint, id = saved(members[0]), members[0][1].id
    fit_all(members, 1)
    early = load(join(client, id, 0, 2), checkpoint)
    late = load(join(client, id, 1, 2), checkpoint)
    with pytest.raises(Conflict, match="'0' did so earlier"):
        fit(*late, SHARDS[1], 1)
    assert early[1].session().info()["updates"] == 2


def test_a_worker_that_has_joined_but_not_stepped_can_still_go_back_with_the_rest(client):
    fit_all(members := team(client, 2), 1)
    checkpoint, id = saved(members[0]), members[0][1].id
    fit_all(members, 2)
    restarted = [join(client, id, worker, 2, resume=False) for worker in range(2)]
    fit_all([load(member, checkpoint) for member in restarted], 1)
    assert client.session(id).info()["updates"] == 2


@pytest.mark.parametrize("resume", [None, True])
def test_a_team_that_restarts_without_a_checkpoint_sets_its_own_rate(client, caplog, resume):
    fit_all(members := team(client, 2), 1)
    members = [join(client, members[0][1].id, worker, 2, resume=resume) for worker in range(2)]
    for _, optimizer in members:
        optimizer.param_groups[0]["lr"] *= 2
    fit_all(members, 2)
    assert rates(members[0][1]) == [1, 2, 2]
    warnings = ["resume=False" in text and "resume=True" in text for text in caplog.messages]
    assert warnings == ([] if resume else [True, True])


@pytest.mark.parametrize(
    "workers", [ASYNC, {"mode": "ssp", "count": 2, "max_lead": 9}], ids=["async", "ssp"]
)
def test_a_restarted_workers_rate_counts_only_once_it_has_caught_up(client, caplog, workers):
    survivor, _ = team(client, 2, workers)
    survivor[1].param_groups[0]["lr"] *= 2
    train(*survivor, [0])
    restarted = join(client, survivor[1].id, 1, workers)
    restarted[1].param_groups[0]["lr"] *= 4
    train(*restarted, [1, 2])
    assert restarted[1].catch_up() == 3
    train(*restarted, [3])
    assert rates(survivor[1]) == [2, 2, 2, 4]
    assert caplog.text.count("are ignored") == 1


def test_the_rate_stays_once_all_have_restarted_in_turn(client):
    members = team(client, 2)
    for _, optimizer in members:
        optimizer.param_groups[0]["lr"] *= 2
    fit_all(members, 1)
    for worker in range(2):
        members[worker] = join(client, members[0][1].id, worker, 2)
        fit_all(members, 1)
    assert rates(members[0][1]) == [2, 2, 2]


@pytest.mark.parametrize("names", [(0, 1, 2), (3, 4, 5)])
def test_a_team_that_is_killed_within_a_round_resumes_the_same_run(client, service, names):
    together(members := team(client), fit)
    id = members[0][1].id
    for _, optimizer in members:
        deafen(optimizer)
    session = client.session(id)
    session.patch(workers={"timeout_seconds": 0.01})
    model = members[0][0]
    model.zero_grad()
    model(SHARDS[0]).square().mean().backward()
    grads = dict(
        zip(session.layout.names, (p.grad.numpy() for p in model.parameters()), strict=True)
    )
    with Client(service.url, patience=0) as dying, pytest.raises(WorkersMissing):
        dying.session(id, worker=0).step(grads, weight=len(SHARDS[0]))
    session.patch(workers={"timeout_seconds": 60})

    def go_on(model, optimizer, inputs):
        if inputs is SHARDS[0] and not names[0]:
            wait_until(lambda: client.session(id).info()["updates"] > 3, "the round closes")
        fit(model, optimizer, inputs, 5 - optimizer.catch_up())

    together(members := [join(client, id, name, resume=True) for name in names], go_on)
    expected, local = alone()
    fit(expected, local, INPUTS, 5)
    assert_all_match(members, expected)
    assert [point["step"] for point in session.history()] == [1, 2, 3, 4, 5]


def test_a_checkpoints_weights_outlast_those_of_a_run_that_never_began(client):
    expected, local = alone()
    fit(expected, local, INPUTS)
    weights, state = saved((expected, local))
    _, aborted = join(client, secrets.token_hex(8), 9, 1)
    (model := perceptron()).load_state_dict(weights)
    run = {"id": aborted.id, "workers": 1, "worker": 0}
    optimizer = RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)
    optimizer.load_state_dict(state)
    fit(model, optimizer, INPUTS)
    fit(expected, local, INPUTS)
    assert_close(model, expected)


@pytest.mark.parametrize("end", [RemoteOptimizer.close, deafen, None])
def test_starting_over_takes_the_first_workers_weights_only_while_it_lives(client, end):
    first, its_optimizer = join(client, secrets.token_hex(8), 0, ASYNC, resume=False)
    if end:
        end(its_optimizer)
    model, optimizer = join(client, its_optimizer.id, 1, ASYNC, resume=False)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [0])
    assert_same(model, perceptron(seed=1) if end else first)


def test_a_late_worker_that_rewinds_its_state_first_costs_no_gradient(client):
    def rewind(model, optimizer, inputs):
        if inputs is SHARDS[2]:
            wait_until(lambda: roster()["waiting_for"] == ["2"], "the others wait")
        optimizer.load_state_dict(state, rewind=True)
        if inputs is SHARDS[2]:
            wait_until(lambda: roster()["waiting_for"] == ["2"], "they wait again")
        model.load_state_dict(weights)
        fit(model, optimizer, inputs)

    def roster():
        return client.session(members[0][1].id).info()["roster"]

    together(members := team(client), fit)
    weights, state = saved(members[0])
    together(members, fit)
    together(members, rewind)
    expected, local = alone()
    fit(expected, local, INPUTS, 6)
    assert_all_match(members, expected)


def test_one_workers_edit_of_the_state_outlasts_the_others_new_weights(client):
    def change(model, optimizer, inputs):
        model[2].bias.data.mul_(0.5)
        if inputs is SHARDS[2]:
            session = client.session(optimizer.id)
            wait_until(lambda: session.info()["roster"]["waiting_for"] == ["2"], "the others wait")
            optimizer.state.clear()
        fit(model, optimizer, inputs, 1)

    together(members := team(client), fit)
    together(members, change)
    model, optimizer = members[0]
    assert optimizer.state[model[0].bias]["step"] == 1
