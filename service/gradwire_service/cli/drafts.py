"""Gives a finished file its name, without replacing one that took the name meanwhile."""

import os
from pathlib import Path


def name_if_free(draft: Path, final: Path) -> bool:
    """Unlike renaming, linking fails if the name is taken."""
    try:
        os.link(draft, final)
    except FileExistsError:
        return False
    except OSError:  # FAT and some network file systems have no links.
        if os.path.lexists(final):
            return False
        draft.replace(final)
    draft.unlink(missing_ok=True)
    return True
