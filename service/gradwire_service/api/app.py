"""The application: its routes, the gate in front of them, and what starts and stops with it."""

import asyncio
import gc
import itertools
import logging
import multiprocessing
import signal
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from types import FrameType
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp

from gradwire.protocol.errors import Invalid, MethodNotAllowed, NotFound, quoted
from gradwire_service import dashboard
from gradwire_service.api import logs, openapi
from gradwire_service.api.access import Access
from gradwire_service.api.config import Config
from gradwire_service.api.gate import Gate
from gradwire_service.api.metrics import Metrics
from gradwire_service.api.replies import Reply
from gradwire_service.api.routes import service, sessions, steps, transfers
from gradwire_service.sessions.registry import Registry
from gradwire_service.store import journal_at

_DESCRIPTION = (
    "An optimizer as a service. Create a session, then loop: POST a gradient with the `step` of "
    "the last reply, and add the reply's `deltas` to your parameters."
)
_THREADS = 64  # Those that wait for a kernel to compile must not starve the rest.
_COLLECT_SECONDS = 10  # A failure's traceback can hold a gradient, and Python counts only objects.
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


def create_app(config: Config) -> ASGIApp:
    logs.configure(config.log_level)
    registry, metrics = Registry(journal_at(config.redis, config.data), config.limits), Metrics()
    app = FastAPI(
        title="Gradwire",
        version=version("gradwire"),
        description=_DESCRIPTION,
        lifespan=partial(_lifespan, registry, metrics),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            HTTPException: _no_route,
            RequestValidationError: _bad_path,
            Exception: _leave_to_the_gate,
        },
    )
    for router in (sessions.router, steps.router, transfers.router, service.catalogue):
        app.include_router(router, prefix="/v1")
    app.include_router(service.health)
    app.include_router(dashboard.router)

    @app.get("/metrics", include_in_schema=False)
    async def show_metrics() -> Reply:
        metrics.measure(registry)
        # The version that every scraper reads.
        return Reply(200, CONTENT_TYPE_PLAIN_0_0_4, [metrics.exposition()])

    app.openapi = cache(partial(openapi.describe, app))  # type: ignore[method-assign]
    gate = Gate(app, registry, Access(config), metrics)
    if config.cors_origins:
        return CORSMiddleware(
            gate,
            config.cors_origins,
            _METHODS,
            ["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )
    return gate


@asynccontextmanager
async def _lifespan(registry: Registry, metrics: Metrics, _: FastAPI) -> AsyncIterator[None]:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))
    await registry.journal.open(registry.hear)
    for number in (signal.SIGTERM, signal.SIGINT):
        _also_on_signal(number, partial(loop.call_soon_threadsafe, registry.drain))
    gc.freeze()  # Or each full collection would walk every imported module in the middle of a step.
    chores = asyncio.create_task(_do_chores(registry, metrics))
    try:
        yield
    finally:
        chores.cancel()
        await registry.close()


async def _do_chores(registry: Registry, metrics: Metrics) -> None:
    for second in itertools.count(1):
        await asyncio.sleep(1)
        try:
            await registry.tidy()
            metrics.measure(registry)
        except Exception:
            logging.getLogger("gradwire").exception("Tidying failed, and will be tried again.")
        if second % _COLLECT_SECONDS == 0:
            gc.collect()
        if (supervisor := multiprocessing.parent_process()) and not supervisor.is_alive():
            signal.raise_signal(signal.SIGTERM)  # An orphan would keep the port from a new start.


def _also_on_signal(number: int, act: Callable[[], Any]) -> None:
    """uvicorn waits for requests to end before it tells the application, and waiters would not."""

    def both(number: int, frame: FrameType | None) -> None:
        act()
        if callable(earlier):
            earlier(number, frame)

    earlier = signal.signal(number, both)


async def _no_route(request: Request, error: HTTPException) -> Reply:
    path = request.scope["path"]
    if (request.method, path) == ("OPTIONS", "*"):
        return Reply(204)
    if error.status_code != 405:
        raise NotFound(f"There is no route {quoted(path)}. They are listed at /docs.")
    allow = ", ".join(method for method in _METHODS if _takes(request, method))
    if request.method == "OPTIONS":
        return Reply(204, headers=[(b"allow", allow.encode())])
    raise MethodNotAllowed(f"This route takes {allow}, not {request.method}.", allow=allow)


def _takes(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": "GET" if method == "HEAD" else method}  # GET serves HEAD.
    matches = (route.matches(scope)[0] for route in request.app.routes)
    return method == "OPTIONS" or Match.FULL in matches


async def _leave_to_the_gate(request: Request, error: Exception) -> NoReturn:
    raise error


async def _bad_path(request: Request, error: RequestValidationError) -> NoReturn:
    fault = error.errors()[0]
    raise Invalid(f"{fault['loc'][-1]}: {fault['msg']}.")
