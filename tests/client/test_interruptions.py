"""A call that is repeated after any Ctrl-C or cancellation ends as an undisturbed one does."""

import asyncio
import os
import random
from contextlib import suppress

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client, LocalRounds
from tests.client.ctrl_c import CtrlC
from tests.client.models import HALVING, MIXED, bits, draw, lose, run, start

TRIALS = int(os.environ.get("CTRL_C_TRIALS", "60"))
SIZE = 5000  # Large enough to be sent from the caller's own memory.
SETTINGS = {
    "alone": {},
    "async": {"workers": {"mode": "async"}, "worker": "a"},
    "sync": {"workers": {"mode": "sync", "count": 1}, "worker": "a"},
}
each_mode = pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
pytestmark = pytest.mark.filterwarnings(
    # Ctrl-C may land between making a socket or a coroutine and using it, or in a finalizer.
    "ignore::ResourceWarning",
    "ignore:coroutine .* was never awaited",
    "ignore::pytest.PytestUnraisableExceptionWarning",
)


def trials():
    """Seeded presses: one, two or three, with the later ones often in the first one's clean-up."""
    rng = random.Random(os.environ["PYTEST_CURRENT_TEST"])  # Each case tries other places.
    yield (calm := CtrlC())
    for _ in range(TRIALS):
        later = [rng.randrange(rng.choice([8, 40, calm.places])) for _ in range(rng.randrange(3))]
        from_the_end = calm.places - 1 - rng.randrange(rng.choice([20, calm.places]))
        yield CtrlC(from_the_end, *later)


def until_done(ctrl_c, call, *arguments):
    while True:
        with suppress(KeyboardInterrupt), ctrl_c:
            return call(*arguments)


def position(session, params):
    """The one value that the caller and the service both have in every cell."""
    theirs = session.params()
    (value,) = {*params.tolist(), *(theirs["w"] if isinstance(theirs, dict) else theirs).tolist()}
    return value


def create(client, **settings):
    params = np.zeros(SIZE)
    return client.create(params, optimizer=HALVING, **settings), params


def gradient():
    """Each one moves the parameters up by 1."""
    return np.full(SIZE, -2.0)


@pytest.mark.slow
def test_a_second_ctrl_c_while_a_step_is_finished_does_not_count_it_twice(client):
    session, params = create(client)
    for done in range(1, 130):
        with suppress(KeyboardInterrupt), CtrlC(0, when=lambda done=done: params[0] == done):
            session.update(params, gradient())
        until_done(CtrlC(done), session.update, params, gradient())
        assert position(session, params) == done


@pytest.mark.slow
@each_mode
def test_update(client, settings):
    session, params = create(client, **settings)
    for done, ctrl_c in enumerate(trials(), 1):
        assert until_done(ctrl_c, session.update, params, gradient()).applied
        assert position(session, params) == done, ctrl_c.pressed


@pytest.mark.slow
@each_mode
def test_step(client, settings):
    session, params = create(client, **settings)
    for done, ctrl_c in enumerate(trials(), 1):
        try:
            params += until_done(ctrl_c, session.step, gradient())
        except gradwire.ParamsReplaced as replaced:
            params = replaced.params
        assert position(session, params) == done, ctrl_c.pressed


@pytest.mark.slow
@pytest.mark.parametrize("recovery", ["settle", "load", "update"])
def test_the_gradients_memory_may_be_reused_after_any_interruption(client, recovery):
    session, params = create(client)
    for ctrl_c in trials():
        before, grads = params[0], gradient()
        with suppress(KeyboardInterrupt), ctrl_c:
            session.update(params, grads)
        grads[:] = -20
        if recovery == "update":
            until_done(ctrl_c, session.update, params, grads)
            before += 10
        else:
            until_done(ctrl_c, getattr(session, recovery), params)
        assert position(session, params) - before in (0, 1), ctrl_c.pressed
        before = params[0]
        session.update(params, gradient())
        assert params[0] == before + 1, ctrl_c.pressed


@pytest.mark.slow
@pytest.mark.parametrize("recovery", ["settle", "load"])
def test_an_interrupted_recovery_leaves_the_step_to_the_next_update(impatient, proxy, recovery):
    session, params = create(impatient)
    for done, ctrl_c in enumerate(trials(), 1):
        lose(proxy, True, session.update, params, gradient())
        try:
            with ctrl_c:
                getattr(session, recovery)(params)
        except KeyboardInterrupt:
            until_done(ctrl_c, session.update, params, gradient())
        assert position(session, params) == done, ctrl_c.pressed


@pytest.mark.slow
def test_set_params(client):
    session, params = create(client)
    for ctrl_c in trials():
        session.update(params, gradient())
        before = params[0]
        with suppress(KeyboardInterrupt), ctrl_c:
            session.set_params(params + 100)
        until_done(ctrl_c, session.update, params, gradient())
        assert position(session, params) - before in (1, 100), ctrl_c.pressed


@pytest.mark.slow
def test_a_gradient_from_other_weights_stays_unused(client):
    id = create(client)[0].id
    for ctrl_c in trials():
        session, params = client.session(id), np.ones(SIZE)
        assert not until_done(ctrl_c, session.update, params, gradient()).applied, ctrl_c.pressed
        assert position(session, params) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("wire", "parts"), [("int8", False), ("bfloat16", True)])
def test_the_wires_rounding_error_is_carried_once(client, service, wire, parts):
    shapes = {name: MIXED[name] for name in "abc"}
    with Client(service.url, parts=parts) as own:
        session, params = start(own, shapes, wire=wire)
        for seed, ctrl_c in enumerate(trials()):
            until_done(ctrl_c, session.update, params, draw(shapes, seed))
    assert bits(params) == run(client, range(TRIALS + 1), shapes, wire=wire)


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("looks", [False, True])
def test_rounds(client, settings, looks):
    rounds = LocalRounds(client, model := np.zeros(SIZE), **settings)
    for done, ctrl_c in enumerate(trials(), 1):
        model += 1
        if looks:  # This moves the session's stamp, so that the sync starts by loading.
            rounds.session.set_params(rounds.session.params())
        assert until_done(ctrl_c, rounds.sync).applied, ctrl_c.pressed
        assert position(rounds.session, model) == done, ctrl_c.pressed
        assert rounds.session.info()["updates"] == done, ctrl_c.pressed


@pytest.mark.slow
def test_ctrl_c_in_asyncio(client, service):
    async def update(ctrl_c):
        ctrl_c.when = asyncio.current_task  # In the loop's callbacks, it would end the loop.
        with suppress(KeyboardInterrupt), ctrl_c:
            return await session.update(params, gradient())

    twin, params = AsyncClient(service.url), np.zeros(SIZE)
    session = asyncio.run(twin.create(params, optimizer=HALVING))
    watcher = client.session(session.id)
    for done, ctrl_c in enumerate(trials(), 1):
        while not asyncio.run(update(ctrl_c)):
            pass
        assert position(watcher, params) == done, ctrl_c.pressed
    asyncio.run(twin.close())


@pytest.mark.slow
@pytest.mark.parametrize("parts", [False, True])
def test_cancellations(service, parts):
    async def train():
        rng, params = random.Random(0), np.zeros(SIZE)
        async with AsyncClient(service.url, parts=parts) as twin:
            session = await twin.create(params, optimizer=HALVING)
            for done in range(1, TRIALS):
                for _ in range(rng.randint(1, 3)):
                    task = asyncio.create_task(session.update(params, gradient()))
                    await asyncio.wait([task], timeout=rng.uniform(0, 0.003))
                    task.cancel()
                    await asyncio.wait([task])
                    if not task.cancelled():
                        break
                else:
                    await session.update(params, gradient())
                assert {*params, *await session.params()} == {done}

    asyncio.run(train())
