"""Operations that are run a little at a time: side by side, or by two threads in turn."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Generic, TypeVar

from gradwire.transport.effects import AnyReady, Effect, Operation, Ready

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

    def _resume(self, go_on: Callable[[Any], Effect], given: Any) -> None:
        self.effect = None
        try:
            self.effect = go_on(given)
        except StopIteration as end:
            self._result: T = end.value
        except Exception as error:
            self._error = error


def all_of(
    operations: Iterable[Operation[T]],
    beside: Sequence[Task[Any]] = (),
    turns: Callable[[], Sequence[bool]] | None = None,
) -> Operation[list[T]]:
    """Their results, or the first error. The tasks `beside` them go on meanwhile."""
    with ExitStack() as stack:
        tasks = [stack.enter_context(closing(Task(each))) for each in operations]
        yield from finish_all(tasks, beside, turns)
        results = []
        for task in tasks:
            results.append((yield from task.finish()))
        return results


def finish_all(
    tasks: Sequence[Task[Any]],
    beside: Sequence[Task[Any]] = (),
    turns: Callable[[], Sequence[bool]] | None = None,
) -> Operation[None]:
    """Run them side by side until all have ended. If one fails, raise its error at once.

    `turns` says which of the tasks should write now. It is ignored if none of those can.
    """
    while True:
        for task in tasks:
            if task.has_failed:
                yield from task.finish()
        if not any(task.effect for task in tasks):
            return
        waits = {task: task.effect for task in (*tasks, *beside) if isinstance(task.effect, Ready)}
        if busy := next((t for t in (*tasks, *beside) if t.effect and t not in waits), None):
            yield from busy._wait_once()
            continue
        if turns:
            waits = _held_back(waits, zip(tasks, turns(), strict=True))
        running = list(waits)
        try:
            results = yield AnyReady(list(waits.values()))
        except Exception as error:  # All are silent, and the first is one that is needed.
            running[0]._resume(running[0]._operation.throw, error)
        else:
            for place, is_readable in results.items():
                running[place]._resume(running[place]._operation.send, is_readable)


def _held_back(
    waits: dict[Task[Any], Ready], turns: Iterable[tuple[Task[Any], bool]]
) -> dict[Task[Any], Ready]:
    """Those whose turn it is come first, so that a timeout is theirs. The others only read."""
    writers = [
        (task, has_turn) for task, has_turn in turns if task in waits and waits[task].writing
    ]
    if not (going := {task: waits[task] for task, has_turn in writers if has_turn}):
        return waits
    held = {task: replace(waits[task], writing=False) for task, has_turn in writers if not has_turn}
    return going | waits | held
