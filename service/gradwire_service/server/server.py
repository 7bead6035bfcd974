"""Runs the application on uvicorn. It first checks the port, the store and the certificate."""

import asyncio
import logging
import os
import signal
import socket
import ssl
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn

from gradwire.protocol.errors import GradwireError, Invalid
from gradwire.protocol.loopback import skip_pacing
from gradwire_service.api.config import Config
from gradwire_service.api.middleware.access import is_loopback
from gradwire_service.api.names import Names, parse_file
from gradwire_service.server import hangups, logs
from gradwire_service.server.process import ServingProcess
from gradwire_service.server.supervisor import supervise
from gradwire_service.server.tls import context_from, refuse_expired
from gradwire_service.server.watched import Watched
from gradwire_service.sessions import load_plugins
from gradwire_service.store import journal_at

logger = logging.getLogger("gradwire")

_BACKLOG = 4096
DRAIN_SECONDS = 25
_HEALTH_SECONDS = 60  # Parsing a large body can hold the interpreter for seconds.


def run(
    config: Config, host: str, port: int, workers: int, keep_alive_seconds: float, tls: list[Path]
) -> None:
    """`tls` is empty, or has the certificate's file and perhaps the key's."""
    with _listen(host, port, config) as listener:
        logs.configure(config.log_level)
        _allow_many_connections()
        load_plugins(config.plugins)  # Here a mistake is one message, and not each worker's crash.
        store = asyncio.run(_check_store(config))
        names = _watch_names(config.tokens_file)
        certificate = _watch_certificate(tls) if tls else None
        settings = uvicorn.Config(
            process := ServingProcess(config, keep_alive_seconds, names, certificate),
            workers=workers,
            http=process.connect,  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_config=None,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            timeout_worker_healthcheck=_HEALTH_SECONDS,
            ssl_context_factory=process.create_tls_context if tls else None,
        )
        shown = f"[{host}]" if ":" in host else host
        url = f"http{'s' * bool(tls)}://{shown}:{listener.getsockname()[1]}"
        callers = _callers(config, listener.getsockname()[0])
        hangups.leave_closed_terminal()
        print(f"Gradwire listens on {url} and stores in {store}; it lets in {callers}", flush=True)
        if workers > 1:
            supervise(settings, listener, [each for each in (names, certificate) if each])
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


def _watch_certificate(paths: list[Path]) -> Watched[ssl.SSLContext]:
    """An expired one does not stop the start, since its renewal is taken without a restart."""
    certificate = Watched("the TLS certificate and key", paths, context_from, refuse_expired)
    try:
        certificate.vet()
    except Invalid as error:
        logger.error("%s", error.detail)
    return certificate


def _watch_names(path: Path | None) -> Watched[Names] | None:
    """A pipe, as in --tokens-file <(command), can be read only once."""
    if path is None or not path.is_file():
        return None
    return Watched("the token file", [path], partial(parse_file, path))
