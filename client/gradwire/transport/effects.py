"""Lets each call be written once for both blocking and asyncio callers.

An operation is a generator that yields an `Effect` whenever it must wait. `blocking` and
`awaitable` run an operation, and do its waiting.
"""

import asyncio
import functools
import select
import time
from collections.abc import Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Effect(Protocol):
    """Something to wait for. Its result, or its exception, goes back into the operation."""

    def block(self) -> Any: ...

    async def wait(self) -> Any: ...


Operation = Generator[Effect, Any, T]


def blocking(start: Callable[P, Operation[T]]) -> Callable[P, T]:
    """Turn an operation into a plain function."""

    @functools.wraps(start)
    def drive(*args: P.args, **kwargs: P.kwargs) -> T:
        operation = start(*args, **kwargs)
        try:
            effect = next(operation)
            while True:
                try:
                    result = effect.block()
                except Exception as error:
                    effect = operation.throw(error)
                else:
                    effect = operation.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            # Closing a suspended operation tells it of Ctrl-C. A finished one is left alone,
            # because any call here would give Ctrl-C a chance to discard its result.
            if operation.gi_suspended:  # type: ignore[attr-defined]
                operation.close()

    return drive


def awaitable(start: Callable[P, Operation[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Turn an operation into a coroutine function."""

    @functools.wraps(start)
    async def drive(*args: P.args, **kwargs: P.kwargs) -> T:
        operation = start(*args, **kwargs)
        try:
            effect = next(operation)
            while True:
                try:
                    result = await effect.wait()
                except Exception as error:
                    effect = operation.throw(error)
                else:
                    effect = operation.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            if operation.gi_suspended:  # type: ignore[attr-defined]
                operation.close()  # This tells the operation of a cancellation.

    return drive


@dataclass(slots=True)
class Pause:
    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass(slots=True)
class BlockingCall:
    """Run a function that blocks. Under asyncio, it runs in a thread."""

    function: Callable[[], Any]

    def block(self) -> Any:
        return self.function()

    async def wait(self) -> Any:
        return await asyncio.to_thread(self.function)


@dataclass(slots=True)
class Ready:
    """Wait until a socket can be read or, if `writing`, written. The result is whether to read."""

    descriptor: int
    writing: bool
    timeout: float

    def block(self) -> bool:
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN | select.POLLOUT * self.writing)
        if not (events := poll.poll(self.timeout * 1000)):
            raise TimeoutError
        return events[0][1] != select.POLLOUT

    async def wait(self) -> bool:
        return (await AnyReady((self,)).wait())[0]


@dataclass(slots=True)
class AnyReady:
    """Wait for any of these, within the first one's timeout. It gives their results by place."""

    waits: Sequence[Ready]

    def block(self) -> dict[int, bool]:
        poll = select.poll()
        for each in self.waits:
            poll.register(each.descriptor, select.POLLIN | select.POLLOUT * each.writing)
        if not (events := dict(poll.poll(self.waits[0].timeout * 1000))):
            raise TimeoutError
        return {
            place: events[each.descriptor] != select.POLLOUT
            for place, each in enumerate(self.waits)
            if each.descriptor in events
        }

    async def wait(self) -> dict[int, bool]:
        loop = asyncio.get_running_loop()
        ended, results = asyncio.Event(), dict[int, bool]()

        def wake(place: int, is_readable: bool) -> None:
            results[place] = is_readable or results.get(place, False)
            ended.set()

        timer = loop.call_later(self.waits[0].timeout, ended.set)
        try:
            for place, each in enumerate(self.waits):
                loop.add_reader(each.descriptor, wake, place, True)
                if each.writing:
                    loop.add_writer(each.descriptor, wake, place, False)
            await ended.wait()
            if not results:
                raise TimeoutError
            return results
        finally:
            for each in self.waits:
                loop.remove_reader(each.descriptor)
                if each.writing:
                    loop.remove_writer(each.descriptor)
            timer.cancel()
