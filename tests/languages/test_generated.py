"""A client that openapi-python-client makes from /openapi.json, used with nothing else."""

import importlib
import subprocess
import uuid

import numpy as np
import pytest

from tests.support.programs import ROOT, program

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def generated(http, tmp_path_factory):
    """Imports a module of the generated package."""
    folder = tmp_path_factory.mktemp("generated")
    (folder / "openapi.json").write_bytes(http.get("/openapi.json").content)
    options = "generate --path openapi.json --meta none --output-path from_spec --fail-on-warning"
    config = ["--config", ROOT / "examples" / "languages" / "openapi.yaml"]
    command = [program("openapi-python-client"), *options.split(), *config]
    subprocess.run(command, cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield lambda name: importlib.import_module(f"from_spec.{name}")


@pytest.fixture(scope="module")
def models(generated):
    return generated("models")


@pytest.fixture(scope="module")
def call(generated, service):
    with generated("client").Client(service.url, httpx_args={"trust_env": False}) as client:

        def call(operation, *path, **arguments):
            module = generated(f"api.{operation}")
            return module.sync_detailed(*path, client=client, **arguments).parsed

        yield call


def create(call, models, **settings):
    params = models.CreationParams.from_dict({"w": [0, 0]})
    creation = models.Creation(id=uuid.uuid4().hex, params=params, **settings)
    return call("sessions.create_session", body=creation)


def step(call, models, id, gradient, **fields):
    grads = models.StepBodyGrads.from_dict({"w": list(map(float, gradient))})
    return call("steps.step", id, body=models.StepBody(grads=grads, **fields))


def test_trains_and_resends(call, models):
    reply = session = create(call, models, optimizer=models.Momentum(lr=0.5, momentum=0.1))
    w = np.zeros(2)
    for _ in range(20):
        sent = {"gradient": w - [3, -2], "step": reply.step, "stamp": reply.stamp}
        reply = step(call, models, session.id, **sent)
        assert step(call, models, session.id, **sent) == reply
        w += reply.deltas["w"]
    assert w == pytest.approx([3, -2], abs=1e-6)
    held = call("parameters_and_checkpoints.get_params", session.id)
    assert (held.step, held.params["w"]) == (20, w.tolist())


def test_defaults_in_the_query_do_not_override_the_body(call, models):
    session = create(call, models, optimizer=models.SGD(lr=1), accumulate=2)
    step(call, models, session.id, [8, 0], step=0, weight=3)
    assert step(call, models, session.id, [16, 0], step=1).deltas["w"] == [-10, 0]


def test_the_other_replies_parse(call, models):
    id = create(call, models).id
    step(call, models, id, [1, 1], step=0, loss=0.5)
    conflict = step(call, models, id, [2, 2], step=0)
    assert (conflict.status, conflict.type_) == (409, "urn:gradwire:step-conflict")
    assert call("sessions.show_history", id).points[0].loss == 0.5
    assert call("sessions.list_sessions").sessions
    assert call("service.list_optimizers")["adam"].description
    file = call("parameters_and_checkpoints.get_checkpoint", id)
    assert call("parameters_and_checkpoints.put_checkpoint", f"{id}-copy", body=file).step == 1
    call("sessions.delete_session", id)
    assert call("sessions.show_session", id).status == 404
