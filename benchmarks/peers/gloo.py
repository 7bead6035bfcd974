"""Two workers and no server: gloo's all-reduce, then a fused AdamW in each."""

import os
import sys
from collections.abc import Callable, Iterable

import torch
from torch import distributed

from benchmarks.peers.adamw import AdamW, to_tensors
from benchmarks.peers.caller import random_arrays
from benchmarks.timing import per_second
from benchmarks.two_hosts import Network, python_module
from tests.support.ports import free_port

FOLLOWER, LEADER = RANKS = (0, 1)


def _join(rank: int, port: int) -> None:
    network = Network.current()
    os.environ["GLOO_SOCKET_IFNAME"] = network.interface
    torch.set_num_threads(1)
    address = f"tcp://{network.server_ip}:{port}"
    distributed.init_process_group("gloo", address, rank=rank, world_size=len(RANKS))


def _worker(layout: str) -> Callable[[int], int]:
    """A function that runs as many rounds as the leader passes it, and returns that number."""
    grads = [grad.ravel() for grad in to_tensors(random_arrays(layout))]
    # One bucket and one flat parameter, of which a model's tensors would be views.
    bucket = torch.cat(grads)
    adamw = AdamW()
    adamw.reset(layout, packed=True)

    def run(wanted: int) -> int:
        rounds = torch.tensor(wanted)
        distributed.broadcast(rounds, LEADER)
        for _ in range(rounds):
            distributed.all_reduce(torch.cat(grads, out=bucket))
            adamw.step([bucket.div_(len(RANKS))])
        return int(rounds)

    return run


def rounds_per_second(layouts: Iterable[str], seconds: float) -> dict[str, float]:
    port, layouts, figures = free_port(), list(layouts), {}
    with Network.current().serving(python_module(__name__, port, *layouts)) as follower:
        _join(LEADER, port)
        for layout in layouts:
            run = _worker(layout)
            figures[layout] = per_second(run, seconds)
            run(0)
        distributed.destroy_process_group()
        follower.wait()
    return figures


def _follow(port: str, *layouts: str) -> None:
    _join(FOLLOWER, int(port))
    for layout in layouts:
        run = _worker(layout)
        while run(0):
            pass
    distributed.destroy_process_group()


if __name__ == "__main__":
    _follow(*sys.argv[1:])
