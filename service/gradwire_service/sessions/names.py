"""Names that must be unique but need not be secret: commits, uploads, chunks and requests."""

import random


def unique_name() -> str:
    """Python seeds this generator from the system, and it spares a system call for each name."""
    return f"{random.getrandbits(64):016x}"
