"""Reloads watched settings on SIGHUP, and when their files change."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

from gradwire.protocol.errors import Invalid
from gradwire_service.server import hangups
from gradwire_service.server.watched import Watched

logger = logging.getLogger("gradwire")

_LOOK_SECONDS = 1


class Reloader:
    """Passes each setting's new value to its function, on a thread, so a slow disk delays no step.

    The supervisor has no functions and logs nothing. It only keeps the settings for new workers.
    """

    def __init__(self, uses: Mapping[Watched[Any], Callable[[Any], object] | None]) -> None:
        self._uses = uses
        self._hangups: SimpleQueue[bool] = SimpleQueue()  # A signal handler may safely put to it.

    def catch_up(self) -> None:
        """Take the changes that were made while this process started."""
        for setting in self._uses:
            if setting.is_behind():
                self._reload(setting, at_once=True)

    @contextmanager
    def running(self, on_hangup: Callable[[], None] | None = None) -> Iterator[None]:
        """Enter it on the main thread. `on_hangup` is called after the reload."""
        hangups.handle(lambda: self._hangups.put(True))
        threading.Thread(target=self._run, args=[on_hangup], name="reloader", daemon=True).start()
        try:
            yield
        finally:
            hangups.handle(None)
            self._hangups.put(False)

    def _run(self, on_hangup: Callable[[], None] | None) -> None:
        hangups.receive()
        while True:
            try:
                if not (is_hangup := self._hangups.get(timeout=_LOOK_SECONDS)):
                    return
            except Empty:
                is_hangup = False
            hangups.leave_closed_terminal()
            for setting in self._uses:
                self._reload(setting, at_once=is_hangup)
            if is_hangup and on_hangup:
                on_hangup()
            elif is_hangup and not self._uses:
                logger.info("Nothing to reload: there is no token file or TLS certificate.")

    def _reload(self, setting: Watched[Any], at_once: bool) -> None:
        use = self._uses[setting]
        try:
            if (value := setting.reload(at_once)) is not None and use:
                use(value)
                logger.info("Reloaded %s.", setting.what)
        except Invalid as error:
            if use:
                logger.error("Kept %s as last loaded. %s", setting.what, error.detail)
        except Exception:
            logger.exception("Reloading %s failed.", setting.what)
