"""`clip.each` and `privacy`, through a real service."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import dp_accounting
import httpx
import numpy as np
import pytest
import safetensors.numpy
import torch

from gradwire import Client, Conflict, Invalid, Rows
from gradwire.checkpoint import Checkpoint
from gradwire.torch import RemoteOptimizer
from tests.support.service import Service

SGD = {"name": "sgd", "lr": 1}
PRIVATE = {"optimizer": SGD, "clip": {"each": 2}, "privacy": {"noise_multiplier": 3, "delta": 1e-5}}
FAINT = PRIVATE | {"privacy": {"noise_multiplier": 1e-9, "delta": 1e-5}}


def epsilon_after(*multipliers):
    together = sum(multiplier**-2 for multiplier in multipliers) ** -0.5
    return pytest.approx(dp_accounting.get_epsilon_gaussian(together, 1e-5), rel=1e-6)


def spent(session):
    return session.info()["privacy_spent"]["epsilon"]


def train(session, steps):
    for _ in range(steps):
        session.step([1.0])
    return session


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [-1.2, 3.6]), ("mean", [-0.3, 0.9]), ("median", [0, 1])],
)
def test_each_gradient_is_bounded_before_it_is_weighted(client, dtype, reduce, expected):
    settings = {"clip": {"each": 1}, "reduce": reduce, "accumulate": 3}
    session = client.create(np.zeros(2, dtype), optimizer=SGD, **settings)
    huge = np.finfo(dtype).max / 5
    session.step(np.array([-3 * huge, 4 * huge], dtype), weight=2)
    session.step(np.array([0, 1.5], dtype))
    assert -session.step(np.array([0, 1], dtype)) == pytest.approx(expected, rel=1e-6)


def test_a_small_gradient_and_averaged_tensors_are_left_as_they_are(client):
    groups = [{"match": ["mean"], "average": True}]
    params = {"w": np.zeros(1), "mean": np.zeros(1)}
    session = client.create(params, optimizer=SGD, clip={"each": 1}, groups=groups)
    assert session.step({"w": [0.3], "mean": [50.0]}) == {"w": -0.3, "mean": -50}
    assert session.step({"w": [4.0], "mean": [50.0]}) == {"w": -1, "mean": -50}


def test_a_clipped_gradient_cannot_pass_for_a_minimum(client):
    with pytest.raises(Invalid, match=r"stop.gtol cannot be used with clip.each"):
        client.create(np.zeros(1), clip={"each": 1e-3}, stop={"gtol": 0.01})


@pytest.mark.parametrize("wire", ["int8", {"name": "top_k", "fraction": 0.5}], ids=str)
def test_a_clipped_spike_does_not_come_back_as_rounding_error(client, wire):
    session = client.create(np.zeros(64), optimizer=SGD, clip={"each": 1}, wire={"up": wire})
    session.step(1e9 * np.random.default_rng(0).normal(size=64))
    for _ in range(4):
        deltas = session.step(np.zeros(64))
    assert np.linalg.norm(deltas) < 0.01


@pytest.mark.parametrize(("reduce", "divisor"), [("sum", 1), ("mean", 4)])
def test_the_noise_has_its_size_and_covers_what_nobody_sent(client, reduce, divisor):
    params = {"table": np.zeros((5000, 4)), "unsent": np.zeros(20_000)}
    session = client.create(params, **PRIVATE, reduce=reduce, accumulate=4)
    for _ in range(4):
        session.update(params, {"table": Rows(np.array([7]), np.zeros((1, 4)))})
    for values in params.values():
        assert values.std() == pytest.approx(3 * 2 / divisor, rel=0.04)


def test_no_weight_lets_a_gradient_outgrow_the_noise(client):
    session = client.create(np.zeros(1), **FAINT, accumulate=3)
    session.step([100.0], weight=1e15)
    session.step([100.0], weight=0)
    assert session.step([-1.0], weight=1e-3) == pytest.approx(-(2 - 1) / 2)


def test_epsilon_follows_the_updates_and_a_change_of_noise(client):
    session = client.create(np.zeros(1), **PRIVATE, accumulate=2)
    assert session.info()["privacy_spent"] == {"epsilon": 0, "delta": 1e-5}
    assert train(session, 7).last.epsilon == spent(session) == epsilon_after(3, 3, 3)
    for change in {"privacy": {"noise_multiplier": 1}}, {"clip": {"each": 0.1}}:
        with pytest.raises(Conflict, match="waiting for their noise"):
            session.patch(**change)
    train(session, 1).patch(privacy={"noise_multiplier": 1})
    assert spent(train(session, 2)) == epsilon_after(3, 3, 3, 3, 1)


@pytest.mark.parametrize(("names", "most"), [("abc", 1), ("aba", 2), ("aaa", 3)])
def test_a_worker_with_several_gradients_in_an_update_spends_more(client, names, most):
    session = client.create(np.zeros(1), **PRIVATE, accumulate=3, workers={"mode": "async"})
    for name in names:
        (worker := client.session(session.id, worker=name)).load(params := np.zeros(1))
        worker.update(params, [1.0])
    assert spent(session) == epsilon_after(3 / most)


def test_no_fork_restore_or_import_lowers_what_was_spent(client):
    early = (session := train(client.create(np.zeros(1), **PRIVATE), 1)).checkpoint()
    fork = train(session, 1).fork(privacy={"noise_multiplier": 100})
    assert spent(fork) == spent(client.restore(session.checkpoint())) == epsilon_after(3, 3)
    session.restore(early)
    session.set_params(np.zeros(1))
    assert spent(train(session, 1)) == epsilon_after(3, 3, 3)
    session.restore(train(fork, 1).checkpoint())
    assert spent(session) == epsilon_after(3, 3, 3, 100)


def test_privacy_cannot_be_taken_away(client):
    session = train(client.create(np.zeros(1), **PRIVATE), 1)
    for change in {"privacy": None}, {"privacy": {"delta": 0.1}}:
        other = client.create(np.zeros(1), **PRIVATE | {"privacy": None})
        other.patch(privacy=change["privacy"] and PRIVATE["privacy"] | change["privacy"])
        for attempt in (session.patch, session.fork):
            with pytest.raises(Conflict, match="privacy"):
                attempt(**change)
        with pytest.raises(Conflict, match="privacy"):
            session.restore(other.checkpoint())
    with pytest.raises(Invalid, match="needs a bound"):
        session.patch(clip=None)


class Script:
    """A torch program, which may be run again with other arguments."""

    def __init__(self, url):
        self.url, self.w = url, torch.zeros(2, requires_grad=True)

    def optimizer(self, multiplier=3, delta=1e-5, **arguments):
        privacy = multiplier and {"noise_multiplier": multiplier, "delta": delta}
        settings = {"clip": {"each": 1}, "privacy": privacy} if privacy else {}
        return RemoteOptimizer([self.w], "adam", url=self.url, **settings, **arguments)

    def spent_after(self, optimizer, steps):
        for _ in range(steps):
            optimizer.param_groups[0]["params"][0].grad = torch.ones(2)
            optimizer.step()
        return spent(optimizer.session())


def test_torch_keeps_its_spending_through_a_state_dict_and_a_copy(service):
    script = Script(service.url)
    script.spent_after(first := script.optimizer(), 1)
    first.session().patch(privacy={"noise_multiplier": 1})
    script.spent_after(first, 1)
    assert script.spent_after(copy.deepcopy(first), 1) == epsilon_after(3, 1, 1)
    (resumed := script.optimizer(20)).load_state_dict(state := copy.deepcopy(first.state_dict()))
    assert script.spent_after(resumed, 1) == epsilon_after(3, 1, 20)
    with pytest.raises(Invalid, match="run with privacy"):
        (public := script.optimizer(None)).load_state_dict(state)
        script.spent_after(public, 1)


def test_a_state_with_no_record_is_charged_for_all_its_updates(service):
    script = Script(service.url)
    script.w.grad = torch.ones(2)
    (local := torch.optim.Adam([script.w])).step()
    (remote := script.optimizer()).load_state_dict(local.state_dict())
    assert script.spent_after(remote, 1) == epsilon_after(3, 3)


def test_a_script_that_starts_over_under_its_id_keeps_the_account(service):
    script, named = Script(service.url), {"id": "starts-over-privately"}
    script.spent_after(first := script.optimizer(**named), 1)
    early = copy.deepcopy(first.state_dict())
    script.spent_after(first, 1)
    (second := script.optimizer(20, **named)).load_state_dict(early)
    assert script.spent_after(second, 1) == epsilon_after(3, 3, 20)
    third = script.optimizer(lr=0.5, resume=False, **named)
    assert script.spent_after(third, 1) == epsilon_after(3, 3, 20, 3)
    for arguments in {"multiplier": None}, {"delta": 0.1}:
        with pytest.raises(Conflict, match="must keep"):
            script.spent_after(script.optimizer(resume=False, **arguments, **named), 1)
    assert spent(third.session()) == epsilon_after(3, 3, 20, 3)


def test_a_joiner_is_told_if_the_noise_has_been_turned_down(client):
    session = client.create(np.zeros(1), **PRIVATE)
    session.patch(privacy={"noise_multiplier": 4})
    client.create(np.zeros(1), id=session.id, **PRIVATE)
    session.patch(privacy={"noise_multiplier": 0.1})
    with pytest.raises(Conflict, match=r"noise_multiplier is only 0\.1"):
        client.create(np.zeros(1), id=session.id, **PRIVATE)


def test_nothing_that_a_worker_can_read_holds_anothers_numbers(client, http):
    """Its gradient is just under the bound, so that clipping does not disguise it."""
    secret, workers = 1.2345678, {"mode": "sync", "count": 2}
    session = client.create(np.zeros(1), **PRIVATE, accumulate=2, workers=workers)
    path, seen = f"/v1/sessions/{session.id}", []

    def send(worker, step, value):
        fields = {"worker": worker, "step": step, "weight": value + 1, "loss": value}
        return http.post(f"{path}/step", json={**fields, "grads": {"w": [value]}})

    with ThreadPoolExecutor(2) as pool:
        for step in range(3):
            replies = pool.map(send, "ab", [step] * 2, [secret, 0.0])
            seen += [reply.raise_for_status().text for reply in replies]
    fork = session.fork()
    assert (session.info()["accumulated"], fork.info()["accumulated"]) == (1, 0)
    for each in (session, fork):
        file = each.checkpoint()
        assert not any("pending" in name for name in safetensors.numpy.load(file))
        seen += [json.dumps([each.info(), each.history()]), file.decode("latin-1")]
        assert Checkpoint.read(file).accumulated == 0
    assert not any(text in "".join(seen) for text in (".2345678", ".6172839", "fingerprint"))
    assert [point["loss"] for point in session.history()] == [None]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clip": {"norm": 1}}, "needs a bound on each gradient"),
        ({"reduce": "median"}, "reduce: median"),
        ({"groups": [{"match": ["w"], "average": True}]}, "an average group"),
        ({"optimizer": "newton"}, "hessian"),
        ({"optimizer": "lbfgs"}, "lbfgs cannot be used with clip"),
        ({"stop": {"gtol": 1}}, "stop, which goes by the loss"),
        ({"schedule": "hunt"}, "hunt schedule"),
        ({"schedule": {"name": "plateau", "every": 5}}, "plateau schedule"),
        ({"privacy": {"noise_multiplier": 0, "delta": 0.1}}, "noise_multiplier"),
        ({"privacy": {"noise_multiplier": 1}}, "delta"),
        ({"privacy": {"noise_multiplier": 1, "delta": 1}}, "delta"),
    ],
)
def test_what_the_noise_would_not_cover_is_refused(client, settings, cause):
    with pytest.raises(Invalid, match=cause):
        client.create(np.zeros(1), **PRIVATE | settings)


@pytest.mark.slow
def test_the_noise_is_the_same_on_a_resend_and_after_a_kill_but_in_no_fork(redis):
    with Service(redis=redis.url) as service, Client(service.url) as client:
        session = client.create(np.zeros(8), **PRIVATE | {"optimizer": "adam"})
        fork, body = session.fork(), {"step": 0, "grads": {"w": [1.0] * 8}}

        def send(each):
            url = f"{service.url}/v1/sessions/{each.id}/step"
            return httpx.post(url, json=body, trust_env=False).raise_for_status().json()

        first, file = send(session), safetensors.numpy.load(session.checkpoint())
        service.kill()
        service.start()
        assert send(session) == first and send(fork)["grad_norm"] != first["grad_norm"]
        np.testing.assert_equal(safetensors.numpy.load(session.checkpoint()), file)
        assert spent(session) == first["epsilon"] == epsilon_after(3)
