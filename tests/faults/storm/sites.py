"""Where a fault run takes place: a store, two replicas that share it, and nginx."""

import sys
from contextlib import suppress

import redis
from redis.exceptions import ClusterDownError

from tests.faults.disks import SmallDisk
from tests.faults.storm.crews import ENV
from tests.faults.storm.names import GRADWIRE_TOKENS
from tests.support.nginx import Nginx
from tests.support.redis_servers import DURABLE, HOST, Cluster, RedisServer, wait_until
from tests.support.server import PATIENCE_SECONDS
from tests.support.service import Service

_ENV = {"GRADWIRE_TOKENS": GRADWIRE_TOKENS, **ENV}
_LAUNCHER = sys.executable, "-m", "tests.faults.storm.replica"
_CAP, _DISK_BYTES = 64 << 20, 192 << 20
_REDIS = *DURABLE, "--maxmemory", _CAP


def _patient_client(node):
    return redis.Redis(HOST, node.port, socket_timeout=PATIENCE_SECONDS, protocol=2)


class Site:
    nodes = ()
    """The store's own processes."""

    def _serve(self, stack, inside=(), **store):
        options = {"launcher": [*inside, *_LAUNCHER], "preload": not inside, "env": _ENV, **store}
        self.replicas = [Service("--log-level", "warning", **options) for _ in range(2)]
        for replica in self.replicas:
            stack.push(replica)
            replica.start(wait=False)
        for replica in self.replicas:
            replica.wait_until_ready()
        self.nginx = stack.enter_context(Nginx(replica.port for replica in self.replicas))


class OnRedis(Site):
    title = "Redis"

    def __init__(self, stack):
        self.nodes = [stack.enter_context(RedisServer(*_REDIS))]
        self._serve(stack, redis=f"{self.nodes[0].url}?socket_timeout=1")

    @property
    def containers(self):
        """What can be filled."""
        return self.nodes

    def fill(self, node):
        """As another program would. A value made this way takes no room in the append-only file."""
        with _patient_client(node) as client, suppress(redis.OutOfMemoryError, ClusterDownError):
            key, missing = self._filler(node), _CAP - client.info("memory")["used_memory"]
            if missing > 0:
                client.setrange(key, client.strlen(key) + missing + (1 << 20), "x")

    def free(self, node):
        def is_freed():
            with suppress(ClusterDownError):  # For a few seconds after a node's start.
                return client.delete(self._filler(node)) >= 0

        with _patient_client(node) as client:
            wait_until(is_freed, "the node has room", PATIENCE_SECONDS)

    def _filler(self, node):
        return "filler"


class OnCluster(OnRedis):
    title = "Redis Cluster"

    def __init__(self, stack):
        cluster = stack.enter_context(Cluster(*_REDIS))
        self.nodes = cluster.nodes
        self._fillers = {cluster.node_of(key := f"filler-{n}"): key for n in range(12)}
        self._serve(stack, redis=f"{cluster.url}?socket_timeout=1")

    def _filler(self, node):
        return self._fillers[node]


class OnSqlite(Site):
    title = "SQLite"

    def __init__(self, stack):
        self.containers = [disk := stack.enter_context(SmallDisk(_DISK_BYTES))]
        self._serve(stack, disk.inside, data=disk.mount / "data")

    def fill(self, disk):
        with suppress(AssertionError):  # The service may give up its reserve at just that moment.
            disk.fill()

    def free(self, disk):
        (disk.folder / "filler").unlink(missing_ok=True)


SITES = {"redis": OnRedis, "cluster": OnCluster, "sqlite": OnSqlite}
