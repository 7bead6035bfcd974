"""The hand-over between the event loop and SQLite's thread."""

import asyncio
import threading

import pytest

from gradwire.protocol.errors import Unavailable
from gradwire_service.store.sqlite.database import Database

pytestmark = pytest.mark.anyio


@pytest.fixture
async def database(tmp_path):
    database = Database(tmp_path / "jobs.sqlite3", writes=True)
    await database.run(lambda db: db.execute("CREATE TABLE done (name)").close())
    yield database
    await database.close()


def note(db, name):
    db.execute("INSERT INTO done VALUES (?)", [name])
    return 1 / len(name)


def noted(db):
    return [name for (name,) in db.execute("SELECT name FROM done")]


async def occupy(database):
    """A job that is running, and the event that lets it end."""
    has_begun, may_end = threading.Event(), threading.Event()

    def work(db):
        has_begun.set()
        may_end.wait(60)
        note(db, "slow")

    task = asyncio.create_task(database.run(work))
    await asyncio.to_thread(has_begun.wait, 60)
    return task, may_end


async def test_cancelling_skips_a_queued_job_and_waits_for_a_running_one(database):
    running, may_end = await occupy(database)
    queued = asyncio.create_task(database.run(note, "queued"))
    await asyncio.sleep(0)
    running.cancel()
    queued.cancel()
    await asyncio.wait([queued])
    await asyncio.sleep(0)
    assert not running.done()
    may_end.set()
    await asyncio.wait([running])
    assert running.cancelled() and await database.run(noted) == ["slow"]


async def test_one_failure_in_a_batch_leaves_the_others(database):
    running, may_end = await occupy(database)
    batch = asyncio.gather(
        *(database.run(note, n) for n in ("a", "", "bb")), return_exceptions=True
    )
    await asyncio.sleep(0)
    may_end.set()
    await running
    first, failure, last = await batch
    assert (first, type(failure), last) == (1, ZeroDivisionError, 0.5)
    assert await database.run(noted) == ["slow", "a", "bb"]


async def test_closing_finishes_the_queued_jobs_and_refuses_more(database):
    running, may_end = await occupy(database)
    rest = asyncio.gather(running, database.run(noted), database.close())
    await asyncio.sleep(0)
    may_end.set()
    assert (await rest)[1] == ["slow"]
    with pytest.raises(Unavailable):
        await database.run(noted)


async def test_only_a_durable_job_waits_for_the_disk(database):
    def level(db):
        return db.execute("PRAGMA synchronous").fetchone()[0]

    normal, full = 1, 2
    levels = [await database.run(level, durable=each) for each in (False, True, True, False)]
    assert levels == [normal, full, full, normal]
