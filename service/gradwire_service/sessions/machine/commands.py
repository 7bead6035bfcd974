"""What can be asked of a session, and the three things that `decide` can answer."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Literal, TypeVar

import msgspec

from gradwire.protocol.layout import Packed
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.fields import StepFields
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.machine.checkpoints import Checkpoint
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.steps import Receipt
from gradwire_service.sessions.records.team import RollAction
from gradwire_service.sessions.records.tokens import Proof, TokenRole

Result = TypeVar("Result")


class Now(msgspec.Struct, frozen=True):
    wall: float
    """The time that events record."""
    steady: float
    """The time that waits are measured by. It runs on from the last event if `wall` steps back."""


class Gradient(msgspec.Struct, frozen=True):
    """A gradient that has arrived whole."""

    vector: Vector
    fingerprint: str
    norm: float
    """Infinity if a value is not finite."""
    setup: Setup
    """The setup that `norm` was taken under, since its groups say which tensors count."""
    culprit: str | None = None
    """If its values are in slices, the first tensor that is not finite."""


class StepResult(msgspec.Struct, frozen=True):
    receipt: Receipt
    step: int
    stamp: str
    settings_digest: str
    kind: Literal["deltas", "params"]
    vector: Vector
    notes: Document
    """Any further fields of the reply."""
    basis: str | None = None
    """Previews with this basis are this vector."""
    nearest_deltas: Vector | None = None
    """Beside the best point's `params`: the deltas that come closest to them."""


class Acknowledgement(msgspec.Struct, frozen=True):
    """The reply to a step that does not wait. It has no tensors, so no caller can go on from it."""

    receipt: Receipt | None
    """None while the gradient is in the open round."""
    step: int


class Command(msgspec.Struct, Generic[Result], frozen=True, kw_only=True):
    """A request to a session, whose reply is a `Result`."""

    limits: Limits
    key: RequestKey | None = None
    epoch: str | None = None
    """If its arrays were read for one session, it must not reach a later one of the same id."""
    proof: Proof | None = None
    """The session's token that it came with, which must still hold when it takes effect."""


class Step(Command[StepResult | Acknowledgement], frozen=True):
    fields: StepFields
    gradient: Gradient | None
    """None once it is in the journal, or if this only asks what came of `upload`."""
    fingerprint: str | None
    zeros: Callable[[], Vector] | None
    """Makes deltas of zero, in the gradient's own form."""
    upload: str | None = None
    replaced_at: int | None = None
    """The ledger's, from before another worker was forgotten to make room for this one."""
    is_stored: bool = False
    """Whether this very request has put its gradient in the journal."""
    waited: float = 0.0
    """The seconds since its first `Wait`."""
    is_connected: bool = False
    """Whether its caller was still there at the end of its last `Wait`."""


class CloseRound(Command[Document], frozen=True):
    step: int | None
    """That of the round to close. With None, the open round closes only if it is overdue."""


class Patch(Command[Document], frozen=True):
    changes: Mapping[str, Any]
    is_dry_run: bool = False


class Measure(Command[Document], frozen=True):
    value: float
    report: int | None
    name: str | None = None


class ReplaceParams(Command[Document], frozen=True):
    params: Packed
    initial: bool


class Restore(Command[tuple[Document, bool]], frozen=True):
    """The reply also says whether this is a resend of the request that made the session."""

    checkpoint: Checkpoint
    live_history: History = History()
    """The session's, if the checkpoint `needs_live_history`."""


class Join(Command[None], frozen=True):
    worker: str


class Leave(Command[None], frozen=True):
    worker: str


class ActInRoll(Command[Document], frozen=True):
    action: RollAction


class GrantToken(Command[Document], frozen=True):
    digest: str
    role: TokenRole
    worker: str | None = None
    ttl_seconds: float | None = None


class RevokeToken(Command[None], frozen=True):
    id: str


class MarkLoss(Command[bool], frozen=True):
    """Check that the store still has what a replica knew of. The reply says if it has lost any."""

    known: Ledger
    is_lost: bool
    """Whether the journal has shown that already."""


class Commit(msgspec.Struct, frozen=True):
    """Append this event. Unless `reply` is given, decide again on the next state."""

    event: Event
    wake: bool = False
    """Whether steps that wait, on any replica, must look again."""
    reply: Callable[[State], Any] | None = None
    """Makes the reply from the next state. It must not read the tensors, which change later."""
    then: Command[Any] | None = None
    """What is left to decide, if not the same command."""
    reply_bytes: int = 0
    """Memory to reserve first, since a refusal must come before any change."""


class Wait(msgspec.Struct, frozen=True):
    """Decide again after this long, or sooner if the session changes."""

    seconds: float
    needs_gradient: bool = False
    """In ssp, the gradient waits in memory. In sync, it is in the session's round already."""


class Answer(msgspec.Struct, frozen=True):
    """Commit nothing more, and answer."""

    make: Callable[[], Any]
    reply_bytes: int = 0
    """The memory that `make` takes."""


Decision = Commit | Wait | Answer
