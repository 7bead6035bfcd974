"""Keeps a session alive while its optimizer exists. After that, its `ttl_seconds` run out."""

import logging
import os
import threading
from collections import deque
from contextlib import suppress

from gradwire.client import Client
from gradwire.protocol.errors import Forbidden, GradwireError, NotFound

_DAY = 86_400.0

_log = logging.getLogger("gradwire")
_dropped: deque["Lease"] = deque()


class Lease:
    """Renews a session's time to live, so that no pause in a running script lets it expire.

    A `disposable` session is also deleted once its optimizer is done with it.
    """

    def __init__(self, client: Client, id: str, ttl: float | None, disposable: bool) -> None:
        self.id = id
        self._client = client
        self._disposable = disposable
        self._process = os.getpid()
        self._over = threading.Event()
        if ttl is not None:
            threading.Thread(
                target=self._renew, args=(ttl / 4,), name="gradwire-lease", daemon=True
            ).start()

    def drop(self) -> None:
        """Note that the optimizer is gone. It sends nothing, as the garbage collector calls it."""
        if self._disposable and not self._over.is_set():
            _dropped.append(self)
        self._over.set()

    def end(self) -> None:
        self._over.set()
        if self._disposable and self._process == os.getpid():  # A forked child does not own it.
            with suppress(NotFound):
                self._client.session(self.id).delete()

    def _renew(self, interval: float) -> None:
        while not self._over.wait(interval):
            try:
                session = self._client.session(self.id)
                session.patch(ttl_seconds=session.settings["ttl_seconds"])
            except Forbidden:  # With a worker's token, only steps keep the session alive.
                return
            except GradwireError as error:
                _log.info("The session %s could not be renewed. %s", self.id, error.detail)


def default_ttl(is_named: bool) -> float:
    """The default time to live. Three days let an unnamed run that crashes outlast a weekend."""
    return _DAY * (30 if is_named else 3)


def extend_if_unnamed(client: Client, id: str | None) -> None:
    """Give a run that began with no `id` a named one's time to live, so that it can be joined."""
    if id is not None:
        with suppress(NotFound, Forbidden):
            session = client.session(id)
            if session.settings["ttl_seconds"] == default_ttl(is_named=False):
                session.patch(ttl_seconds=default_ttl(is_named=True))


def delete_dropped(url: str) -> None:
    """Delete the disposable sessions at `url` whose optimizers have been garbage collected.

    This runs when a new optimizer is made, so that a sweep does not pile up sessions.
    """
    for lease in [lease for lease in _dropped.copy() if lease._client.url == url]:
        with suppress(ValueError, GradwireError):  # Another thread took it, or it will expire.
            _dropped.remove(lease)
            lease.end()
