"""Forms compose's Cluster and restarts it under a session. `test_cluster.py` runs this."""

import json
import sys

import psutil

from gradwire import Client
from tests.install.cluster_containers import containers
from tests.install.tools import ADAM_DELTAS, create_session, take_step
from tests.support.service import Service

SESSIONS = "abcd"
"""One for each node."""


def membership(cluster):
    """Each node's view of the ids and their slots."""
    views = (node.ask("cluster", "nodes").splitlines() for node in cluster.nodes.values())
    return [{id: slots for id, *_, slots in map(str.split, view)} for view in views]


def step_every_session(service, step):
    with Client(service.url, patience=30, first_patience=30) as client:
        for name in SESSIONS:
            # The client waits while the service finds the nodes again.
            assert client.session(name).next_step == step
            assert take_step(service.url, name, step)["deltas"] == ADAM_DELTAS


def main(services):
    with containers(services, hosts=5) as cluster:
        nodes = cluster.nodes.values()
        cluster.start({"redis-1": 0})
        assert cluster.nodes["redis-1"].check_health().returncode
        cluster.start({"redis-2": 1, "redis-3": 2, "redis-4": 3})
        cluster.wait_until_healthy()

        formed = membership(cluster)
        quarters = {f"{start}-{start + 4095}" for start in range(0, 16384, 4096)}
        assert all(view == formed[0] for view in formed)
        assert set(formed[0].values()) == quarters
        for node in nodes:
            # Joining again changes nothing, or this would print an OK.
            assert node.check_health().stdout.split() == ["cluster_state:ok"]
            assert node.ask("config", "get", "appendfsync").split()[1] == "always"
            cap = int(node.ask("config", "get", "maxmemory").split()[1])
            assert 0 < cap <= 0.3 * psutil.virtual_memory().total / 4

        with Service(redis=services["replica-1"]["environment"]["GRADWIRE_REDIS"]) as service:
            for name in SESSIONS:
                create_session(service.url, name).raise_for_status()
            assert all(node.ask("keys", "gradwire:{:*").strip() for node in nodes)
            step_every_session(service, 0)
            # First one node has a new address. Then each has one that another had.
            moves = {"redis-2": 4}, {"redis-1": 4, "redis-2": 2, "redis-3": 3, "redis-4": 0}
            for step, places in enumerate(moves, 1):
                cluster.start(places)
                cluster.wait_until_healthy()
                assert membership(cluster) == formed
                step_every_session(service, step)


if __name__ == "__main__":
    main(json.load(sys.stdin))
