"""Another replica's commit, or an outage, just where a sharded request is open to it."""

import numpy as np
import pytest

from gradwire.protocol.errors import LostData
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import (
    Checkpoint,
    Limits,
    Replica,
    SessionKey,
    StepFields,
    Vector,
    current,
    describe,
    export,
    lifecycle,
    read_setup,
    stepping_for,
    unique_name,
)
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.shards.coordinator import Coordinator
from gradwire_service.store import SLICES, SliceName, slice_key
from gradwire_service.store.redis import keys
from tests.history.test_archive import Request, ignore

pytestmark = pytest.mark.anyio
LIMITS = Limits(1 << 30, 1 << 30)
CREATION = {"shapes": {"w": [8]}, "optimizer": {"name": "sgd", "lr": 1}, "shards": 2}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def sessions(redis, tmp_path):
    """One session, at each of two replicas."""
    replicas = [Replica.at(redis.url, tmp_path, LIMITS) for _ in range(2)]
    key, setup = SessionKey("", unique_name()), read_setup(CREATION, LIMITS)
    for each in replicas:
        await each.open()
    params = Packed(setup.layout.everything, np.zeros(8))
    await lifecycle.create(replicas[0].session(key), setup, params, None)
    yield [each.session(key) for each in replicas]
    await replicas[0].delete(key)
    for each in replicas:
        await each.close()


async def step(session, value):
    state = await current(session)
    stepping = stepping_for(session, state, Request())
    gradient = Vector(Packed(state.setup.layout.everything, np.full(8, value)))
    await stepping.take_whole(StepFields(), gradient)
    return await stepping.result()


async def params(session, make_room=ignore):
    return (await describe.params(session, "train", make_room))[0].packed.values.tolist()


def overtake_once(monkeypatch, other):
    """The next read of a slice finds that the other replica has stepped past it."""
    run = Coordinator.run

    async def overtaken(self, state, question, needs_gradient=False, is_here=False):
        if not is_here:
            return await run(self, state, question, needs_gradient)
        monkeypatch.undo()
        await step(other, 10.0)
        raise Outdated

    monkeypatch.setattr(Coordinator, "run", overtaken)


async def test_a_step_with_no_number_counts_once_if_its_reply_is_overtaken(sessions, monkeypatch):
    overtake_once(monkeypatch, sessions[1])
    result = await step(sessions[0], 1.0)
    assert (result.step, result.kind, result.receipt.applied) == (2, "params", True)
    assert result.vector.packed.values.tolist() == await params(sessions[1]) == [-11] * 8


async def test_a_read_that_is_overtaken_reserves_its_memory_once(sessions, monkeypatch):
    overtake_once(monkeypatch, sessions[1])
    assert await params(sessions[0], (reserved := []).append) == [-10] * 8
    assert len(reserved) == 1


async def test_a_restore_mends_a_slice_that_was_lost_in_an_outage(sessions):
    session, replica = sessions[0], sessions[0].replica
    await step(session, 1.0)
    file = memoryview(b"".join((await export(session, True, ignore)).read()))
    await replica.remove(replica.shards.slice_of(session.key, session.state, 1).key)
    session.has_dead_proposals = True
    with pytest.raises(LostData):
        await step(session, 1.0)
    await lifecycle.restore(session, Checkpoint(file, LIMITS), True, None)
    await step(session, 2.0)
    assert await params(sessions[1]) == [-3] * 8


@pytest.mark.parametrize("shards", [2, 7, 256])
async def test_slices_are_evenly_spaced_round_the_slots(shards):
    names = [SliceName(SessionKey("owner", "id"), "e" * 16, shard) for shard in range(shards)]
    found = [slice_key(name, shards) for name in names]
    assert [(key.owner, SliceName.of(key)) for key in found] == [(SLICES, name) for name in names]
    places = [keys.slot(keys.session(key)) * shards // keys.SLOTS for key in found]
    assert sorted(places) == list(range(shards))
