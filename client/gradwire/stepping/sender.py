"""One attempt at a step: as safetensors, as one raw request, or in parts."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gradwire.protocol import media
from gradwire.protocol.errors import PartsMissing, TooLarge, Unavailable
from gradwire.protocol.layout import Array, Layout, Packed
from gradwire.stepping.bodies import RawBody, RawFormat, ValueReader, named_body, read_tensors
from gradwire.stepping.chooser import PartsChooser, in_whole_blocks
from gradwire.stepping.clipping import NormClip
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.groups import AveragedTensors
from gradwire.stepping.options import escape, number
from gradwire.stepping.receivers import Receiver
from gradwire.stepping.replies import StepReply
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Batches, Reply, Request

_RAW = {"Content-Type": media.RAW}
_NAMED = {"Content-Type": media.SAFETENSORS}
_LONGEST_WAIT = 86_400.0

ReplyAndTensors = tuple[Reply, Packed]


class Position(NamedTuple):
    """A caller's place in a session.

    `step` and `stamp` name the parameters that it holds. `carry` is the rounding error of its
    earlier gradients, which is added to the next one.
    """

    step: int
    stamp: str
    carry: Array | None = None

    def moved_to(self, step: int, stamp: str) -> "Position":
        """The same caller at another step. It keeps the rounding error that it has yet to send."""
        return Position(step, stamp, self.carry)


@dataclass(slots=True)
class PreparedStep:
    """Everything needed to send a step, and to send it again unchanged."""

    position: Position
    gradient: Gathered
    query: str
    extras: Mapping[str, Array]
    raw: RawBody | None
    """None if the step must be sent as safetensors."""
    attempts: int = 0
    needs_params: bool = False
    """Whether to ask for parameters, as the caller's may have changed since it sent this."""

    @property
    def has_zero_weight(self) -> bool:
        return "weight=0.0" in self.query.split("&")

    def counting_attempts(self, body: Callable[[], Batches] = tuple) -> Callable[[], Batches]:
        """Wrap the body of a request that may apply this step, so that each send is counted.

        Counting here includes the repeats that a connection makes by itself.
        """

        def send() -> Batches:
            self.attempts += 1
            return body()

        return send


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
        self.settings_digest: str | None = None
        """The digest in the latest step's reply or description. A 0.1.0 service sends none."""

    def configure(self, info: Mapping[str, Any]) -> None:
        """Adapt to the session's settings, given its latest description."""
        self.ordered: bool = info["ordered"]
        self.settings_digest = info.get("settings_digest")
        self._previews: bool = info["previews"]
        averaged, clip = self._averaged.under(info), info.get("clip") or {}
        self._format = RawFormat(info, averaged)
        self._clip = (
            NormClip(clip["norm"], clip.get("value"), averaged) if clip.get("norm") else None
        )
        self._timeout = self._link.timeout
        if workers := info.get("workers"):  # A reply may have to wait for the other workers.
            self._timeout += workers.get("timeout_seconds") or _LONGEST_WAIT
            self._timeout += workers.get("grace_seconds") or 0
        self._timeout = min(self._timeout, _LONGEST_WAIT)

    def prepare(
        self, position: Position, gradient: Gathered, options: str, extras: Mapping[str, Array]
    ) -> PreparedStep:
        query = f"?step={position.step}&stamp={escape(position.stamp)}{self._worker}{options}"
        if extras or (form := self._format.query(gradient.selection, gradient.skip)) is None:
            return PreparedStep(position, gradient, query, extras, None)
        raw = self._format.body(gradient, position.carry)
        return PreparedStep(position, gradient, query + form, extras, raw)

    def send(
        self, step: PreparedStep, receiver: Receiver, timeout_scale: float
    ) -> Operation[ReplyAndTensors]:
        """Send the step once, or again in smaller parts if a proxy finds it too large."""
        if (body := step.raw) is None:
            return self._note_digest((yield from self._send_named(step, timeout_scale)))
        size, chooser = step.gradient.selection.size, self._chooser
        nbytes = body.nbytes(0, size)
        deltas = receiver.delta_buffer(step.gradient.selection)
        while True:
            started = time.perf_counter()
            has_choice = nbytes >= chooser.smallest_choice and self._format.is_divisible
            in_parts = has_choice and chooser.in_parts(
                nbytes, self._previews and self._link.pipelines
            )
            part_size = min(chooser.part_size(size, nbytes), size) if in_parts else size
            try:
                if in_parts:
                    answer = yield from self._send_parts(
                        step, body, deltas, part_size, timeout_scale
                    )
                else:
                    batches = step.counting_attempts(partial(body.batches, 0, size))
                    path, into = f"{self._path}/step{step.query}", self._format.read_into(deltas)
                    request = Request("POST", path, _RAW, nbytes, batches, into)
                    reply = yield from self._link.pipeline((request,), timeout_scale, self._timeout)
                    answer = reply, self._tensors(reply, request, body, deltas)
            except TooLarge as error:
                if not ("from_proxy" in error.facts and chooser.refused(body.nbytes(0, part_size))):
                    raise
            except PartsMissing as error:
                raise Unavailable(error.detail) from error  # `Link.resend` retries this.
            else:
                if has_choice:
                    chooser.record(in_parts, nbytes, time.perf_counter() - started)
                return self._note_digest(answer)

    def position_after(
        self, step: PreparedStep, reply: StepReply, stamp: str, earlier: StepReply | None
    ) -> Position:
        """Where the caller is once it has this reply. `earlier` is the previous step's."""
        carry = step.position.carry
        if reply.restarted:  # The `hunt` schedule started over, perhaps because it was sent NaN.
            carry = None
        elif step.raw and reply.applied and self._format.is_lossy and not step.has_zero_weight:
            carry = self._format.next_carry(step.raw, carry, reply, earlier)
        return Position(reply.step, stamp, carry)

    def _note_digest(self, answer: ReplyAndTensors) -> ReplyAndTensors:
        self.settings_digest = answer[0].headers.get("gradwire-settings")
        return answer

    def _send_named(self, step: PreparedStep, timeout_scale: float) -> Operation[ReplyAndTensors]:
        pieces = named_body(step.gradient, step.extras)
        path = f"{self._path}/step{step.query}"
        batches = step.counting_attempts(lambda: [pieces])
        request = Request("POST", path, _NAMED, sum(map(len, pieces)), batches)
        reply = yield from self._link.pipeline((request,), timeout_scale, self._timeout)
        return reply, read_tensors(self._layout, reply)

    def _send_parts(
        self, step: PreparedStep, body: RawBody, deltas: Array, part_size: int, timeout_scale: float
    ) -> Operation[ReplyAndTensors]:
        """Pipeline the parts and the commit, and collect the previewed deltas as they arrive.

        If the commit did not use the state that every preview used, the deltas are fetched again.
        """
        upload = secrets.token_hex(12)
        query = f"{step.query}&part_size={in_whole_blocks(part_size)}"
        if self._clip and self._previews:
            query += f"&clip_norm={number('clip_norm', self._clip.norm(body.as_received()))}"
        part_deltas, requests, bases = [], [], set()
        for index, start in enumerate(range(0, len(deltas), part_size)):
            part_deltas.append(part := deltas[start : start + part_size])
            path = f"{self._path}/parts/{upload}/{index}{query}"
            batches = partial(body.batches, start, start + len(part))
            into = self._format.read_into(part)
            requests.append(
                Request("PUT", path, _RAW, body.nbytes(start, start + len(part)), batches, into)
            )

        def on_reply(index: int, reply: Reply) -> None:
            if index < len(part_deltas):
                bases.add(reply.headers.get("gradwire-basis"))
                if reply.status == 200 and reply.body is not requests[index].into:
                    ValueReader(body.gradient.selection).read(
                        reply, part_deltas[index], index * part_size
                    )

        path, into = f"{self._path}/step{query}&upload={upload}", self._format.read_into(deltas)
        previewed = "&previewed=true" * self._previews
        commit = Request("POST", path + previewed, _RAW, 0, step.counting_attempts(), into)
        reply = yield from self._link.pipeline(
            [*requests, commit], timeout_scale, self._timeout, on_reply
        )
        if reply.headers["gradwire-body"] == "previews":
            if bases == {reply.headers["gradwire-basis"]}:
                return reply, Packed(body.gradient.selection, deltas)
            commit = Request("POST", path, _RAW, 0, step.counting_attempts(), into)
            reply = yield from self._link.pipeline((commit,), timeout_scale, self._timeout)
        return reply, self._tensors(reply, commit, body, deltas)

    def _tensors(self, reply: Reply, request: Request, body: RawBody, deltas: Array) -> Packed:
        """The reply's tensors. Usually they are those that were sent, and go in `deltas`."""
        headers, gradient = reply.headers, body.gradient
        if (
            headers.get("gradwire-skip", "") != gradient.skip
            or headers["content-type"] != media.RAW
        ):
            return read_tensors(self._layout, reply)
        if reply.body is not request.into:
            ValueReader(gradient.selection).read(reply, deltas)
        return Packed(gradient.selection, deltas)
