"""One attempt at a step: as safetensors, as one raw request, in parts, or in slices."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import buffers, media, packing
from gradwire.protocol.errors import PartsMissing, TooLarge, Unavailable
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.stepping.bodies import (
    LONGEST_FIELDS,
    RawBody,
    RawFormat,
    ValueReader,
    named_body,
    read_tensors,
)
from gradwire.stepping.chooser import Cut, PartsChooser
from gradwire.stepping.clipping import NormClip
from gradwire.stepping.early import Backoff, EarlyStep
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.groups import AveragedTensors
from gradwire.stepping.options import escape, number
from gradwire.stepping.parts import NAMED, RAW, PartsAttempt, ReplyAndTensors, Route
from gradwire.stepping.prepared import Position, PreparedStep
from gradwire.stepping.receivers import Receiver
from gradwire.stepping.replies import StepReply
from gradwire.stepping.sliced import DenseAttempt, SparseAttempt
from gradwire.stepping.slices import Slices
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Batches, Reply, Request

__all__ = ["Position", "PreparedStep", "Sender"]

_LONGEST_WAIT = 86_400.0
_MOST_DISPLACED = 3


class Sender:
    """Chooses how to encode a session's steps, and makes single attempts to send them.

    It never changes the caller's arrays or position. `Stepper` does that, and does the resending.
    """

    def __init__(
        self, link: Link, path: str, layout: Layout, worker: str | None, parts: bool | None
    ) -> None:
        self._link = link
        self._path = path
        self._layout = layout
        self._worker = "" if worker is None else f"&worker={escape(worker)}"
        self._chooser = PartsChooser(parts, link.endpoint.is_local)
        self._averaged = AveragedTensors(layout)
        self._may_slice = parts is not False
        self.slices: Slices | None = None
        """If the session has shards, and this caller goes to each of them itself."""
        self._early: EarlyStep | None = None
        self._backoff = Backoff()
        self._last_norm = 0.0
        self.early_steps = 0
        """How many steps have gone up while their gradients were computed."""
        self.settings_digest: str | None = None
        """The digest in the latest step's reply or description. A 0.1.0 service sends none."""

    def configure(self, info: Mapping[str, Any]) -> None:
        """Adapt to the session's settings, given its latest description."""
        self.ordered: bool = info["ordered"]
        self.settings_digest = info.get("settings_digest")
        averaged, clip = self._averaged.under(info), info.get("clip") or {}
        bound = clip.get("norm")
        self._clip = NormClip(bound, clip.get("value"), averaged) if bound else None
        timeout = self._link.timeout
        if workers := info.get("workers"):  # A reply may have to wait for the other workers.
            timeout += workers.get("timeout_seconds") or _LONGEST_WAIT
            timeout += workers.get("grace_seconds") or 0
        self._chooser.team_size = (workers or {}).get("count") or 1
        duplex = "deltas" if info["previews"] else info.get("duplex")
        if self.slices and not self.slices.are_those_of(info):
            self.slices = None
        if info.get("slices") and self.ordered and self._may_slice:
            self.slices = self.slices or Slices(self._link, self._path, self._layout, info)
            duplex = info["slice_duplex"]
        self._format = RawFormat(info, averaged)
        self._route = Route(
            self._link, self._path, self._format, duplex, min(timeout, _LONGEST_WAIT)
        )

    @property
    def may_start_early(self) -> bool:
        """Whether `start_early` could pay, as things stand."""
        nbytes = self._format.nbytes(self._layout.everything)
        can_be_cut = self.ordered and self._format.is_divisible and self._link.pipelines
        return can_be_cut and not self.slices and self._chooser.prefers_parts(nbytes)

    def start_early(
        self, position: Position, places: Sequence[int], options: str
    ) -> EarlyStep | None:
        """Begin the step that is expected next, with gradients for the tensors at these places."""
        if self._early:
            self._early.cancel()  # The next step waits for it to end.
            return None
        # Sent after the backward pass, a clipped step would know its norm, and so get previews.
        will_clip = self._previews_need_norm and self._clip and self._last_norm > self._clip.bound
        if will_clip or self._backoff.is_resting or not self.may_start_early:
            return None
        selection = Selection(self._layout, np.array(places, np.int64))
        skip = media.to_skip(selection)
        if (form := self._format.query(selection, skip)) is None:
            return None
        query = self._query(position, options) + form + "&clip_norm=0" * self._previews_need_norm
        values = buffers.empty(selection.size, self._layout.dtype)
        cut = self._chooser.cut(selection.size, self._format.nbytes(selection))
        gradient = Gathered(selection, [values], skip=skip)
        self._early = EarlyStep(self._route, position, gradient, query, cut)
        return self._early

    def prepare(
        self, position: Position, gradient: Gathered, options: str, extras: Mapping[str, Array]
    ) -> PreparedStep:
        query = self._query(position, options)
        if extras or (form := self._format.query(gradient.selection, gradient.skip)) is None:
            return PreparedStep(position, gradient, query, extras, None)
        raw = self._format.body(gradient, position.carry)
        return PreparedStep(position, gradient, query + form, extras, raw)

    def send(
        self, step: PreparedStep, receiver: Receiver, timeout_scale: float
    ) -> Operation[ReplyAndTensors]:
        """Send the step once, or again if its parts were displaced or too large for a proxy."""
        try:
            answer = (yield from self._finish_early(self._early, step)) if self._early else None
            if answer is None and step.raw:
                answer = yield from _again_if_displaced(
                    partial(self._send_raw, step, step.raw, receiver, timeout_scale)
                )
            elif answer is None:
                answer = yield from self._send_named(step, timeout_scale)
        except PartsMissing as error:
            raise Unavailable(error.detail) from error  # `Link.resend` retries this.
        self.settings_digest = answer[0].headers.get("gradwire-settings")
        return answer

    def nearest_deltas(self, step: PreparedStep, timeout_scale: float) -> Operation[Packed | None]:
        """For a step that was answered with the best point: the deltas that come closest to it.

        Only a JSON reply has them, so this resends the step, which applies nothing.
        """
        reply = yield from self._post_named(step, NAMED | {"Accept": media.JSON}, timeout_scale)
        if (deltas := reply.json().get("deltas")) is None:
            return None
        return packing.pack(self._layout, {name: np.ravel(each) for name, each in deltas.items()})

    def position_after(
        self, step: PreparedStep, reply: StepReply, stamp: str, earlier: StepReply | None
    ) -> Position:
        """Where the caller is once it has this reply. `earlier` is the previous step's."""
        carry, self._last_norm = step.position.carry, reply.grad_norm or 0.0
        self._backoff.note_step()
        if reply.restarted:  # The `hunt` schedule started over, perhaps because it was sent NaN.
            carry = None
        elif step.raw and reply.applied and self._format.is_lossy and not step.has_zero_weight:
            carry = self._format.next_carry(step.raw, carry, reply, earlier)
        return Position(reply.step, stamp, carry)

    @property
    def _previews_need_norm(self) -> bool:
        return self._clip is not None and self._route.duplex in ("deltas", "params")

    def _query(self, position: Position, options: str) -> str:
        return f"?step={position.step}&stamp={escape(position.stamp)}{self._worker}{options}"

    def _finish_early(
        self, early: EarlyStep, step: PreparedStep
    ) -> Operation[ReplyAndTensors | None]:
        if not early.matches(step, self._route):
            early.cancel()
            yield BlockingCall(early.wait_until_ended)
            self._early = None
            self._backoff.note_waste()
            return None
        self._early = None
        if (answer := (yield from early.take_over(step))) is None:
            self._backoff.note_waste()
            return None
        step.raw, self.early_steps = early.body, self.early_steps + 1  # It has the rounding error.
        self._backoff.note_use()
        nbytes = early.body.nbytes(0, step.gradient.selection.size)
        self._chooser.note_pace(nbytes, early.attempt.upload_seconds)
        return answer

    def _send_named(self, step: PreparedStep, timeout_scale: float) -> Operation[ReplyAndTensors]:
        selection = step.gradient.selection
        is_sparse = selection.rows and not step.extras
        if self.slices and is_sparse and len(media.to_skip(selection)) <= LONGEST_FIELDS:
            with suppress(PartsMissing):  # The replicas may have no way to call one another.
                return (yield from SparseAttempt(self._route, self.slices, step).run(timeout_scale))
        reply = yield from self._post_named(step, NAMED, timeout_scale)
        return reply, read_tensors(self._layout, reply)

    def _post_named(
        self, step: PreparedStep, headers: Mapping[str, str], timeout_scale: float
    ) -> Operation[Reply]:
        pieces = named_body(step.gradient, step.extras)
        path, nbytes = f"{self._path}/step{step.query}", sum(map(len, pieces))
        request = Request("POST", path, headers, nbytes, lambda: step.count_attempt([pieces]))
        return self._link.pipeline((request,), timeout_scale, self._route.timeout)

    def _send_raw(
        self, step: PreparedStep, body: RawBody, receiver: Receiver, timeout_scale: float
    ) -> Operation[ReplyAndTensors]:
        selection, chooser, route = step.gradient.selection, self._chooser, self._route
        if not step.waits:  # Nothing is to come down, so it needs no previews.
            route = route._replace(duplex=None)
        size, results = selection.size, receiver.delta_buffer(selection)
        nbytes = body.nbytes(0, size)
        if self._format.has_codecs:
            yield from self._format.load_codecs()
        if self.slices:
            return (
                yield from self._send_sliced(route, self.slices, step, body, results, timeout_scale)
            )
        has_choice = nbytes >= chooser.smallest_choice and self._format.is_divisible
        if not has_choice:
            return (yield from self._send_whole(step, body, results, timeout_scale))
        while True:
            started = time.perf_counter()
            in_parts = chooser.in_parts(nbytes, bool(route.duplex) and self._link.pipelines)
            cut = chooser.cut(size, nbytes) if in_parts else Cut(size, None)
            try:
                if in_parts:
                    attempt = PartsAttempt(route, step.position.step, body, results, cut)
                    answer = yield from attempt.run(
                        _Finished(step, step.query + self._norm_field(body)), timeout_scale
                    )
                    chooser.note_pace(nbytes, attempt.upload_seconds)
                else:
                    answer = yield from self._send_whole(step, body, results, timeout_scale)
            except TooLarge as error:
                if not self._may_send_smaller(error, body.nbytes(0, cut.part_size)):
                    raise
            else:
                seconds = time.perf_counter() - started
                chooser.record(in_parts, nbytes, seconds, in_parts and attempt.previews_held)
                return answer

    def _send_sliced(
        self,
        route: Route,
        slices: Slices,
        step: PreparedStep,
        body: RawBody,
        results: Array,
        timeout_scale: float,
    ) -> Operation[ReplyAndTensors]:
        chooser, size = self._chooser, len(results)
        nbytes, fields = body.nbytes(0, size), self._norm_field(body)
        spans = [layout.span_in(step.gradient.selection) for layout in slices.layouts]
        most = max(stop - start for start, stop in spans)
        while True:
            cut = Cut(size, None)
            if self._format.is_divisible:
                # One URL for all the slices is likely a proxy's.
                is_direct = len(self._link.endpoints) > 1
                cut = chooser.cut_slice(
                    most, max(1, nbytes * most // size), bool(route.duplex), is_direct
                )
            attempt = DenseAttempt(route, slices, step, body, results, cut, fields)
            try:
                answer = yield from attempt.run(timeout_scale)
            except TooLarge as error:
                if not self._may_send_smaller(error, nbytes * cut.part_size // size):
                    raise
            else:
                chooser.note_pace(nbytes, attempt.upload_seconds)
                return answer

    def _send_whole(
        self, step: PreparedStep, body: RawBody, results: Array, timeout_scale: float
    ) -> Operation[ReplyAndTensors]:
        size, into = len(results), self._format.read_into(results)
        request = Request(
            "POST",
            f"{self._path}/step{step.query}",
            RAW,
            body.nbytes(0, size),
            lambda: step.count_attempt(body.batches(0, size)),
            into,
        )
        reply = yield from self._link.pipeline((request,), timeout_scale, self._route.timeout)
        return reply, ValueReader(step.gradient.selection).read_result(reply, into, results)

    def _may_send_smaller(self, error: TooLarge, nbytes: int) -> bool:
        """A proxy limits each request, so smaller parts may pass. The service limits the whole."""
        return "from_proxy" in error.facts and self._chooser.refused(nbytes)

    def _norm_field(self, body: RawBody) -> str:
        if not (self._clip and self._previews_need_norm):
            return ""
        return f"&clip_norm={number('clip_norm', self._clip.norm(body.as_received()))}"


def _again_if_displaced(
    attempt: Callable[[], Operation[ReplyAndTensors]],
) -> Operation[ReplyAndTensors]:
    """A replica keeps one upload for each caller, so a late request of an interrupted attempt can
    displace the next attempt's parts. That is no outage, and must not use up the caller's patience.
    """
    for _ in range(_MOST_DISPLACED):
        with suppress(PartsMissing):
            return (yield from attempt())
    return (yield from attempt())


class _Finished(NamedTuple):
    """The `Source` of a step whose gradient is all there."""

    step: PreparedStep
    query: str

    def part_query(self, start: int, stop: int) -> str:
        return self.query

    def commit_query(self) -> str:
        return self.query

    def count_attempt(self) -> Batches:
        return self.step.count_attempt()
