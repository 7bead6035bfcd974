"""Which tensors a session's `groups` mark as averaged buffers, such as BatchNorm's."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gradwire.protocol.layout import Array, Layout


class AveragedTensors:
    """Follows the settings. It matches the groups again only if they change, since that is slow."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._groups: list[tuple[set[str], bool]] = []
        self._mask: Array | None = None

    def under(self, settings: Mapping[str, Any]) -> Array | None:
        """A mask over the layout's tensors, or None if none is averaged."""
        groups = [(set(g["match"]), bool(g.get("average"))) for g in settings.get("groups") or []]
        while groups and not groups[-1][1]:
            groups.pop()
        if groups != self._groups:
            self._groups, mask = groups, [_is_averaged(n, groups) for n in self._layout.names]
            self._mask = np.array(mask) if any(mask) else None
        return self._mask


def _is_averaged(name: str, groups: list[tuple[set[str], bool]]) -> bool:
    for patterns, is_averaged in groups:
        if name in patterns or any(fnmatchcase(name, each) for each in patterns):
            return is_averaged
    return False
