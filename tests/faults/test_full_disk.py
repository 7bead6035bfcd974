"""SQLite on a small disk: it leaves itself room, and it can always be read and emptied."""

import subprocess
import sys

import pytest

from gradwire import StoreFull
from tests.faults.disks import SmallDisk
from tests.faults.runs import Run, impatient
from tests.faults.test_full_redis import fill, train_at_once
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

# What release 0.1.0 did: it kept no reserve file, and wrote snapshots until the disk was full.
OVERDRAW = """
import os, pathlib, sqlite3, sys
folder = pathlib.Path(sys.argv[1])
(folder / "gradwire.reserve").unlink(missing_ok=True)
db = sqlite3.connect(folder / "gradwire.sqlite3")
db.executescript("DROP TABLE IF EXISTS promises; DROP TABLE IF EXISTS claims")
number = 0
for size in (4 << 20, 1):
    try:
        while True:
            with db:
                row = "", "gone", f"c{(number := number + 1)}", size, 1
                query = "INSERT INTO chunks (owner, id, name, size, expires) VALUES (?, ?, ?, ?, ?)"
                serial = db.execute(query, row).lastrowid
                db.execute("INSERT INTO contents VALUES (?, ?)", (serial, bytes(size)))
    except sqlite3.OperationalError:
        pass
os._exit(0)
"""


def test_a_large_session_trains_on_a_disk_that_barely_holds_it():
    with SmallDisk(320 << 20) as disk, disk.service() as service, impatient(service) as caller:
        run = Run(caller, 4_500_000).step(25)
        assert disk.free > 0
        service.restart()
        run.step().session.delete()
        assert Run(caller, 4_500_000).step(3).steps == 3


def test_several_processes_let_in_only_what_the_disk_can_carry(client):
    with (
        SmallDisk(200 << 20) as disk,
        disk.service() as one,
        disk.service() as other,
        impatient(one) as first,
        impatient(other) as second,
    ):
        runs = fill([first, second], 1_000_000)
        assert len(runs) >= 4
        assert train_at_once(runs, 12)[-1].is_calm(client)


@pytest.mark.parametrize("stop", ["running", "killed", "stopped"])
def test_a_disk_that_something_else_filled_can_be_read_and_emptied(client, stop):
    with SmallDisk(300 << 20) as disk, disk.service() as service, impatient(service) as caller:
        kept, *others = train_at_once([Run(caller, n) for n in (20_000, 1 << 20, 1 << 20)], 7)
        checkpoint = others[0].session.checkpoint()
        {"running": lambda: None, "killed": service.kill, "stopped": service.terminate}[stop]()
        disk.fill()
        if stop != "running":
            service.start()
        assert others[0].session.checkpoint() == checkpoint
        with pytest.raises(StoreFull):
            Run(caller, 4 << 20)
        for run in others:
            run.session.delete()
        assert kept.step(5).is_calm(client)


def test_a_store_whose_log_can_be_neither_extended_nor_emptied_can_be_read_and_emptied():
    with SmallDisk(200 << 20) as disk, disk.service() as service, impatient(service) as caller:
        run = Run(caller, 1 << 20).step(3)
        checkpoint = run.session.checkpoint()
        service.terminate()
        subprocess.run(
            [*disk.inside, sys.executable, "-c", OVERDRAW, disk.mount / "data"], check=True
        )
        assert disk.free == 0
        service.start()
        assert run.session.checkpoint() == checkpoint
        run.session.delete()
        wait_until(lambda: disk.free > 100 << 20, "the file has shrunk")
        assert Run(caller, 1 << 20).step(3).steps == 3
