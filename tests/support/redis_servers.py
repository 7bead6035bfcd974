"""Real Redis servers on free loopback ports: alone, under Sentinel, or as a Cluster."""

import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support import programs
from tests.support.ports import free_port

HOST = "127.0.0.1"
DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def wait_until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError, redis.TimeoutError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError(f"Gave up waiting until {what}")


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1, which is its own CA. Pass it as `tls=`."""
    certificate = Path(folder) / "redis.crt"
    command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:{HOST}"]
    files = ["-out", certificate, "-keyout", certificate.with_suffix(".key")]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return certificate


def make_certificate_without_key_ids(folder):
    """A certificate as some managed servers have, and the authority that signed it."""
    authority, certificate = Path(folder) / "authority.crt", Path(folder) / "redis.crt"
    command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    signed = ["-subj", "/CN=test", "-CA", authority, "-CAkey", authority.with_suffix(".key")]
    signed += ["-addext", f"subjectAltName=IP:{HOST}"]
    for extension in ("basicConstraints=CA:FALSE", "authorityKeyIdentifier=none"):
        signed += ["-addext", extension]
    signing = ["-subj", "/CN=authority", "-addext", "keyUsage=critical,keyCertSign"]
    for file, options in ((authority, signing), (certificate, signed)):
        files = ["-out", file, "-keyout", file.with_suffix(".key")]
        subprocess.run([*command.split(), *options, *files], check=True, capture_output=True)
    # One file serves as the server's chain and as the clients' authorities.
    certificate.write_text(certificate.read_text() + authority.read_text())
    return certificate


def _url(kind, servers, path="", **options):
    password, tls = servers[0].password, servers[0].tls
    login = f":{quote(password, safe='')}@" if password else ""
    hosts = ",".join(f"{HOST}:{server.port}" for server in servers)
    query = urlencode({k: v for k, v in {"ssl_ca_certs": tls, **options}.items() if v})
    return f"{'rediss' if tls else 'redis'}{kind}://{login}{hosts}{path}{'?' * bool(query)}{query}"


class RedisServer:
    """Memory-only, unless `config_args` say otherwise: `RedisServer(*DURABLE)`."""

    def __init__(self, *config_args, program="redis-server", password=None, tls=None, config=""):
        self.port, self.password, self.tls = free_port(), password, tls
        self.dir = Path(tempfile.mkdtemp(prefix="redis-"))
        self.url = _url("", [self])
        (self.dir / "redis.conf").write_text(config)
        self._command = [programs.program(program), "redis.conf", "--bind", HOST, "--save", ""]
        self._command += map(str, [*self._access_args(), *config_args])
        self._process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.dir, ignore_errors=True)

    @property
    def pid(self):
        return self._process.pid

    def client(self):
        tls = {"ssl": True, "ssl_ca_certs": str(self.tls)} if self.tls else {}
        retry = Retry(NoBackoff(), 0)
        return redis.Redis(HOST, self.port, password=self.password, retry=retry, protocol=2, **tls)

    def start(self):
        """Start, or start again on the same port and folder. Returns once the data is loaded."""
        with (self.dir / "log").open("ab") as log:
            self._process = subprocess.Popen(self._command, cwd=self.dir, stdout=log, stderr=log)
        wait_until(self._answers, "Redis answers")

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"Redis stopped:\n{(self.dir / 'log').read_text()}")
        with self.client() as client:
            return client.ping()

    def _access_args(self):
        args = ["--requirepass", self.password] if self.password else []
        if not self.tls:
            return [*args, "--port", self.port]
        return [
            *args,
            *("--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.tls, "--tls-key-file", self.tls.with_suffix(".key")),
            *("--tls-ca-cert-file", self.tls, "--tls-replication", "yes", "--tls-cluster", "yes"),
        ]


class _Group:
    """Servers that start and end together. `options` are those of `RedisServer`."""

    def __init__(self, *config_args, **options):
        self._config_args, self._options = config_args, options

    def __enter__(self):
        with ExitStack() as self._running:
            self._form()
            self._running = self._running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def _start(self, *args, **options):
        return self._running.enter_context(RedisServer(*args, **self._options, **options))


class SentinelGroup(_Group):
    """A `primary`, a `replica` and a `sentinel` that watches them."""

    SERVICE = "gradwire"

    def _form(self):
        password = self._options.get("password")
        args = [*self._config_args, "--repl-diskless-sync-delay", 0]
        args += ["--masterauth", password] if password else []
        self.primary = self._start(*args)
        self.replica = self._start(*args, "--replicaof", HOST, self.primary.port)
        self._wait_for_replica()
        watch = [
            f"sentinel monitor {self.SERVICE} {HOST} {self.primary.port} 1",
            f"sentinel down-after-milliseconds {self.SERVICE} 2000",
            f"sentinel failover-timeout {self.SERVICE} 5000",
            f'sentinel auth-pass {self.SERVICE} "{password}"' if password else "",
        ]
        self.sentinel = self._start("--sentinel", config="\n".join(watch))
        wait_until(self._sentinel_knows_replica, "the sentinel knows the replica")
        path = f"/{self.SERVICE}"
        self.url = _url("+sentinel", [self.sentinel], path, sentinel_password=password)

    def fail_over(self, kill=True):
        """Promote the replica, by killing the primary or else by asking the sentinel to."""
        with self.sentinel.client() as sentinel:
            if kill:
                self.primary.kill()
            else:
                sentinel.execute_command("SENTINEL", "FAILOVER", self.SERVICE)
            wait_until(
                lambda: sentinel.sentinel_master(self.SERVICE)["port"] == self.replica.port,
                "the replica is promoted",
            )
        self.primary, self.replica = self.replica, self.primary

    def catch_up(self):
        """Wait until the replica has all that the primary has now."""
        with self.primary.client() as primary, self.replica.client() as replica:
            offset = primary.info()["master_repl_offset"]
            wait_until(lambda: replica.info()["slave_repl_offset"] >= offset, "it catches up")

    def _wait_for_replica(self):
        with self.primary.client() as primary:
            primary.publish("hello", "")  # WAIT covers this connection's own writes.
            wait_until(lambda: primary.wait(1, 100) == 1, "the replica is in step")

    def _sentinel_knows_replica(self):
        with self.sentinel.client() as sentinel:
            replicas = sentinel.sentinel_slaves(self.SERVICE)
        return any(replica["master-link-status"] == "ok" for replica in replicas)


class Cluster(_Group):
    """Primaries with equal shares of the slots, in `nodes`."""

    def __init__(self, *config_args, primaries=3, **options):
        super().__init__(*config_args, **options)
        self._primaries = primaries

    def _form(self):
        bus_ports = [free_port() for _ in range(self._primaries)]
        self.nodes = [self._start_node(port) for port in bus_ports]
        starts = [round(16384 * place / len(self.nodes)) for place in range(len(self.nodes) + 1)]
        shares = [(start, stop - 1) for start, stop in pairwise(starts)]
        for epoch, (node, share) in enumerate(zip(self.nodes, shares, strict=True), 1):
            _cluster(node, "SET-CONFIG-EPOCH", epoch)
            _cluster(node, "ADDSLOTSRANGE", *share)
        for node, bus_port in zip(self.nodes[1:], bus_ports[1:], strict=True):
            _cluster(self.nodes[0], "MEET", HOST, node.port, bus_port)
        self.wait_until_whole()
        self.url = _url("+cluster", self.nodes)

    def _start_node(self, bus_port):
        args = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
        return self._start(*self._config_args, *args, "--repl-diskless-sync-delay", 0)

    def add_replica(self, primary):
        bus_port, primary_id = free_port(), _cluster(primary, "MYID")
        replica = self._start_node(bus_port)
        for node in self.nodes:
            _cluster(node, "MEET", HOST, replica.port, bus_port)
        wait_until(lambda: b"cluster_state:ok" in _cluster(replica, "INFO"), "it knows the others")
        _cluster(replica, "REPLICATE", primary_id)
        return replica

    def wait_until_whole(self):
        wait_until(
            lambda: all(b"cluster_state:ok" in _cluster(node, "INFO") for node in self.nodes),
            "the cluster serves every slot",
        )

    def node_of(self, key):
        slot = _cluster(self.nodes[0], "KEYSLOT", key)
        shares = _cluster(self.nodes[0], "SLOTS")
        port = next(owner[1] for first, last, owner in shares if first <= slot <= last)
        return next(node for node in self.nodes if node.port == port)

    def migrate_slot_of(self, key):
        """Move the slot of a Redis key to the next node. A session's is that of "{owner:id}"."""
        for _ in self.migration_of(key):
            pass

    def migration_of(self, key):
        """Migrate in steps, pausing before each key moves and before the slot changes hands."""
        source = self.node_of(key)
        target = self.nodes[(self.nodes.index(source) + 1) % len(self.nodes)]
        slot, target_id = _cluster(source, "KEYSLOT", key), _cluster(target, "MYID")
        _cluster(target, "SETSLOT", slot, "IMPORTING", _cluster(source, "MYID"))
        _cluster(source, "SETSLOT", slot, "MIGRATING", target_id)
        yield
        while keys := _cluster(source, "GETKEYSINSLOT", slot, 1):
            with source.client() as client:
                client.migrate(HOST, target.port, keys, 0, 10_000, auth=target.password)
            yield
        for node in dict.fromkeys([target, source, *self.nodes]):
            _cluster(node, "SETSLOT", slot, "NODE", target_id)


def _cluster(node, *args):
    with node.client() as client:
        return client.execute_command("CLUSTER", *args)
