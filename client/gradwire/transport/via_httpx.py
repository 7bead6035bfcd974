"""Sends requests through httpx. Steps and uploads come here only if `Connection` cannot be used."""

import asyncio
import io
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx

from gradwire.transport import progress
from gradwire.transport.endpoint import Endpoint
from gradwire.transport.keepalive import keep_alive
from gradwire.transport.messages import Reply, Request
from gradwire.transport.open_sockets import OpenSockets

_SLICE = 1 << 18  # httpx takes quadratic time over one large piece.


class Pools:
    """The httpx clients, each made on first use. Yielding this as an `Effect` closes them."""

    def __init__(self, endpoint: Endpoint, sockets: OpenSockets) -> None:
        self.endpoint = endpoint
        self._sockets = sockets
        self._options: dict[str, Any] = {
            "headers": endpoint.headers,
            "proxy": endpoint.proxy,
            # For plain HTTP, an empty context saves httpx from loading certificates.
            "verify": endpoint.tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "trust_env": False,
            "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),
        }
        self._async_client: tuple[asyncio.AbstractEventLoop, httpx.AsyncClient] | None = None

    @cached_property
    def sync_client(self) -> httpx.Client:
        return httpx.Client(**self._options)

    @property
    def async_client(self) -> httpx.AsyncClient:
        """One for the running loop, since connections die with theirs, as after `asyncio.run`."""
        loop = asyncio.get_running_loop()
        if self._async_client is None or self._async_client[0] is not loop:
            self._async_client = loop, httpx.AsyncClient(**self._options)
        return self._async_client[1]

    def on_event(self, name: str, facts: dict[str, Any]) -> None:
        """Note each new connection's socket, and turn on its keepalive.

        httpx's `socket_options` would be simpler, but are not applied to a connection to a proxy.
        """
        if name.endswith(".connect_tcp.complete"):
            keep_alive(facts["return_value"].get_extra_info("socket"))
        # TLS replaces the socket object.
        if name.endswith((".connect_tcp.complete", ".start_tls.complete")):
            self._sockets.add(facts["return_value"].get_extra_info("socket"))

    def block(self) -> None:
        self.sync_client.close()

    async def wait(self) -> None:
        await self.async_client.aclose()


@dataclass(slots=True)
class Exchange:
    """The effect of sending one request. Its result is the reply."""

    pools: Pools
    request: Request
    timeout: float
    connect_timeout: float

    def block(self) -> Reply:
        on_event = self.pools.on_event
        with (
            self.pools.sync_client.stream(**self._options(self._slices(), on_event)) as response,
            self._receiving(response) as (reply, take),
        ):
            for chunk in response.iter_bytes():
                take(chunk)
        return reply

    async def wait(self) -> Reply:
        async def slices() -> AsyncIterator[bytes]:
            for piece in self._slices():
                yield piece

        async def on_event(name: str, facts: dict[str, Any]) -> None:
            self.pools.on_event(name, facts)

        async with self.pools.async_client.stream(**self._options(slices(), on_event)) as response:
            with self._receiving(response) as (reply, take):
                async for chunk in response.aiter_bytes():
                    take(chunk)
        return reply

    def _options(self, content: object, on_event: object) -> dict[str, Any]:
        request, endpoint = self.request, self.pools.endpoint
        options = {
            "method": request.method,
            "url": endpoint.origin + endpoint.prefix + request.target,
            "headers": request.headers,
            "timeout": httpx.Timeout(self.timeout, connect=self.connect_timeout),
            "extensions": {"trace": on_event},
        }
        # Some gateways refuse a GET or DELETE that declares a body.
        if request.method in ("GET", "DELETE"):
            return options
        headers = {**request.headers, "Content-Length": str(request.length)}
        return {**options, "headers": headers, "content": content}

    def _slices(self) -> Iterator[bytes]:
        for batch in self.request.body():
            for piece in batch:
                for start in range(0, len(piece), _SLICE):
                    yield bytes(piece[start : start + _SLICE])

    @contextmanager
    def _receiving(
        self, response: httpx.Response
    ) -> Iterator[tuple[Reply, Callable[[bytes], Any]]]:
        reply = Reply(response.status_code, dict(response.headers), memoryview(b""))
        memory = io.BytesIO()
        sink = self.request.sink if self.request.sink and response.is_success else memory
        sink.seek(0)  # An earlier attempt may have got partway.
        sink.truncate()
        length = response.headers.get("content-length")
        with progress.transfer("Downloading", length and int(length)) as advance:
            yield reply, lambda chunk: advance(sink.write(chunk))
        reply.body = memory.getbuffer()
