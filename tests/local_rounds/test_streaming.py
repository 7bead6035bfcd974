"""Rounds that sync in fragments and in the background."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy

import numpy as np
import pytest
import torch

from gradwire import Invalid, LocalRounds, Unreachable
from gradwire.local_rounds.streaming.plan import Plan
from gradwire.local_rounds.streaming.settings import in_updates
from gradwire_service.optim import SCHEDULES
from gradwire_service.optim.schedule import Progress
from tests.client.ctrl_c import CtrlC
from tests.client.models import bits
from tests.client.test_interruptions import pytestmark as after_ctrl_c
from tests.local_rounds.outer import Outer
from tests.local_rounds.plain_stream import PlainStream
from tests.optim.settings import SCHEDULE_SETTINGS
from tests.support.proxy import drop_reply, drop_request, relay

pytestmark = [pytest.mark.slow, after_ctrl_c]
SIZES = {"a": 6, "b": 2, "c": 4, "norm.running_var": 2, "d": 4}
FRAGMENTS = {1: [list(SIZES)], 3: [["a"], ["b", "c"], ["norm.running_var", "d"]]}
PAIR = {"mode": "sync", "count": 2}
STREAM = {"local_steps": 6, "fragments": 3, "delay": 1}


def new_model():
    return {name: np.linspace(1, 2, size) for name, size in SIZES.items()}


def train(model, rank, step):
    """A step that depends on the weights, so that a merge at the wrong time shows later."""
    for name, w in model.items():
        model[name] = w - 0.1 * (w - rank - 2) * (1.5 + np.sin(step + w))


def run(rounds, model, steps, rank=0):
    for step in steps:
        train(model, rank, step)
        rounds.step(weight=rank + 1)
    return model


def assert_close(model, expected):
    for name, array in model.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-11, err_msg=name)


def hold_steps(proxy):
    """Keeps steps from the service until the returned event is set."""
    released = threading.Event()

    def held(exchange):
        released.wait(60)
        relay(exchange)

    proxy.choose = lambda exchange: held if "/step" in exchange.path else relay
    return released


@pytest.mark.parametrize(
    ("fragments", "timing"),
    [
        (3, {"local_steps": 7, "delay": 2}),
        (3, {"local_steps": 7, "delay": 1, "mix": 0.3}),
        (3, {"local_steps": 3}),
        (1, {"local_steps": 4, "delay": 4}),
    ],
)
def test_a_sync_team_gives_the_plain_algorithms_numbers(client, id, fragments, timing):
    def work(rank):
        team = {"id": id, "worker": rank, "workers": PAIR, "fragments": fragments}
        with LocalRounds(client, model := new_model(), "diloco", **team, **timing) as rounds:
            return [deepcopy(run(rounds, model, [step], rank)) for step in range(23)]

    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(work, range(2)))
    outer = Outer("diloco", new_model())
    team = [PlainStream(outer.x, FRAGMENTS[fragments], **timing) for _ in range(2)]
    for step in range(23):
        for rank, plain in enumerate(team):
            train(plain.local, rank, step)
            plain.time += 1
            plain.merge_if_due()
        if team[0].is_due:
            first, second = (plain.send() for plain in team)
            outer.step({name: (first[name] + 2 * second[name]) / 3 for name in first})
            for plain in team:
                plain.receive(outer.x)
                plain.merge_if_due()
        for rank, plain in enumerate(team):
            assert_close(models[rank][step], plain.local)


@pytest.mark.parametrize("workers", [{"mode": "async"}, {"mode": "ssp", "count": 3, "max_lead": 1}])
def test_workers_that_do_not_wait_take_the_others_progress_at_each_merge(client, id, workers):
    models, outer = [new_model() for _ in range(3)], Outer("diloco", new_model(), period=3)
    team = [
        LocalRounds(client, model, "diloco", id=id, worker=rank, workers=workers, **STREAM)
        for rank, model in enumerate(models)
    ]
    plains = [PlainStream(outer.x, FRAGMENTS[3], 6, delay=1) for _ in team]
    for step in range(20):
        for rank, (rounds, model, plain) in enumerate(zip(team, models, plains, strict=True)):
            run(rounds, model, [step], rank)
            rounds.catch_up()  # This waits for the exchange, which fixes the order of updates.
            train(plain.local, rank, step)
            plain.time += 1
            plain.merge_if_due()
            if plain.is_due:
                outer.step(outer.as_sent(plain.send(), 4 / 27))
                plain.receive(outer.x)
            assert_close(model, plain.local)


def test_one_fragment_without_delay_has_the_bits_of_whole_rounds(client):
    streamed = LocalRounds(client, first := new_model(), "diloco", local_steps=3)
    whole = LocalRounds(client, second := new_model(), "diloco")
    for step in range(9):
        run(streamed, first, [step])
        train(second, 0, step)
        if step % 3 == 2:
            whole.sync()
        assert bits(first) == bits(second)


def test_training_goes_on_while_a_fragment_is_under_way(impatient, proxy):
    rounds = LocalRounds(impatient, model := new_model(), local_steps=9, fragments=3, delay=3)
    released = hold_steps(proxy)
    run(rounds, model, range(5))
    assert rounds.session.info()["updates"] == 0
    with ThreadPoolExecutor(1) as pool:
        merging = pool.submit(rounds.step)
        with pytest.raises(TimeoutError):
            merging.result(0.05)
        released.set()
        assert merging.result().applied
    rounds.close()
    assert (rounds.local_step, rounds.session.info()["updates"]) == (6, 2)


@pytest.mark.parametrize("fault", [drop_request, drop_reply])
def test_the_threads_error_is_raised_at_the_merge_and_a_retry_counts_once(
    client, impatient, proxy, fault
):
    expected = run(LocalRounds(client, model := new_model(), "diloco", **STREAM), model, range(9))
    rounds = LocalRounds(impatient, model := new_model(), "diloco", **STREAM)
    proxy.choose = lambda exchange: fault if "/step" in exchange.path else relay
    run(rounds, model, range(2))
    with pytest.raises(Unreachable):
        run(rounds, model, [2])
    proxy.choose = lambda _: relay
    assert rounds.step().applied
    assert bits(run(rounds, model, range(3, 9))) == bits(expected)


def test_a_refused_fragment_is_taken_anew_from_the_model(client):
    rounds = LocalRounds(client, model := new_model(), **STREAM)
    model["a"][:] = np.nan
    assert rounds.step() is rounds.step() is None
    with pytest.raises(Invalid, match="'a' holds NaN"):
        rounds.step()
    model["a"][:] = 7
    assert rounds.step().applied
    assert (rounds.local_step, rounds.session.params()["a"].tolist()) == (3, [7] * 6)


def test_ctrl_c_anywhere_changes_no_bit(client):
    settings = {"local_steps": 3, "fragments": 3, "delay": 1, "optimizer": {"momentum": 0.5}}
    calm = LocalRounds(client, expected := new_model(), "diloco", **settings)
    rounds = LocalRounds(client, model := new_model(), "diloco", **settings)
    for place in itertools.count():
        run(calm, expected, [place])
        train(model, 0, place)
        try:
            with CtrlC(place) as ctrl_c:
                reply = rounds.step()
        except KeyboardInterrupt:
            reply = rounds.step()
        assert place == 0 or reply.step == place
        assert bits(model) == bits(expected)
        if place > 20 and not ctrl_c.pressed:
            break


def test_a_late_worker_takes_its_teams_weights_and_turn(client, id):
    workers = {**PAIR, "quorum": 1, "grace_seconds": 0}
    models = new_model(), new_model()
    quick, late = (
        LocalRounds(client, model, id=id, worker=rank, workers=workers, **STREAM)
        for rank, model in enumerate(models)
    )
    run(quick, models[0], range(9))
    run(late, models[1], range(2), rank=1)
    reply = late.step()
    assert (reply.applied, reply.replaced, late.local_step) == (False, True, quick.local_step)
    assert bits(models[1]) == bits(before := quick.session.params())
    run(late, models[1], range(2), rank=1)
    after = late.session.params()
    assert [name for name in after if (after[name] != before[name]).any()] == FRAGMENTS[3][1]


def test_a_worker_that_joins_in_mid_round_starts_at_its_teams_turn(client, id):
    team = {"id": id, "workers": {"mode": "sync", "count": 1}, **STREAM}
    with LocalRounds(client, model := new_model(), worker=0, **team) as first:
        run(first, model, range(10))
    second = LocalRounds(client, model := new_model(), worker=1, **team)
    assert (second.local_step, second.catch_up()) == (10, 1)
    before = second.session.params()
    run(second, model, range(2))
    after = second.session.params()
    assert [name for name in after if (after[name] != before[name]).any()] == FRAGMENTS[3][2]


def test_a_restore_to_the_same_weights_costs_no_turn(client, id):
    team = {"id": id, "workers": {"mode": "sync", "count": 1}, "worker": 0, **STREAM}
    expected = run(LocalRounds(client, model := new_model(), "diloco", **STREAM), model, range(9))
    rounds = LocalRounds(client, model := new_model(), "diloco", **team)
    run(rounds, model, range(3))
    rounds.load_state_dict(rounds.state_dict(), rewind=True)
    client.session(id).restore(rounds.session.checkpoint())  # As another restarted worker does.
    assert bits(run(rounds, model, range(3, 9))) == bits(expected)


@pytest.mark.parametrize("has_rewound", [False, True])
def test_a_restore_to_other_weights_drops_the_training(client, id, has_rewound):
    team = {"id": id, "workers": {"mode": "sync", "count": 1}, "worker": 0, **STREAM}
    rounds = LocalRounds(client, model := new_model(), "diloco", **team)
    checkpoint = rounds.session.checkpoint()
    run(rounds, model, range(3))
    if has_rewound:  # Such a worker still takes part in its next round, with no weight.
        rounds.load_state_dict(rounds.state_dict(), rewind=True)
    client.session(id).restore(checkpoint)
    assert bits(run(rounds, model, range(3, 5))) == bits(new_model())


@pytest.mark.parametrize("way", ["close", "leave", "error"])
def test_a_worker_that_leaves_in_flight_stays_out(client, impatient, proxy, id, way):
    team = {"id": id, "worker": 0, "workers": {"mode": "sync", "count": 1}}
    rounds = LocalRounds(impatient, model := new_model(), **team, **STREAM)
    run(rounds, model, range(3))
    released, earlier = hold_steps(proxy), set(threading.enumerate())
    sent = run(rounds, model, [3])["b"].copy()
    if way == "error":
        with suppress(ZeroDivisionError), rounds:
            raise ZeroDivisionError
        released.set()
    else:
        threading.Timer(0.05, released.set).start()
        rounds.close() if way == "close" else rounds.session.leave()
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "gradwire-fragment":
            thread.join()
    session = client.session(id)
    assert [member["state"] for member in session.settings["roster"]["members"]] == ["left"]
    np.testing.assert_allclose(session.params()["b"], sent)


def test_a_fragment_is_not_sent_again_once_its_whole_team_has_left(client, id):
    team = {"id": id, "workers": {"mode": "sync", "count": 3}, **STREAM}
    models, earlier = [new_model() for _ in range(3)], set(threading.enumerate())
    first, *others = (LocalRounds(client, m, worker=n, **team) for n, m in enumerate(models))
    run(first, models[0], range(2))
    while not first.session.info()["roster"]["members"]:
        time.sleep(0.01)
    for rounds in first, *others:
        with suppress(ZeroDivisionError), rounds:
            raise ZeroDivisionError
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "gradwire-fragment":
            thread.join(10)
    assert {member["state"] for member in first.session.info()["roster"]["members"]} <= {"left"}


@pytest.mark.parametrize("wire", ["int8", "int4", {"name": "top_k", "fraction": 0.3}])
@pytest.mark.parametrize("workers", [None, {"mode": "sync", "count": 1}, {"mode": "async"}])
def test_a_lossy_run_resumes_in_flight_with_the_same_bits(client, id, wire, workers):
    settings = {"wire": wire, **STREAM, **({"workers": workers, "worker": 0} if workers else {})}
    calm = LocalRounds(client, expected := new_model(), "diloco", **settings)
    run(calm, expected, range(20))
    with LocalRounds(client, model := new_model(), "diloco", id=id, **settings) as rounds:
        run(rounds, model, range(8))
        state = rounds.state_dict()
        run(rounds, model, range(3))
    rounds = LocalRounds(client, model := new_model(), "diloco", id=id, **settings)
    rounds.load_state_dict(state)
    assert bits(run(rounds, model, range(8, 20))) == bits(expected)


def test_a_checkpoint_of_the_session_holds_the_rounding_error(client):
    rounds = LocalRounds(client, model := new_model(), wire="int8", **STREAM)
    run(rounds, model, range(8))
    restored = client.restore(rounds.session.checkpoint())
    assert rounds.session.rounding_error.any()
    np.testing.assert_array_equal(restored.rounding_error, rounds.session.rounding_error)


def test_a_dead_worker_can_be_removed_while_a_fragment_waits_for_it(client, id):
    rounds = LocalRounds(client, model := new_model(), id=id, worker=0, workers=PAIR, **STREAM)
    run(rounds, model, range(2))
    while not rounds.session.info()["roster"]["members"]:
        time.sleep(0.01)
    rounds.session.leave(1)
    assert rounds.step().applied


def test_workers_with_different_fragments_are_warned(client, id, caplog):
    def work(fragments):
        team = {"id": id, "worker": fragments, "workers": PAIR, "fragments": fragments}
        rounds = LocalRounds(client, model := new_model(), local_steps=fragments, **team)
        run(rounds, model, [0])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [1, 3]))
    assert "the same fragments" in caplog.text


def test_sync_brings_the_model_to_the_sessions_weights(client):
    rounds = LocalRounds(client, model := new_model(), **STREAM)
    trained = {name: w.copy() for name, w in run(rounds, model, range(8)).items()}
    assert rounds.sync().applied
    assert bits(model) == bits(rounds.session.params())
    assert_close(model, trained)  # Alone, FedAvg moves nothing.
    assert (rounds.catch_up(), rounds.local_step) == (2, 14)


@pytest.mark.parametrize("team", [{}, {"worker": 0, "workers": {"mode": "sync", "count": 1}}])
def test_a_frozen_fragment_stays_still_and_keeps_its_turn(client, team):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, bias=False) for _ in range(2)))
    rounds = LocalRounds(client, model, "diloco", local_steps=2, fragments=2, **team)
    for step in range(8):
        if step == 3:
            frozen = model[0].requires_grad_(False).weight.clone()
        for param in model.parameters():
            param.data += param.requires_grad
        assert rounds.step().applied
    assert torch.equal(model[0].weight, frozen)
    assert rounds.catch_up() == 4
    rounds.session.patch(optimizer="lamb")
    with pytest.raises(Invalid, match="All tensors of a fragment are frozen"):
        rounds.step()


def test_a_variance_stays_positive_though_it_falls_during_the_delay(client, id):
    def work(rank):
        model = {"running_var": np.ones(1)}
        rounds = LocalRounds(
            client, model, id=id, worker=rank, workers=PAIR, local_steps=1, delay=1
        )
        for variance in [1.0 if rank else 0.01, 0.01]:
            model["running_var"][:] = variance
            rounds.step()
        lowest = model["running_var"].item()
        rounds.close()
        return lowest

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [pytest.approx(0.505)] * 2


@pytest.mark.parametrize(
    "schedule", [s for s in SCHEDULE_SETTINGS if s["name"] != "hunt"] + [{"name": "cyclic"}]
)
def test_every_schedule_takes_as_many_rounds_as_without_fragments(schedule):
    plan = Plan(6, 3, 0, None)
    for options in schedule | {"warmup_steps": 0}, {"name": "constant", "warmup_steps": 9}:
        kind = SCHEDULES[options["name"]]
        whole = kind.model_validate(options)
        streamed = kind.model_validate(in_updates({"schedule": options}, plan, {})["schedule"])
        for k in range(2, 30):  # The corners of `one_cycle` come a step or two before their share.
            near = [streamed.rate(0.1, 3 * k + offset, Progress()) for offset in range(-2, 7)]
            assert 0.999 * min(near) <= whole.rate(0.1, k, Progress()) <= 1.001 * max(near)
    assert set(SCHEDULES) == {each["name"] for each in SCHEDULE_SETTINGS}


def test_settings_and_patches_count_rounds(client):
    schedule = {"name": "piecewise", "boundaries": [1], "values": [1, 0.5]}
    team = {"worker": 0, "workers": {"mode": "ssp", "count": 1, "max_lead": 2}}
    rounds = LocalRounds(
        client, model := new_model(), schedule=schedule, ema=0.729, **team, **STREAM
    )
    run(rounds, model, range(12))
    assert [point["lr"] for point in rounds.session.history()] == [1] * 3 + [0.5] * 3
    info = rounds.session.patch(schedule={"name": "plateau", "every": 2})
    assert (info["schedule"]["every"], info["workers"]["max_lead"]) == (6, 6)
    assert info["ema"] == pytest.approx(0.9)
    with pytest.raises(Invalid, match="accumulate would combine"):
        rounds.session.patch(accumulate=2)


@pytest.mark.parametrize(
    ("sizes", "fragments", "expected"),
    [
        ([1] * 8, 4, [2, 2, 2, 2]),
        ([100, 1, 1, 1, 1], 3, [100, 2, 2]),
        ([1, 1, 1, 100], 3, [2, 1, 100]),
        ([3, 4, 1, 4, 2, 4], 3, [7, 5, 6]),
        ([0, 0, 5], 3, [0, 0, 5]),
    ],
)
def test_fragments_are_runs_of_about_equal_size(sizes, fragments, expected):
    runs = Plan(8, fragments, 0, None).split(sizes)
    assert [place for each in runs for place in each] == list(range(len(sizes)))
    assert all(runs)
    assert [sum(sizes[place] for place in each) for each in runs] == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"local_steps": None}, "need local_steps"),
        ({"local_steps": 2.5}, "local_steps must be a whole number"),
        ({"fragments": 0}, "fragments must be a whole number from 1"),
        ({"local_steps": 2}, "only 2 local_steps"),
        ({"fragments": 6}, "only 5 tensors"),
        ({"delay": 3}, "at most local_steps // fragments, which is 2"),
        ({"mix": 1}, "less than 1"),
        ({"accumulate": 2}, "accumulate would combine"),
        ({"clip": {"norm": 1}}, "clip.norm"),
        ({"schedule": "Hunt", "fragments": 1}, "hunt schedule"),
        ({"schedule": {"name": "linear", "total_steps": "many"}}, "total_steps"),
    ],
)
def test_what_cannot_stream_is_refused_before_a_session_is_made(client, id, arguments, cause):
    with pytest.raises(Invalid, match=cause):
        LocalRounds(client, new_model(), id=id, **STREAM | arguments)
    assert id not in [session["id"] for session in client.sessions()]


def test_calls_and_states_of_the_other_kind_are_refused(client):
    whole = LocalRounds(client, new_model())
    with pytest.raises(Invalid, match="Give it local_steps"):
        whole.step()
    with pytest.raises(Invalid, match="fragments=1, and here it is 3"):
        LocalRounds(client, new_model(), **STREAM).load_state_dict(whole.state_dict())
    delayed = LocalRounds(client, model := new_model(), local_steps=1, delay=1)
    run(delayed, model, [0])
    with pytest.raises(Invalid, match="an exchange to merge"):
        whole.load_state_dict(delayed.state_dict())
