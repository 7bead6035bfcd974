"""Hands work from the event loop to one thread, and its outcomes back.

An executor would do, but it wakes the loop for each job and then holds the interpreter's lock
while it tidies up. For a small step, that costs about as much as the SQL.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class Job:
    """The thread sets its `result` or its `error`."""

    def __init__(self, work: Callable[..., Any], durable: bool = True, nbytes: int = 0) -> None:
        self.work, self.durable, self.nbytes = work, durable, nbytes
        self.result: Any = None
        self.error: Exception | None = None
        self._taken = threading.Lock()
        self._has_ended = False
        self._ending: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def take(self) -> bool:
        """True for the first to ask: the thread, to run it, or its caller, to cancel it."""
        return self._taken.acquire(blocking=False)

    async def outcome(self) -> Any:
        try:
            await self._ending
        except asyncio.CancelledError:
            # Wait for a job that is running, since it may use the caller's buffers.
            if not (self.take() or self._has_ended):
                self._ending = asyncio.get_running_loop().create_future()
                await self._ending
            raise
        if self.error:
            try:
                raise self.error
            finally:
                self.error = None  # Or its traceback would keep the caller's buffers in a cycle.
        return self.result

    def end(self) -> None:
        self._has_ended = True
        if not self._ending.done():
            self._ending.set_result(None)


class JobThread:
    """Passes `run` the jobs that have queued up, in order, until they reach `batch_bytes`.

    `run` must not raise. The thread starts with the first job.
    """

    def __init__(self, run: Callable[[list[Job]], None], batch_bytes: int) -> None:
        self._run, self._batch_bytes = run, batch_bytes
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Job) -> None:
        if self._thread is None:
            loop = asyncio.get_running_loop()
            self._thread = threading.Thread(
                None, self._serve, "gradwire-sqlite", [loop], daemon=True
            )
            self._thread.start()
        self._queue.put(job)

    def stop(self) -> None:
        """The thread ends after the jobs that it has been given."""
        self._queue.put(None)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while first := self._queue.get():
            if jobs := self._batch_from(first):
                self._run(jobs)
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_end_all, jobs)
            del first, jobs  # They hold their callers' buffers.

    def _batch_from(self, first: Job) -> list[Job]:
        jobs, nbytes = [first], first.nbytes
        while nbytes < self._batch_bytes and not self._queue.empty():
            if (job := self._queue.get()) is None:
                self.stop()
                break
            jobs.append(job)
            nbytes += job.nbytes
        return [job for job in jobs if job.take()]


def _end_all(jobs: list[Job]) -> None:
    for job in jobs:
        job.end()
