"""Brings gradients to the host during a backward pass, without making a CUDA device wait."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from gradwire.protocol.layout import Array
from gradwire.torch.arrays import to_array


class HostCopies:
    """Gives each tensor's values to a function, as an array that is valid during that call.

    For a CUDA tensor, that happens later and on another thread. Its copy runs on a stream of its
    own, so neither the rest of the backward pass nor the thread that launches it waits. A tensor
    that is changed meanwhile may be read half changed.
    """

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._waiter: ThreadPoolExecutor | None = None
        self._latest: Future[None] | None = None

    def deliver(self, tensor: Tensor, receive: Callable[[Array], None]) -> None:
        if not tensor.is_cuda:
            receive(to_array(tensor))
        elif not torch.cuda.is_current_stream_capturing():  # A CUDA graph has no values yet.
            self._deliver_later(tensor.detach(), receive)

    def wait(self) -> None:
        """Return once every tensor so far has been delivered, or has failed to be."""
        if self._latest:
            wait([self._latest])
            self._latest = None

    def close(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter:
            waiter.shutdown(wait=False)

    def _deliver_later(self, tensor: Tensor, receive: Callable[[Array], None]) -> None:
        if (stream := self._streams.get(tensor.device)) is None:
            stream = self._streams[tensor.device] = torch.cuda.Stream(tensor.device)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            host = tensor.to("cpu", non_blocking=True)  # Into pinned memory, which torch reuses.
        tensor.record_stream(stream)
        copied = stream.record_event(torch.cuda.Event(blocking=True))  # type: ignore[no-untyped-call]

        def finish() -> None:
            copied.synchronize()
            receive(to_array(host))

        self._waiter = self._waiter or ThreadPoolExecutor(1, "gradwire-copies")
        self._latest = self._waiter.submit(finish)
