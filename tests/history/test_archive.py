"""Two replicas share a history through snapshots and restores, with pages of a few points each."""

import random

import numpy as np
import pytest

from gradwire.protocol.errors import LostData, Unavailable
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import (
    Checkpoint,
    Limits,
    Replica,
    SessionKey,
    StepFields,
    Stepping,
    Vector,
    current,
    edit,
    export,
    history,
    lifecycle,
    read_setup,
)
from gradwire_service.sessions.records import full_history
from gradwire_service.sessions.replica import archive, pages
from gradwire_service.sessions.replica.room.space import Room
from tests.service.test_checkpoints import rewritten

pytestmark = pytest.mark.anyio
LIMITS, EXACT = Limits(1 << 30, 1 << 30), 40


class Request:
    """Of a step with no key, whose memory nobody counts."""

    is_connected = True
    proof = None

    def request_key(self, content):
        return None

    def make_room(self, nbytes):
        pass


def ignore(nbytes):
    pass


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    for module in (archive, pages):
        monkeypatch.setattr(module, "FULL", 8)
    monkeypatch.setattr(archive, "_MOST_SMALL_PAGES", 3)
    monkeypatch.setattr(pages, "EXACT_UPDATES", EXACT)
    monkeypatch.setattr(full_history, "_MOST_STRETCHES", 8)


@pytest.fixture
async def run(store, tmp_path):
    replicas = [Replica.at(store.url, tmp_path, LIMITS) for _ in range(2)]
    for each in replicas:
        await each.open()
    run = Run(replicas)
    setup = read_setup({"shapes": {"w": [1]}, "optimizer": "sgd"}, LIMITS)
    await lifecycle.create(run.session(), setup, Packed(setup.layout.everything, np.zeros(1)), None)
    yield run
    for each in replicas:
        await each.close()


class Run:
    """Every loss and metric is a new whole number, so that a sum shows any that is lost."""

    def __init__(self, replicas):
        self.replicas, self.key, self.random = replicas, SessionKey("ann", "demo"), random.Random(0)
        self.losses, self.metrics, self.count, self.saved = [], [], 0, []

    def session(self, place=None):
        replica = self.random.choice(self.replicas) if place is None else self.replicas[place]
        return replica.session(self.key)

    async def step(self, count=None, place=None):
        for _ in range(count or self.random.randint(1, 9)):
            state = await current(session := self.session(place))
            vector = Vector(Packed(state.setup.layout.everything, np.ones(1)))
            self.losses.append(loss := self._next())
            await Stepping(session, state, Request()).take_whole(StepFields(loss=loss), vector)

    async def measure(self):
        self.metrics.append(value := self._next())
        await edit.measure(self.session(), "score", value, None, None)

    async def snapshot(self, place=None):
        await self.session(place).replica.shorten_journal(self.key)

    async def start_snapshot(self):
        await (session := self.session()).settled()
        session.start_snapshot()

    async def evict(self):
        await (session := self.session()).settled()
        await session.appender.snapshot_written()
        session.drop_copy()

    async def save(self):
        file = b"".join((await export(self.session(), True, ignore)).pieces)
        self.saved.append((file, list(self.losses), list(self.metrics)))

    async def restore(self):
        if self.saved:
            file, losses, metrics = self.random.choice(self.saved)
            self.losses, self.metrics = list(losses), list(metrics)
            checkpoint = Checkpoint(memoryview(file), LIMITS)
            try:
                await lifecycle.restore(self.session(), checkpoint, True, None)
            except Unavailable:  # The other replica's snapshot has just merged a page that it kept.
                await lifecycle.restore(self.session(), checkpoint, True, None)

    async def fork(self):
        source, self.key = self.session(), SessionKey("ann", f"fork-{self._next()}")
        await lifecycle.fork(source, self.session(), {}, None)
        await source.replica.delete(source.key)

    async def points(self, place=None, first=0, last=2**53):
        return (await history.read(self.session(place), first, last, 10**6, ignore))["points"]

    async def check(self, exact=EXACT):
        points = await self.points()
        assert _total(points, "loss") == pytest.approx((len(self.losses), sum(self.losses)))
        assert _total(points, "score") == pytest.approx((len(self.metrics), sum(self.metrics)))
        latest = [each for each in points if each["loss"] is not None][-exact:]
        assert [each["loss"] for each in latest] == self.losses[-exact:]
        assert not any("stretch" in each for each in latest)

    async def stored(self):
        tail = await self.replicas[0].journal.read(self.key, None)
        return tail.snapshot, pages.pages_in(tail.snapshot)

    def _next(self):
        self.count += 1
        return self.count


def _total(points, name):
    count = total = 0
    for point in points:
        if "stretch" in point:
            key = name if name == "loss" else f"metrics.{name}"
            if found := point["stretch"]["values"].get(key):
                count, total = count + found["count"], total + found["count"] * found["mean"]
        elif (value := (point | point.get("metrics", {})).get(name)) is not None:
            count, total = count + 1, total + value
    return count, total


@pytest.mark.parametrize("seed", range(2))
async def test_no_point_is_lost_or_doubled(run, store, seed):
    run.random.seed(seed)
    kinds = [run.step] * 8 + [run.measure, run.snapshot, run.start_snapshot, run.check] * 3
    for _ in range(150):
        await run.random.choice([*kinds, run.evict, run.save, run.restore, run.fork])()
    await run.check()
    await run.session().replica.delete(run.key)
    for each in run.replicas:
        await each.session(run.key).appender.snapshot_written()
    assert store.contents() == []


async def test_a_long_run_takes_bounded_room_and_rewrites_no_full_page(run):
    names = set()
    for _ in range(30):
        await run.step(8, place=0)
        await run.snapshot(0)
        _, listed = await run.stored()
        names |= {page.chunk.name for page in listed if page.points}
    await run.check()
    assert [page.points for page in listed] == [0] + [8] * (EXACT // 8) and len(names) == 30
    assert [each["step"] for each in await run.points(first=230, last=233)] == [230, 231, 232, 233]


async def test_a_saved_state_with_only_an_outline_keeps_the_live_history(run):
    await run.step(30)
    await run.measure()
    await run.save()
    await run.step(10)
    await run.measure()
    await run.snapshot()
    file, run.losses, run.metrics = run.saved[0]
    outlined = memoryview(rewritten(file, history=None))
    await lifecycle.restore(run.session(), Checkpoint(outlined, LIMITS), True, None)
    await run.step(3)
    await run.check()


async def test_a_resume_stores_again_only_the_page_that_it_cuts(run):
    for count in range(4):
        await run.step(8, place=0)
        await run.snapshot(0)
        if count == 2:
            await run.step(1, place=0)
            await run.save()
    _, before = await run.stored()
    await run.restore()
    restored = (await run.replicas[0].journal.read(run.key, None)).records[-1]
    *reused, cut = pages.pages_in(restored)
    assert (reused, cut.points) == (before[:3], 1)
    for action in (run.step, run.snapshot, run.evict, run.check):
        await action()


async def test_a_snapshot_without_pages_falls_back_on_its_outline(run):
    """As release 0.1.0 writes one."""
    await run.step(10, place=0)
    await run.snapshot(0)
    await run.step(5, place=1)
    copy = run.session(1).copy
    async with run.session(1).payload() as payload:
        await run.session(1).settled()
        contents = copy.state.image(), copy.state.tensors.stored_arrays()
        record = await payload.snapshot(copy.number, copy.state.commit, *contents)
    assert await run.replicas[1].journal.compact(run.key, record)
    for action in (run.step, run.check, run.snapshot, run.step, run.check, run.evict, run.check):
        await action()


async def test_a_lost_page_is_reported_and_does_not_stop_the_session(run, store):
    for _ in range(2):
        await run.step(8, place=0)
        await run.snapshot(0)
    store.lose_chunk((await run.stored())[1][0].chunk.name)
    with pytest.raises(LostData, match="history"):
        await run.points()
    await run.step(1, place=0)
    await run.snapshot(0)
    assert [each["step"] for each in await run.points()] == list(range(9, 18))


async def test_in_a_full_store_the_history_folds_and_stops_growing(run, monkeypatch):
    async def nothing_spare(*_):
        return False

    monkeypatch.setattr(pages, "EXACT_UPDATES", 10**6)
    monkeypatch.setattr(archive, "ALLOWED_BYTES", 4000)
    monkeypatch.setattr(Room, "take", nothing_spare)
    for _ in range(150):
        await run.step(1, place=0)
        await run.snapshot(0)
    await run.check(exact=1)
    assert pages.bytes_of((await run.stored())[1]) <= 4000
