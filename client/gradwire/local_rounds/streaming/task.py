"""A call on a background thread, which Ctrl-C in the caller can neither lose nor repeat."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Task(Generic[T]):
    """Runs `call` once, however often it is started.

    Its thread is no daemon: other workers need this exchange even if this process has finished.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        self.call = call
        self.then: Callable[[], None] | None = None
        """Runs on the thread after `call`."""
        self._value: T
        self._error: BaseException | None = None
        self._is_started = self._is_done = False
        # Plain locks, as Ctrl-C could leave an `Event` with its inner lock held.
        self._claim, self._unfinished = threading.Lock(), threading.Lock()
        self._unfinished.acquire()

    def start(self) -> None:
        if not self._is_started:
            threading.Thread(target=self._run, name="gradwire-fragment", daemon=False).start()
            self._is_started = True

    def wait(self) -> None:
        self.start()
        if not self._is_done:
            self._unfinished.acquire()

    def result(self) -> T:
        """Wait for the call, and return its value or raise its error."""
        self.wait()
        if self._error:
            raise self._error
        return self._value

    def _run(self) -> None:
        if not self._claim.acquire(blocking=False):
            return
        try:
            self._value = self.call()
        except BaseException as error:
            self._error = error
        self._is_done = True
        self._unfinished.release()
        if self.then:
            self.then()
