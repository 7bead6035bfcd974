"""Private networks to benchmark in: two hosts on a link of a given rate, or loopback alone.

    python -m benchmarks.two_hosts 1gbit COMMAND...
    python -m benchmarks.two_hosts loopback COMMAND...

COMMAND runs on the callers' host, where `Network.current()` tells it how to reach the server's.
Neither host has a route anywhere else, and every process in them ends with COMMAND.
This needs Linux, util-linux and iproute2, and either root or unprivileged user namespaces.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

LOOPBACK = "loopback"
ROOT = Path(__file__).resolve().parents[1]
# As PYTHONPATH, this has the checkout measured even if the environment has another installed.
SOURCES = os.pathsep.join(map(str, [ROOT, ROOT / "client", ROOT / "service"]))
_VARIABLE = "BENCHMARK_NETWORK"
_UNWIRED = "{}"  # Its value in namespaces that are new and have no addresses yet.


@dataclass(frozen=True)
class Network:
    """Where this process runs. `link` is a rate, "loopback", or None outside a private network."""

    link: str | None = None
    interface: str = "lo"
    caller_ip: str = "127.0.0.1"
    server_ip: str = "127.0.0.1"
    server_namespace: str | None = None

    @classmethod
    def current(cls) -> "Network":
        return cls(**json.loads(os.environ.get(_VARIABLE, "{}")))

    @property
    def has_two_hosts(self) -> bool:
        return self.server_namespace is not None

    def on_server(self, command: Sequence[str]) -> list[str]:
        """`command`, changed to run on the server's host. It keeps its process id."""
        enter = ["nsenter", f"--net={self.server_namespace}"] if self.has_two_hosts else []
        return [*enter, *command]

    @contextmanager
    def serving(self, command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Run `command` on the server's host for the length of a `with` block."""
        options.setdefault("stdout", sys.stderr)  # Standard output is kept for results.
        with subprocess.Popen(self.on_server(command), **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    def connect(self, port: int, patience_seconds: float = 120) -> socket.socket:
        """Connect to the server's host, as soon as something listens there on `port`."""
        deadline = time.monotonic() + patience_seconds
        while True:
            try:
                return socket.create_connection((self.server_ip, port))
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)


def python_module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, arguments)]


def in_private_network(link: str, command: Sequence[str]) -> list[str]:
    """`command`, changed to run in a new network. Start it in the repository's root."""
    return python_module("benchmarks.two_hosts", link, *command)


def require_no_way_out() -> None:
    routes = subprocess.check_output(["ip", "route", "show", "default"])
    if Network.current().link is None or routes:
        raise RuntimeError("Run this under `python -m benchmarks.two_hosts`, which has no way out.")


class Host:
    """A new network namespace, which has only its own loopback until it is given a device."""

    def __init__(self) -> None:
        # A namespace lasts as long as a process is in it. This one says when it has arrived.
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        self._keeper.stdout.readline()
        self.pid = self._keeper.pid
        self.namespace = f"/proc/{self.pid}/ns/net"
        self.configure("ip link set lo up")

    def configure(self, *commands: str) -> None:
        configure(*(f"nsenter --net={self.namespace} {command}" for command in commands))

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move this thread to the host for a while. Its new sockets and processes stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, Path(self.namespace).open() as host:
            _enter(host)
            try:
                yield
            finally:
                _enter(home)

    def close(self) -> None:
        with self._keeper:
            self._keeper.kill()


def _enter(namespace: IO[str]) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"Cannot enter {namespace.name}")


def configure(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)


def plugging_in(device: str, address: str) -> list[str]:
    """The commands that bring a device up. Use 192.0.2.0/24, where no real host is."""
    return [f"ip address add {address}/24 dev {device}", f"ip link set {device} up"]


def limiting(device: str, rate: str, burst: str, queue: str) -> str:
    """The command that limits what a device sends. With one at each end, a link is full duplex."""
    return f"tc qdisc add dev {device} root tbf rate {rate} burst {burst} latency {queue}"


def _join_second_host(rate: str) -> Network:
    server, device = Host(), "link0"
    network = Network(rate, device, "192.0.2.1", "192.0.2.2", server.namespace)
    limit = limiting(device, rate, burst="128k", queue="50ms")
    configure(f"ip link add name {device} type veth peer name {device} netns {server.pid}")
    configure(*plugging_in(device, network.caller_ip), limit)
    server.configure(*plugging_in(device, network.server_ip), limit)
    return network


def _enter_namespaces() -> None:
    """Start this program again as the first process of new ones. When it ends, so do the rest."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin"
    os.environ["PYTHONPATH"] = SOURCES
    os.environ[_VARIABLE] = _UNWIRED
    os.execvp("unshare", [*unshare, *in_private_network(sys.argv[1], sys.argv[2:])])


def main() -> int:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    if os.environ.get(_VARIABLE) != _UNWIRED:
        _enter_namespaces()
    link, *command = sys.argv[1:]
    configure("ip link set lo up")
    network = Network(link) if link == LOOPBACK else _join_second_host(link)
    os.environ[_VARIABLE] = json.dumps(asdict(network))
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
