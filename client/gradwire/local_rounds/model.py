"""What local rounds need of the caller's model, whatever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array

# What torch, Keras and Flax call BatchNorm's statistics.
_STATISTICS = ("*running_mean", "*running_var", "*moving_mean", "*moving_variance", "batch_stats.*")


class Model(ABC):
    """The tensors that a model shares with the session, as NumPy arrays in the session's order.

    The user may rebind a tensor at any time, so call `refresh` just before using `arrays`.
    """

    source: Any
    """The module or tree that the user gave."""
    names: list[str]
    averaged: list[str]
    """Names and patterns of the tensors that are averaged, and never optimized."""
    arrays: list[Array]
    types: list[np.dtype[Any]]
    frozen: Sequence[int] = ()
    """The places of the tensors that are not being trained at present."""

    @abstractmethod
    def refresh(self, places: Container[int] | None = None) -> None:
        """Find the tensors where they now are. Raises `Invalid` if they no longer fit.

        With `places`, the other arrays may hold any values, and `write_back` may leave them out.
        """

    def named(self) -> dict[str, Array]:
        return dict(zip(self.names, self.arrays, strict=True))

    def write_back(self) -> Iterable[Any]:
        """An iterable that copies `arrays` into the model, without running Python code."""
        return ()

    def pack(self, file: bytes) -> Any:
        """The bytes of a file, in the form that suits this kind of model's state dict."""
        return file


def checked_patterns(buffers: str | Iterable[str], names: Collection[str]) -> list[str]:
    patterns = [buffers] if isinstance(buffers, str) else list(buffers)
    for pattern in patterns:
        if not _matches_any(pattern, names):
            raise Invalid(
                f"buffers: nothing matches {quoted(pattern)}; {suggestion(pattern, names)}"
            )
    return patterns


def patterns_to_average(patterns: Iterable[str], shared: Collection[str]) -> list[str]:
    """These patterns and BatchNorm's, except any that match nothing, which the service refuses."""
    return [pattern for pattern in (*patterns, *_STATISTICS) if _matches_any(pattern, shared)]


def is_matched(name: str, patterns: Collection[str]) -> bool:
    return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


def changed_shape(name: str, now: Sequence[int], before: Sequence[int]) -> Invalid:
    return Invalid(
        f"{quoted(name)} now has the shape {list(now)}, and the session's has {list(before)}."
    )


def _matches_any(pattern: str, names: Collection[str]) -> bool:
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
