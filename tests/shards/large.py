"""A deployment in which no node of the store, and no replica, can hold the whole model."""

import re
from contextlib import ExitStack, contextmanager

import httpx

from tests.support.redis_servers import Cluster
from tests.support.service import Service


@contextmanager
def deployment(node_bytes, cache_bytes, in_flight_bytes, replicas=2):
    """A Cluster of four, and its replicas."""
    limits = {"MAX_CACHE_BYTES": cache_bytes, "MAX_IN_FLIGHT_BYTES": in_flight_bytes}
    env = {f"GRADWIRE_{name}": str(value) for name, value in limits.items()}
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster("--maxmemory", node_bytes, primaries=4))
        services = [Service(redis=cluster.url, env=env) for _ in range(replicas)]
        for service in services:
            stack.push(service).start(wait=False)
        for service in services:
            service.wait_until_ready()
        yield cluster, services


def gauge(service, name):
    text = httpx.get(f"{service.url}/metrics", trust_env=False, verify=False).text
    return float(re.search(rf"^gradwire_{name}\S* (\S+)$", text, re.MULTILINE)[1])


def slices_on(node, session):
    """The shards whose journals this node holds, each with the number of its latest snapshot."""
    with node.client() as redis:
        keys = redis.scan_iter(f"gradwire:*/{session.id}/*}}")
        return {int(key.split(b"/")[-2]): int(redis.hget(key, "base")) for key in keys}
