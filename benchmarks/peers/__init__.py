"""What a user would pick instead of Gradwire, doing the same work: float32 AdamW steps.

A step starts when the caller holds one gradient array for each parameter, and ends when its own
parameter arrays are updated. Remote peers run torch's fused AdamW and store nothing. Where a peer
can be used in several ways, each is timed and the best is reported.
"""

import json
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.timing import SECONDS
from benchmarks.two_hosts import LOOPBACK, ROOT, Network, in_private_network, python_module


class Peer(NamedTuple):
    """`timer` names a function of (layouts, seconds[, count]) that returns {layout: figure}."""

    timer: str
    unit: str = "ms a step"
    count: int | None = None  # How many callers or workers by default, where that can be chosen.


PEERS = {
    "socket": Peer("bare_socket:round_trip_ms"),
    "torch": Peer("in_process:default_ms"),
    "torch-fused": Peer("in_process:fused_ms"),
    "torch-rpc": Peer("torch_rpc:default_ms"),
    "torch-rpc-tcp": Peer("torch_rpc:tcp_ms"),
    "ray": Peer("ray_actors:step_ms"),
    "ray-callers": Peer("ray_actors:steps_per_second", "steps a second", count=16),
    "ray-workers": Peer("ray_actors:rounds_per_second", "rounds a second", count=2),
    "gloo": Peer("gloo:rounds_per_second", "rounds a second"),
}


def measure(
    peer: str,
    layouts: Iterable[str],
    *,
    link: str | None = None,
    count: int | None = None,
    seconds: float = SECONDS,
) -> dict[str, float]:
    """Time a peer in a fresh process, and return its figure for each layout.

    It runs in a new private network with this `link` ("1gbit", "loopback"). By default it stays in
    the private network that this process is in or, outside one, gets a loopback of its own.
    """
    command = python_module("benchmarks.peers", peer, *layouts, f"--seconds={seconds}")
    if count is not None:
        command.append(f"--count={count}")
    if link is not None or Network.current().link is None:
        command = in_private_network(link or LOOPBACK, command)
    # Libraries print what they like, so the result is the last line.
    return json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
