"""What a worker that has just started needs to know of the others."""

import secrets
import threading
import time
import weakref
from contextlib import suppress

from gradwire.client import Client
from gradwire.protocol.errors import GradwireError, NotFound, Unauthorized
from gradwire.session import Document, session_path
from gradwire.stepping.query import escape
from gradwire.transport.effects import blocking
from gradwire.transport.link import Link

_PAUSE_SECONDS = 0.1
_PAUSES_TO_ANSWER = 40  # Counted and not timed, so that nobody is given up during an outage.
_RESTART_SECONDS = 3.0  # For this long after a start, a worker that answers may be next to restart.
_RETRY_SECONDS = 0.5
_LISTEN_SECONDS = 40.0  # Twice the service's long poll.


class Team:
    """One worker's place in a session's team, from its process's start until `close`.

    Meanwhile a background thread answers roll calls, so the others can tell that it is alive.
    A later `Team` with the same worker's name takes its place.
    """

    def __init__(self, client: Client, id: str, worker: str) -> None:
        self._client, self._id = client, id
        self._roll = _Roll(client._link, id, str(worker), secrets.token_hex(8))
        self._started_at = time.monotonic()
        closed = threading.Event()
        self._close = weakref.finalize(self, closed.set)
        with suppress(NotFound):  # Release 0.1.0 has no roll.
            self._roll.say("start")
            link = Link(client._link.endpoint, _LISTEN_SECONDS, 0, 0)
            threading.Thread(
                target=self._roll.on(link).answer_until,
                args=(closed,),
                name="gradwire-roll",
                daemon=True,
            ).start()

    def is_training(self) -> bool:
        """Whether another worker is alive and has had a gradient used since its own start.

        If so, this one must join that run. If not, the run may go back to a checkpoint.
        This can take a few seconds.
        """
        try:
            return self._call_the_roll()
        except NotFound:
            return self._has_other_members()

    def leads(self) -> bool:
        """Whether no other worker that is present has served longer since its last start."""
        try:
            return bool(self._roll.look()["leads"])
        except NotFound:
            return True

    def close(self) -> None:
        """Stop answering roll calls. This does not leave the session."""
        self._close()

    def _call_the_roll(self) -> bool:
        roll = self._roll.say("call")
        call, pauses = roll["calls"], 0
        while roll["others"] == "on_call":
            if roll["answered"] < call:
                pauses += 1
            elif time.monotonic() >= self._started_at + _RESTART_SECONDS:
                return True
            if pauses == _PAUSES_TO_ANSWER:
                roll = self._roll.say("give_up", call=call)
                break
            time.sleep(_PAUSE_SECONDS)
            roll = self._roll.look()
        return bool(roll["others"] != "none")

    def _has_other_members(self) -> bool:
        """All that release 0.1.0 can tell. A session that is gone has none."""
        try:
            roster = self._client.session(self._id).settings["roster"]
        except NotFound:
            return False
        return any(
            member["gradients"] and member["state"] not in ("left", "silent")
            for member in (roster["members"] if roster else ())
            if member["name"] != self._roll.worker
        )


class _Roll:
    """The roll's routes. The thread holds this and not the `Team`, which can so be collected."""

    def __init__(self, link: Link, id: str, worker: str, token: str) -> None:
        self._link, self._id, self.worker, self._token = link, id, worker, token
        self._path = f"{session_path(id)}/roll"

    def on(self, link: Link) -> "_Roll":
        return _Roll(link, self._id, self.worker, self._token)

    def say(self, say: str, **fields: int) -> Document:
        body = {"worker": self.worker, "token": self._token, "say": say, **fields}
        return dict(blocking(self._link.call)("POST", self._path, body))

    def look(self, wait: bool = False) -> Document:
        query = f"?worker={escape(self.worker)}&token={self._token}" + "&wait=true" * wait
        return dict(blocking(self._link.call)("GET", self._path + query))

    def answer_until(self, closed: threading.Event) -> None:
        while not closed.is_set():
            try:
                roll = self.look(wait=True)
                if not roll["is_current"]:
                    break
                if roll["is_called"] and not closed.is_set():
                    self.say("here")
            except (NotFound, Unauthorized):
                break
            except GradwireError:
                closed.wait(_RETRY_SECONDS)
        blocking(self._link.close)()
