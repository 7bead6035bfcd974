"""Compose's Redis without Docker: its entrypoint, command and variables, on a private port."""

import subprocess
from pathlib import Path

from tests.install.tools import compose_config
from tests.support.programs import program
from tests.support.server import Server


class RedisContainer(Server):
    """With `image`, it runs as that image's user."""

    def __init__(self, root, name="docker-compose.yml", image=None, **shell):
        super().__init__()
        service = compose_config(root, name, **shell)["services"]["redis"]
        assert service["image"] == "redis:8"
        server = Path(program("redis-server-8")).resolve()
        stand_ins = {
            mount["target"]: mount["source"] if mount["type"] == "bind" else str(self.folder)
            for mount in service["volumes"]
        }
        # The image's own entrypoint drops root, and runs its arguments.
        stand_ins |= {"docker-entrypoint.sh": "env", "redis-server": str(server)}
        words = [*(service["entrypoint"] or []), *service["command"]]
        self.command = [stand_ins.get(word, word) for word in words]
        self.command += ["--bind", "127.0.0.1", "--port", str(self.port)]
        self.env = service["environment"]
        if image:
            self.command = image.as_user(self.command)
            image.give_to_user(self.folder)
        _, cli, *arguments = service["healthcheck"]["test"]
        self._health_check = [server.with_name(cli), "-p", str(self.port), *arguments]

    def is_ready(self):
        return subprocess.run(self._health_check, capture_output=True).returncode == 0
