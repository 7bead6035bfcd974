"""Replicas of the service on one store, each on a host of its own."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from benchmarks.two_hosts import Host
from tests.support.service import Service

_FLAGS = "--host", "0.0.0.0", "--allow-anonymous", "--log-level", "warning"


@contextmanager
def replicas_on(hosts: Mapping[str, Host], store_url: str) -> Iterator[str]:
    """Their URLs, as `Client` takes them. The hosts are given by their addresses."""
    services = {ip: Service(*_FLAGS, redis=store_url, preload=False) for ip in hosts}
    with ExitStack() as stack:
        for ip, service in services.items():
            stack.push(service)
            stack.callback(_show_warnings, ip, service)
            with hosts[ip].entered():
                service.start(wait=False)
        for ip, service in services.items():
            with hosts[ip].entered():
                service.wait_until_ready()
        yield ",".join(f"http://{ip}:{service.port}" for ip, service in services.items())


def _show_warnings(ip: str, service: Service) -> None:
    """A request that had to be sent again explains a slow round."""
    for line in service.log.splitlines():
        if not line.startswith("Gradwire listens"):
            print(ip, line, file=sys.stderr)
