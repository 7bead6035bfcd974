"""A sharded session's slices as a caller sees them: the replica of each, and reading from all."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.protocol.slices import Slice
from gradwire.stepping.bodies import ValueReader
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Reply, Request
from gradwire.transport.tasks import all_of

_TRIES_FOR_SAME_STAMP = 3


class Slices:
    def __init__(self, link: Link, path: str, layout: Layout, info: Mapping[str, Any]) -> None:
        """`info` is the session's description."""
        self._path, self._layout, self._spans = path, layout, info["slices"]
        self.links = [link.pinned(info["id"], shard) for shard in range(len(self._spans))]

    @cached_property
    def layouts(self) -> list[Slice]:
        return [Slice(self._layout, span["start"], span["stop"]) for span in self._spans]

    def are_those_of(self, info: Mapping[str, Any]) -> bool:
        """A session may be deleted, and made again under its id with other slices."""
        return bool(info.get("slices") == self._spans)

    def params(
        self, timeout_scale: float, tries: int = _TRIES_FOR_SAME_STAMP
    ) -> Operation[tuple[Reply, Packed] | None]:
        """One attempt. None if the slices would not hold still, have no parameters or are gone."""
        everything = self._layout.everything
        values = buffers.empty(everything.size, self._layout.dtype)
        for _ in range(tries):
            shards = range(len(self.links))
            try:
                replies = yield from self.read(
                    shards, "", Packed(everything, values), timeout_scale
                )
            except Invalid:  # The session has no such slice.
                break
            if replies is None:
                break
            if len({reply.headers["gradwire-stamp"] for reply in replies}) == 1:
                return replies[0], Packed(everything, values)
        return None

    def read(
        self, shards: Sequence[int], query: str, into: Packed, timeout_scale: float
    ) -> Operation[list[Reply] | None]:
        """Fill in these slices of `into`, all at once. None if one of them is not to be had."""
        places = [self.values_of(shard, into) for shard in shards]
        memories = [place.data.cast("B") if len(place) else None for place in places]
        replies = yield from self.get(shards, query, {}, memories, timeout_scale)
        for shard, place, buffer, reply in zip(
            shards, places, memories, replies or (), strict=False
        ):
            if "gradwire-wire" not in reply.headers and len(reply.body) != place.nbytes:
                return None
            if reply.body is not buffer or "gradwire-wire" in reply.headers:
                # A lossy body may by chance have filled the very memory that it decodes into.
                body = memoryview(bytes(reply.body)) if reply.body is buffer else reply.body
                self.reader(shard, into.selection).read(Reply(200, reply.headers, body), place)
        return replies

    def get(
        self,
        shards: Sequence[int],
        query: str,
        headers: Mapping[str, str],
        into: Sequence[memoryview | None],
        timeout_scale: float,
    ) -> Operation[list[Reply] | None]:
        replies = yield from all_of(
            [
                self.links[shard].pipeline(
                    [Request("GET", f"{self._path}/shards/{shard}{query}", headers, into=buffer)],
                    timeout_scale,
                )
                for shard, buffer in zip(shards, into, strict=True)
            ]
        )
        return replies if all(reply.status == 200 for reply in replies) else None

    def values_of(self, shard: int, packed: Packed) -> Array:
        return packed.values[slice(*self.layouts[shard].span_in(packed.selection))]

    def reader(self, shard: int, selection: Selection) -> ValueReader:
        return ValueReader(self.layouts[shard].narrowed(selection))
