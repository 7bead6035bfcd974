"""Writes gradients as request bodies, and reads the tensors in replies.

A body is raw, raw in a lossy form, or a safetensors file. All handling of lossy bodies is here.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire.protocol import buffers, media, packing, safetensors
from gradwire.protocol.codecs import BLOCK, codec_of
from gradwire.protocol.coding import Coding, carried_span
from gradwire.protocol.errors import GradwireError
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.protocol.slices import Slice
from gradwire.protocol.spans import Spans
from gradwire.protocol.wire import Wire
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.replies import StepReply
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.messages import Batches, Reply

_SCRATCH = 256 * BLOCK  # Values joined and rounded at a time, few enough to stay in cache.
_BATCH = 4 * _SCRATCH  # Values encoded before each write to the socket.
LONGEST_FIELDS = 2006  # Proxies limit the length of a URL.
_SPIKE = 4  # A gradient whose norm is this many times the usual one is a spike.


class RawBody:
    """A gradient's exact values, end to end. Any span of them can be sent alone."""

    def __init__(self, gradient: Gathered) -> None:
        self.gradient = gradient

    def nbytes(self, start: int, stop: int) -> int:
        return (stop - start) * self.gradient.selection.layout.dtype.itemsize

    def batches(self, start: int, stop: int) -> Batches:
        return [[piece.view(np.uint8).data for piece in self.gradient.span(start, stop)]]

    def as_received(self) -> Gathered:
        """The gradient that the service will read."""
        return self.gradient


class LossyBody(RawBody):
    """A gradient plus the carry, encoded with a codec.

    The carry is the error that rounding left in earlier gradients. Values are encoded just before
    they are first sent, so that encoding overlaps the upload. A resend repeats the same bytes.
    """

    def __init__(self, gradient: Gathered, coding: Coding, carry: Array | None) -> None:
        super().__init__(gradient)
        self._coding = coding
        self._selection = selection = gradient.selection
        if carry is None:  # Adding -0.0 changes no bit, where +0.0 would flip a negative zero.
            self._carried = np.broadcast_to(np.array(-0.0, selection.layout.dtype), selection.size)
        else:
            self._carried = carry if selection.is_everything else carry[self._covered()]
        self._error = buffers.empty(selection.size, selection.layout.dtype)
        self._coded = buffers.empty(coding.nbytes)
        whole = not coding.codec.is_divisible
        self._at_once, self._batch = (selection.size,) * 2 if whole else (_SCRATCH, _BATCH)
        self._rounded = buffers.empty(min(self._at_once, selection.size), selection.layout.dtype)
        self._done = Spans()

    def nbytes(self, start: int, stop: int) -> int:
        return self._coding.offset(stop) - self._coding.offset(start)

    def batches(self, start: int, stop: int) -> Batches:
        for first in range(start, stop, self._batch):
            last = min(first + self._batch, stop)
            self._encode(first, last)
            yield [self._coded_span(first, last).data]

    def as_received(self) -> Gathered:
        size = self._selection.size
        self._encode(0, size)
        values = buffers.empty(size, self._error.dtype)
        self._coding.decode(self._coded, values)
        return Gathered(self._selection, [values])

    def carry(self, before: Array | None) -> Array:
        """The new carry of the whole layout. Skipped tensors keep their old one."""
        self._encode(0, self._selection.size)
        if self._selection.is_everything:
            return self._error
        layout = self._selection.layout
        carry = np.zeros(layout.size, layout.dtype) if before is None else before.copy()
        carry[self._covered()] = self._error
        return carry

    def _encode(self, first: int, last: int) -> None:
        if not self._coding.is_divisible:
            first, last = 0, self._selection.size
        for begin, end in self._done.missing(first, last):
            for start in range(begin, end, self._at_once):
                stop = min(start + self._at_once, end)
                pieces, rounded = self.gradient.span(start, stop), self._rounded[: stop - start]
                self._coding.encode_with_feedback(
                    pieces[0] if len(pieces) == 1 else np.concatenate(pieces, out=rounded),
                    self._coded_span(start, stop),
                    start,
                    error=self._carried[start:stop],
                    new_error=self._error[start:stop],
                    rounded=rounded,
                )
                self._done.add(start, stop)

    def _coded_span(self, start: int, stop: int) -> Array:
        return self._coded[self._coding.offset(start) : self._coding.offset(stop)]

    def _covered(self) -> Array:
        """A mask over the layout of the values that this gradient has."""
        layout = self._selection.layout
        return np.isin(np.arange(len(layout)), self._selection.tensors).repeat(layout.sizes)


class RawFormat:
    """How one session's raw bodies are written: exactly, or with the codecs of its `wire`."""

    def __init__(self, info: Mapping[str, Any], averaged: Array | None) -> None:
        """`info` is the session's description, and `averaged` marks its averaged tensors."""
        self._up, self._down = wire = Wire.read(info.get("wire"))
        self._unloaded = [codec for codec in wire if codec and not codec.is_loaded]
        self.has_codecs = any(wire)
        self.is_lossy = self._up is not None
        self.is_divisible = self._up is None or self._up.is_divisible
        self._clip = info.get("clip") or {}
        # A rounded change to an averaged buffer, such as a variance, could make it negative.
        self._exact = averaged if any(wire) else None
        exact = media.to_places(self._exact)
        self.exact_query = exact and f"&exact={exact}"
        self._is_ordered: bool = info["ordered"]

    def load_codecs(self) -> Operation[None]:
        """Compile their kernels now, off any event loop and before anything is timed or sent."""
        for codec in self._unloaded:
            yield BlockingCall(codec.load)
        self._unloaded = []

    def query(self, selection: Selection, skip: str) -> str | None:
        """The fields that give the form of a raw body, or None if safetensors must be used."""
        fields = f"&skip={skip}{self.exact_query}" if skip else self.exact_query
        fits = selection.size and not selection.rows and len(fields) <= LONGEST_FIELDS
        return fields if fits and self._is_ordered else None

    def nbytes(self, selection: Selection) -> int:
        if self._up is None:
            return selection.size * selection.layout.dtype.itemsize
        return Coding(self._up, selection, self._exact).nbytes

    def carried(self, start: int, stop: int, size: int) -> tuple[tuple[int, int], bool]:
        """What a slice's body covers of `size` values, and whether either direction has seams."""
        up, down = (carried_span(codec, start, stop, size) for codec in (self._up, self._down))
        return up, not up == down == (start, stop)

    def body(self, gradient: Gathered, carry: Array | None) -> RawBody:
        if self._up is None:
            return RawBody(gradient)
        return LossyBody(gradient, Coding(self._up, gradient.selection, self._exact), carry)

    def read_into(self, deltas: Array) -> memoryview | None:
        """The memory that a reply can be received straight into, or None if it needs decoding."""
        return None if self._down else deltas.view(np.uint8).data

    def next_carry(
        self, body: RawBody, before: Array | None, reply: StepReply, earlier: StepReply | None
    ) -> Array | None:
        """The rounding error to add to the next gradient, now that `body` has been applied."""
        if not isinstance(body, LossyBody):  # It was prepared before `wire` was set.
            return before
        earlier_norm = earlier.grad_norm if earlier else None
        carry = _without_spike(body.carry(before), self._clip, reply.grad_norm, earlier_norm)
        return _held_back(carry, before, bound) if (bound := self._clip.get("each")) else carry


def named_body(gathered: Gathered, extras: Mapping[str, Array] | None = None) -> list[memoryview]:
    """A safetensors file. Unlike a raw body, it can hold sparse rows, extras and any order."""
    tensors = packing.unpack(gathered.packed())
    for name, array in (extras or {}).items():
        tensors[safetensors.extra_entry(name)] = array
    return safetensors.dump(tensors)


def read_tensors(layout: Layout, reply: Reply) -> Packed:
    """The deltas or parameters in a binary reply."""
    if reply.headers.get("content-type") == media.SAFETENSORS:
        return packing.pack(layout, safetensors.with_rows(safetensors.load(reply.body)[0]))
    if reply.headers.get("gradwire-body") == "none":
        return Packed(Selection(layout, np.empty(0, np.int64)), np.empty(0, layout.dtype))
    selection = selection_of(layout, reply)
    if "gradwire-wire" not in reply.headers:
        _check_length(reply, selection.size * layout.dtype.itemsize)
        return Packed(selection, np.frombuffer(reply.body, layout.dtype))
    values = buffers.empty(selection.size, layout.dtype)
    ValueReader(selection).read(reply, values)
    return Packed(selection, values)


def selection_of(layout: Layout, reply: Reply) -> Selection:
    return media.from_skip(layout, reply.headers.get("gradwire-skip", ""))


class ValueReader:
    """Reads the raw replies that hold a selection's values, or stretches of them."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._codings: dict[tuple[str, str], Coding] = {}

    def read_result(self, reply: Reply, into: memoryview | None, values: Array) -> Packed:
        """A step's reply. It usually has the tensors that were sent, which then go in `values`."""
        selection, headers = self._selection, reply.headers
        is_alike = headers.get("gradwire-skip", "") == media.to_skip(selection)
        is_empty = headers.get("gradwire-body") == "none"
        if is_empty or not is_alike or headers["content-type"] != media.RAW:
            return read_tensors(selection.layout, reply)
        if reply.body is not into:
            self.read(reply, values)
        return Packed(selection, values)

    def read(self, reply: Reply, values: Array, start: int = 0) -> None:
        """Copy or decode the body into `values`, which are those from `start` on."""
        if label := reply.headers.get("gradwire-wire"):
            coding = self._coding(label, reply.headers.get("gradwire-exact", ""))
            _check_length(reply, coding.offset(start + len(values)) - coding.offset(start))
            coding.decode(np.frombuffer(reply.body, np.uint8), values, start)
        else:
            _check_length(reply, values.nbytes)
            values[:] = np.frombuffer(reply.body, values.dtype)

    def _coding(self, label: str, exact: str) -> Coding:
        if (label, exact) not in self._codings:
            layout = self._selection.layout
            if isinstance(layout, Slice):
                marked = layout.narrowed_mask(media.from_places(layout.whole, exact, "exact"))
            else:
                marked = media.from_places(layout, exact, "exact")
            self._codings[label, exact] = Coding(codec_of(label), self._selection, marked)
        return self._codings[label, exact]


def _check_length(reply: Reply, expected: int) -> None:
    if len(reply.body) != expected:
        raise GradwireError(f"A reply has {len(reply.body)} bytes of tensors, not {expected}.")


def _without_spike(
    carry: Array, clip: Mapping[str, Any], norm: float | None, earlier_norm: float | None
) -> Array:
    """Clip a spike's rounding error too, or later gradients would bring the spike back."""
    if bound := clip.get("value"):
        carry = carry.clip(-bound, bound)
    if (bound := clip.get("norm")) and norm:
        usual = max(bound, earlier_norm or 0)
        carry = carry * (usual / norm) if norm > _SPIKE * usual else carry
    return carry


def _held_back(carry: Array, before: Array | None, bound: float) -> Array:
    """Under `clip.each`, no reply shows a spike. So let the error only double in each step."""
    sizes = [float(np.linalg.norm(x.astype(float))) for x in (carry, before) if x is not None]
    most = 2 * max([bound, *sizes[1:]])
    return carry * (most / sizes[0]) if sizes[0] > most else carry
