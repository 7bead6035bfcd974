"""A run whose session an operator restores, or whose name has a quota."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradwire import Client, Conflict, LostData, Unauthorized
from gradwire.torch import RemoteOptimizer
from tests.operations.tools import connect
from tests.support.service import Service
from tests.torch_adapter.twins import assert_close, perceptron, train

pytestmark = pytest.mark.slow

ROOMY, TIGHT = "roomy-secret", "tight-secret"
QUOTA = 16_000_000
SAME = {"Prefer": "session=same"}


@pytest.fixture(scope="module")
def shared(redis):
    names = f"roomy:{ROOMY},tight:{TIGHT} max_stored_bytes={QUOTA}"
    with Service(redis=redis.url, env={"GRADWIRE_TOKENS": names}) as service:
        yield service


@pytest.fixture
def roomy(shared):
    with Client(shared.url, ROOMY) as client:
        yield client


@pytest.fixture
def ahead(shared, roomy):
    """A model and its optimizer at step 4, whose store has gone back to a backup from step 2."""
    model = perceptron()
    optimizer = RemoteOptimizer(model.parameters(), client=roomy)
    train(model, optimizer, [0, 1])
    with connect(shared, ROOMY) as http:
        path = f"/v1/sessions/{optimizer.id}"
        backup = http.get(f"{path}/checkpoint", headers=SAME).content
        train(model, optimizer, [2, 3])
        saved = copy.deepcopy(optimizer.state_dict())
        http.delete(path).raise_for_status()
        http.put(f"{path}/checkpoint", content=backup, headers=SAME).raise_for_status()
    return model, optimizer, saved


def local_after(steps):
    model = perceptron()
    train(model, torch.optim.Adam(model.parameters()), range(steps))
    return model


def test_an_older_state_is_not_passed_off_as_the_models(ahead):
    model, optimizer, saved = ahead
    for call in (optimizer.state_dict, optimizer.catch_up, lambda: train(model, optimizer, [4])):
        with pytest.raises(LostData):
            call()
    optimizer.load_state_dict(saved)
    train(model, optimizer, [4])
    assert_close(model, local_after(5))


def test_changed_weights_do_not_hide_that_the_store_went_back(ahead, caplog):
    model, optimizer, _ = ahead
    for step in (4, 5):
        model[0].bias.data.add_(1)
        train(model, optimizer, [step])
    assert caplog.text.count("may not belong with the model's weights") == 1


def test_a_run_that_had_no_id_resumes_under_the_one_it_was_given(roomy, ahead):
    model = perceptron(seed=1)
    optimizer = RemoteOptimizer(model.parameters(), client=roomy, id=ahead[1].id, resume=True)
    train(model, optimizer, range(optimizer.catch_up(), 5))
    assert_close(model, local_after(5))


@pytest.mark.parametrize("workers", [None, 2])
def test_a_restore_over_a_live_run_is_reported(roomy, caplog, workers):
    id, models = f"live-{workers}", [perceptron() for _ in range(workers or 1)]
    optimizers = [
        RemoteOptimizer(
            model.parameters(), client=roomy, id=id, workers=workers, worker=workers and rank
        )
        for rank, model in enumerate(models)
    ]

    def step_all(steps):
        with ThreadPoolExecutor() as pool:
            list(pool.map(train, models, optimizers, [steps] * len(models)))

    step_all([0, 1])
    backup = roomy.session(id).checkpoint()
    step_all([2, 3])
    assert not caplog.text
    roomy.session(id).restore(backup)
    if not workers:
        optimizers[0].state_dict()
        assert "may not belong with the model's weights" in caplog.text
    step_all([4, 2])
    assert caplog.text.count("was restored or given other weights") == len(models)
    assert_close(models[0], local_after(3))


def test_a_run_that_grows_to_fit_its_quota_only_once_keeps_its_id(shared, caplog):
    model, local = (perceptron(hidden=25_000) for _ in range(2))
    with Client(shared.url, TIGHT) as client, connect(shared, TIGHT) as http:
        for each in (model, local):
            each.requires_grad_(False)[2].bias.requires_grad_(True)
        optimizer = RemoteOptimizer(model.parameters(), client=client, id="tune")
        for each, own in ((model, optimizer), (local, torch.optim.Adam(local.parameters()))):
            train(each, own, [0, 1])
            if own is optimizer:
                token = optimizer.session().create_token("viewer")["token"]
            train(each.requires_grad_(True), own, [2, 3])
        assert_close(model, local)
        assert [each["id"] for each in client.sessions()] == ["tune"]
        assert QUOTA / 2 < http.get("/v1/usage").json()["stored_bytes"] < QUOTA
    assert "That ends its 1 tokens" in caplog.text
    with Client(shared.url, token) as viewer, pytest.raises(Unauthorized):
        viewer.session("tune")


def test_a_worker_that_caught_up_before_the_owner_set_the_run_back_is_stopped(shared, roomy):
    def start(client, rank):
        model, team = perceptron(), {"id": "mixed", "workers": 2, "resume": True}
        return model, RemoteOptimizer(model.parameters(), client=client, worker=rank, **team)

    def step_all(team, steps):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: train(*each, steps), team))

    model, optimizer = owner = start(roomy, 0)
    with Client(shared.url, optimizer.session().create_token("worker")["token"]) as client:
        team = [owner, start(client, 1)]
        step_all(team, [0, 1])
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        step_all(team, [2, 3])
        early = start(client, 1)
        assert early[1].catch_up() == 4
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1], rewind=True)
        for _ in range(2):
            with pytest.raises(Conflict, match="back to 2 steps since catch_up returned 4"):
                train(*early, [4])
        again = start(client, 1)
        step_all([owner, again], range(again[1].catch_up(), 5))
        assert_close(again[0], local_after(5))
