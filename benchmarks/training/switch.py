"""A host for each worker, each with a full-duplex link of its own to a switch on this host."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from benchmarks.training import delay_line
from benchmarks.two_hosts import (
    Host,
    Network,
    configure,
    limiting,
    plugging_in,
    python_module,
    require_no_way_out,
)

SWITCH_IP = "192.0.2.1"
DEVICE = "link0"
"""Each worker's end of its link."""

_SWITCH, _SWITCH_MAC = "switch", "02:00:00:00:00:01"


class Links(NamedTuple):
    """`rate` is as tc takes it, or None for no limit. `rtt_ms` is between any two hosts."""

    workers: int = 4
    rate: str | None = "20mbit"
    rtt_ms: float = 0


@contextmanager
def switched_hosts(links: Links) -> Iterator[list[Host]]:
    require_no_way_out()
    with ExitStack() as stack:
        configure(f"ip link add {_SWITCH} address {_SWITCH_MAC} type bridge")
        stack.callback(configure, f"ip link delete {_SWITCH}")
        configure(*plugging_in(_SWITCH, SWITCH_IP))
        hosts = [stack.enter_context(closing(Host())) for _ in range(links.workers)]
        # A host's devices outlast it for a moment, so the next hosts need other names.
        cables = [(f"host{host.pid}", _port(host)) for host in hosts]
        if links.rtt_ms:
            stack.enter_context(_delayed(cables, links.rtt_ms))
        else:
            configure(*(f"ip link add {end} type veth peer name {port}" for end, port in cables))
        for number, (host, (end, port)) in enumerate(zip(hosts, cables, strict=True)):
            configure(f"ip link set {end} netns {host.pid} name {DEVICE}")
            configure(f"ip link set {port} master {_SWITCH} up")
            host.configure(*plugging_in(DEVICE, address(number)))
        stack.enter_context(limited(hosts, links.rate))
        yield hosts


def address(number: int) -> str:
    """The address of a host, by its place among the `switched_hosts`."""
    return f"192.0.2.{10 + number}"


@contextmanager
def limited(hosts: Sequence[Host], rate: str | None) -> Iterator[None]:
    """Hold links that have no limit yet to `rate`, each way, for the length of a `with` block."""
    with ExitStack() as stack:
        for host in hosts if rate else ():
            for on_its_side, device in (configure, _port(host)), (host.configure, DEVICE):
                on_its_side(limiting(device, rate, burst="32k", queue="100ms"))
                stack.callback(on_its_side, f"tc qdisc delete dev {device} root")
        yield


def _port(host: Host) -> str:
    """The switch's end of a host's link."""
    return f"port{host.pid}"


@contextmanager
def _delayed(cables: list[tuple[str, str]], rtt_ms: float) -> Iterator[None]:
    command = python_module(delay_line.__name__, rtt_ms / 2, _SWITCH_MAC, *map(":".join, cables))
    with Network.current().serving(command, stdout=subprocess.PIPE) as line:
        if not line.stdout.readline():
            raise RuntimeError("The delay line did not start. It needs /dev/net/tun.")
        yield
