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
from gradwire.stepping.bodies import RawBody, RawFormat, named_body, read_tensors, read_values
from gradwire.stepping.chooser import Chooser, in_whole_blocks
from gradwire.stepping.clipping import NormClip
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.options import escape, number
from gradwire.stepping.receivers import Receiver
from gradwire.stepping.replies import StepReply
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Batches, Reply, Request

_RAW = {"Content-Type": media.RAW}
_NAMED = {"Content-Type": media.SAFETENSORS}
_LONGEST_SKIP = 2000  # Proxies limit the length of a URL.
_LONGEST_WAIT = 86_400.0

Answer = tuple[Reply, Packed]


class Position(NamedTuple):
    """Where the caller's parameters stand, and the rounding error owed to its next gradient."""

    step: int
    stamp: str
    carry: Array | None = None

    def moved_to(self, step: int, stamp: str) -> "Position":
        """The same caller at another step. It keeps the rounding error that it has yet to send."""
        return Position(step, stamp, self.carry)


@dataclass(slots=True)
class Step:
    """All that it takes to send a step, any number of times."""

    position: Position
    gradient: Gathered
    query: str
    extras: Mapping[str, Array]
    raw: RawBody | None
    """None where only safetensors can hold the gradient."""
    attempts: int = 0
    needs_params: bool = False
    """Whether the caller may by now hold other parameters than those that the deltas are for."""

    @property
    def is_weightless(self) -> bool:
        return "weight=0.0" in self.query.split("&")

    def counted(self, body: Callable[[], Batches] = tuple) -> Callable[[], Batches]:
        """The body of a request that may apply this step, and that a connection may repeat."""

        def send() -> Batches:
            self.attempts += 1
            return body()

        return send


class Sender:
    def __init__(
        self, link: Link, path: str, layout: Layout, worker: str | None, parts: bool | None
    ) -> None:
        self._link = link
        self._path = path
        self._layout = layout
        self._worker = "" if worker is None else f"&worker={escape(worker)}"
        self._chooser = Chooser(parts, link.endpoint.is_local)
        self._clip: NormClip | None = None
        self.settings_digest: str | None = None
        """That of the latest step's reply or description. None from release 0.1.0."""

    def configure(self, info: Mapping[str, Any]) -> None:
        """Take in the session's settings, as the service last showed them."""
        self.ordered: bool = info["ordered"]
        self.settings_digest = info.get("settings_digest")
        self._previews: bool = info["previews"]
        self._format = RawFormat(info)
        if not (info.get("clip") or {}).get("norm"):
            self._clip = None
        elif self._clip is None or not self._clip.fits(info):
            self._clip = NormClip(self._layout, info)
        self._timeout = self._link.timeout
        if workers := info.get("workers"):  # Silence is no fault while a round is open.
            self._timeout += workers.get("timeout_seconds") or _LONGEST_WAIT
            self._timeout += workers.get("grace_seconds") or 0
        self._timeout = min(self._timeout, _LONGEST_WAIT)

    def prepare(
        self, position: Position, gradient: Gathered, options: str, extras: Mapping[str, Array]
    ) -> Step:
        query = f"?step={position.step}&stamp={escape(position.stamp)}{self._worker}{options}"
        selection, skip = gradient.selection, gradient.skip
        fits_raw = selection.size and not selection.rows and len(skip) <= _LONGEST_SKIP
        if extras or not (self._format.is_usable and fits_raw):
            return Step(position, gradient, query, extras, None)
        raw = self._format.body(gradient, position.carry)
        return Step(position, gradient, f"{query}&skip={skip}" if skip else query, extras, raw)

    def send(self, step: Step, receiver: Receiver, stretch: float) -> Operation[Answer]:
        if (body := step.raw) is None:
            return self._noted((yield from self._send_named(step, stretch)))
        size, chooser = step.gradient.selection.size, self._chooser
        nbytes = body.nbytes(size)
        room = receiver.room(step.gradient.selection)
        while True:
            started = time.perf_counter()
            has_choice = nbytes >= chooser.smallest_choice
            in_parts = has_choice and chooser.in_parts(
                nbytes, self._previews and self._link.pipelines
            )
            part_size = min(chooser.part_size(size, nbytes), size) if in_parts else size
            try:
                if in_parts:
                    answer = yield from self._send_parts(step, body, room, part_size, stretch)
                else:
                    batches = step.counted(partial(body.batches, 0, size))
                    path, into = f"{self._path}/step{step.query}", self._format.read_into(room)
                    request = Request("POST", path, _RAW, nbytes, batches, into)
                    reply = yield from self._link.pipeline((request,), stretch, self._timeout)
                    answer = reply, self._tensors(reply, request, body, room)
            except TooLarge as error:
                if not ("from_proxy" in error.facts and chooser.refused(body.nbytes(part_size))):
                    raise
            except PartsMissing as error:
                raise Unavailable(error.detail) from error  # So that it is sent again.
            else:
                if has_choice:
                    chooser.record(in_parts, nbytes, time.perf_counter() - started)
                return self._noted(answer)

    def position_after(
        self, step: Step, reply: StepReply, stamp: str, earlier: StepReply | None
    ) -> Position:
        """Where the caller is once it has this reply. `earlier` is the previous step's."""
        carry = step.position.carry
        if reply.restarted:  # The `hunt` schedule started over, perhaps because it was sent NaN.
            carry = None
        elif step.raw and reply.applied and self._format.is_lossy and not step.is_weightless:
            carry = self._format.next_carry(step.raw, carry, reply, earlier)
        return Position(reply.step, stamp, carry)

    def _noted(self, answer: Answer) -> Answer:
        self.settings_digest = answer[0].headers.get("gradwire-settings")
        return answer

    def _send_named(self, step: Step, stretch: float) -> Operation[Answer]:
        pieces = named_body(step.gradient, step.extras)
        path = f"{self._path}/step{step.query}"
        batches = step.counted(lambda: [pieces])
        request = Request("POST", path, _NAMED, sum(map(len, pieces)), batches)
        reply = yield from self._link.pipeline((request,), stretch, self._timeout)
        return reply, read_tensors(self._layout, reply)

    def _send_parts(
        self, step: Step, body: RawBody, room: Array, part_size: int, stretch: float
    ) -> Operation[Answer]:
        """Pipeline the parts and the commit, and gather the previews in `room` as they come."""
        upload = secrets.token_hex(12)
        query = f"{step.query}&part_size={in_whole_blocks(part_size)}"
        if self._clip and self._previews:
            query += f"&clip_norm={number('clip_norm', self._clip.norm(body.as_received()))}"
        rooms, requests, bases = [], [], set()
        for index, start in enumerate(range(0, len(room), part_size)):
            rooms.append(part := room[start : start + part_size])
            path = f"{self._path}/parts/{upload}/{index}{query}"
            batches = partial(body.batches, start, start + len(part))
            into = self._format.read_into(part)
            requests.append(Request("PUT", path, _RAW, body.nbytes(len(part)), batches, into))

        def heard(index: int, reply: Reply) -> None:
            if index < len(rooms):
                bases.add(reply.headers.get("gradwire-basis"))
                if reply.status == 200 and reply.body is not requests[index].into:
                    read_values(reply, rooms[index])

        path, into = f"{self._path}/step{query}&upload={upload}", self._format.read_into(room)
        previewed = "&previewed=true" * self._previews
        commit = Request("POST", path + previewed, _RAW, 0, step.counted(), into)
        reply = yield from self._link.pipeline([*requests, commit], stretch, self._timeout, heard)
        if reply.headers["gradwire-body"] == "previews":
            if bases == {reply.headers["gradwire-basis"]}:
                return reply, Packed(body.gradient.selection, room)
            commit = Request("POST", path, _RAW, 0, step.counted(), into)
            reply = yield from self._link.pipeline((commit,), stretch, self._timeout)
        return reply, self._tensors(reply, commit, body, room)

    def _tensors(self, reply: Reply, request: Request, body: RawBody, room: Array) -> Packed:
        """Quick for the usual reply, which covers the tensors that were sent."""
        headers, gradient = reply.headers, body.gradient
        if (
            headers.get("gradwire-skip", "") != gradient.skip
            or headers["content-type"] != media.RAW
        ):
            return read_tensors(self._layout, reply)
        if reply.body is not request.into:
            read_values(reply, room)
        return Packed(gradient.selection, room)
