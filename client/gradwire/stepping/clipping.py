"""The gradient's norm, for a step in parts in a session that clips by norm.

The service cannot preview a part's deltas without the whole gradient's norm, so the client sends
it.
"""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from gradwire.protocol.layout import Array, Layout
from gradwire.stepping.gathering import Gathered

_CHUNK = 1 << 13  # Small enough that BLAS starts no threads.


class NormClip:
    """Computes the norm by which the service will clip a gradient."""

    def __init__(self, layout: Layout, settings: Mapping[str, Any]) -> None:
        self._layout = layout
        self._groups = _deciding_groups(settings)
        self._bound = settings["clip"].get("value")

    def fits(self, settings: Mapping[str, Any]) -> bool:
        """Whether it is still right for these settings. Matching the groups again is slow."""
        is_same_bound = settings["clip"].get("value") == self._bound
        return is_same_bound and _deciding_groups(settings) == self._groups

    def norm(self, gradient: Gathered) -> float:
        """The norm after `clip.value`, summed in float64, and without averaged buffers."""
        selection = gradient.selection
        edges = np.diff(self._counted[selection.tensors], prepend=False, append=False)
        spans = np.append(selection.starts, selection.size)[edges].reshape(-1, 2).tolist()
        total = 0.0
        with np.errstate(all="ignore"):
            for piece in (piece for span in spans for piece in gradient.span(*span)):
                for start in range(0, len(piece), _CHUNK):
                    chunk = piece[start : start + _CHUNK]
                    if self._bound is not None:
                        chunk = chunk.clip(-self._bound, self._bound)
                    chunk = chunk.astype(np.float64, copy=False)
                    total += chunk @ chunk
        return math.sqrt(total)

    @cached_property
    def _counted(self) -> Array:
        return np.array([not self._is_averaged(name) for name in self._layout.names])

    def _is_averaged(self, name: str) -> bool:
        for patterns, is_averaged in self._groups:
            if name in patterns or any(fnmatchcase(name, each) for each in patterns):
                return is_averaged
        return False


def _deciding_groups(settings: Mapping[str, Any]) -> list[tuple[set[str], bool]]:
    """Each group's patterns and whether it is averaged, up to the last averaged group."""
    groups = [(set(g["match"]), bool(g.get("average"))) for g in settings.get("groups") or []]
    while groups and not groups[-1][1]:
        groups.pop()
    return groups
