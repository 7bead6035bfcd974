"""The application: its routes, the gate in front of them, and what starts and stops with it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from typing import NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Lifespan, Receive, Scope, Send

from gradwire.protocol.errors import Invalid, MethodNotAllowed, NotFound, quoted
from gradwire_service import dashboard
from gradwire_service.api import names, openapi
from gradwire_service.api.body import BODY
from gradwire_service.api.config import Config
from gradwire_service.api.middleware.access import Access
from gradwire_service.api.middleware.cors import with_cors
from gradwire_service.api.middleware.gate import Gate
from gradwire_service.api.middleware.metrics import Metrics
from gradwire_service.api.middleware.plain import PlainRequest
from gradwire_service.api.replies import Reply
from gradwire_service.api.routes import (
    admin,
    history,
    parts,
    service,
    sessions,
    steps,
    tokens,
    transfers,
)
from gradwire_service.sessions import Replica, load_plugins

logger = logging.getLogger("gradwire")

_DESCRIPTION = (
    "An optimizer as a service. Create a session, then loop: POST a gradient with the `step` of "
    "the last reply, and add the reply's `deltas` to your parameters."
)
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class App:
    """The service as an ASGI application, for any server that runs on asyncio.

    It opens the store when the lifespan starts or, where there is none, at the first request. It
    leaves signals, log handlers and the garbage collector to the process that hosts it.
    """

    def __init__(self, config: Config) -> None:
        logger.setLevel(config.log_level.upper())
        load_plugins(config.plugins)
        self._config, self._metrics = config, Metrics()
        self._access = Access(config)
        self._routes = _create_routes(self._lifespan)
        self._routes.get("/metrics", include_in_schema=False)(self._show_metrics)
        self._starting = asyncio.Lock()
        self._tidying: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if BODY in scope:
            await self._handler(scope, receive, send)
        elif scope["type"] == "http":
            await self._start()
            stall_seconds = self._config.limits.max_stall_seconds
            await PlainRequest(scope, receive, send, stall_seconds).answer(self._handler)
        else:
            await self._routes(scope, receive, send)

    def reload_names(self) -> None:
        """Read the token file again, if there is one. A bad one raises, and changes nothing."""
        if self._config.tokens_file:
            self.use_names(names.read_file(self._config.tokens_file))

    def use_names(self, new: names.Names) -> None:
        """Check requests against these names and quotas from now on."""
        self._access.names = new
        if hasattr(self, "replica"):
            self.replica.quotas = new.quotas

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        tidying = await self._start()
        try:
            yield
        finally:
            tidying.cancel()
            await self.replica.close()

    async def _start(self) -> asyncio.Task[None]:
        config = self._config
        async with self._starting:
            if self._tidying is None:
                # Each attempt needs a new journal, since one that fails to open stays closed.
                self.replica = Replica.at(config.redis, config.data, config.limits)
                self.replica.quotas = self._access.names.quotas
                await self.replica.open()
                gate = Gate(self._routes, self.replica, self._access, self._metrics)
                self._handler = with_cors(gate, config.cors_origins, _METHODS)
                self._tidying = asyncio.create_task(self._tidy_every_second())
            return self._tidying

    async def _show_metrics(self) -> Reply:
        # Every scraper can read version 0.0.4 of the format.
        return Reply(200, CONTENT_TYPE_PLAIN_0_0_4, [await self._metrics.exposition(self.replica)])

    async def _tidy_every_second(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await self.replica.tidy()
                self._metrics.measure(self.replica)
            except Exception:
                logger.exception("Tidying failed, and will be tried again.")


def create_app(config: Config) -> App:
    return App(config)


def _create_routes(lifespan: Lifespan[FastAPI]) -> FastAPI:
    app = FastAPI(
        title="Gradwire",
        version=version("gradwire"),
        description=_DESCRIPTION,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            HTTPException: _no_route,
            RequestValidationError: _bad_path,
            Exception: _reraise,
        },
    )
    for routes in (sessions, steps, parts, history, transfers, tokens, admin):
        app.include_router(routes.router, prefix="/v1")
    app.include_router(service.catalogue, prefix="/v1")
    app.include_router(service.health)
    app.include_router(dashboard.router)
    app.openapi = cache(partial(openapi.describe, app))  # type: ignore[method-assign]
    return app


async def _no_route(request: Request, error: HTTPException) -> Reply:
    path = request.scope["path"]
    if (request.method, path) == ("OPTIONS", "*"):
        return Reply(204)
    if error.status_code != 405:
        raise NotFound(f"There is no route {quoted(path)}. They are listed at /docs.")
    allow = ", ".join(method for method in _METHODS if _route_allows(request, method))
    if request.method == "OPTIONS":
        return Reply(204, headers=[(b"allow", allow.encode())])
    raise MethodNotAllowed(f"This route takes {allow}, not {request.method}.", allow=allow)


def _route_allows(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": "GET" if method == "HEAD" else method}  # GET serves HEAD.
    matches = (route.matches(scope)[0] for route in request.app.routes)
    return method == "OPTIONS" or Match.FULL in matches


async def _reraise(request: Request, error: Exception) -> NoReturn:
    """Keeps Starlette from sending its own 500. The gate turns the error into a reply."""
    raise error


async def _bad_path(request: Request, error: RequestValidationError) -> NoReturn:
    fault = error.errors()[0]
    raise Invalid(f"{fault['loc'][-1]}: {fault['msg']}.")
