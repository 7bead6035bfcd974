"""A caller's rounding error is restored by a resume, and dropped when parameters are replaced."""

import asyncio
import gzip
import io
import secrets

import numpy as np
import pytest
import safetensors.numpy

import gradwire
from gradwire import AsyncClient
from tests.client.models import bits, draw, lose, run, start

SHAPES = {"weight": (40, 30), "bias": (7,), "scale": ()}
LOSSY = {
    "int8": {"wire": "int8"},
    "bfloat16": {"wire": "bfloat16"},
    "accumulating": {"wire": "int8", "accumulate": 2},
    # Every norm is far above the bound, so only the norm before it shows that it is no spike.
    "clipped": {"wire": "int8", "clip": {"norm": 0.1}},
}
ASYNC = {"wire": "int8", "workers": {"mode": "async"}}


def train(session, params, seeds):
    for seed in seeds:
        session.update(params, draw(SHAPES, seed))
    return params


def trained(client, **settings):
    session, params = start(client, SHAPES, **settings)
    train(session, params, range(3))
    assert session.rounding_error.any()
    return session, params


def own_entries(file):
    return {key for key in safetensors.numpy.load(file) if key.startswith("caller/")}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def by_path(client, session, folder):
    session.save(path := folder / "run.safetensors")
    assert [*folder.iterdir()] == [path]
    return client.restore(path)


def by_an_open_file_with_a_prefix(client, session, folder):
    (path := folder / "run").write_bytes(b"abc" + session.checkpoint())
    with path.open("rb") as file:
        file.read(3)
        return client.restore(file)


def by_gzip(client, session, folder):
    (path := folder / "run.gz").write_bytes(gzip.compress(session.checkpoint()))
    with gzip.open(path) as file:
        return client.restore(file)


def by_pipe(client, session, _):
    return client.restore(Pipe(session.checkpoint()))


def in_place(client, session, _):
    file = session.checkpoint()
    params = session.params()
    session.update(params, {name: 50 * grad for name, grad in draw(SHAPES, 9).items()})
    session.restore(file)
    return session


def by_fork(client, session, _):
    return session.fork()


@pytest.mark.parametrize("settings", LOSSY.values(), ids=LOSSY)
@pytest.mark.parametrize(
    "resume", [by_path, by_an_open_file_with_a_prefix, by_gzip, by_pipe, in_place, by_fork]
)
def test_a_resumed_run_has_the_bits_of_an_undisturbed_one(client, tmp_path, resume, settings):
    session, _ = trained(client, **settings)
    session, params = resume(client, session, tmp_path), draw(SHAPES, 7)
    session.load(params)
    assert bits(train(session, params, range(3, 8))) == run(client, range(8), SHAPES, **settings)


def test_without_the_error_the_bits_differ(client):
    session, params = trained(client, wire="int8")
    session.rounding_error = None
    assert bits(train(session, params, range(3, 8))) != run(client, range(8), SHAPES, wire="int8")


def test_the_async_client_saves_and_restores_it(client, service, tmp_path):
    session, _ = trained(client, wire="int8")

    async def copy():
        async with AsyncClient(service.url) as own:
            await (await own.restore(session.checkpoint())).save(tmp_path / "run")
            return (await own.restore(tmp_path / "run")).rounding_error

    assert np.array_equal(asyncio.run(copy()), session.rounding_error)


def test_the_service_takes_the_file_as_it_is(client, http):
    session, params = trained(client, wire="int8")
    file = session.checkpoint()
    assert own_entries(file)
    id, kind = secrets.token_hex(8), {"Content-Type": "application/x-safetensors"}
    http.put(f"/v1/sessions/{id}/checkpoint", content=file, headers=kind).raise_for_status()
    assert bits(client.session(id).params()) == bits(params)


def test_a_lossless_sessions_file_is_the_services(client, http):
    session, params = start(client, SHAPES)
    train(session, params, range(2))
    assert session.checkpoint() == http.get(f"/v1/sessions/{session.id}/checkpoint").content


def test_only_the_worker_that_saved_it_takes_it(client):
    session, _ = trained(client, worker="a", **ASYNC)
    file = session.checkpoint()
    assert np.array_equal(client.restore(file, worker="a").rounding_error, session.rounding_error)
    assert client.restore(file, worker="b").rounding_error is None
    assert session.fork(worker="b").rounding_error is None


def test_a_broken_error_is_refused_before_anything_changes(client):
    session, params = trained(client, wire="int8")
    with pytest.raises(gradwire.Invalid, match="1208 finite values"):
        session.rounding_error = np.zeros(3)
    with pytest.raises(ValueError, match="read-only"):
        session.rounding_error[0] = 1
    session.rounding_error = np.full(session.layout.size, 0.123)
    file = session.checkpoint().replace(np.float32(0.123).tobytes(), np.float32("nan").tobytes())
    with pytest.raises(gradwire.Invalid, match=r"caller/error/.*NaN"):
        session.restore(file)
    assert session.update(params, draw(SHAPES, 3)).applied


def set_params(session):
    session.set_params(draw(SHAPES, 5))


def restore(session):
    session.restore(session.checkpoint())


def test_the_callers_own_replacement_drops_it(client):
    session, _ = trained(client, wire="int8")
    session.restore(client.session(session.id).checkpoint())
    assert session.rounding_error is None
    session, _ = trained(client, wire="int8")
    set_params(session)
    assert session.rounding_error is None


@pytest.mark.parametrize("settings", [{"wire": "int8"}, {"worker": "a", **ASYNC}])
@pytest.mark.parametrize("replace", [set_params, restore])
@pytest.mark.parametrize("notices_by", ["update", "load"])
def test_another_callers_replacement_drops_it(client, settings, replace, notices_by):
    session, params = trained(client, **settings)
    replace(client.session(session.id))
    assert not own_entries(session.checkpoint())
    assert session.fork().rounding_error is None
    if notices_by == "load":
        session.load(params)
    else:
        assert not session.update(params, draw(SHAPES, 3)).applied
    assert session.rounding_error is None


def test_new_parameters_at_step_zero_drop_it(client):
    session, params = start(client, SHAPES, wire="int8")
    session.rounding_error = np.ones(session.layout.size)
    session.load(params)
    assert session.rounding_error is not None
    set_params(client.session(session.id))
    session.load(params)
    assert session.rounding_error is None


def test_a_worker_that_is_merely_behind_keeps_it(client):
    session, params = start(client, SHAPES, worker="a", **ASYNC)
    set_params(session)
    session.load(params)
    train(session, params, [0])
    other = client.session(session.id, worker="b")
    theirs = train(other, other.params(), [1, 2])
    reply = session.update(params, draw(SHAPES, 3))
    assert reply.applied and reply.replaced and (error := session.rounding_error).any()
    train(other, theirs, [4])
    assert own_entries(session.checkpoint())
    session.load(params)
    assert np.array_equal(session.rounding_error, error)


@pytest.mark.parametrize("reached", [False, True])
def test_an_error_that_an_interrupted_step_delivered_is_not_saved(impatient, proxy, reached):
    session, params = trained(impatient, wire="int8")
    lose(proxy, reached, session.update, params, draw(SHAPES, 3))
    assert bool(own_entries(session.checkpoint())) != reached


def test_a_replacement_after_a_lost_reply_drops_it(client, impatient, proxy):
    session, params = trained(impatient, wire="int8")
    lose(proxy, True, session.update, params, draw(SHAPES, 3))
    set_params(client.session(session.id))
    session.load(params)
    assert session.rounding_error is None and bits(params) == bits(draw(SHAPES, 5))


@pytest.mark.parametrize("reached", [False, True])
def test_a_worker_that_abandons_a_step_does_not_deliver_its_error_twice(impatient, proxy, reached):
    session, params = trained(impatient, worker="a", **ASYNC)
    lose(proxy, reached, session.update, params, draw(SHAPES, 3))
    session.load(params)
    assert (session.rounding_error is None) == reached
