"""The two places for the replicas' store: on a fast network of its own, or on the switch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from typing import NamedTuple

from redis import Redis

from benchmarks.deployment import redis_server
from benchmarks.two_hosts import Host, plugging_in
from gradwire_service.store.redis.keys import SLOTS
from tests.support.redis_servers import wait_until

_FAST_NETWORK = "198.51.100"  # Like 192.0.2, it is kept for examples, so no real host is there.


class Store(NamedTuple):
    """Memory-only Redis. The connections to its `nodes` are on loopback, so they use no link."""

    url: str
    nodes: list[Redis]

    def traffic(self) -> tuple[int, int]:
        """The bytes of commands and of replies so far, over all nodes."""
        stats = [node.info("stats") for node in self.nodes]
        received = sum(each["total_net_input_bytes"] for each in stats)
        return received, sum(each["total_net_output_bytes"] for each in stats)


@contextmanager
def on_fast_network(replicas: Sequence[Host]) -> Iterator[Store]:
    """One server, to which each replica has a second link, with no limit."""
    ip = f"{_FAST_NETWORK}.1"
    with closing(Host()) as host:
        host.configure("ip link add store type bridge", *plugging_in("store", ip))
        for number, replica in enumerate(replicas):
            host.configure(
                f"ip link add port{number} type veth peer name link1 netns {replica.pid}",
                f"ip link set port{number} master store up",
            )
            replica.configure(*plugging_in("link1", f"{_FAST_NETWORK}.{10 + number}"))
        with _server(host, ip) as (port, node):
            yield Store(f"redis://{ip}:{port}", [node])


@contextmanager
def cluster_on(hosts: Mapping[str, Host]) -> Iterator[Store]:
    """A Cluster with an equal range of slots on each of these hosts, given by their addresses."""
    edges = [SLOTS * number // len(hosts) for number in range(len(hosts) + 1)]
    with ExitStack() as stack:
        nodes: dict[tuple[str, int], Redis] = {}
        for (ip, host), (first, end) in zip(hosts.items(), pairwise(edges), strict=True):
            flags = "--cluster-enabled", "yes", "--cluster-announce-ip", ip
            port, node = stack.enter_context(_server(host, ip, *flags))
            node.execute_command("CLUSTER", "SET-CONFIG-EPOCH", len(nodes) + 1)
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for other in nodes:
                node.execute_command("CLUSTER", "MEET", *other)
            nodes[ip, port] = node
        wait_until(lambda: all(map(_is_whole, nodes.values())), "the cluster serves every slot")
        addresses = ",".join(f"{ip}:{port}" for ip, port in nodes)
        yield Store(f"redis+cluster://{addresses}", list(nodes.values()))


@contextmanager
def _server(host: Host, ip: str, *flags: str) -> Iterator[tuple[int, Redis]]:
    # A node calls the others from the first address that it binds.
    reachable = "--bind", ip, "127.0.0.1", "--protected-mode", "no"
    with ExitStack() as stack:
        with host.entered():
            server = stack.enter_context(redis_server("memory", *reachable, *flags))
            client = stack.enter_context(server.client())
            client.ping()  # Connect while on the host.
        yield server.port, client


def _is_whole(node: Redis) -> bool:
    return b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO")
