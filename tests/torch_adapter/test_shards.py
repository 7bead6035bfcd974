"""A script ends with the same bits whatever its `shards`, which a saved state does not change."""

import secrets

import pytest
import torch
from torch import nn

from gradwire import Conflict, Invalid
from gradwire.torch import RemoteOptimizer
from tests.client.conftest import any_client, urls  # noqa: F401 (fixtures)
from tests.torch_adapter import test_distributed
from tests.torch_adapter.teams import join, team
from tests.torch_adapter.teams import quick_roll_calls as quick_roll_calls
from tests.torch_adapter.test_restarts import fit_all
from tests.torch_adapter.twins import ADAMW, assert_same, perceptron, saved, train

pytestmark = [pytest.mark.slow, test_distributed.pytestmark]
SCHEDULE = {"name": "cosine", "total_steps": 20}


def shards_of(optimizer):
    info = optimizer.session().info()
    assert len(info.get("slices", [None])) == info["shards"]
    return info["shards"]


@pytest.mark.parametrize("wire", [None, "int4", {"name": "top_k", "fraction": 0.3}], ids=str)
def test_a_script_with_everything(client, any_client, wire):  # noqa: F811
    def script(client, shards):
        torch.manual_seed(0)
        parts = [nn.Embedding(300, 8, sparse=True), nn.Linear(8, 70), nn.Linear(70, 9)]
        model, unused = nn.Sequential(*parts), nn.Parameter(torch.ones(5))
        groups = [{"params": parts[0].parameters()}, {"params": [*parts[1].parameters(), unused]}]
        settings = {"shards": shards, "wire": wire, "clip": {"norm": 0.1}}
        optimizer = RemoteOptimizer(groups, "adagrad", client=client, lr=0.1, **settings)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(6):
            parts[0].sparse = step != 1
            parts[1].bias.requires_grad_(step > 1)
            if step == 3:
                optimizer.state[parts[1].weight]["sum"].mul_(0.5)
            if step == 4:
                optimizer.add_param_group({"params": parts[2].parameters(), "lr": 0.05})
            model.zero_grad()
            model(torch.randint(300, (40,))).square().mean().backward()
            optimizer.step()
            if step < 3:
                scheduler.step()
        assert shards_of(optimizer) == shards
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(script(any_client, 3), script(client, 1), rtol=0, atol=0)


def make(client, seed=0, **settings):
    model, settings = perceptron(seed=seed), settings | {"schedule": SCHEDULE, "accumulate": 2}
    return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **ADAMW, **settings)


@pytest.mark.parametrize("id", [None, "one id"])
def test_the_constructors_shards_win_over_a_saved_states(client, tmp_path, id):
    id = id and secrets.token_hex(8)
    train(*(calm := make(client)), range(12))
    for part, shards in enumerate([3, 2, None, 4]):
        run = make(client, part, id=id, **({"shards": shards} if shards else {}))
        if part:
            test_distributed.load(*run, tmp_path / str(part - 1))
        train(*run, range(3 * part, 3 * part + 3))
        test_distributed.save(*run, tmp_path / str(part))
        assert shards_of(run[1]) == (shards or 1)
    assert_same(run[0], calm[0])


def test_resuming_with_other_shards_is_refused(client):
    train(*make(client, id=(id := secrets.token_hex(8)), shards=2), range(2))
    with pytest.raises(Conflict, match="shards was 2 at creation, not 3"):
        make(client, id=id, shards=3, resume=True)


@pytest.mark.parametrize("asked", [None, 2])
def test_a_session_that_was_imported_with_other_shards_keeps_them(client, caplog, asked):
    def go_on(model, optimizer):
        optimizer.catch_up()
        train(model, optimizer, range(2, 4))
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3, dtype=torch.float64))]})
        train(model, optimizer, range(4, 6))

    first, id = make(client, shards=asked), secrets.token_hex(8)
    train(*first, range(2))
    client.restore(first[1].session().checkpoint(), id=id, shards=4)
    ttl = first[1].session().settings["ttl_seconds"]
    second = make(client, 1, id=id, resume=True, shards=asked, ttl_seconds=ttl)
    assert ("shards=4, which it keeps" in caplog.text) == bool(asked)
    go_on(*first)
    go_on(*second)
    assert shards_of(second[1]) == 4
    assert_same(second[0], first[0])


def test_a_team_restarts_in_part_and_whole(client, any_client):  # noqa: F811
    fit_all(calm := team(client, 2), 6)
    fit_all(members := team(any_client, 2, shards=3), 2)
    id = members[0][1].id
    members[1][1].close()
    members[1] = join(any_client, id, 1, 2, shards=3)
    fit_all(members, 2)
    files = [saved(each) for each in members[0]]
    fit_all(members, 1)
    for _, optimizer in members:
        optimizer.close()
    members = [join(any_client, id, worker, 2, shards=3) for worker in range(2)]
    for member in members:
        for part, file in zip(member, files, strict=True):
            part.load_state_dict(file)
    fit_all(members, 2)
    for model, _ in members:
        assert_same(model, calm[0][0])


def test_lbfgs_is_refused_with_the_cause(client):
    with pytest.raises(Invalid, match="shards cannot be used with lbfgs, which needs the whole"):
        RemoteOptimizer(perceptron().parameters(), "lbfgs", client=client, shards=2)
