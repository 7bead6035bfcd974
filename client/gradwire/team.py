"""The roll call, by which a worker that has just started learns what the others are doing."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple

from gradwire.client import Client
from gradwire.protocol.errors import GradwireError, NotFound, Unauthorized
from gradwire.session import Document, session_path
from gradwire.stepping.options import escape
from gradwire.transport.effects import blocking
from gradwire.transport.link import Link

_PAUSE_SECONDS = 0.1
# How long the others get to answer. It is a count of polls, so an outage does not use it up.
_PAUSES_TO_ANSWER = 40
# For this long after this worker starts, one that answers may be about to restart too.
_RESTART_SECONDS = 3.0
_RETRY_SECONDS = 0.5
_LISTEN_SECONDS = 40.0  # Twice the service's long poll.


class Roll(NamedTuple):
    """The state of the team, as one worker sees it. docs/protocol.md describes the fields."""

    is_current: bool
    is_called: bool
    role: Literal["undecided", "peer", "follower", "founder", "former"]
    team: Literal["training", "restarted", "unknown"]
    silent: list[str]
    gone: list[str]
    followers: list[str]
    first: Literal["alive", "silent", "gone"]
    is_round_stale: bool
    restored_at_step: int


class Team:
    """One process's part in its session's roll call, from its start until `close`.

    A background thread answers roll calls, so the others can tell that this worker is alive. A
    later `Team` with the same worker's name replaces this one.
    """

    def __init__(
        self, client: Client, id: str, worker: str, created_at: float | None = None
    ) -> None:
        """With the session's `created_at`, no late request of this one reaches a later session."""
        token = secrets.token_hex(8)
        self._requests = _RollRequests(client.link.pinned(id), id, str(worker), token, created_at)
        self._requests.post("start")
        self._trusts_from = time.monotonic() + _RESTART_SECONDS
        self._called_at: float | None = None
        self._pauses = 0
        closed = threading.Event()
        self._close = weakref.finalize(self, closed.set)
        own_link = Link(client.link.endpoints, _LISTEN_SECONDS, 0, 0).pinned(id)
        listener = _RollRequests(own_link, id, str(worker), token, created_at)
        threading.Thread(
            target=listener.answer_until, args=(closed,), name="gradwire-roll", daemon=True
        ).start()

    def look(self) -> Roll:
        """The current roll, without asking the other workers for an answer."""
        return self._requests.get()

    def call(self, until: Callable[[Roll], bool] | None = None, seconds: float = 0) -> Roll:
        """Call the roll, and wait until the team is `training` or has had time to answer.

        If it is then still `unknown`, wait up to `seconds` more. `until` may end either wait early.
        """
        roll = self._call() if self._called_at is None else self.look()
        pauses_left = seconds / _PAUSE_SECONDS
        while roll.is_current and roll.team != "training" and not (until and until(roll)):
            if roll.silent and roll.role != "founder" and self._pauses < _PAUSES_TO_ANSWER:
                self._pauses += 1
            elif roll.team == "unknown" and pauses_left > 0:
                pauses_left -= 1
            else:
                break
            time.sleep(_PAUSE_SECONDS)
            roll = self.look()
        # Tell a process that has been replaced that the team is training, so that it never sets the
        # run back.
        return roll if roll.is_current else roll._replace(team="training")

    def call_after_restarts(self, seconds: float = 0) -> Roll:
        """Like `call`, but ignore answers from the first seconds after this worker's start.

        When a team is restarted one process at a time, an old process may answer just before it is
        killed.
        """
        roll = self.call(seconds=seconds)
        while roll.team == "training" and roll.is_current and roll.role != "founder":
            if (self._called_at or 0) >= self._trusts_from:
                break
            if time.monotonic() < self._trusts_from:
                time.sleep(_PAUSE_SECONDS)
            else:
                self._call()
            roll = self.call(seconds=seconds)
        return roll

    def join(self, *, is_caught_up: bool) -> Roll:
        """Go on with the run as it is. This worker's options count only if `is_caught_up`."""
        return self._requests.post("join" if is_caught_up else "follow")

    def withdraw(self) -> None:
        """Undo `join`, before any gradient has been sent."""
        self._requests.post("withdraw")

    def await_withdrawals(self, roll: Roll) -> Roll:
        """Wait a few seconds for `followers`, which withdraw if they load a checkpoint."""
        for _ in range(_PAUSES_TO_ANSWER):
            if roll.team != "restarted" or not roll.followers:
                break
            time.sleep(_PAUSE_SECONDS)
            roll = self.look()
        return roll

    def regroup(self) -> Roll:
        """Once the team has `restarted`, make the new processes its founders."""
        return self._requests.post("regroup")

    def close(self) -> None:
        """Stop answering roll calls. This does not leave the session."""
        self._close()

    def _call(self) -> Roll:
        now = time.monotonic()
        roll = self._requests.post("call")
        self._called_at, self._pauses = now, 0
        return roll


class _RollRequests:
    """The roll call's requests. The thread holds this, so that the `Team` can be collected."""

    def __init__(
        self, link: Link, id: str, worker: str, token: str, created_at: float | None
    ) -> None:
        self._link = link if created_at is None else link.aimed_at(created_at)
        self._worker, self._token = worker, token
        self._path = f"{session_path(id)}/roll"

    def post(self, action: str) -> Roll:
        body = {"worker": self._worker, "token": self._token, "action": action}
        return _roll_of(blocking(self._link.call)("POST", self._path, body))

    def get(self, wait: bool = False) -> Roll:
        query = f"?worker={escape(self._worker)}&token={self._token}" + "&wait=true" * wait
        return _roll_of(blocking(self._link.call)("GET", self._path + query))

    def answer_until(self, closed: threading.Event) -> None:
        while not closed.is_set():
            try:
                roll = self.get(wait=True)
                if not roll.is_current:
                    break
                if roll.is_called and not closed.is_set():
                    self.post("answer")
            except (NotFound, Unauthorized):
                break
            except GradwireError:
                closed.wait(_RETRY_SECONDS)
        blocking(self._link.close)()


def _roll_of(reply: Document) -> Roll:
    return Roll(*(reply[name] for name in Roll._fields))
