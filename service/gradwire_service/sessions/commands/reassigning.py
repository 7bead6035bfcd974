"""Moving a session to another owner or id.

No store can change two journals at once, so a move has two writes:

1. Create the target as a copy of the source, which notes the source's head.
2. Delete the source, if that is still its head.

If a step came between them, the copy is removed, provided that nothing has changed it, and the move
starts again. A resend reads that note too, so it finishes a move that a crash cut short.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from gradwire.protocol.errors import Conflict, Invalid, NotFound, quoted
from gradwire_service.sessions.commands import describe, history
from gradwire_service.sessions.commands.aim import require_created_at
from gradwire_service.sessions.commands.spooled_slices import spooled
from gradwire_service.sessions.machine import reassigned
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.replica.memory import Budget
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.pages import EFFORT, paged
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import read_once

TRIES = 5


class Move:
    """One request to move a session. It never loses a commit, and never overwrites a session."""

    def __init__(
        self,
        source: HotSession,
        target: HotSession,
        created_at: float | None,
        reserve: Callable[[int], object],
        request: RequestKey | None = None,
    ) -> None:
        """With `created_at`, only the session that was made then is moved."""
        if source.key == target.key:
            raise Invalid(
                f"{quoted(source.key.id)} has that owner already. Give another, or an id."
            )
        self._source, self._target, self._created_at = source, target, created_at
        self._replica, self._budget = source.replica, Budget(reserve)
        self._name, self._request = "/".join(source.key), request

    async def run(self) -> Document:
        """The session's description, in its new place."""
        tries = 0
        while not await self._is_done():
            if (tries := tries + 1) > TRIES:
                raise Conflict(
                    f"The session {quoted(self._source.key.id)} kept changing, and is still where "
                    "it was. Stop its workers, and try again."
                )
            try:
                await self._try()
            except NotFound:
                if not await self._is_done():  # Another send of this request may have won.
                    raise
        return await describe.show(self._target)

    async def _try(self) -> None:
        """Steps here wait for the session's lock, and other replicas are asked to pause theirs."""
        async with self._replica.shards.pauses.pausing(self._source.key):
            await read_once(self._source, self._copy_and_delete)

    async def _copy_and_delete(self, state: State) -> None:
        replica, source, target = self._replica, self._source, self._target
        require_created_at(source.key, state.ledger.created_at, self._created_at)
        if reassigned.was_moved_by(state, self._request):
            raise Conflict(
                f"This request has moved {quoted(source.key.id)} once, and it was moved back "
                "since. To move it again, use a new Idempotency-Key."
            )
        assert source.copy
        number, now = source.copy.number, time.time()
        copy = reassigned.moved(state, self._name, number, unique_name(), now, self._request)
        self._budget.start_again()
        past = await history.whole(source, self._budget.take)
        pages = await offload(EFFORT * past.size, paged, past)
        if state.setup.is_sharded:
            copy = copy._replace(loaded=await spooled(source, state))
        traffic = await replica.traffic.total((source.key, state.ledger.epoch))
        if await replica.create(target.key, copy, copy.tensors.stored_arrays(), pages) is None:
            replica.traffic.add((target.key, copy.ledger.epoch), *traffic)
            with suppress(NotFound):
                await replica.delete(source.key, state.commit)

    async def _is_done(self) -> bool:
        """Finish with any copy that is there: delete its source, or if it is stale, the copy."""
        replica, source, target = self._replica, self._source.key, self._target.key
        if (copy := await replica.existing(target)) is None:
            return False
        copied = reassigned.source_of(copy, self._name)
        if copied is None or self._created_at not in (None, copy.ledger.created_at):
            raise self._taken()
        with suppress(NotFound):
            await replica.delete(source, copied.commit)
        latest, live = await replica.journal.latest(source), await replica.existing(source)
        if latest is None or live is None:
            return True
        if live.ledger.epoch != copied.epoch:  # The move is over, and its old id is in use again.
            if self._created_at is None:
                raise self._taken()
            return True
        # A source that has gone back, as after a failover, lacks commits that the copy has.
        if latest.number > copied.number:
            with suppress(NotFound):
                await replica.delete(target, copy.ledger.epoch)  # That is its first commit.
            now = await replica.existing(target)
            if now is None or now.ledger.epoch != copy.ledger.epoch:
                return await self._is_done()
        raise Conflict(
            f"An earlier try left a copy of {quoted(source.id)} with the new owner, and each now "
            "has changes that the other lacks. Both are kept. Delete one, or give another id."
        )

    def _taken(self) -> Conflict:
        return Conflict(
            f"The new owner has a session {quoted(self._target.key.id)} already. Give another id."
        )
