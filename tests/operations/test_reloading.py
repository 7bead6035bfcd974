"""The token file and the certificate change under a running service, which drops nothing."""

import json
import os
import pty
import re
import signal
import socket
import ssl
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from gradwire.protocol.errors import Invalid
from gradwire_service.api.names import parse_file
from gradwire_service.server.tls import context_from, refuse_expired
from gradwire_service.server.watched import Watched
from tests.operations.tools import STEP, connect, create, head, read_log, read_reply
from tests.support.programs import program
from tests.support.redis_servers import make_certificate, wait_until
from tests.support.server import PATIENCE_SECONDS, clean_environment
from tests.support.service import Service

KEPT, OLD, NEW = (f"the-{which}-secret-0123456789" for which in ("kept", "old", "new"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Two certificates, each with its key."""
    made = [make_certificate(tmp_path_factory.mktemp("tls")) for _ in range(2)]
    return [(path.read_text(), path.with_suffix(".key").read_text()) for path in made]


class Reloading(Service):
    """Its files are links through a link to a folder, as in a volume of a Kubernetes Secret."""

    def __init__(self, pair, *flags):
        files = "--tokens-file", "tokens", "--tls-cert", "cert", "--tls-key", "key"
        super().__init__(*files, *flags)
        self.url = self.url.replace("http:", "https:")
        self._versions = 0
        self.swap(OLD, pair)
        for name in ("tokens", "cert", "key"):
            (self.folder / name).symlink_to(Path("current", name))

    def swap(self, secret, pair):
        self._versions += 1
        (version := self.folder / str(self._versions)).mkdir()
        tokens = f"ada:{KEPT}\nbob:{secret}\n"
        for name, text in zip(("tokens", "cert", "key"), (tokens, *pair), strict=True):
            (version / name).write_text(text)
        (self.folder / "next").symlink_to(version)
        (self.folder / "next").replace(self.folder / "current")

    def line(self):
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        plain = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        return trusting.wrap_socket(plain)

    def serves(self, pair):
        with self.line() as line:
            return line.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(pair[0])


def hang_up(service, words, times=1):
    """Send SIGHUP, and wait until the log has gained these words."""
    wanted = service.log.count(words) + times
    os.kill(service.pid, signal.SIGHUP)
    wait_until(lambda: service.log.count(words) >= wanted, f"it logs {words}")


def status(line, secret):
    line.sendall(head("GET", "/v1/sessions", headers={"Authorization": f"Bearer {secret}"}))
    return read_reply(line).status_code


def wait_until_current(service, secret, pair):
    with service.line() as line:
        wait_until(lambda: status(line, secret) == 200, "the token is in use")
    wait_until(lambda: service.serves(pair), "the certificate is in use")


@pytest.fixture(scope="module")
def one_process(pairs):
    service = Reloading(pairs[0])
    # nohup starts a program with SIGHUP ignored.
    service.command, service.preloaded = ["nohup", *service.command], ()
    with service:
        yield service


@pytest.fixture
def service(one_process, pairs):
    one_process.swap(OLD, pairs[0])
    hang_up(one_process, "Reloaded the TLS")
    wait_until_current(one_process, OLD, pairs[0])
    return one_process


@pytest.mark.slow
def test_sighup_changes_tokens_and_certificate_while_a_worker_waits(service, pairs):
    with connect(service, KEPT) as http, service.line() as waiting, service.line() as line:
        path = create(http, workers={"mode": "sync", "count": 2})
        body = json.dumps(STEP | {"worker": "a"}).encode()
        headers = {"Authorization": f"Bearer {KEPT}"}
        waiting.sendall(head("POST", f"{path}/step", len(body), headers) + body)
        assert [status(line, OLD), status(line, NEW)] == [200, 401]

        service.swap(NEW, pairs[1])
        hang_up(service, "Reloaded the TLS")

        wait_until_current(service, NEW, pairs[1])
        assert [status(line, OLD), status(line, NEW)] == [401, 200]
        assert "now lets in only the tokens of ada, bob." in service.log
        last = http.post(f"{path}/step", json=STEP | {"worker": "b"}).json()
        assert read_reply(waiting).json()["deltas"] == last["deltas"] == {"w": [-0.5, 0.5]}


@pytest.mark.slow
def test_files_that_are_swapped_need_no_signal(service, pairs):
    service.swap(NEW, pairs[1])
    wait_until_current(service, NEW, pairs[1])
    with service.line() as line:
        assert status(line, OLD) == 401


DAMAGES = {
    "empty tokens": ("tokens", lambda text, _: "", "holds no name:secret"),
    "no name": ("tokens", lambda text, _: f"{text}{NEW}\n", "Line 3"),
    "half a secret": ("tokens", lambda text, _: text[:-5], "cut short"),
    "missing tokens": ("tokens", None, "No such file"),
    "empty certificate": ("cert", lambda text, _: "", "no certificate"),
    "half a chain": ("cert", lambda text, _: text + text[:200], "cut short"),
    "half a key": ("key", lambda text, _: text[:100], "cut short"),
    "another key": ("key", lambda _, other: other, "does not match"),
    "missing key": ("key", None, "No such file"),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_file_changes_nothing_and_logs_its_cause(service, pairs, damage):
    name, spoil, cause = DAMAGES[damage]
    file = service.folder / "current" / name
    if spoil:
        file.write_text(spoil(file.read_text(), pairs[1][1]))
    else:
        file.unlink()

    hang_up(service, cause)

    errors = [line["message"] for line in read_log(service) if line["level"] == "error"]
    assert cause in errors[-1]
    assert service.serves(pairs[0])
    with service.line() as line:
        assert [status(line, secret) for secret in (OLD, OLD[:-4], NEW)] == [200, 401, 401]
    assert "-secret-" not in service.log
    assert all(key.splitlines()[1] not in service.log for _, key in pairs)


def workers_of(pid):
    def is_worker(child):
        try:
            return "spawn_main" in " ".join(child.cmdline())
        except psutil.NoSuchProcess:
            return False

    return set(filter(is_worker, psutil.Process(pid).children()))


@contextmanager
def paused(process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "it is paused")
        yield
    finally:
        process.resume()


def line_to(service, worker):
    """A connection that this worker has accepted, since the other one was paused."""
    (other,) = workers_of(service.pid) - {worker}
    with paused(other):
        return service.line()


@pytest.mark.slow
def test_workers_reload_in_place_and_a_new_one_gets_the_last_good_files(pairs):
    with Reloading(pairs[0], "--workers", "2") as service:
        workers = first, second = workers_of(service.pid)
        with line_to(service, first) as one, line_to(service, second) as two:
            assert [status(one, OLD), status(two, OLD)] == [200, 200]
            hang_up(service, "Reloaded the TLS", times=2)  # With no change, only SIGHUP does this.
            service.swap(NEW, pairs[1])
            wait_until(lambda: service.log.count("Reloaded the TLS") == 4, "both have reloaded")
            assert [status(one, OLD), status(two, OLD)] == [401, 401]
            hang_up(
                service, "Reloaded the TLS", times=2
            )  # By now the supervisor has the files too.
            assert workers_of(service.pid) == workers

            service.swap("short", (pairs[0][0], pairs[1][1]))
            first.kill()
            wait_until(lambda: workers_of(service.pid) - workers, "there is a new worker")
            (third,) = workers_of(service.pid) - workers
            os.killpg(service.pid, signal.SIGHUP)  # It is still starting.
            with line_to(service, third) as three:
                assert three.getpeercert(True) == ssl.PEM_cert_to_DER_cert(pairs[1][0])
                assert [status(three, OLD), status(three, NEW), status(two, NEW)] == [401, 200, 200]
                assert service.terminate() == 0


@pytest.mark.slow
def test_sighup_ends_no_service_that_is_starting_or_has_nothing_to_reload(tmp_path):
    # This plug-in stands for any slow part of the start.
    (tmp_path / "early.py").write_text(
        "import os, signal\n"
        "from typing import Literal\n"
        "from gradwire_service.plugin import Schedule\n"
        "os.kill(os.getpid(), signal.SIGHUP)\n"
        "class Flat(Schedule):\n"
        "    name: Literal['flat'] = 'flat'\n"
        "    def multiplier(self, k): return 1.0\n"
    )
    with Service("--plugin", str(tmp_path / "early.py")) as service:
        hang_up(service, "Nothing to reload")
        assert service.is_ready()
        assert service.terminate() == 0


@pytest.mark.slow
def test_workers_are_still_replaced_once_the_terminal_has_closed():
    service = Service("--workers", "2")
    terminal, device = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    options = {"env": clean_environment(), "start_new_session": True, **streams}
    with subprocess.Popen(service.command, **options) as process:
        try:
            os.close(device)
            wait_until(service.is_ready, "it is ready", PATIENCE_SECONDS)
            os.close(terminal)
            os.killpg(process.pid, signal.SIGHUP)
            workers = first, _ = workers_of(process.pid)
            first.kill()
            wait_until(lambda: workers_of(process.pid) - workers, "there is a new worker")
            assert service.is_ready()
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def watched_tokens(path, text):
    path.write_text(text)
    return Watched("the token file", [path], partial(parse_file, path))


def test_without_a_signal_a_file_is_taken_only_once_it_has_stopped_changing(tmp_path):
    tokens = watched_tokens(file := tmp_path / "tokens", f"ada:{OLD}\n")
    for text in (f"ada:{NEW[:12]}", f"ada:{NEW}\n"):
        file.write_text(text)
        assert tokens.reload(at_once=False) is None
    assert list(tokens.reload(at_once=False).holders) == [NEW]
    assert tokens.reload(at_once=False) is None


def test_a_bad_file_is_reported_once_and_a_pipe_is_not_waited_for(tmp_path):
    tokens = watched_tokens(file := tmp_path / "tokens", f"ada:{OLD}\n")
    file.unlink()
    os.mkfifo(file)
    assert tokens.reload(at_once=False) is None
    with pytest.raises(Invalid, match="pipe"):
        tokens.reload(at_once=False)
    assert tokens.reload(at_once=False) is None
    assert list(tokens.value().holders) == [OLD]


@pytest.mark.parametrize("ending", ["", "\n", ","])
def test_taking_off_the_last_entry_does_not_count_as_cut_short(tmp_path, ending):
    tokens = watched_tokens(file := tmp_path / "tokens", f"ada:{KEPT}{ending or ','}bob:{OLD}")
    file.write_text(f"ada:{KEPT}{ending}")
    assert list(tokens.reload(at_once=True).holders) == [KEPT]


def test_one_file_may_hold_certificate_and_key_as_windows_writes_them(pairs):
    both = "".join(pairs[0]).replace("\n", "\r\n").encode("utf-8-sig")
    assert isinstance(context_from(both), ssl.SSLContext)


def test_a_key_with_a_passphrase_is_refused_and_not_asked_about(pairs):
    certificate, key = (text.encode() for text in pairs[0])
    command = program("openssl"), "pkey", "-aes256", "-passout", "pass:a-passphrase"
    locked = subprocess.run(command, input=key, capture_output=True, check=True).stdout
    with pytest.raises(Invalid, match="has a passphrase"):
        context_from(certificate, locked)


def test_an_expired_certificate_starts_a_service_but_replaces_no_other(pairs, tmp_path):
    (file := tmp_path / "both").write_text("".join(pairs[0]))
    dated = re.sub(rb"\d{12}Z", b"200101000000Z", ssl.PEM_cert_to_DER_cert(pairs[0][0]))
    expired = ssl.DER_cert_to_PEM_cert(dated)
    watch = partial(Watched, "the certificate", [file], context_from, refuse_expired)
    good = watch()
    file.write_text(expired + pairs[0][1])
    for check in (partial(good.reload, at_once=True), watch().vet):
        with pytest.raises(Invalid, match="has expired"):
            check()
    good.vet()
    file.write_text("".join(pairs[1]) + expired)  # Callers may not need all of a chain.
    assert good.reload(at_once=True)
