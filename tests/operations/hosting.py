"""The service under ASGI servers other than its own, and inside another application."""

import sys
import threading

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from gradwire_service.asgi import create_app
from tests.support.programs import ROOT
from tests.support.server import Server

UVICORN = "uvicorn --port {port} --factory gradwire_service.asgi:create_app"
COMMANDS = {
    "uvicorn h11": f"{UVICORN} --http h11 --loop asyncio",
    "uvicorn httptools": f"{UVICORN} --http httptools",
    "hypercorn": "hypercorn --bind 127.0.0.1:{port} gradwire_service.asgi:create_app()",
}


class Hosted(Server):
    """`python -m COMMAND`, where `{port}` is a private port. It stores in a temporary folder."""

    def __init__(self, command, prefix="", **env):
        super().__init__()
        self.url += prefix
        self.command = [sys.executable, "-m", *command.format(port=self.port).split()]
        store = {} if "GRADWIRE_REDIS" in env else {"GRADWIRE_DATA": str(self.folder / "data")}
        self.env = {"PYTHONPATH": str(ROOT), **store, **env}
        self.preloaded = ("gradwire_service.asgi",)

    def is_ready(self):
        return self.status_of("/readyz") == 200


def mounted():
    """Starlette gives a mounted application no lifespan."""
    return Starlette(routes=[Mount("/optim", create_app())])


def with_minimal_scopes():
    """Passes on only the keys that ASGI requires."""
    app = create_app()
    required = {"type", "asgi", "http_version", "method", "path", "query_string", "headers"}

    async def minimal(scope, receive, send):
        await app({key: scope[key] for key in required & scope.keys()}, receive, send)

    return minimal


if __name__ == "__main__":  # Serves from a thread, where signal handlers cannot be set.
    server = uvicorn.Server(uvicorn.Config(create_app(), port=int(sys.argv[1]), lifespan="on"))
    (thread := threading.Thread(target=server.run)).start()
    thread.join()
