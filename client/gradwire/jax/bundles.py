"""Many named leaves as a few flat arrays, so that a step costs no Python for each leaf."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np

from gradwire.adapter import Gathered
from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Layout, Shape

_LARGE = 1 << 14  # Values. Smaller leaves are faster to join than to pass one by one.


class Bundle(NamedTuple):
    """One large leaf, or the small leaves of one dtype that lie between two large ones."""

    layout: Layout
    span: slice
    """Where its run of leaves lies, when all leaves are end to end in order."""
    mask: Array | None
    """Which values of that run are its own, if the run has several dtypes."""

    def part_of(self, flat: Array) -> Array:
        return flat[self.span] if self.mask is None else flat[self.span][self.mask]


class Bundling:
    """Which leaves go in which bundle. It is worked out once for each form of tree."""

    def __init__(self, shapes: Mapping[str, Shape], bundles: list[Bundle]) -> None:
        self.names, self.shapes, self.bundles = list(shapes), list(shapes.values()), bundles
        self._without: dict[np.dtype[Any], Bundling] = {}

    def fits(self, layout: Layout) -> bool:
        return self.names == layout.names and self.shapes == layout.shapes

    def without(self, dtype: np.dtype[Any]) -> Bundling:
        """The bundles of the other dtypes."""
        if dtype not in self._without:
            kept = [bundle for bundle in self.bundles if bundle.layout.dtype != dtype]
            layouts = [bundle.layout for bundle in kept]
            shapes = {n: s for own in layouts for n, s in zip(own.names, own.shapes, strict=True)}
            self._without[dtype] = Bundling(shapes, kept)
        return self._without[dtype]

    def join(self, leaves: Mapping[str, Any]) -> Bundles:
        runs = ([leaves[name] for name in bundle.layout.names] for bundle in self.bundles)
        return Bundles(self, list(map(_joined, runs)))


@jax.tree_util.register_pytree_node_class
class Bundles(Mapping[str, Array]):
    """Leaves by name. As a pytree it is its bundles, and only on the host can a leaf be read."""

    def __init__(self, bundling: Bundling, arrays: Sequence[Any]) -> None:
        self.bundling, self._arrays = bundling, arrays

    @classmethod
    def of(cls, leaves: Mapping[str, Any]) -> Bundles:
        forms = tuple((name, a.shape, a.dtype, _can_share(a)) for name, a in leaves.items())
        return _bundling_of(forms).join(leaves)

    def tree_flatten(self) -> tuple[Sequence[Any], Bundling]:
        return self._arrays, self.bundling

    @classmethod
    def tree_unflatten(cls, bundling: Bundling, arrays: Sequence[Any]) -> Bundles:
        return cls(bundling, arrays)

    def __len__(self) -> int:
        return len(self.bundling.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.bundling.names)

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def flat(self) -> Iterator[tuple[Bundle, Array]]:
        """Each bundle with its values."""
        return zip(self.bundling.bundles, map(np.ravel, self._arrays), strict=True)

    def gathered(self, layout: Layout) -> Gathered:
        """As a gradient for a layout that it `fits`, sharing its memory where it can."""
        pieces: dict[int, Array] = {}
        for (own, span, mask), values in self.flat():
            if not values.size:
                continue
            if mask is None and own.dtype == layout.dtype:
                pieces[span.start] = values
                continue
            if span.start not in pieces:
                pieces[span.start] = buffers.empty(span.stop - span.start, layout.dtype)
            with np.errstate(over="ignore", invalid="ignore"):  # The service reports overflow.
                pieces[span.start][... if mask is None else mask] = values
        return Gathered(layout.everything, list(pieces.values()), list(pieces))

    @cached_property
    def _views(self) -> dict[str, Array]:
        views: dict[str, Array] = {}
        for bundle, values in self.flat():
            views |= bundle.layout.split(values)
        return views


def in_order(tensors: Mapping[str, Array]) -> list[Array]:
    """`list(tensors.values())`, without a call into Python for each leaf."""
    views = tensors._views if isinstance(tensors, Bundles) else tensors
    return list(map(views.__getitem__, tensors))


@lru_cache(16)
def _bundling_of(forms: tuple[tuple[str, Shape, np.dtype[Any], bool], ...]) -> Bundling:
    """`forms` has each leaf's name, shape and dtype, and whether it may share a bundle."""
    bundles, stop = [], 0
    for _, group in groupby(forms, lambda form: form[3] or form[0]):
        names, shapes, dtypes, _ = zip(*group, strict=True)
        sizes = list(map(math.prod, shapes))
        span = slice(stop, stop := stop + sum(sizes))
        for dtype in (kinds := dict.fromkeys(dtypes)):
            is_own = [each == dtype for each in dtypes]
            own = {name: shape for name, shape, ok in zip(names, shapes, is_own, strict=True) if ok}
            mask = np.repeat(is_own, sizes) if len(kinds) > 1 else None
            bundles.append(Bundle(Layout(own, dtype), span, mask))
    return Bundling({name: shape for name, shape, _, _ in forms}, bundles)


def _can_share(leaf: Any) -> bool:
    """JAX refuses to join an array whose type is sharded."""
    return leaf.size < _LARGE and not any(jax.typeof(leaf).sharding.spec)


def _joined(leaves: list[Any]) -> Any:
    if len(leaves) == 1:
        return leaves[0]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return jax.lax.concatenate([leaf.ravel() for leaf in leaves], 0)
    return np.concatenate(list(map(np.asarray, leaves)), axis=None)
