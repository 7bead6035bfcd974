"""Writes gradients as request bodies, and reads the tensors in replies.

A body is raw, raw in a lossy form, or a safetensors file. All handling of lossy bodies is here.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradwire.protocol import buffers, media, packing, safetensors
from gradwire.protocol.codecs import BLOCK, CODECS, Codec
from gradwire.protocol.errors import GradwireError
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.replies import StepReply
from gradwire.transport.messages import Batches, Reply

_SCRATCH = 256 * BLOCK  # Values joined and rounded at a time, few enough to stay in cache.
_BATCH = 4 * _SCRATCH  # Values encoded before each write to the socket.
_SPIKE = 4  # A gradient whose norm is this many times the usual one is a spike.


class RawBody:
    """A gradient's exact values, end to end. Any span of them can be sent alone."""

    def __init__(self, gradient: Gathered) -> None:
        self.gradient = gradient

    def nbytes(self, size: int) -> int:
        return size * self.gradient.selection.layout.dtype.itemsize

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

    def __init__(self, gradient: Gathered, codec: Codec, carry: Array | None) -> None:
        super().__init__(gradient)
        self._codec = codec
        self._selection = selection = gradient.selection
        if carry is None:  # Adding -0.0 changes no bit, where +0.0 would flip a negative zero.
            self._carried = np.broadcast_to(np.array(-0.0, selection.layout.dtype), selection.size)
        else:
            self._carried = carry if selection.is_everything else carry[self._covered()]
        self._error = buffers.empty(selection.size, selection.layout.dtype)
        self._coded = buffers.empty(codec.nbytes(selection.size))
        self._rounded = np.empty(min(_SCRATCH, selection.size), selection.layout.dtype)
        self._done = 0

    def nbytes(self, size: int) -> int:
        return self._codec.nbytes(size)

    def batches(self, start: int, stop: int) -> Batches:
        for first in range(start, stop, _BATCH):
            last = min(first + _BATCH, stop)
            self._code_until(last)
            yield [self._coded_span(first, last).data]

    def as_received(self) -> Gathered:
        size = self._selection.size
        self._code_until(size)
        values = buffers.empty(size, self._error.dtype)
        self._codec.decode(self._coded, values)
        return Gathered(self._selection, [values])

    def carry(self, before: Array | None) -> Array:
        """The new carry of the whole layout. Skipped tensors keep their old one."""
        self._code_until(self._selection.size)
        if self._selection.is_everything:
            return self._error
        layout = self._selection.layout
        carry = np.zeros(layout.size, layout.dtype) if before is None else before.copy()
        carry[self._covered()] = self._error
        return carry

    def _code_until(self, stop: int) -> None:
        while (start := self._done) < stop:
            end = min(start + _SCRATCH, stop)
            pieces, rounded = self.gradient.span(start, end), self._rounded[: end - start]
            self._codec.encode_with_feedback(
                pieces[0] if len(pieces) == 1 else np.concatenate(pieces, out=rounded),
                self._coded_span(start, end),
                error=self._carried[start:end],
                new_error=self._error[start:end],
                rounded=rounded,
            )
            self._done = end

    def _coded_span(self, start: int, stop: int) -> Array:
        return self._coded[self.nbytes(start) : self.nbytes(stop)]

    def _covered(self) -> Array:
        """A mask over the layout of the values that this gradient has."""
        layout = self._selection.layout
        return np.isin(np.arange(len(layout)), self._selection.tensors).repeat(layout.sizes)


class RawFormat:
    """How one session's raw bodies are written: exactly, or with the codec of its `wire`."""

    def __init__(self, info: Mapping[str, Any]) -> None:
        """`info` is the session's description."""
        self._codec = CODECS.get(info.get("wire") or "")
        self.is_lossy = self._codec is not None
        self._clip = info.get("clip") or {}
        # A rounded change to an averaged buffer, such as a variance, could make it negative.
        has_buffers = any(group.get("average") for group in info["groups"])
        self.is_usable: bool = info["ordered"] and not (self._codec and has_buffers)
        """False if every step must be sent as safetensors."""

    def body(self, gradient: Gathered, carry: Array | None) -> RawBody:
        return LossyBody(gradient, self._codec, carry) if self._codec else RawBody(gradient)

    def read_into(self, deltas: Array) -> memoryview | None:
        """The memory that a reply can be received straight into, or None if it needs decoding."""
        return None if self._codec else deltas.view(np.uint8).data

    def next_carry(
        self, body: RawBody, before: Array | None, reply: StepReply, earlier: StepReply | None
    ) -> Array | None:
        """The rounding error to add to the next gradient, now that `body` has been applied."""
        if not isinstance(body, LossyBody):  # It was prepared before `wire` was set.
            return before
        earlier_norm = earlier.grad_norm if earlier else None
        return _without_spike(body.carry(before), self._clip, reply.grad_norm, earlier_norm)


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
    selection = selection_of(layout, reply)
    if "gradwire-wire" not in reply.headers:
        _check_length(reply, selection.size * layout.dtype.itemsize)
        return Packed(selection, np.frombuffer(reply.body, layout.dtype))
    values = buffers.empty(selection.size, layout.dtype)
    read_values(reply, values)
    return Packed(selection, values)


def selection_of(layout: Layout, reply: Reply) -> Selection:
    return media.from_skip(layout, reply.headers.get("gradwire-skip", ""))


def read_values(reply: Reply, values: Array) -> None:
    """Copy or decode the raw body of `reply` into `values`."""
    if codec := CODECS.get(reply.headers.get("gradwire-wire", "")):
        _check_length(reply, codec.nbytes(len(values)))
        codec.decode(np.frombuffer(reply.body, np.uint8), values)
    else:
        _check_length(reply, values.nbytes)
        values[:] = np.frombuffer(reply.body, values.dtype)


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
