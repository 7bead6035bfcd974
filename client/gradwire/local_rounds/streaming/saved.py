"""What streaming adds to `LocalRounds.state_dict`."""

from dataclasses import dataclass, field
from typing import Any, Self

from gradwire.protocol.layout import Array
from gradwire.stepping.replies import StepReply

_REPLIES = ("unreported", "unmerged")


@dataclass
class SavedStream:
    """A `Progress` whose exchange, if it has one, is answered and awaits only its merge."""

    fragments: int
    turn: int
    steps: int = 0
    is_step_counted: bool = False
    left_to_sync: int | None = None
    unreported: StepReply | None = None
    unmerged: StepReply | None = None
    anchors: dict[str, Array] = field(default_factory=dict)

    def numbers(self) -> dict[str, Any]:
        """All but the anchors, in plain types."""
        fields = {key: value for key, value in vars(self).items() if key != "anchors"}
        return fields | {key: fields[key] and fields[key]._asdict() for key in _REPLIES}

    @classmethod
    def of(cls, numbers: dict[str, Any], anchors: dict[str, Array]) -> Self:
        replies: dict[str, Any] = {
            key: numbers[key] and StepReply(**numbers[key]) for key in _REPLIES
        }
        return cls(**numbers | replies, anchors=anchors)
