"""Write the fixtures of a release or a format: python -m tests.stored.write FOLDER"""

import gzip
import json
import math
import os
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors.numpy import save, save_file

from gradwire import Client, Invalid
from tests.service.calls import open_file
from tests.stored.command import command
from tests.stored.runs import (
    LATER_STEPS,
    LONG_LOSSES,
    PLUGIN,
    RUNS_IN,
    STORED_STEPS,
    SYNC_RUNS,
    WITH_A_TEAM,
    advance,
    start_round,
    values,
)
from tests.stored.team import ADMIN, VARIABLES, fill_team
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


def fill_store(service, release):
    """Returns the URL of the runs, which belong to no name, and any session tokens."""
    fill(url := f"{service.url}/owners/-", RUNS_IN[release])
    return url, fill_team(service.url) if release in WITH_A_TEAM else None


def write(folder):
    runs, tokens = RUNS_IN[folder.name], {}
    os.environ["GRADWIRE_TOKEN"] = ADMIN
    folder.mkdir()
    with Service(*PLUGIN, env=VARIABLES) as service:
        _, tokens["sqlite"] = fill_store(service, folder.name)
        service.terminate()
        with zipfile.ZipFile(folder / "sqlite.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for file in (service.folder / "data").iterdir():
                archive.write(file, file.name)
    with RedisServer() as redis, Service(*PLUGIN, redis=redis.url, env=VARIABLES) as service:
        url, tokens["redis"] = fill_store(service, folder.name)
        redis.client().save()
        (folder / "dump.rdb.gz").write_bytes(gzip.compress((redis.dir / "dump.rdb").read_bytes()))
        with (
            Client(url) as client,
            zipfile.ZipFile(folder / "checkpoints.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for run in runs:
                archive.writestr(f"{run}.safetensors", client.session(run).checkpoint())
        if folder.name in WITH_A_TEAM:
            (folder / "tokens.json").write_text(json.dumps(tokens, indent=2) + "\n")
            assert command("backup", folder / "backup.zip", "--url", service.url)[0] == 0
        expected = params_of(url, runs, "stored")
        for run in runs:
            advance(url, run, range(STORED_STEPS, STORED_STEPS + LATER_STEPS))
        save_file(expected | params_of(url, runs, "later"), folder / "params.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
