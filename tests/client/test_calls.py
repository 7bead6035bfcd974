"""Each call of the client against the real service."""

import io
import subprocess
import sys
import uuid

import numpy as np
import pytest
import safetensors.numpy

import gradwire
from gradwire import AsyncClient, AsyncSession, Client, Session
from tests.client.models import ADAMW, HALVING, MIXED, SMALL, bits, draw, run, start
from tests.support.proxy import answer, cut_reply


def test_step_and_update_keep_the_servers_bits(client):
    session, params = start(client, MIXED)
    for seed in 1, 2, 3:
        for name, delta in session.step(draw(MIXED, seed)).items():
            params[name] += delta
    assert bits(params) == run(client, [1, 2, 3], MIXED)
    assert (session.next_step, session.last.step, session.joined) == (3, 3, False)


def test_fields_go_with_the_gradient_and_come_back(client):
    params = {"w": np.zeros(2), "b": np.zeros(1)}
    session = client.create(params, optimizer=HALVING, groups=[{"match": ["b"], "lr": 0.25}])
    grads = {"w": np.array([3.0, 0]), "b": np.array([4.0])}
    reply = session.update(params, grads, loss=np.float32(2**70), groups=[{"lr": np.float32(2)}])
    assert (reply.step, reply.applied, reply.replaced, reply.grad_norm) == (1, True, False, 5)
    assert (params["w"][0], params["b"][0]) == (-1.5, -8)
    assert session.history()[-1]["loss"] == 2.0**70
    assert session.step(grads, lr=1e-20, loss=np.nan)["w"][0] == -3 * 1e-20
    assert session.step(grads, optimizer={"lr": 3}, loss=-np.inf)["w"][0] == -9
    with pytest.raises(TypeError, match="did you mean 'weight'"):
        session.step(grads, wieght=1)
    with pytest.raises(gradwire.Invalid, match="loss must be one number"):
        session.step(grads, loss=np.ones(2))


def test_weights_count_when_gradients_accumulate(client):
    session = client.create(shapes={"w": [1]}, optimizer=HALVING, accumulate=2)
    assert session.step({"w": [8]}, weight=3)["w"] == 0
    assert session.step({"w": [16]}, weight=1)["w"] == -5


def test_newton_takes_a_hessian(client):
    x, hessian = np.array([3.0, -2]), np.array([[4.0, 1], [1, 3]])
    client.create(x, optimizer="newton").update(x, hessian @ x, hessian=hessian.T)
    assert x == pytest.approx([0, 0], abs=1e-12)


def test_a_session_made_in_json_has_no_order_and_still_works(client, http):
    body = {"params": {"z": [1, 2], "a": [[3]]}, "optimizer": HALVING}
    session = client.session(http.post("/v1/sessions", json=body).json()["id"])
    params = session.params()
    session.update(params, {"a": [[2]], "z": [4, 4]})
    assert (params["z"].tolist(), params["a"].tolist()) == ([-1, 0], [[2]])
    params["z"] += 10
    session.set_params(params)
    assert session.params()["z"].tolist() == [9, 10]


def test_a_joiner_gets_the_sessions_weights(client):
    id = uuid.uuid4().hex
    first, params = start(client, id=id)
    first.update(params, draw(SMALL, 1))
    late = dict(reversed(draw(SMALL, 9).items()))
    second = client.create({name: late[name] for name in SMALL}, id=id, optimizer=ADAMW)
    second.update(late, draw(SMALL, 2))
    assert (second.joined, bits(late)) == (True, run(client, [1, 2]))
    with pytest.raises(gradwire.Conflict):
        start(client, id=id, optimizer="sgd")


def test_a_joiner_that_cannot_be_loaded_into_is_told_so(client):
    id = client.create({"w": [1, 2]}).id
    assert client.create({"w": [1, 2]}, id=id).joined
    with pytest.raises(gradwire.Invalid, match="exists with other values"):
        client.create({"w": [3, 4]}, id=id)


def test_refused_weights_leave_no_session(proxied, proxy):
    with pytest.raises(gradwire.Invalid):
        proxied.create(np.array([np.nan]))
    with pytest.raises(gradwire.NotFound):
        proxied.session(proxy.requests[1].split("/")[3])


def test_a_caller_that_another_has_overtaken_catches_up_by_loading(client):
    session, params = start(client)
    session.update(params, draw(SMALL, 1))
    client.session(session.id).update(draw(SMALL, 0), draw(SMALL, 9))
    client.session(session.id).update(session.params(), draw(SMALL, 2))
    with pytest.raises(gradwire.StepConflict) as conflict:
        session.update(params, draw(SMALL, 3))
    assert conflict.value.facts["step"] == 2
    session.load(params)
    session.update(params, draw(SMALL, 3))
    assert bits(params) == run(client, [1, 2, 3])


def test_a_caller_from_before_set_params_gets_the_new_ones(client):
    session, params = start(client)
    session.update(params, draw(SMALL, 1))
    stepping = client.session(session.id)
    client.session(session.id).set_params(draw(SMALL, 7))
    reply = session.update(params, draw(SMALL, 2))
    assert (reply.applied, reply.replaced, bits(params)) == (False, True, bits(draw(SMALL, 7)))
    with pytest.raises(gradwire.ParamsReplaced) as replaced:
        stepping.step(draw(SMALL, 2))
    assert (bits(replaced.value.params), replaced.value.reply.applied) == (bits(params), False)
    assert stepping.step(draw(SMALL, 2))["bias"].all()
    with pytest.raises(gradwire.Invalid, match="'bias' is not"):
        session.set_params({"weight": params["weight"]})


def test_the_eval_view_does_not_disturb_training(client):
    session, params = start(client, ema=0.5)
    for seed in 1, 2:
        session.update(params, draw(SMALL, seed))
    shipped = draw(SMALL, 9, np.float16)
    session.load(shipped, view="eval")
    assert shipped["weight"].tolist() == session.params("eval")["weight"].astype("f2").tolist()
    assert bits(session.params("eval")) != bits(params)
    assert session.update(params, draw(SMALL, 3)).applied


def test_patch_and_metric(client):
    schedule = {"name": "plateau", "patience": 0, "factor": 0.5}
    session, _ = start(client, schedule=schedule)
    assert session.patch(optimizer={"lr": np.float32(4)})["lr"] == 4
    assert [session.metric(np.float32(1), report=n)["lr"] for n in (0, 1, 1)] == [4, 2, 2]
    assert session.metric(np.nan)["lr"] == session.info()["lr"] == 1


@pytest.mark.parametrize("way", ["path", "bytes", "file", "fork", "in place"])
def test_a_copy_continues_on_the_same_bits(client, tmp_path, way):
    session, params = start(client, MIXED)
    session.update(params, draw(MIXED, 1))
    session.save(path := tmp_path / "run.safetensors")
    assert safetensors.numpy.load_file(path)["params/e"].tobytes() == params["e"].tobytes()
    if way == "fork":
        session = session.fork()
    elif way == "in place":
        session.update(params, draw(MIXED, 9))
        session.restore(str(path))
        session.load(params)
    else:
        sources = {
            "path": path,
            "bytes": session.checkpoint(),
            "file": io.BytesIO(path.read_bytes()),
        }
        session = client.restore(sources[way])
    assert session.update(params, draw(MIXED, 2)).applied
    assert bits(params) == run(client, [1, 2], MIXED)


def test_restoring_over_a_session_must_be_asked_for(client):
    session, _ = start(client)
    with pytest.raises(gradwire.Conflict):
        client.restore(session.checkpoint(), id=session.id)
    assert client.restore(session.checkpoint(), id=session.id, replace=True).id == session.id


def test_a_failed_save_keeps_the_old_file(impatient, proxy, tmp_path):
    session, _ = start(impatient, MIXED)
    (path := tmp_path / "run.safetensors").write_bytes(b"old")
    for fault in cut_reply, answer(404):
        proxy.once(fault)
        with pytest.raises(gradwire.GradwireError):
            session.save(path)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.slow
def test_sessions_are_listed_past_one_page_and_deleted(client):
    made = [client.create(shapes={"w": 1}) for _ in range(101)]
    listed = [summary["id"] for summary in client.sessions()]
    assert len(listed) == len(set(listed)) and {session.id for session in made} <= set(listed)
    for session in made:
        session.delete()
    made[0].delete()
    with pytest.raises(gradwire.NotFound):
        made[0].info()


def test_optimizers_and_schedules(client):
    assert client.optimizers()["adam"]["options"]["lr"]["default"] == 0.001
    assert "cosine" in client.schedules()


@pytest.mark.parametrize("id", ["..", "a/history", "a?b", "a b", "é", ""])
def test_an_id_stays_one_segment_of_the_path(client, id):
    client.create(shapes={"w": 1}, id="a")
    with pytest.raises((gradwire.NotFound, gradwire.Invalid)):
        client.session(id)


@pytest.mark.parametrize(("blocking", "twin"), [(Client, AsyncClient), (Session, AsyncSession)])
def test_the_twins_have_the_same_calls(blocking, twin):
    assert [n for n in dir(blocking) if n[0] != "_"] == [n for n in dir(twin) if n[0] != "_"]


@pytest.mark.slow
def test_importing_pulls_in_nothing_heavy():
    command = [sys.executable, "-c", "import gradwire, sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    heavy = {"torch", "jax", "optax", "tqdm", "gradwire_service", "numba", "redis"}
    heavy |= {"fastapi", "starlette", "uvicorn", "pydantic", "msgspec", "prometheus_client"}
    assert "gradwire.client" in loaded and not loaded & heavy
