"""One serving process: its process-wide settings, and the ties between uvicorn and our protocol."""

import asyncio
import gc
import itertools
import logging
import multiprocessing
import signal
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from prometheus_client import disable_created_metrics
from starlette.types import Receive, Scope, Send

from gradwire_service.api.app import create_app
from gradwire_service.api.config import Config
from gradwire_service.api.names import Names
from gradwire_service.server import logs
from gradwire_service.server.http.connection import Connection
from gradwire_service.server.reloading import Reloader
from gradwire_service.server.tls import ReplaceableContext
from gradwire_service.server.watched import Watched

logger = logging.getLogger("gradwire")

_THREADS = 64  # Enough that threads waiting for a kernel to compile do not starve the rest.
_COLLECT_SECONDS = 10  # A traceback cycle can hold a gradient, and gc counts objects, not bytes.


class ServingProcess:
    """uvicorn calls this for the lifespan only. Its connections call the application directly."""

    def __init__(
        self,
        config: Config,
        keep_alive_seconds: float,
        names: Watched[Names] | None,
        certificate: Watched[ssl.SSLContext] | None,
    ) -> None:
        self._config, self._keep_alive_seconds = config, keep_alive_seconds
        self._names, self._certificate = names, certificate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        logs.configure(self._config.log_level)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        names = self._names.value() if self._names else self._config.names
        self._app = create_app(replace(self._config, names=names))
        reloader = self._reloader()
        gc.freeze()  # Or each full collection would walk every imported module during a step.
        upkeep = asyncio.create_task(_collect_garbage_and_watch_supervisor())
        try:
            reloader.catch_up()
            with reloader.running():
                await self._app(scope, receive, send)
        finally:
            upkeep.cancel()

    def create_tls_context(self, *_: object) -> ssl.SSLContext:
        """uvicorn calls this before the lifespan."""
        assert self._certificate
        self._tls = ReplaceableContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.current = self._certificate.value()
        return self._tls

    def connect(self, server_state: Any, **_: Any) -> Connection:
        """To stop, uvicorn shuts down `connections`, waits for `tasks`, and cancels late ones."""

        def register(connection: Connection, task: asyncio.Task[None]) -> None:
            server_state.connections.add(connection)
            server_state.tasks.add(task)
            task.add_done_callback(lambda _: server_state.connections.discard(connection))
            task.add_done_callback(server_state.tasks.discard)

        return Connection(self._app, self._keep_alive_seconds, register)

    def _reloader(self) -> Reloader:
        uses: dict[Watched[Any], Callable[[Any], object]] = {}
        if self._names:
            uses[self._names] = partial(self._use_names, asyncio.get_running_loop())
        if self._certificate:
            uses[self._certificate] = partial(setattr, self._tls, "current")
        return Reloader(uses)

    def _use_names(self, loop: asyncio.AbstractEventLoop, names: Names) -> None:
        loop.call_soon_threadsafe(self._app.use_names, names)
        logger.info("The service now lets in only the tokens of %s.", names)


async def _collect_garbage_and_watch_supervisor() -> None:
    for second in itertools.count(1):
        await asyncio.sleep(1)
        if second % _COLLECT_SECONDS == 0:
            gc.collect()
        if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
            signal.raise_signal(signal.SIGTERM)  # An orphan would hold the port against a restart.
