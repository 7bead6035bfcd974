"""What is particular to the SQLite store: its file, its disk, and the processes that share it."""

import asyncio
import fcntl
import os
import signal
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable
from gradwire_service.store import CHUNK_BYTES, ChunkMissing, SessionKey
from gradwire_service.store.sqlite import chunks as chunk_table
from gradwire_service.store.sqlite import disk
from tests.store.records import (
    KEY,
    LISTING,
    event,
    fetch,
    free_bytes,
    next_news,
    noise,
    snapshot,
    stage,
    start,
)
from tests.support.programs import ROOT
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.anyio

CHECKPOINT_LOCK = 121  # A byte of the -shm file: https://sqlite.org/walformat.html#locks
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


@pytest.mark.slow
async def test_nothing_is_committed_during_another_processs_checkpoint(connect, tmp_path):
    """That is the race in which SQLite before 3.51.3 loses commits."""

    def is_checkpointing():
        lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, CHECKPOINT_LOCK, 1, 0)
        return struct.unpack("hhqqi4x", fcntl.fcntl(index, fcntl.F_GETLK, lock))[4] == writer.pid

    def is_stopped_in_a_checkpoint():
        writer.send_signal(signal.SIGSTOP)
        wait_until(lambda: writer.status() == psutil.STATUS_STOPPED, "it has stopped")
        return is_checkpointing() or writer.send_signal(signal.SIGCONT)

    journal = await connect()
    await start(journal)
    command = [sys.executable, "-c", APPEND_FOREVER, tmp_path]
    with (
        (tmp_path / "gradwire.sqlite3-shm").open() as index,
        psutil.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as writer,
    ):
        try:
            while not (is_checkpointing() and is_stopped_in_a_checkpoint()):
                assert writer.poll() is None
            creating = asyncio.create_task(start(journal, key=SessionKey("ann", "other")))
            await asyncio.wait([creating], timeout=0.5)
            assert not creating.done()
            writer.send_signal(signal.SIGCONT)
            await creating
        finally:
            writer.kill()
        assert await journal.count() == 2


async def test_a_process_that_fell_behind_is_told_that_it_may_have_missed_news(connect):
    journal, listener = await connect(), await connect()
    for number in range(1000):  # More than a pipe holds, while the event loop cannot read it.
        journal._wakeups.notify(SessionKey("ann", f"{number:0100}"))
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
    assert sum(path.stat().st_size for path in tmp_path.glob("*.sqlite3*")) < 3 << 20


def query(folder, statement):
    with closing(sqlite3.connect(folder / "gradwire.sqlite3")) as db:
        return db.execute(statement).fetchall()


async def leave_spares(journal, count):
    await start(journal)
    chunks = await stage(journal, **{f"old{n}": noise(CHUNK_BYTES, n) for n in range(count)})
    await journal.append(KEY, event(1, chunks=chunks), LISTING, wake=False)
    await journal.compact(KEY, snapshot(1))
    return chunks


@pytest.mark.parametrize("size", [CHUNK_BYTES, CHUNK_BYTES // 3])
async def test_new_chunks_of_any_session_take_the_place_of_spares(connect, tmp_path, size):
    journal, other = await connect(), SessionKey("bob", "other")
    old = await leave_spares(journal, 4)
    pages = query(tmp_path, "PRAGMA page_count")
    contents = {f"new{n}": noise(size, 9 + n) for n in range(4)}
    new = await stage(journal, other, **contents)
    await journal.create(other, snapshot(0, chunks=new), LISTING)
    assert query(tmp_path, "PRAGMA page_count") == pages
    for chunk in old:
        with pytest.raises(ChunkMissing):
            await fetch(journal, [chunk])
    await journal.delete(KEY)
    await journal.sweep()
    assert await fetch(journal, new, other) == b"".join(contents.values())
    assert query(tmp_path, "SELECT count(*) FROM contents") == [(4,)]


async def test_a_spare_that_was_staged_again_can_be_discarded(connect, tmp_path):
    journal = await connect()
    await leave_spares(journal, 1)
    await stage(journal, new=noise(CHUNK_BYTES))
    await journal.discard(KEY, ["new"])
    assert query(tmp_path, "SELECT * FROM contents") == []


async def test_spares_count_as_room_and_go_when_nothing_takes_them(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage_of(tmp_path, 1 << 30))
    journal = await connect()
    empty = await free_bytes(journal)
    await leave_spares(journal, 4)
    assert await free_bytes(journal) > empty - CHUNK_BYTES // 2
    assert await journal.accounts.size(KEY) < 100
    await journal.sweep()
    assert query(tmp_path, "SELECT count(*) FROM contents") == [(4,)]
    monkeypatch.setattr(chunk_table, "SPARE_SECONDS", 0)
    await journal.sweep()
    assert query(tmp_path, "SELECT * FROM contents") == []


async def test_on_a_small_disk_records_get_the_pages_of_spares(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage_of(tmp_path, 100 << 20))
    journal = await connect()
    await leave_spares(journal, 4)
    pages = query(tmp_path, "PRAGMA page_count")
    await journal.append(KEY, event(2, header=noise(3 << 20)), LISTING, wake=False)
    assert query(tmp_path, "PRAGMA page_count") == pages


def usage_of(folder, total):
    """As if the folder were alone on a disk of this size."""
    return SimpleNamespace(free=total - sum(path.stat().st_size for path in folder.iterdir()))


async def test_a_nearly_full_disk_refuses_growth_but_can_be_emptied(connect, monkeypatch):
    journal = await connect()
    await start(journal, 1)
    assert await free_bytes(journal) > 0
    chunks = await stage(journal, kept=b"1")
    monkeypatch.setattr(disk, "LOG_BYTES", 1 << 60)
    assert await free_bytes(journal) == 0
    for growth in (
        stage(journal, a=b"1"),
        journal.append(KEY, event(2), LISTING, wake=False),
        journal.create(SessionKey("ann", "new"), snapshot(0), LISTING),
    ):
        with pytest.raises(StoreFull):
            await growth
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
