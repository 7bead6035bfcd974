"""Where a caller stands in its session, and a step that is ready to be sent from there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradwire.protocol.layout import Array
from gradwire.stepping.bodies import RawBody
from gradwire.stepping.gathering import Gathered
from gradwire.transport.messages import Batches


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
    waits: bool = True
    """If not, its reply has no tensors."""

    @property
    def has_zero_weight(self) -> bool:
        return "weight=0.0" in self.query.split("&")

    def count_attempt(self, body: Batches = ()) -> Batches:
        """Call this for the body of each request that may apply this step.

        Counting here includes the repeats that a connection makes by itself.
        """
        self.attempts += 1
        return body
