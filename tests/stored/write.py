"""Write the fixtures of a release or a format: python -m tests.stored.write FOLDER"""

import gzip
import math
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors.numpy import save, save_file

from gradwire import Client, Invalid
from tests.service.calls import open_file
from tests.stored.runs import (
    LATER_STEPS,
    LONG_LOSSES,
    PLUGIN,
    RUNS_IN,
    STORED_STEPS,
    SYNC_RUNS,
    advance,
    start_round,
    values,
)
from tests.support.histories import with_history
from tests.support.redis_servers import RedisServer
from tests.support.service import Service


def fill(url, runs):
    """Each run gets a snapshot with state in it, then a journal with every kind of event."""
    with Client(url, patience=0, first_patience=0) as client:
        for run, settings in runs.items():
            draft = client.create(values(run, 0), id="draft", **settings)
            advance(url, run, range(2), id="draft")
            if run == "long":
                draft.restore(with_history(draft.checkpoint(), LONG_LOSSES, exact=10))
            if run == "labelled":
                draft.metric(math.inf, name="error", report=0)
            session = draft.fork(run)
            draft.delete()
            advance(url, run, [2])
            if run in ("groups", *SYNC_RUNS):
                session.set_params(values(run, 9))
                session.restore(session.checkpoint())
                session.patch(optimizer={"lr": 0.125})
                session.metric(0.5, report=0)
            if run == "labelled":
                session.metric(0.5, name="error", report=1)
            if run == "async":
                session.leave("a")
            for step in range(3, STORED_STEPS):
                advance(url, run, [step])
                if run == "shards-window":
                    fail_to_restore(session)
        for run in runs.keys() & SYNC_RUNS:
            start_round(client, run, STORED_STEPS)


def fail_to_restore(session):
    """The last slice refuses, so the others are left with proposals that were never committed."""
    arrays, metadata = open_file(session.checkpoint())
    arrays["params/matrix"] += 1
    arrays["params/bias"][-1] = math.nan
    with pytest.raises(Invalid, match="bias"):
        session.restore(save(arrays, metadata))


def params_of(url, runs, moment):
    with Client(url) as client:
        return {
            f"{moment}/{run}/{name}": array.copy()
            for run in runs
            for name, array in client.session(run).params().items()
        }


def write(folder):
    runs = RUNS_IN[folder.name]
    folder.mkdir()
    with Service(*PLUGIN) as service:
        fill(service.url, runs)
        service.terminate()
        with zipfile.ZipFile(folder / "sqlite.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in (service.folder / "data").iterdir():
                archive.write(file, file.name)
    with (
        RedisServer() as redis,
        Service(*PLUGIN, redis=redis.url) as service,
        Client(service.url) as client,
    ):
        fill(service.url, runs)
        redis.client().save()
        (folder / "dump.rdb.gz").write_bytes(gzip.compress((redis.dir / "dump.rdb").read_bytes()))
        with zipfile.ZipFile(folder / "checkpoints.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for run in runs:
                archive.writestr(f"{run}.safetensors", client.session(run).checkpoint())
        expected = params_of(service.url, runs, "stored")
        for run in runs:
            advance(service.url, run, range(STORED_STEPS, STORED_STEPS + LATER_STEPS))
        save_file(expected | params_of(service.url, runs, "later"), folder / "params.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
