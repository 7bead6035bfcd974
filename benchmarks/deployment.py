"""A service and its store, on the server's host of the network that this process is in."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml

from benchmarks.two_hosts import ROOT, Network, python_module
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

STORES = {
    "memory": "memory-only Redis",
    "durable": "compose's durable Redis",
    "sqlite": "SQLite",
}


def redis_server(store: str = "memory", *flags: str) -> RedisServer:
    """With compose's configuration and allocator options, and any more `flags`."""
    compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
    allocator = compose["services"]["redis"]["environment"]["JE_MALLOC_CONF"]
    os.environ["MALLOC_CONF"] = os.environ["JE_MALLOC_CONF"] = allocator
    volatile = ("--appendonly", "no") * (store == "memory")
    return RedisServer(*volatile, *flags, config=(ROOT / "deploy" / "redis.conf").read_text())


@contextmanager
def local(
    store: str = "memory", *flags: str, **options: Any
) -> Iterator[tuple[Service, RedisServer | None]]:
    """On this process's own host, where the processes can be watched and killed.

    `options` are those of `Service`.
    """
    with ExitStack() as stack:
        redis = None if store == "sqlite" else stack.enter_context(redis_server(store))
        service = Service(*flags, redis=redis and redis.url, preload=False, **options)
        yield stack.enter_context(service), redis


@contextmanager
def deployed(store: str = "memory") -> Iterator[str]:
    """The service's URL."""
    network = Network.current()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with network.serving(python_module(__name__, store), **pipes) as host:
        yield f"http://{network.server_ip}:{int(host.stdout.readline())}"
        host.communicate()


if __name__ == "__main__":
    reachable = ("--host", "0.0.0.0", "--allow-anonymous") * Network.current().has_two_hosts
    with local(sys.argv[1], *reachable) as (service, _):
        print(service.port, flush=True)
        sys.stdin.read()
