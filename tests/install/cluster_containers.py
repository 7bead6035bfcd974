"""Compose's Redis Cluster without Docker: each node on a host of its own, and known by its name.

Use it under `benchmarks.two_hosts`, whose network and mounts are private.
"""

import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from benchmarks.training.switch import Links, address, switched_hosts
from tests.support.programs import program
from tests.support.server import Server, clean_environment


class Node(Server):
    """A service's entrypoint, command, variables and health check. Only the paths differ."""

    def __init__(self, service):
        super().__init__()
        assert service["image"] == "redis:8"
        stand_ins = {
            mount["target"]: mount["source"] if mount["type"] == "bind" else str(self.folder)
            for mount in service["volumes"]
        }
        # The image's own entrypoint drops root, and runs its arguments.
        stand_ins["docker-entrypoint.sh"] = "env"
        programs = Path(program("redis-server-8")).resolve().parent
        self.env = {**service["environment"], "PATH": f"{programs}:{os.environ['PATH']}"}
        words = [*service["entrypoint"], *service["command"]]
        self.command = [stand_ins.get(word, word) for word in words]
        self._health_check = [stand_ins.get(word, word) for word in service["healthcheck"]["test"]]

    def start_on(self, host):
        self._host = host
        with host.entered():
            self.start(wait=False)

    def check_health(self):
        return self._run(*self._health_check[1:])

    def ask(self, *command):
        return self._run("redis-cli", *command).stdout

    def _run(self, *command):
        with self._host.entered():
            env = clean_environment(**self.env)
            return subprocess.run(command, env=env, capture_output=True, text=True)


class Containers:
    def __init__(self, nodes, hosts, hosts_file):
        self.nodes, self._hosts, self._hosts_file = nodes, hosts, hosts_file
        self._places = {}

    def start(self, places):
        """Start each named node on the host with that number, after killing any that run."""
        for name in places:
            self.nodes[name].kill()
        self._places |= places
        lines = [f"{address(place)} {name}\n" for name, place in self._places.items()]
        self._hosts_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        for name, place in places.items():
            self.nodes[name].start_on(self._hosts[place])

    def wait_until_healthy(self, seconds=30):
        deadline = time.monotonic() + seconds
        while True:
            checks = [node.check_health() for node in self.nodes.values()]
            if not any(check.returncode for check in checks):
                return
            assert time.monotonic() < deadline, (checks, [n.log for n in self.nodes.values()])
            time.sleep(0.2)


@contextmanager
def containers(services, hosts):
    """The nodes among compose's `services`, not yet started, and this many hosts for them."""
    with ExitStack() as stack:
        switched = stack.enter_context(switched_hosts(Links(hosts, None)))
        # That has checked that the namespaces are private, so no other program sees this mount.
        hosts_file = Path(stack.enter_context(NamedTemporaryFile()).name)
        subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
        nodes = {name: Node(each) for name, each in services.items() if "image" in each}
        for node in nodes.values():
            stack.push(node)
        yield Containers(nodes, switched, hosts_file)
