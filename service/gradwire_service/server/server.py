"""Runs the application on uvicorn. It first checks the port, the store and the certificate."""

import asyncio
import os
import signal
import socket
import ssl
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from gradwire.protocol.errors import GradwireError, Invalid
from gradwire.protocol.loopback import skip_pacing
from gradwire_service.api.config import Config
from gradwire_service.api.middleware.access import is_loopback
from gradwire_service.api.middleware.metrics import SHARED_FOLDER
from gradwire_service.server import logs
from gradwire_service.server.process import ServingProcess
from gradwire_service.sessions import load_plugins
from gradwire_service.store import journal_at

_BACKLOG = 4096
_DRAIN_SECONDS = 25
_HEALTH_SECONDS = 60  # Parsing a large body can hold the interpreter for seconds.


def run(
    config: Config, host: str, port: int, workers: int, tls: tuple[Path, Path | None] | None
) -> None:
    with _listen(host, port, config) as listener:
        logs.configure(config.log_level)
        _allow_many_connections()
        load_plugins(config.plugins)  # Here a mistake is one message, and not each worker's crash.
        store = asyncio.run(_check_store(config))
        settings = uvicorn.Config(
            process := ServingProcess(config),
            workers=workers,
            http=process.connect,  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_config=None,
            backlog=_BACKLOG,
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
        # uvicorn raises the signal again after it has drained. Exit with 0 when it does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])


def _callers(config: Config, address: str) -> str:
    if config.names:
        return f"only the tokens of {config.names}"
    if is_loopback(address):
        return "any program on this machine, without a token"
    return "anyone who can reach it, without a token"


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        # uvicorn keeps the worker's end of the ping pipe open in this process too. If the worker
        # dies during a ping, that blocks both its replacement and SIGTERM for the whole timeout.
        for worker in self.processes:
            worker.child_conn.close()
        super().keep_subprocess_alive()


def _supervise(settings: uvicorn.Config, listener: socket.socket) -> None:
    with tempfile.TemporaryDirectory(prefix="gradwire-metrics-") as os.environ[SHARED_FOLDER]:
        (supervisor := _Supervisor(settings, [listener])).run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in supervisor.processes):
        raise GradwireError("A worker could not start. The log above says why.")


def _allow_many_connections() -> None:
    """Raise the limit on open files, often 1,024, since each waiting worker holds a socket."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))


def _listen(host: str, port: int, config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda choice: choice[0])
        if not (config.names or config.allow_anonymous or is_loopback(address[0])):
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
    skip_pacing(listener, str(address[0]))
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
