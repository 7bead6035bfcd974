"""What a search is: it tries points, judges each by its loss and gradient, and can go back.

While a search is active, the session saves the parameters and the rules' state that it began
with, and hands it bad gradients instead of refusing them. Its counters are in `Progress`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from gradwire.protocol.layout import Array
from gradwire_service.optim.schedule import Progress
from gradwire_service.optim.sizes import Sizes


class Trial(NamedTuple):
    """What the caller found at the current point."""

    loss: float | None
    """None if it is not finite."""
    gradient: Array | None
    """None if it is not finite, or if the update from it would not be."""


class Verdict(NamedTuple):
    progress: Progress
    restart: bool = False
    """Whether to return to the saved point. If not, the rule's update gives the next point."""


class Search(ABC):
    """A schedule that subclasses this too runs as the session's search."""

    name: str
    restart_reason: ClassVar[str]
    """What the reply to a restart tells the caller."""
    reads_gradient: ClassVar[bool] = True
    """If not, it may be given an empty array as the gradient, and so can serve shards."""

    @abstractmethod
    def is_active(self, progress: Progress) -> bool: ...

    @abstractmethod
    def judge(self, progress: Progress, trial: Trial) -> Verdict:
        """Called only while the search is active. A trial without a gradient must restart."""

    def held_bytes(self, sizes: Sizes) -> int:
        return sizes.optimizer
