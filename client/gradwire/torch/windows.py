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
"""A change that runs no Python code, so that Ctrl-C cannot land in it."""
Call = tuple[Any, ...]
"""The same, as a function and its arguments."""


class Window(NamedTuple):
    """One parameter, beside what it holds unless something other than the optimizer changed it."""

    param: Tensor
    host: Tensor
    """Row-major and on the CPU: the parameter's own memory or, if staged, a slot to copy it to."""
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
        """Only the values that differ, so that the others keep their master weights' precision."""
        if not self.memory.startswith(self.host_bytes, self.offset):
            found, bits = to_array(self.host), f"u{self.host.itemsize}"
            np.copyto(into, found, where=found.view(bits) != to_array(self.expected).view(bits))


class Windows:
    """Several windows, worked on together with no Python code for each."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self.each = windows
        self._params = [window.param for window in windows]
        tiny = [window for window in windows if len(window.host_bytes) < _TINY_BYTES]
        self._tiny = [w.host_bytes for w in tiny], [w.expected_bytes for w in tiny]
        self._large = [
            (w.memory, w.host_bytes, w.offset) for w in windows if len(w.host_bytes) >= _TINY_BYTES
        ]
        self._hosts: list[Any] = [w.host_bytes for w in windows if not w.is_staged]
        self._expected = [w.expected_bytes for w in windows if not w.is_staged]
        self.fetch = _copies((w.host, w.param) for w in windows if w.is_staged)
        # Not by way of the staging buffer, whose gradient may have to be sent again.
        self._send = _copies((w.param, w.expected) for w in windows if w.is_staged)
        self._round = _copies((w.expected, w.master) for w in windows if w.expected is not w.master)

    def are_intact(self) -> bool:
        """Compares every bit: torch's version counters miss writes through `.data` or NumPy."""
        self.fetch()
        found, expected = map(b"".join, self._tiny)
        # `startswith` is the standard library's memcmp: it allocates nothing, and stops early.
        return found == expected and all(starmap(bytearray.startswith, self._large))

    def tell_autograd(self) -> None:
        """It cannot see writes to the memory, and must refuse a graph of the old weights."""
        torch.autograd.graph.increment_version(self._params)

    def writes(self) -> Iterable[Any]:
        """Puts the master weights in the parameters, as it is iterated."""
        self.tell_autograd()
        return chain(
            map(operator.call, (self._round,)),
            map(operator.setitem, self._hosts, repeat(_WHOLE), self._expected),
            map(operator.call, (self._send,)),
        )


def open_windows(params: Sequence[Tensor], layout: Layout, memory: bytearray) -> list[Window]:
    """`memory` holds the master weights. All staged parameters share one buffer."""
    masters = map(torch.from_numpy, layout.split(np.frombuffer(memory, layout.dtype)).values())
    staged = [param for param in params if not _is_addressable(param)]
    *slots, size = offsets_for(staged)
    stage = _staging_buffer(size, pinned=any(param.is_cuda for param in staged))
    slot_of = dict(zip(staged, slots, strict=True))
    windows = []
    for param, master, start in zip(params, masters, layout.offsets.tolist(), strict=True):
        is_staged = param in slot_of
        host = slot_like(param, stage, slot_of[param]) if is_staged else param.detach()
        expected = master, memory, start * master.itemsize
        if param.dtype != master.dtype:
            expected = _rounded(master, param)
        views = as_bytes(to_array(host)), as_bytes(to_array(expected[0]))
        windows.append(Window(param, host, is_staged, master, *expected, *views))
    return windows


def blockwise(windows: Sequence[Window], masters: Array, deltas: Array) -> list[Call] | None:
    """Adds the deltas, and copies each block into the model while the processor's cache has it.

    None unless the parameters are all on the CPU, row-major and of the master weights' type.
    """
    if any(window.is_staged or window.expected is not window.master for window in windows):
        return None
    calls: list[Call] = []
    added = 0
    for window in windows:
        for start in range(0, window.master.nbytes, _BLOCK_BYTES):
            span = slice(start, start + _BLOCK_BYTES)
            target, source = window.host_bytes, window.expected_bytes
            if len(source) > _BLOCK_BYTES:  # Otherwise the views that the comparison has warmed.
                target, source = target[span], source[span]
            if added * masters.itemsize < window.offset + start + len(source):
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
