"""Names that must be unique but need not be secret: commits, uploads, chunks and requests."""

import random
import re

is_unique_name = re.compile("[0-9a-f]{16}").fullmatch


def unique_name() -> str:
    """Python seeds this generator from the system, and it spares a system call for each name."""
    return f"{random.getrandbits(64):016x}"


class Writer:
    """Names a chain of commits, each of which comes after all the earlier ones in one history.

    The names begin alike, so a session can check any of them by remembering only the last.
    """

    def __init__(self) -> None:
        self._name = writer_of(unique_name())

    def next_commit(self) -> str:
        return f"{self._name}{random.getrandbits(32):08x}"


def writer_of(commit: str) -> str:
    return commit[:8]
