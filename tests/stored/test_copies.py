"""The ways to copy a store that docs/backup.md gives, and the obvious ones that it warns of."""

import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from redis import Redis

from gradwire import Client
from tests.support.programs import ROOT, program
from tests.support.redis_servers import wait_until
from tests.support.server import Server, clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow
PAGE = (ROOT / "docs" / "backup.md").read_text()


def line_with(words):
    (line,) = re.findall(rf"^.*{re.escape(words)}.*$", PAGE, re.MULTILINE)
    return line


def train(service):
    with Client(service.url) as client:
        session = client.create(params := np.zeros(10_000), id="run")
        session.update(params, params + 1)
        return params


def weights(service):
    with Client(service.url) as client:
        return client.session("run").params()["w"]


class DocumentedRedis(Server):
    def __init__(self):
        super().__init__()
        words = shlex.split(line_with("sh deploy/with-maxmemory.sh"))
        meant = {"FOLDER": str(self.folder), "redis-server": str(program("redis-server"))}
        self.command = [str(ROOT / w) if "/" in w else meant.get(w, w) for w in words]
        self.command += ["--bind", "127.0.0.1", "--port", str(self.port)]
        self.url = f"redis://127.0.0.1:{self.port}"

    def run(self, *words):
        with Redis("127.0.0.1", self.port) as client:
            return client.execute_command(*words)

    def is_ready(self):
        cli = [Path(program("redis-server")).with_name("redis-cli"), "-e", "-p", str(self.port)]
        return subprocess.run([*cli, "ping"], capture_output=True).returncode == 0


def test_a_redis_dump_is_loaded_unless_that_would_lose_data(tmp_path):
    with DocumentedRedis() as source, Service(redis=source.url) as service:
        expected = train(service)
        cli, *words = re.search("`(redis-cli --rdb .*?)`", PAGE)[1].split()
        source.run("CONFIG", "SET", "repl-diskless-sync-delay", 0)
        cli = Path(program("redis-server")).with_name(cli)
        subprocess.run([cli, "-p", str(source.port), *words], cwd=tmp_path, check=True)

        # A Redis that has only been started, under a service, must count as new.
        source.kill()
        shutil.rmtree(source.folder / "appendonlydir")
        source.start()
        with Client(service.url) as client:
            assert client.sessions() == []
        source.kill()
        shutil.copy(tmp_path / "dump.rdb", source.folder)
        source.start()
        np.testing.assert_array_equal(weights(service), expected)

    fresh = DocumentedRedis()
    shutil.copy(tmp_path / "dump.rdb", fresh.folder)
    with fresh:
        keys = set(fresh.run("KEYS", "*"))
        assert b"gradwire:{:run}" in keys and "ignores" not in fresh.log
        fresh.run("SET", "later", 1)
        shutil.copy(tmp_path / "dump.rdb", fresh.folder)
        fresh.restart()
        assert set(fresh.run("KEYS", "*")) == keys | {b"later"}
        assert "WARNING: Redis ignores" in fresh.log


def test_a_sqlite_store_is_copied_by_sqlite_or_as_its_main_file_when_idle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, documented = Path("plain"), Path("copy")
    plain.mkdir(), documented.mkdir()

    def plain_copy_has_the_step():
        shutil.copy(file, plain)
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(plain / file.name)) as db:
            return db.execute("SELECT number FROM sessions").fetchall() == head
        return False

    with Service() as service:
        expected, file = train(service), service.folder / "data" / "gradwire.sqlite3"
        with closing(sqlite3.connect(file)) as db:
            db.execute(shlex.split(line_with("VACUUM INTO"))[-1])
            head = db.execute("SELECT number FROM sessions").fetchall()
        wait_until(plain_copy_has_the_step, "the main file is whole")
    for folder in (plain, documented):
        with Service(data=folder) as service:
            np.testing.assert_array_equal(weights(service), expected)


def test_the_commands_for_compose_back_up_and_restore(tmp_path):
    """There is no Docker here, so what `exec` would run in the container runs beside a service."""

    def run(words):
        prefix = "docker compose exec -T -e GRADWIRE_TOKEN gradwire gradwire"
        script = line_with(f"{prefix} {words}").replace(prefix, '"$0" -m gradwire_service')
        variables = clean_environment(GRADWIRE_URL=service.url)
        subprocess.run(
            ["sh", "-c", script, sys.executable], cwd=tmp_path, env=variables, check=True
        )

    with Service() as service, Client(service.url) as client:
        expected = train(service)
        run("backup")
        assert (tmp_path / "nightly.zip").stat().st_mode & 0o077 == 0
        client.session("run").delete()
        run("restore")
        np.testing.assert_array_equal(weights(service), expected)
