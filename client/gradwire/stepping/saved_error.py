"""A caller's error feedback as entries of a checkpoint, which the service knows nothing of.

The client adds the entries to a file that it downloads, and takes them out of one that it uploads.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout

FOLDER = "caller/"
_ERROR = f"{FOLDER}error/"
_GRAD_NORM = f"{FOLDER}grad_norm"
_WORKER = f"{FOLDER}worker"


class Feedback(NamedTuple):
    """All that a caller's next lossy step takes from its earlier ones."""

    error: Array
    """The rounding error, flat. Nobody changes it in place."""
    grad_norm: float | None
    """The latest gradient's norm, by which the next is judged to be a spike or not."""

    def entries(self, layout: Layout, worker: str | None) -> dict[str, Array]:
        entries = {_ERROR + name: error for name, error in layout.split(self.error).items()}
        if self.grad_norm is not None:
            entries[_GRAD_NORM] = np.array(self.grad_norm, np.float64)
        if worker is not None:
            entries[_WORKER] = np.frombuffer(worker.encode(), np.uint8)
        return entries

    @classmethod
    def found_in(
        cls, entries: Mapping[str, Array], layout: Layout, worker: str | None
    ) -> Self | None:
        """The feedback that this same worker saved, if any. Another's error is not its to send.

        A tensor that was added or reshaped since then starts without an error.
        """
        saved_by = entries[_WORKER].tobytes() if _WORKER in entries else None
        is_own = saved_by == (None if worker is None else worker.encode())
        if not (is_own and any(key.startswith(_ERROR) for key in entries)):
            return None
        error = np.zeros(layout.size, layout.dtype)
        for name, into in layout.split(error).items():
            if (saved := entries.get(_ERROR + name)) is not None and saved.shape == into.shape:
                into[...] = saved
        norm = entries.get(_GRAD_NORM)
        return cls(error, float(norm.item()) if norm is not None and norm.size == 1 else None)


def check_entries(entries: Mapping[str, Array]) -> None:
    """Refuse an error that would make the service refuse every later gradient."""
    for key, array in entries.items():
        if key.startswith(_ERROR) and not np.isfinite(array).all():
            raise Invalid(f"The checkpoint's {quoted(key)} holds NaN or infinity.")
