"""What is particular to the SQLite store: its file, its disk, and the processes that share it."""

import asyncio
import sqlite3
import sys
from contextlib import closing

import pytest

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable
from gradwire_service.store import SessionKey
from gradwire_service.store.sqlite import journal as sqlite_journal
from tests.store.records import (
    KEY,
    LISTING,
    event,
    fetch,
    next_news,
    noise,
    snapshot,
    stage,
    start,
)
from tests.support.programs import ROOT

pytestmark = pytest.mark.anyio

APPEND_FOREVER = """
import asyncio, itertools, pathlib, sys
from gradwire_service.store import journal_at
from tests.store.records import KEY, LISTING, event, stage

async def main():
    journal = journal_at(None, pathlib.Path(sys.argv[1]))
    await journal.open(lambda key: None)
    for number in itertools.count(1):
        chunks = await stage(journal, **{f"g{number}": bytes([number % 256]) * 50_000})
        await journal.append(KEY, event(number, chunks=chunks), LISTING, wake=True)
        print(number, flush=True)

asyncio.run(main())
"""


@pytest.mark.slow
async def test_another_process_wakes_us_and_loses_nothing_when_killed(connect, tmp_path):
    folder = tmp_path / ("a path longer than a socket's may be " * 4)
    journal = await connect(folder=folder)
    await start(journal)
    writer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", APPEND_FOREVER, folder, cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    try:
        lines = [await writer.stdout.readline() for _ in range(20)]
    finally:
        writer.kill()
    lines += (await writer.communicate())[0].splitlines()
    assert await next_news(journal) == KEY
    answered = int(lines[-1])
    record = (await journal.read(KEY, answered - 1)).records[0]
    assert await fetch(journal, record.chunks) == bytes([answered % 256]) * 50_000
    await journal.delete(KEY)
    assert len(list(folder.glob("*.wake"))) == 1


async def test_a_process_that_fell_behind_is_told_that_it_may_have_missed_news(connect):
    journal, listener = await connect(), await connect()
    for number in range(1000):  # More than a pipe holds, while the event loop cannot read it.
        journal._wakeups.tell(SessionKey("ann", f"{number:0100}"))
    assert await next_news(listener) is None


async def test_many_may_open_a_new_folder_at_once(connect, tmp_path):
    journals = await asyncio.gather(*(connect(folder=tmp_path / "new") for _ in range(8)))
    await start(journals[0])
    assert [await journal.count() for journal in journals] == [1] * 8


async def test_the_files_are_private(connect, tmp_path):
    folder = tmp_path / "data"
    await start(await connect(folder=folder))
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}


async def test_space_is_used_again(connect, tmp_path):
    journal, payload = await connect(), noise(1 << 20)
    await start(journal)
    for number in range(1, 31):
        chunks = await stage(journal, **{f"g{number}": payload})
        await journal.append(KEY, event(number, chunks=chunks), LISTING, wake=False)
        await journal.compact(KEY, snapshot(number - 1))
    await journal.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 3 << 20


async def test_a_nearly_full_disk_refuses_growth_but_can_be_emptied(connect, monkeypatch):
    journal = await connect()
    await start(journal, 1)
    assert await journal.room(KEY) > 0
    monkeypatch.setattr(sqlite_journal, "SPARE_BYTES", 1 << 60)
    assert await journal.room(KEY) == 0
    for growth in (
        stage(journal, a=b"1"),
        journal.append(KEY, event(2), LISTING, wake=False),
        journal.create(SessionKey("ann", "new"), snapshot(0), LISTING),
    ):
        with pytest.raises(StoreFull):
            await growth
    chunks = await stage(journal, overdraw=True, a=b"1")
    assert await journal.compact(KEY, snapshot(1, chunks=chunks))
    assert await journal.delete(KEY)


async def test_running_out_of_pages_in_mid_write_loses_nothing(connect):
    journal = await connect()
    await start(journal, 1)
    large = event(2, header=noise(1 << 20))
    await journal._writer.run(lambda db: db.execute("PRAGMA max_page_count = 1").close())
    with pytest.raises(StoreFull):
        await journal.append(KEY, large, LISTING, wake=False)
    await journal._writer.run(lambda db: db.execute("PRAGMA max_page_count = 1000").close())
    assert await journal.append(KEY, large, LISTING, wake=False)
    assert (await journal.read(KEY, 0)).records == [event(1), large]


async def test_a_newer_format_is_refused_untouched(connect, tmp_path):
    path = tmp_path / "gradwire.sqlite3"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(GradwireError, match=r"format 2.*upgrade"):
        await connect()
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


async def test_a_file_or_folder_that_cannot_be_used_is_named(connect, tmp_path):
    path = tmp_path / "gradwire.sqlite3"
    path.write_text("something else entirely" * 100)
    with pytest.raises(Unavailable, match=r"gradwire\.sqlite3: file is not a database"):
        await connect()
    with pytest.raises(Unavailable, match="Not a directory"):
        await connect(folder=path / "data")
