"""Runs the application on uvicorn, after the checks that deserve one plain line when they fail."""

import asyncio
import ipaddress
import os
import signal
import socket
import ssl
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from gradwire.protocol.errors import GradwireError, Invalid
from gradwire_service.api import logs
from gradwire_service.api.app import create_app
from gradwire_service.api.config import Config
from gradwire_service.api.http import Connection
from gradwire_service.api.metrics import SHARED_FOLDER
from gradwire_service.store import journal_at

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # Longer than any usual client's or proxy's, so that they close first.
_DRAIN_SECONDS = 25
_HEALTH_SECONDS = 60  # Parsing a large body can hold the interpreter for seconds.


def run(
    config: Config, host: str, port: int, workers: int, tls: tuple[Path, Path | None] | None
) -> None:
    with _listen(host, port, config) as listener:
        logs.configure(config.log_level)
        _allow_many_connections()
        store = asyncio.run(_check_store(config))
        settings = uvicorn.Config(
            partial(create_app, config),
            factory=True,
            workers=workers,
            http=partial(Connection, stall_seconds=config.limits.max_stall_seconds),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            timeout_worker_healthcheck=_HEALTH_SECONDS,
            ssl_certfile=tls and tls[0],
            ssl_keyfile=tls and tls[1],
        )
        if tls:
            _check_certificate(*tls)
        shown = f"[{host}]" if ":" in host else host
        url = f"http{'s' * bool(tls)}://{shown}:{listener.getsockname()[1]}"
        callers = _callers(config, listener.getsockname()[0])
        print(f"Gradwire listens on {url} and stores in {store}; it lets in {callers}", flush=True)
        if workers > 1:
            _supervise(settings, listener)
            return
        # uvicorn raises its signal again once it has drained, and that is a clean end.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])


def _callers(config: Config, address: str) -> str:
    if config.owners:
        return f"only the tokens of {', '.join(dict.fromkeys(config.owners.values()))}"
    if ipaddress.ip_address(address).is_loopback:
        return "any program on this machine, without a token"
    return "anyone who can reach it, without a token"


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # While the worker's end of the pipe is open here too, a ping that meets its death waits
        # for the whole timeout, and neither a replacement nor SIGTERM is seen to meanwhile.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def _supervise(settings: uvicorn.Config, listener: socket.socket) -> None:
    with tempfile.TemporaryDirectory(prefix="gradwire-metrics-") as os.environ[SHARED_FOLDER]:
        (supervisor := _Supervisor(settings, [listener])).run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise GradwireError("A worker could not start. The log above says why.")


def _allow_many_connections() -> None:
    """Each waiting worker holds one, and 1,024 files is a common default."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))


def _listen(host: str, port: int, config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda choice: choice[0])
        if not (
            config.owners or config.allow_anonymous or ipaddress.ip_address(address[0]).is_loopback
        ):
            raise Invalid(
                f"On {host}, any host that can reach this one could use the service. "
                "Set GRADWIRE_TOKENS=name:secret, or pass --allow-anonymous."
            )
        listener = socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=address[0] == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise GradwireError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


async def _check_store(config: Config) -> str:
    journal = journal_at(config.redis, config.data)
    await journal.open(lambda _: None)
    await journal.close()
    return journal.description


def _check_certificate(certificate: Path, key: Path | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except OSError as error:
        raise Invalid(f"Cannot use the TLS certificate and key: {error.strerror}.") from None
