"""Release 0.1.0 and this one serve one store, through an upgrade and back, as docs/backup.md says.

source-0.1.0.tar.xz is `git archive cb88f4a client/gradwire service/gradwire_service`, so that this
needs no history.
"""

import http.client
import itertools
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from gradwire import Client, Conflict
from tests.stored.command import command
from tests.stored.old_clients import RUNS
from tests.stored.runs import FORMAT_1
from tests.stored.test_releases import redis_from
from tests.support.proxy import Proxy, relay
from tests.support.server import clean_environment
from tests.support.service import Service

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
STEPS_A_PHASE, PHASES = 11, 5


@pytest.fixture(scope="module")
def old_release(tmp_path_factory, pytestconfig):
    """The variables under which Python imports release 0.1.0."""
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(HERE / "source-0.1.0.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    cache = getattr(pytestconfig, "cache", None)
    return {
        "PYTHONPATH": os.pathsep.join([str(folder / "client"), str(folder / "service")]),
        "GRADWIRE_KERNEL_CACHE": str(cache.mkdir("kernels-0.1.0") if cache else folder / "kernels"),
    }


@contextmanager
def old_clients(old_release, url, name):
    """Yields a function that takes that many steps, and returns the hashes of the weights."""

    def train(steps):
        print(steps, file=process.stdin, flush=True)
        line = process.stdout.readline()
        assert line, "A client of release 0.1.0 failed."
        return json.loads(line)

    command = [sys.executable, "-P", HERE / "old_clients.py", url, name]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_environment(**old_release), **pipes) as process:
        try:
            yield train
        finally:
            process.kill()


def route(proxy, *services):
    """Each request goes to the next of these replicas."""
    ports = itertools.cycle(service.port for service in services)

    def forward(exchange):
        with closing(http.client.HTTPConnection("127.0.0.1", next(ports))) as exchange.upstream:
            relay(exchange)

    proxy.choose = lambda _: forward


def histories(service, ids, leave_out=()):
    """With the fields that release 0.1.0 has."""
    fields = {"step", "time", "loss", "metric", "lr", "grad_norm", "update_norm", "staleness"}
    fields -= set(leave_out)
    with Client(service.url) as client:
        return [[{f: p[f] for f in fields} for p in client.session(id).history()] for id in ids]


def imported_histories(service):
    with (
        Client(service.url) as client,
        zipfile.ZipFile(HERE / "0.1.0" / "checkpoints.zip") as files,
    ):
        ids = [client.restore(files.read(f"{run}.safetensors")).id for run in FORMAT_1]
    return histories(service, ids)


def curves(service, name):
    """A norm's last bit may differ between the releases."""
    found = histories(service, [f"{name}-{run}" for run in RUNS], ["time"])
    for point in itertools.chain(*found):
        for norm in ("grad_norm", "update_norm"):
            point[norm] = point[norm] and pytest.approx(point[norm], rel=1e-12)
    return found


@pytest.fixture(scope="module")
def undisturbed(old_release):
    """A service of release 0.1.0, the hashes after each phase on it alone, and the histories."""
    with (
        Service(env=old_release) as service,
        old_clients(old_release, service.url, "calm") as train,
    ):
        hashes = [train(STEPS_A_PHASE) for _ in range(PHASES)]
        points = histories(service, [f"calm-{run}" for run in RUNS], ["time"])
        yield service, hashes, points


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_clients_train_through_an_upgrade_and_back(old_release, undisturbed, kind, tmp_path):
    _, expected, expected_points = undisturbed
    with ExitStack() as stack:
        if kind == "redis":
            store = {"redis": stack.enter_context(redis_from(HERE / "0.1.0")).url}
        else:
            zipfile.ZipFile(HERE / "0.1.0" / "sqlite.zip").extractall(tmp_path)
            store = {"data": tmp_path}
        old = stack.enter_context(Service(env=old_release, **store))
        assert old.status_of("/v1/admin/sessions") == 404
        stored_histories = histories(old, FORMAT_1)
        assert all(stored_histories)
        proxy = stack.enter_context(Proxy(old.port))
        train = stack.enter_context(old_clients(old_release, proxy.url, "run"))

        def phase(*services):
            route(proxy, *services)
            return train(STEPS_A_PHASE)

        found = [phase(old)]
        new = stack.enter_context(Service(**store))
        assert histories(new, FORMAT_1) == stored_histories
        if kind == "redis":  # The checkpoints were taken from this store.
            assert imported_histories(new) == stored_histories
        found.append(phase(old, new))
        old.terminate()
        found.append(phase(new))
        with Client(new.url) as client:
            client.create(np.zeros(2), id="newer", tags=["format 2"])

        old.start()
        found.append(phase(new, old))
        new.terminate()
        found.append(phase(old))
        assert found == expected
        assert curves(old, "run") == expected_points
        with Client(old.url) as client, pytest.raises(Conflict, match="format 2"):
            client.session("newer")

        new.start()
        assert curves(new, "run") == expected_points
        assert len(expected_points[0]) >= PHASES * STEPS_A_PHASE
        with Client(new.url) as client:
            assert client.session("newer").settings["tags"] == ["format 2"]


def test_a_backup_goes_from_the_old_release_to_this_one_and_back(undisturbed, tmp_path):
    old, _, points = undisturbed
    ids, first, second = [f"calm-{run}" for run in RUNS], tmp_path / "1.zip", tmp_path / "2.zip"

    def weights(service):
        with Client(service.url) as client:
            return [client.session(id).params()["w"].tobytes() for id in ids]

    expected = weights(old)
    code, message = command("backup", first, "--url", old.url)
    assert code == 1 and "--own" in message
    assert command("backup", first, "--own", "--url", old.url)[0] == 0
    with Service() as new:
        assert command("restore", first, "--url", new.url) == (0, "")
        assert (weights(new), histories(new, ids, ["time"])) == (expected, points)
        assert command("backup", second, "--url", new.url)[0] == 0
    with Client(old.url) as client:
        for id in ids:
            client.session(id).delete()
    assert command("restore", second, "--url", old.url) == (0, "")
    assert (weights(old), histories(old, ids, ["time"])) == (expected, points)
