"""A sharded session's anchor: one small chunk under its own key. Its slices last as long as that.

While the slices are being made, it is staged, and so expires if their maker dies. The session's
creation commits it, and fails if it has gone. So a slice that has no anchor is of no use to anyone.
"""

from gradwire_service.sessions.machine.state import State
from gradwire_service.store import Chunk

DATA = memoryview(b"1")


def of_epoch(epoch: str) -> Chunk:
    return Chunk(f"anchor-{epoch}", len(DATA))


def kept_by(state: State) -> tuple[Chunk, ...]:
    """What each snapshot of this state must list."""
    return (of_epoch(state.ledger.epoch),) if state.setup.is_sharded else ()
