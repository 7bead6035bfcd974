"""A process's copy of one slice. Its journal holds proposals, of which not all were committed."""

import asyncio
from typing import NamedTuple

from gradwire_service.sessions.machine.apply import Transition, image_in
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.hot_copy import Admit, HotCopy, change_tensors, read_tail
from gradwire_service.sessions.replica.room.footprints import Lists
from gradwire_service.store import Journal, Record, SessionKey, Tail


class _Proposal(NamedTuple):
    record: Record
    follows: str | None


class _Worked(NamedTuple):
    """This process's own latest proposal, which need not be read back or worked out again."""

    record: Record
    event: Event
    transition: Transition
    lists: Lists


class SliceCopy(HotCopy):
    """Each proposal names the session's commit that it follows.

    So given any commit of the session, the proposals that led to it can be told from the rest,
    however long ago the session's own journal dropped its records.
    """

    keeps_history = False

    def __init__(
        self, journal: Journal, key: SessionKey, state: State, snapshot: Record, admit: Admit
    ) -> None:
        super().__init__(journal, key, state, snapshot, admit)
        self._open: list[_Proposal] = []
        """The records after `number`, whose fate is not known yet."""
        self._worked: _Worked | None = None
        self.is_snapshot_due = False

    @property
    def tip(self) -> tuple[int, str]:
        if not self._open:
            return super().tip
        return self._open[-1].record.number, self._open[-1].record.commit

    def unload(self) -> None:
        super().unload()
        self._worked = None

    def has_proposal(self, commit: str) -> bool:
        return any(each.record.commit == commit for each in self._open)

    def add_own(self, record: Record, event: Event, transition: Transition, lists: Lists) -> None:
        self._open.append(_Proposal(record, event.follows))
        # A restored slice is read back, or every slice of a checkpoint would be in memory at once.
        is_worth_keeping = self.state.loaded and not image_in(event)
        self._worked = _Worked(record, event, transition, lists) if is_worth_keeping else None

    async def follow(self, tail: Tail | None = None) -> Tail | None:
        """Read the new proposals, and apply none."""
        while True:
            tail = tail or await read_tail(self._journal, self._key, self.tip[0])
            parent = tail.records[0].parent if tail.records else tail.head_commit
            if tail.snapshot or parent != self.tip[1] or tail.snapshot_number > self.number:
                return tail
            self.compacted(tail.snapshot_number)
            for record in tail.records:
                follows = formats.read(record.header, formats.EVENTS).follows
                self._open.append(_Proposal(record, follows))
            if self.tip[0] == tail.head_number:
                return None
            tail = None

    async def reach(self, commit: str) -> bool:
        """Apply the proposals that lead to this commit. False if they have not all been read."""
        if (chain := self._chain_to(commit)) is None:
            return False
        for record in chain:
            if self._worked and self._worked.record is record:
                transition = self._worked.transition
                self.advance(*self._worked)
                self._worked = None
                await change_tensors(transition)
            else:
                self._worked = None
                await self._replay(record)
                await asyncio.sleep(0)  # A long replay must not hold up other sessions.
            # Only now, so that a replay which fails leaves the copy where it was.
            while (first := self._open.pop(0).record) is not record:
                self.pass_over(first)
            self.is_snapshot_due |= self.has_just_filled_up()
        return True

    def _chain_to(self, commit: str | None) -> list[Record] | None:
        # Two processes may have made one proposal. The first stands, on every replica.
        by_commit = {each.record.commit: each for each in reversed(self._open)}
        chain = []
        while commit != self.state.commit:
            if commit not in by_commit:
                return None
            record, commit = by_commit.pop(commit)
            chain.append(record)
        return chain[::-1]
