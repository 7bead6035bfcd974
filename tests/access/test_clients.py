"""The clients and adapters train on workers' tokens as they do on the owner's."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire import Client, Forbidden, LocalRounds, Unauthorized
from tests.access.conftest import OWNER
from tests.cli.conftest import gradwire  # noqa: F401 (a fixture)

SYNC = {"mode": "sync", "count": 2}
ADAM = {"name": "adam", "lr": 0.1}


def on_both_kinds_of_token(guarded, lab, create, train, **client_options):
    """`train` runs two workers, and must end on the same bits either way."""

    def work(id, name, token):
        with Client(guarded.url, token, **client_options) as client:
            return train(client, id, name)

    endings = []
    for has_own_tokens in (False, True):
        session = create(secrets.token_hex(4))
        tokens = [session.create_token("worker", worker=name)["token"] for name in (0, 1)]
        with ThreadPoolExecutor() as pool:
            used = tokens if has_own_tokens else [OWNER] * 2
            endings.append(list(pool.map(work, [session.id] * 2, (0, 1), used)))
        assert lab.session(session.id).settings["updates"] >= 3
    np.testing.assert_array_equal(*endings)


@pytest.mark.parametrize("parts", [False, True])
@pytest.mark.parametrize("more", [{}, {"shards": 3}, {"wire": "int8"}])
def test_the_python_client(guarded, lab, parts, more):
    settings = {"optimizer": ADAM, "workers": SYNC, **more}

    def train(client, id, name):
        session = client.create(x := np.zeros(2000, "f4"), id=id, worker=name, **settings)
        for _ in range(3):
            session.update(x, x - np.arange(2000) * (1 + name), loss=1, weight=1 + name)
        session.leave()
        return x

    def create(id):
        return lab.create(np.ones(2000, "f4"), id=id, **settings)

    on_both_kinds_of_token(guarded, lab, create, train, parts=parts)


@pytest.mark.parametrize("more", [{}, {"fragments": 2, "delay": 1}])
def test_local_rounds(guarded, lab, more):
    def rounds_of(client, id, model, **own):
        return LocalRounds(
            client, model, "diloco", id=id, workers=SYNC, local_steps=4, **own, **more
        )

    def train(client, id, name):
        rounds = rounds_of(client, id, model := {"a": np.zeros(3), "b": np.zeros(2)}, worker=name)
        for _ in range(16):
            for array in model.values():
                array += 1 + name
            rounds.step()
        rounds.close()
        return model["a"]

    def create(id):
        rounds_of(lab, id, {"a": np.ones(3), "b": np.ones(2)})
        return lab.session(id)

    on_both_kinds_of_token(guarded, lab, create, train)


@pytest.mark.slow
def test_torch(guarded, lab):
    import torch

    from gradwire.torch import RemoteOptimizer

    def optimizer_of(client, id, start, **own):
        weight = torch.nn.Parameter(torch.full((3,), start))
        options = {"client": client, "id": id, "workers": SYNC, "lr": 0.1}
        options["schedule"] = {"name": "exponential", "factor": 0.5, "steps": 2}
        return weight, RemoteOptimizer([weight], "adamw", **options, **own)

    def train(client, id, name):
        weight, optimizer = optimizer_of(client, id, 0.0, worker=name)
        for _ in range(3):
            optimizer.zero_grad()
            (weight - 5 * name).square().sum().backward()
            optimizer.step()
        optimizer.close()
        return weight.detach().numpy()

    def create(id):
        optimizer_of(lab, id, 1.0)
        return lab.session(id)

    on_both_kinds_of_token(guarded, lab, create, train)


@pytest.mark.slow
def test_jax(guarded, lab):
    import jax.numpy as jnp
    import optax

    from gradwire.jax import remote

    def train(client, id, name):
        optimizer = remote(ADAM, client=client, id=id, workers=SYNC, worker=name)
        state = optimizer.init(x := jnp.ones(3))
        for _ in range(3):
            updates, state = optimizer.update(x - 5 * name, state, x)
            x = optax.apply_updates(x, updates)
        return np.asarray(x)

    def create(id):
        remote(ADAM, client=lab, id=id, workers=SYNC).init(jnp.ones(3))
        return lab.session(id)

    on_both_kinds_of_token(guarded, lab, create, train)


def test_the_command_line_makes_lists_and_revokes(gradwire, guarded, lab, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GRADWIRE_URL", guarded.url)
    monkeypatch.setenv("GRADWIRE_TOKEN", OWNER)
    id = lab.create(np.ones(2), workers={"mode": "async"}).id
    token = gradwire("token", "create", id, "viewer", "--ttl-seconds", 3600).out.strip()
    gradwire("token", "create", id, "worker", "--worker", "[red]ada")
    assert "[red]ada" in gradwire("token", "list", id).out
    for command in ("show", "history"):
        assert gradwire(command, id, "--token", token).code == 0
    with Client(guarded.url, token) as client:
        with pytest.raises(Forbidden, match="viewer's token"):
            client.session(id, worker="a").step(np.ones(2))
        viewer, worker = json.loads(gradwire("token", "list", id, "--json").out)
        assert gradwire("token", "revoke", id, viewer["id"]).code == 0
        with pytest.raises(Unauthorized):
            client.session(id)
    assert lab.session(id).tokens() == [worker]
