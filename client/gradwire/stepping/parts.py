"""A step in parts, whose result comes down while its gradient still goes up."""

import secrets
import time
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

from gradwire.protocol import media
from gradwire.protocol.layout import Array, Packed
from gradwire.stepping.bodies import RawBody, RawFormat, ValueReader
from gradwire.stepping.chooser import Cut, in_whole_blocks
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Batches, Reply, Request
from gradwire.transport.tasks import Task, all_of

RAW = {"Content-Type": media.RAW}
NAMED = {"Content-Type": media.SAFETENSORS}
NO_HEADERS: dict[str, str] = {}

ReplyAndTensors = tuple[Reply, Packed]


class Route(NamedTuple):
    """Where a session's steps go, and what its settings allow."""

    link: Link
    path: str
    format: RawFormat
    duplex: str | None
    """What can come down during the upload: the caller's `deltas`, a `round`'s, or `params`."""
    timeout: float


class Source(Protocol):
    """The step that is sent. For one that is still being computed, the queries block."""

    def part_query(self, start: int, stop: int) -> str:
        """The query string of a part, once these values are final."""

    def commit_query(self) -> str: ...

    def count_attempt(self) -> Batches:
        """Called for each send of the commit, as its empty body."""


class PartsAttempt:
    """One attempt. Parts and previews change nothing, so it can be dropped before its commit."""

    def __init__(self, route: Route, step: int, body: RawBody, results: Array, cut: Cut) -> None:
        """`results` receives a value for each of the gradient's."""
        self._route, self._step, self._body, self._results = route, step, body, results
        self._reader = ValueReader(body.gradient.selection)
        part_size, self._rate = cut.part_size, cut.slow_rate if route.duplex else None
        self._upload = secrets.token_hex(12)
        self._size_field = f"&part_size={in_whole_blocks(part_size)}"
        starts = range(0, len(results), part_size)
        self._spans = [(start, min(start + part_size, len(results))) for start in starts]
        self._bases: list[str | None] = [None] * len(starts)
        self._began: float | None = None
        self.upload_seconds = 0.0
        """From the start of the first part to the answer to the last."""
        self.previews_held = False

    def run(
        self, source: Source, timeout_scale: float, last_first: bool = False
    ) -> Operation[ReplyAndTensors]:
        """Pipeline the parts and the commit, and collect the previews as they arrive.

        Whatever was previewed on another basis than the commit's is fetched again.
        """
        route, order = self._route, list(range(len(self._spans)))
        # A backward pass ends with the first tensors, and a round's workers must agree on an order.
        if last_first or route.duplex == "round":
            order.reverse()
        yield from route.format.load_codecs()
        parts = [self._put(index, source) for index in order]
        downloads = route.duplex == "round" and route.link.uses_own_sockets
        has_previews = downloads or route.duplex in ("deltas", "params")
        # A round's previews may still be arriving in `results` when a full reply comes.
        commit = self._commit(source, "&previewed=true" * has_previews, in_place=not downloads)
        take = partial(self._take, order, parts)
        sending = route.link.pipeline(
            [*parts, commit], timeout_scale, route.timeout, take, self._rate
        )
        if downloads:
            reply = yield from self._beside_round(sending, order, timeout_scale)
        else:
            reply = yield from sending
        if reply.headers["gradwire-body"] == "previews":
            if not self._outdated(reply):
                self.previews_held = reply.headers["gradwire-basis"] in self._bases
                return self._as_result(reply), Packed(self._body.gradient.selection, self._results)
            commit = self._commit(source, "", in_place=True)
            reply = yield from route.link.pipeline((commit,), timeout_scale, route.timeout)
        return reply, self._reader.read_result(reply, commit.into, self._results)

    def _beside_round(
        self, sending: Operation[Reply], order: list[int], timeout_scale: float
    ) -> Operation[Reply]:
        """The deltas have a connection of their own, so that no upload waits for other workers."""
        with closing(Task(self._download(order, timeout_scale))) as download:
            yield from download.run_to_socket()
            (reply,) = yield from all_of([sending], [download])
            if reply.headers["gradwire-body"] == "previews":
                yield from download.finish()
                yield from self._download(self._outdated(reply), timeout_scale)
        return reply

    def _download(self, indices: list[int], timeout_scale: float) -> Operation[None]:
        route, gradient = self._route, self._body.gradient
        form = route.format.query(gradient.selection, gradient.skip)
        query = f"?step={self._step}{self._size_field}{form}"
        requests = [
            Request(
                "GET", f"{route.path}/deltas/{index}{query}", NO_HEADERS, into=self._into(index)
            )
            for index in indices
        ]
        take = partial(self._take, indices, requests)
        return route.link.pipeline_beside(requests, timeout_scale, route.timeout, take)

    def _put(self, index: int, source: Source) -> Request:
        route, span = self._route, self._spans[index]
        fields = self._size_field + "&duplex=params" * (route.duplex == "params")

        def query() -> str:
            text = source.part_query(*span) + fields
            self._began = self._began or time.perf_counter()
            return text

        return Request(
            "PUT",
            f"{route.path}/parts/{self._upload}/{index}",
            RAW,
            self._body.nbytes(*span),
            partial(self._body.batches, *span),
            None if route.duplex == "round" else self._into(index),
            query=query,
        )

    def _commit(self, source: Source, fields: str, in_place: bool) -> Request:
        route, fields = self._route, f"{self._size_field}&upload={self._upload}{fields}"
        into = route.format.read_into(self._results) if in_place else None
        return Request(
            "POST",
            f"{route.path}/step",
            RAW,
            body=source.count_attempt,
            into=into,
            query=lambda: source.commit_query() + fields,
        )

    def _into(self, index: int) -> memoryview | None:
        return self._route.format.read_into(self._results[slice(*self._spans[index])])

    def _take(self, order: list[int], requests: list[Request], place: int, reply: Reply) -> None:
        if place == len(order) - 1 and requests[place].method == "PUT" and self._began:
            self.upload_seconds = time.perf_counter() - self._began
        if place < len(order) and reply.status == 200:
            start, stop = self._spans[order[place]]
            if reply.body is not requests[place].into:
                self._reader.read(reply, self._results[start:stop], start)
            self._bases[order[place]] = reply.headers.get("gradwire-basis")

    def _outdated(self, commit: Reply) -> list[int]:
        """The parts that are missing, or were previewed for another update than the commit's."""
        final = commit.headers["gradwire-basis"], commit.headers["gradwire-stamp"]
        return [index for index, basis in enumerate(self._bases) if basis not in final]

    def _as_result(self, commit: Reply) -> Reply:
        kind = "params" if self._route.duplex == "params" else "deltas"
        return Reply(commit.status, {**commit.headers, "gradwire-body": kind}, commit.body)
