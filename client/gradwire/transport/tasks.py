"""Operations that are run a little at a time: two side by side, or one by two threads in turn."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gradwire.transport.effects import Effect, FirstReady, Operation, Ready

T = TypeVar("T")


class Task(Generic[T]):
    """An operation that has begun. Its result or its error is kept for `finish`."""

    def __init__(self, operation: Operation[T]) -> None:
        self._operation = operation
        self._error: Exception | None = None
        self.is_abandoned = False
        self.effect: Effect | None = None
        """What it waits for, or None once it has ended."""
        self._resume(operation.send, None)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def block_once(self) -> None:
        """Wait for its effect on this thread, and run it up to the next."""
        assert self.effect
        try:
            result = self.effect.block()
        except Exception as error:
            self._resume(self._operation.throw, error)
        else:
            self._resume(self._operation.send, result)

    def finish(self) -> Operation[T]:
        try:
            while self.effect:
                yield from self._wait_once()
        finally:
            self.close()
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # Or the error's frames and this task would hold each other.
        return self._result

    def finish_beside(self, other: "Task[Any]") -> Operation[T]:
        """As `finish`, but `other` goes on too, whenever both wait on sockets."""
        try:
            while self.effect:
                if not isinstance(self.effect, Ready) or not other.effect:
                    yield from self._wait_once()
                elif isinstance(other.effect, Ready):
                    yield from self._wait_for_either(self.effect, other, other.effect)
                else:
                    yield from other._wait_once()
        finally:
            self.close()
        return (yield from self.finish())

    def run_to_socket(self) -> Operation[None]:
        """Run it until it has connected, sent what it can, and waits on that socket."""
        while self.effect and not isinstance(self.effect, Ready):
            yield from self._wait_once()

    def close(self) -> None:
        self.effect = None
        self._operation.close()

    def abandon(self) -> None:
        """Close it for good. Its error is dropped, since that holds the operation's memory."""
        self.is_abandoned, self._error = True, None
        self.close()

    def _wait_once(self) -> Operation[None]:
        assert self.effect
        try:
            result = yield self.effect
        except Exception as error:
            self._resume(self._operation.throw, error)
        else:
            self._resume(self._operation.send, result)

    def _wait_for_either(self, own: Ready, other: "Task[Any]", theirs: Ready) -> Operation[None]:
        try:
            place, is_readable = yield FirstReady((own, theirs))
        except Exception as error:
            self._resume(self._operation.throw, error)
        else:
            task = other if place else self
            task._resume(task._operation.send, is_readable)

    def _resume(self, go_on: Callable[[Any], Effect], given: Any) -> None:
        self.effect = None
        try:
            self.effect = go_on(given)
        except StopIteration as end:
            self._result: T = end.value
        except Exception as error:
            self._error = error
