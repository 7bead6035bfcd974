"""A step of a sharded session: each slice goes to its own replica, and one request commits all."""

import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from gradwire.protocol import buffers, media, safetensors, slice_files
from gradwire.protocol.layout import Array, Packed, Selection
from gradwire.stepping.abreast import Abreast
from gradwire.stepping.bodies import RawBody, ValueReader, read_tensors, selection_of
from gradwire.stepping.chooser import Cut, in_whole_blocks
from gradwire.stepping.options import escape
from gradwire.stepping.parts import NAMED, NO_HEADERS, RAW, ReplyAndTensors, Route
from gradwire.stepping.prepared import PreparedStep
from gradwire.stepping.slices import Slices
from gradwire.transport.effects import Operation
from gradwire.transport.messages import Reply, Request
from gradwire.transport.tasks import Task, all_of, finish_all

_TRIES_IN_SLICES = 3


class _Attempt:
    """What the two kinds of gradient share. Nothing counts until the commit."""

    def __init__(self, route: Route, slices: Slices, step: PreparedStep, fields: str) -> None:
        """`fields` are those that every part and the commit have, besides the step's own."""
        self._route, self._slices, self._step = route, slices, step
        self._query, self._upload = step.query + fields, secrets.token_hex(12)
        self._shards = range(len(slices.links))

    def _part_path(self, shard: int, index: int) -> str:
        return f"{self._route.path}/parts/{self._upload}/{index}{self._query}&shard={shard}"

    def _commit(
        self, last_replies: Iterable[Reply] | None, accept: str, timeout_scale: float
    ) -> Operation[Reply]:
        """Given the slices' last replies, the result stays with them. If not, it comes whole."""
        path = f"{self._route.path}/step{self._query}&upload={self._upload}"
        if last_replies is not None:
            keepers = (reply.headers.get("gradwire-replica", "") for reply in last_replies)
            path += f"&replicas={','.join(keepers)}"
        headers = RAW if accept == media.RAW else RAW | {"Accept": accept}
        request = Request("POST", path, headers, body=self._step.count_attempt)
        return self._route.link.pipeline([request], timeout_scale, self._route.timeout)

    def _result(
        self,
        reply: Reply,
        recommit: Callable[[bool], Operation[Reply]],
        fetch: Callable[[Reply], Operation[Packed | None]],
    ) -> Operation[ReplyAndTensors]:
        """If the slices have moved on before they are read, commit again: that applies nothing."""
        for tries in range(1, _TRIES_IN_SLICES + 1):
            if reply.headers["gradwire-body"] != "slices":
                break
            if (tensors := (yield from fetch(reply))) is not None:
                kind = "params" if reply.headers["gradwire-of"] == "params" else "deltas"
                return Reply(200, {**reply.headers, "gradwire-body": kind}, reply.body), tensors
            reply = yield from recommit(tries < _TRIES_IN_SLICES)
        return reply, read_tensors(self._step.gradient.selection.layout, reply)

    def _fetch_query(self, reply: Reply) -> str:
        headers = reply.headers
        return f"?of={headers['gradwire-of']}&stamp={escape(headers['gradwire-stamp'])}"


class DenseAttempt(_Attempt):
    """Raw parts, whose result comes down from each replica while they still go up."""

    def __init__(
        self,
        route: Route,
        slices: Slices,
        step: PreparedStep,
        body: RawBody,
        results: Array,
        cut: Cut,
        fields: str,
    ) -> None:
        """`cut` is for the largest slice, and `results` has a value for each of the gradient's."""
        self._size_field = f"&part_size={in_whole_blocks(cut.part_size)}"
        super().__init__(route, slices, step, fields + self._size_field)
        self._body, self._results = body, Packed(step.gradient.selection, results)
        self._part_size = in_whole_blocks(cut.part_size)
        self._rate = cut.slow_rate / len(self._shards) if cut.slow_rate and route.duplex else None
        self._bases: list[list[str | None]] = [[] for _ in self._shards]
        self._streams = cut.may_stream
        self._spans = [layout.span_in(step.gradient.selection) for layout in slices.layouts]
        stride = in_whole_blocks(self._part_size // 2)
        self._abreast = Abreast(body, self._spans, stride) if self._rate else None
        self.upload_seconds = 0.0

    def run(self, timeout_scale: float) -> Operation[ReplyAndTensors]:
        began = time.perf_counter()
        with ExitStack() as stack:
            each = [self._transfers(shard, timeout_scale) for shard in self._shards]
            downloads = [stack.enter_context(closing(Task(down))) for _, down in each if down]
            turns = self._abreast.turns if self._abreast else None
            replies = yield from all_of([up for up, _ in each], downloads, turns)
            self.upload_seconds = time.perf_counter() - began

            def commit(in_slices: bool) -> Operation[Reply]:
                return self._commit(replies if in_slices else None, media.RAW, timeout_scale)

            (reply,) = yield from all_of([commit(True)], downloads)
            if reply.headers.get("gradwire-of") == "deltas":
                yield from finish_all(downloads)
        return (yield from self._result(reply, commit, partial(self._fetch, timeout_scale)))

    def _transfers(
        self, shard: int, timeout_scale: float
    ) -> tuple[Operation[Reply], Operation[None] | None]:
        """A slice's upload. In a round, its deltas come over a connection of their own."""
        route, link, selection = self._route, self._slices.links[shard], self._results.selection
        start, stop = self._spans[shard]
        sent, has_seams = route.format.carried(start, stop, selection.size)
        firsts = range(start, stop, self._part_size)
        spans = [(first, min(first + self._part_size, stop)) for first in firsts]
        if has_seams or not spans:
            puts = [self._put(shard, 0, sent, None)]
            self._bases[shard] = [None] * (stop > start)
            return link.pipeline(puts, timeout_scale, route.timeout), None
        self._bases[shard] = [None] * len(spans)
        memories = [route.format.read_into(self._results.values[a:b]) for a, b in spans]
        reader = self._slices.reader(shard, selection)
        take = partial(self._take, shard, reader, spans, memories)
        in_round = route.duplex == "round"
        if in_round and self._streams and link.uses_own_sockets:
            return self._streamed(shard, reader, spans, timeout_scale)
        puts = [
            self._put(shard, index, span, None if in_round else memories[index])
            for index, span in enumerate(spans)
        ]
        upload = link.pipeline(puts, timeout_scale, route.timeout, take, self._rate)
        if not (in_round and link.uses_own_sockets):
            return upload, None
        gets = [
            Request("GET", self._deltas_path(shard, index), NO_HEADERS, into=memory)
            for index, memory in enumerate(memories)
        ]
        return upload, link.pipeline_beside(gets, timeout_scale, route.timeout, take)

    def _streamed(
        self, shard: int, reader: ValueReader, spans: list[tuple[int, int]], timeout_scale: float
    ) -> tuple[Operation[Reply], Operation[None]]:
        """All of a round's parts in one request each way, which costs the replica far less."""
        link, timeout, count = self._slices.links[shard], self._route.timeout, len(spans)
        start, stop = spans[0][0], spans[-1][1]

        def take(_: int, reply: Reply) -> None:
            if reply.status == 200:
                end = len(reply.body) - media.BASIS_BYTES * count
                reader.read(
                    Reply(200, reply.headers, reply.body[:end]), self._results.values[start:stop]
                )
                bases = np.frombuffer(reply.body[end:], f"S{media.BASIS_BYTES}")
                self._bases[shard] = [basis.decode("latin-1") for basis in bases.tolist()]

        put = self._put(shard, 0, (start, stop), None)
        put.path += f"&parts={count}"
        get = Request("GET", f"{self._deltas_path(shard, 0)}&parts={count}", NO_HEADERS)
        return (
            link.pipeline([put], timeout_scale, timeout, None, self._rate),
            link.pipeline_beside([get], timeout_scale, timeout, take),
        )

    def _deltas_path(self, shard: int, index: int) -> str:
        gradient, route = self._step.gradient, self._route
        form = route.format.query(gradient.selection, gradient.skip)
        query = f"?step={self._step.position.step}{self._size_field}{form}&shard={shard}"
        return f"{route.path}/deltas/{index}{query}"

    def _put(
        self, shard: int, index: int, span: tuple[int, int], into: memoryview | None
    ) -> Request:
        path = self._part_path(shard, index) + "&duplex=params" * (self._route.duplex == "params")
        body = partial(self._body.batches, *span)
        if self._abreast:
            body = partial(self._abreast.batches, shard, *span)
        return Request("PUT", path, RAW, self._body.nbytes(*span), body, into)

    def _take(
        self,
        shard: int,
        reader: ValueReader,
        spans: list[tuple[int, int]],
        memories: list[memoryview | None],
        index: int,
        reply: Reply,
    ) -> None:
        if reply.status == 200:
            start, stop = spans[index]
            if reply.body is not memories[index]:
                reader.read(reply, self._results.values[start:stop], start - spans[0][0])
            self._bases[shard][index] = reply.headers.get("gradwire-basis")

    def _fetch(self, timeout_scale: float, reply: Reply) -> Operation[Packed | None]:
        """The result, of which the slices whose previews hold are in place already."""
        headers, results = reply.headers, self._results
        selection = selection_of(results.selection.layout, reply)
        previewed = "params" if self._route.duplex == "params" else "deltas"
        bases, self._bases = self._bases, []
        if not selection.same_as(results.selection):
            results = Packed(selection, buffers.empty(selection.size, results.values.dtype))
            bases = []
        if headers["gradwire-of"] == "zeros":
            results.values.fill(0)
            return results
        missing = list(self._shards)
        if headers["gradwire-of"] == previewed:
            finals = headers["gradwire-basis"].split(",") + [""] * len(missing)
            stamp = headers["gradwire-stamp"]
            for shard, (own, final) in enumerate(zip(bases, finals, strict=False)):
                if all(basis in (final, stamp) for basis in own):
                    missing.remove(shard)
        query = self._fetch_query(reply) + self._route.format.exact_query
        found = yield from self._slices.read(missing, query, results, timeout_scale)
        return None if found is None else results


class SparseAttempt(_Attempt):
    """A gradient that has sparse rows. Each slice goes as one file, and comes back as one."""

    def __init__(self, route: Route, slices: Slices, step: PreparedStep) -> None:
        selection = step.gradient.selection
        skip = f"&skip={text}" if (text := media.to_skip(selection)) else ""
        one_part = in_whole_blocks(selection.size + 1)
        super().__init__(route, slices, step, f"{skip}&rows=true&part_size={one_part}")

    def run(self, timeout_scale: float) -> Operation[ReplyAndTensors]:
        packed = self._step.gradient.packed()
        replies = yield from all_of([self._put(s, packed, timeout_scale) for s in self._shards])

        def commit(in_slices: bool) -> Operation[Reply]:
            return self._commit(replies if in_slices else None, media.SAFETENSORS, timeout_scale)

        reply = yield from commit(True)
        return (yield from self._result(reply, commit, partial(self._fetch, timeout_scale)))

    def _put(self, shard: int, packed: Packed, timeout_scale: float) -> Operation[Reply]:
        layout = self._slices.layouts[shard]
        own = Packed(layout.narrowed(packed.selection), self._slices.values_of(shard, packed))
        pieces = slice_files.dump(layout, own)
        path, length = self._part_path(shard, 0), sum(map(len, pieces))
        request = Request("PUT", path, NAMED, length, lambda: [pieces])
        return self._slices.links[shard].pipeline([request], timeout_scale, self._route.timeout)

    def _fetch(self, timeout_scale: float, reply: Reply) -> Operation[Packed | None]:
        own = self._step.gradient.selection
        if reply.headers["gradwire-of"] == "zeros":
            return Packed(own, np.zeros(own.size, own.layout.dtype))
        query, accept = self._fetch_query(reply), {"Accept": media.SAFETENSORS}
        nowhere = [None] * len(self._shards)
        replies = yield from self._slices.get(self._shards, query, accept, nowhere, timeout_scale)
        if replies is None:
            return None
        whole = selection_of(own.layout, reply)
        files = [safetensors.load(each.body)[0] for each in replies]
        rows = slice_files.joined_rows([slice_files.rows_in(whole, file) for file in files])
        values = np.concatenate([file[slice_files.VALUES] for file in files])
        return Packed(Selection(own.layout, whole.tensors, rows) if rows else whole, values)
