"""Names that must be unique but need not be secret: commits, uploads, chunks and requests."""

import random
import re

is_unique_name = re.compile("[0-9a-f]{16}").fullmatch


def unique_name() -> str:
    """Python seeds this generator from the system, and it spares a system call for each name."""
    return f"{random.getrandbits(64):016x}"
