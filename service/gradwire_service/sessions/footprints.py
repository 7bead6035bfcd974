"""How much of the store a session takes, and how much it may come to need."""

from typing import NamedTuple

from gradwire_service.sessions.setup import Setup
from gradwire_service.store import Promise, Record

_LEDGER_BYTES = 128 << 10
"""A ledger whose history, stamps and keys have filled up."""
_WORKER_BYTES, _EVENT_BYTES, _RULE_BYTES = 1 << 10, 2 << 10, 256
_MOST_ROUNDED_BYTES = 128 << 10


class Need(NamedTuple):
    """The least room in which a session can train on: it then takes a snapshot at every update."""

    snapshot: int
    """Its state at the largest. A new session stores far less, as its moments are still zero."""
    journal: int
    """The records of one update."""

    @classmethod
    def of(cls, setup: Setup, header_bytes: int) -> "Need":
        """`header_bytes` is the size of its settings and ledger as they are stored now."""
        layout, workers = setup.layout, setup.settings.workers
        count = (workers and workers.count) or 1
        ledger = max(_LEDGER_BYTES + count * _WORKER_BYTES, 3 * header_bytes // 2)
        # A rule that is not elementwise may keep summaries of a tensor, or record what it solved.
        extra = 0 if setup.elementwise else layout.nbytes
        event = _EVENT_BYTES + _RULE_BYTES * len(setup.rules)
        gradient = layout.nbytes + setup.hessian_bytes + event
        gradients = count if setup.mode == "sync" else 1
        snapshot = in_store(setup.nbytes + extra + ledger, arrays=4)
        return cls(snapshot, gradients * in_store(gradient) + in_store(extra + event))

    def promise(self, stored: int, commit: str) -> Promise:
        """For a session whose present snapshot has this size and commit."""
        return Promise(max(self.snapshot, in_store(stored)), self.journal, stored, commit)


def size_of(record: Record) -> int:
    return len(record.header) + len(record.inline) + sum(chunk.size for chunk in record.chunks)


def in_store(nbytes: int, arrays: int = 1) -> int:
    """With the store's overhead. Redis rounds each array's last chunk up, by a quarter at most."""
    return nbytes + nbytes // 64 + min(nbytes // 4, arrays * _MOST_ROUNDED_BYTES)
