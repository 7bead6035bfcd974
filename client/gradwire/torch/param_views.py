"""How the host reads and writes a model's parameters, wherever and however they are stored."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, repeat, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Layout
from gradwire.torch.arrays import offsets_for, slot_like, to_array
from gradwire.torch.private import copy_each

_BLOCK_BYTES = 1 << 19
_TINY_BYTES = 1 << 9  # Such tensors are quicker to join than to compare one by one.
_WHOLE = slice(None)

Write = Callable[[], Any]
"""A change that runs no Python code, so that Ctrl-C cannot interrupt it."""
WriteCall = tuple[Any, ...]
"""A `Write` as a tuple of a function and its arguments."""


class ParamView(NamedTuple):
    """One parameter, its memory on the host, and the values that it is expected to hold.

    A parameter is "staged" if it is on a device or not contiguous, so that it must be copied to be
    read.
    """

    param: Tensor
    host: Tensor
    """Row-major and on the CPU: the parameter's own memory or, if staged, a buffer for a copy."""
    is_staged: bool
    master: Tensor
    expected: Tensor
    """The master weights themselves, or their rounding to a narrower parameter's type."""
    memory: bytearray
    offset: int
    """Where `expected` lies in `memory`."""
    host_bytes: memoryview
    expected_bytes: memoryview

    def rows_are_intact(self, indices: Tensor) -> bool:
        found = self.param.index_select(0, indices)
        expected = self.expected.index_select(0, indices.cpu())
        return to_array(found).tobytes() == to_array(expected).tobytes()

    def row_writes(self, indices: Array, deltas: Array) -> Iterator[Write]:
        rows = torch.from_numpy(np.array(indices))
        exact = torch.from_numpy(self.master.numpy()[indices] + deltas)
        rounded, device = exact.to(self.param.dtype), self.param.device
        yield partial(self.master.index_copy_, 0, rows, exact)
        if self.expected is not self.master:
            yield partial(self.expected.index_copy_, 0, rows, rounded)
        yield partial(self.param.index_copy_, 0, rows.to(device), rounded.to(device))

    def copy_changes(self, into: Array) -> None:
        """Copy only the changed values, so that the rest keep the master weights' precision."""
        if not self.memory.startswith(self.host_bytes, self.offset):
            found, bits = to_array(self.host), f"u{self.host.itemsize}"
            np.copyto(into, found, where=found.view(bits) != to_array(self.expected).view(bits))


class ParamViews:
    """Compares and writes several parameters at once, without Python code for each one."""

    def __init__(self, views: Sequence[ParamView]) -> None:
        self.each = views
        self._params = [view.param for view in views]
        tiny = [view for view in views if len(view.host_bytes) < _TINY_BYTES]
        self._tiny = [w.host_bytes for w in tiny], [w.expected_bytes for w in tiny]
        self._large = [
            (w.memory, w.host_bytes, w.offset) for w in views if len(w.host_bytes) >= _TINY_BYTES
        ]
        self._hosts: list[Any] = [w.host_bytes for w in views if not w.is_staged]
        self._expected = [w.expected_bytes for w in views if not w.is_staged]
        self.fetch = _copies((w.host, w.param) for w in views if w.is_staged)
        # Bypass the staging buffer, which holds a gradient that may have to be sent again.
        self._send = _copies((w.param, w.expected) for w in views if w.is_staged)
        self._round = _copies((w.expected, w.master) for w in views if w.expected is not w.master)

    def are_intact(self) -> bool:
        """Compare every bit, since version counters miss writes through `.data` or NumPy."""
        self.fetch()
        found, expected = map(b"".join, self._tiny)
        # `startswith` is the standard library's memcmp: it allocates nothing, and stops early.
        return found == expected and all(starmap(bytearray.startswith, self._large))

    def tell_autograd(self) -> None:
        """Bump the version counters, so that autograd refuses a graph of the old weights."""
        torch.autograd.graph.increment_version(self._params)

    def writes(self) -> Iterable[Any]:
        """An iterable that copies the master weights into the parameters as it is consumed."""
        self.tell_autograd()
        return chain(
            map(operator.call, (self._round,)),
            map(operator.setitem, self._hosts, repeat(_WHOLE), self._expected),
            map(operator.call, (self._send,)),
        )


def open_views(params: Sequence[Tensor], layout: Layout, memory: bytearray) -> list[ParamView]:
    """A view of each parameter. `memory` holds the master weights. Staged ones share one buffer."""
    masters = map(torch.from_numpy, layout.split(np.frombuffer(memory, layout.dtype)).values())
    staged = [param for param in params if not _is_addressable(param)]
    *slots, size = offsets_for(staged)
    stage = _staging_buffer(size, pinned=any(param.is_cuda for param in staged))
    slot_of = dict(zip(staged, slots, strict=True))
    views = []
    for param, master, start in zip(params, masters, layout.offsets.tolist(), strict=True):
        is_staged = param in slot_of
        host = slot_like(param, stage, slot_of[param]) if is_staged else param.detach()
        expected = master, memory, start * master.itemsize
        if param.dtype != master.dtype:
            expected = _rounded(master, param)
        byte_views = as_bytes(to_array(host)), as_bytes(to_array(expected[0]))
        views.append(ParamView(param, host, is_staged, master, *expected, *byte_views))
    return views


def blockwise(views: Sequence[ParamView], masters: Array, deltas: Array) -> list[WriteCall] | None:
    """Calls that add the deltas, and copy each block into the model while it is still in cache.

    Returns None unless the parameters are all on the CPU, row-major and of the master weights'
    type.
    """
    if any(view.is_staged or view.expected is not view.master for view in views):
        return None
    calls: list[WriteCall] = []
    added = 0
    for view in views:
        for start in range(0, view.master.nbytes, _BLOCK_BYTES):
            span = slice(start, start + _BLOCK_BYTES)
            target, source = view.host_bytes, view.expected_bytes
            if len(source) > _BLOCK_BYTES:  # Else reuse the views, which are in cache.
                target, source = target[span], source[span]
            if added * masters.itemsize < view.offset + start + len(source):
                block = slice(added, added := added + _BLOCK_BYTES // masters.itemsize)
                calls.append((operator.iadd, masters[block], deltas[block]))
            calls.append((operator.setitem, target, _WHOLE, source))
    return calls


def _copies(pairs: Iterable[tuple[Tensor, Tensor]]) -> Write:
    """One call that copies the second of each pair into the first, and waits for any device."""
    columns = tuple(zip(*pairs, strict=True))
    return partial(copy_each, columns[0], columns[1]) if columns else tuple


def _is_addressable(param: Tensor) -> bool:
    return param.is_cpu and param.is_contiguous()


def _staging_buffer(size: int, pinned: bool) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def _rounded(master: Tensor, param: Tensor) -> tuple[Tensor, bytearray, int]:
    memory = bytearray(max(param.nbytes, 1))  # torch refuses an empty buffer.
    return slot_like(param, torch.frombuffer(memory, dtype=torch.uint8), 0).copy_(master), memory, 0
