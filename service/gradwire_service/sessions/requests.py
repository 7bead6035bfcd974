"""A step as the service receives it, and as it answers."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from pydantic import BeforeValidator, ConfigDict, Field

from gradwire_service.optim.options import with_exponent_read
from gradwire_service.sessions.ledger import Receipt
from gradwire_service.sessions.limits import Reservation
from gradwire_service.sessions.payloads import Payload
from gradwire_service.sessions.repeats import RequestKey
from gradwire_service.sessions.settings import StepOptions
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.vectors import Vector


def _nan_for_na(given: Any) -> Any:
    return math.nan if given == "NA" else given  # As R writes it.


Whole = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(with_exponent_read)]
Measure = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(_nan_for_na)]


class StepFields(StepOptions):
    """All of a step but its tensors."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    step: Whole | None = Field(
        None, description="From the last reply, 0 at first. It makes the call exactly-once."
    )
    stamp: str | None = Field(
        None, max_length=64, description="From the same reply. It reveals a store that lost data."
    )
    worker: str | None = Field(None, min_length=1, description="Who sends.")
    weight: float = Field(
        1.0, ge=0, le=1e15, allow_inf_nan=False, description="Such as the size of the batch."
    )
    loss: Measure | None = Field(None, description='For history and schedules. May be "NaN".')


class Request(Protocol):
    """What a step needs of the request that carries it."""

    @property
    def is_connected(self) -> bool:
        """False once the caller has hung up."""

    async def read(self, into: memoryview) -> None:
        """The next bytes of the body."""

    def hold(self, reservation: Reservation) -> None:
        """Release this once the reply has gone."""

    def make_room(self, nbytes: int) -> None:
        """Hold at least this much in all, or raise `Overloaded`."""

    def release(self) -> None:
        """Release all that is held, now."""

    def request_key(self, content: object) -> RequestKey | None:
        """The request's Idempotency-Key, for one that asks for `content`."""


class Received(NamedTuple):
    """A gradient that is all here, and on its way to the store."""

    vector: Vector
    payload: Payload
    norm: float
    """Infinity if a value is not finite."""
    setup: Setup
    """The one that `norm` was taken under, since its groups say which tensors count."""

    @property
    def fingerprint(self) -> str:
        return "".join([section.digest for section in self.payload.sections])


class Answer(NamedTuple):
    receipt: Receipt
    step: int
    stamp: str
    kind: Literal["deltas", "params"]
    vector: Vector
    basis: str | None = None
    """Previews with this basis are these deltas."""
