"""Names that must be unique but need not be secret: commits, uploads, chunks and requests."""

import os
import random

from gradwire_service.sessions.records.lineage import WRITER_DIGITS

# Not the global generator, which other code may seed. It also spares a system call for each name.
_generator = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)


def unique_name() -> str:
    return f"{_generator.getrandbits(64):016x}"


class Writer:
    """Names a chain of commits, each of which comes after all the earlier ones in one history.

    The names begin alike, so a session can check any of them by remembering only the last.
    """

    def __init__(self) -> None:
        self._name = unique_name()[:WRITER_DIGITS]

    def next_commit(self) -> str:
        return f"{self._name}{_generator.getrandbits(32):08x}"
