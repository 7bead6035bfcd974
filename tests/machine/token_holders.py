"""The part of a walk that gives out and revokes tokens, and knows which of them must work."""

import pytest

from gradwire.protocol.errors import Unauthorized
from gradwire_service.sessions import Proof
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.decide import tokens
from tests.machine.journal import LIMITS


class TokenHolders:
    def __init__(self, random):
        """Its own generator, so that the rest of the walk is the same with tokens and without."""
        self._random, self._ends = random, {}

    def end_all(self):
        self._ends = dict.fromkeys(self._ends)

    def act(self, journal):
        """Returns what it did, if anything."""
        now, choice = journal.wall, self._random.random()
        live = [proof for proof, end in self._ends.items() if end is not None and now < end]
        if choice < 0.03:
            ttl, digest = self._random.choice([None, 2, 50]), f"digest {len(self._ends)}"
            shown = journal.run(commands.GrantToken(digest, "worker", None, ttl, limits=LIMITS))
            # Those that have expired are dropped, so a clock that steps back cannot revive them.
            self._ends = {
                proof: self._ends[proof] if proof in live else None for proof in self._ends
            }
            self._ends[Proof(shown["id"], digest)] = now + (ttl or float("inf"))
            return "token granted"
        if choice < 0.04 and live:
            self._ends[proof := self._random.choice(live)] = None
            journal.run(commands.RevokeToken(proof.id, limits=LIMITS))
            return "token revoked"
        return None

    def check(self, journal):
        for proof, end in list(self._ends.items())[-8:]:
            if end is not None and journal.wall < end:
                tokens.require(journal.live.ledger, proof, journal.wall)
            else:
                with pytest.raises(Unauthorized):
                    journal.run(commands.Leave("a", limits=LIMITS, proof=proof))
