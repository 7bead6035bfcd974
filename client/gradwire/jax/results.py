"""The results of recent updates, for calls that ask for them again."""

from dataclasses import dataclass

import numpy as np

from gradwire.adapter import Gathered
from gradwire.jax.state import RunPosition
from gradwire.stepping.saved_error import Feedback
from gradwire.weights import Tensors

_MOST_KEPT = 256
_MOST_BYTES_KEPT = 32 << 20


@dataclass
class Result:
    """One update's arguments and result."""

    start: RunPosition
    gradient: Gathered
    options: Tensors
    updates: Tensors
    end: RunPosition
    feedback: Feedback | None
    """The rounding error that the update left."""
    devices_to_come: int
    """How many devices have yet to ask for it. Under `pmap` or `shard_map`, each one does."""

    def answers(self, start: RunPosition, gradient: Gathered, options: Tensors) -> bool:
        """Whether this is the result of a call with these arguments."""
        return (
            start == self.start
            and options.keys() == self.options.keys()
            and all(np.array_equal(options[k], v, equal_nan=True) for k, v in self.options.items())
            and gradient.same_as(self.gradient)
        )


def keep(earlier: list[Result], latest: Result) -> list[Result]:
    """The results to remember: the latest, and earlier ones that a device has yet to ask for.

    Their number is limited, since a device that has a session of its own will never ask.
    """
    nbytes = 2 * latest.gradient.selection.layout.nbytes
    most = min(_MOST_KEPT, 1 + _MOST_BYTES_KEPT // max(nbytes, 1))
    return [*[result for result in earlier if result.devices_to_come > 0][-most:], latest]
