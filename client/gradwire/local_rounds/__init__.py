"""Local training rounds: train alone for a while, send the difference, take the outer step."""

from gradwire.local_rounds.rounds import LocalRounds

__all__ = ["LocalRounds"]
