"""A parameter server on torch.distributed.rpc."""

import os
import sys
from collections.abc import Iterable

import torch
from torch.distributed import rpc

from benchmarks.peers.adamw import AdamW, Tensors, best_step_ms, to_arrays, to_tensors
from benchmarks.peers.caller import Arrays
from benchmarks.two_hosts import Network, python_module
from tests.support.ports import free_port

MEMBERS = ("server", "caller")
_adamw = AdamW()


def _reset(layout: str, packed: bool, threads: int) -> None:
    _adamw.reset(layout, packed, threads)


def _step(grads: Tensors) -> Tensors:
    return _adamw.step(grads)


def _join(name: str, port: int, transport: str) -> None:
    network = Network.current()
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = network.interface
    torch.set_num_threads(1)
    tcp = {"_transports": ["uv"], "_channels": ["basic"]} if transport == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://{network.server_ip}:{port}", rpc_timeout=600, **tcp
    )
    rpc.init_rpc(name, rank=MEMBERS.index(name), world_size=2, rpc_backend_options=options)


def _time(layouts: Iterable[str], seconds: float, transport: str) -> dict[str, float]:
    def reset(*way: object) -> None:
        rpc.rpc_sync("server", _reset, way)

    def exchange(grads: Arrays) -> Arrays:
        return to_arrays(rpc.rpc_sync("server", _step, (to_tensors(grads),)))

    port = free_port()
    with Network.current().serving(python_module(__name__, port, transport)) as server:
        _join("caller", port, transport)
        figures = {layout: best_step_ms(layout, seconds, reset, exchange) for layout in layouts}
        rpc.shutdown()
        server.wait()
    return figures


def tcp_ms(layouts: Iterable[str], seconds: float) -> dict[str, float]:
    return _time(layouts, seconds, "tcp")


def default_ms(layouts: Iterable[str], seconds: float) -> dict[str, float]:
    """On one host this uses shared memory. So it would between our two, which real hosts cannot."""
    return _time(layouts, seconds, "tcp" if Network.current().has_two_hosts else "any")


if __name__ == "__main__":
    _join("server", port=int(sys.argv[1]), transport=sys.argv[2])
    rpc.shutdown()  # Serves until the caller shuts down too.
