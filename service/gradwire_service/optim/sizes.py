"""How a part of a session declares its memory, so that the limits count all of it."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """What a search, an aggregator or a worker policy works out its `held_bytes` from."""

    model: int
    """The bytes of the parameters."""
    optimizer: int
    """The bytes of the parameters and the rules' state together."""
    gradient: int
    """The bytes of one gradient, with its extras."""
    coded: int
    """The bytes of a gradient's lossy form, or 0 if the session has no `wire`."""
    per_round: int
    """The gradients in a round: `count` in sync mode, and otherwise 1."""
    rounds: int
    """The rounds in an update, which is the setting `accumulate`."""

    @property
    def per_update(self) -> int:
        """The gradients in an update whose rounds are all full."""
        return self.rounds * self.per_round
