"""The calls that a backup and a restore make, each as the owner of the session that it is for."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, BinaryIO, Self

from gradwire import Client
from gradwire.protocol import media
from gradwire.protocol.errors import GradwireError, Invalid, NotFound, Refused, StoreFull
from gradwire.session import session_path
from gradwire.transport import files, progress
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link, idempotent_headers
from gradwire.transport.messages import Batches, Reply, Request
from gradwire_service.api.names import NO_NAME
from gradwire_service.cli.backup.manifest import Place
from gradwire_service.cli.options import run
from gradwire_service.cli.owners import all_sessions

_SAME_SESSION = {"Prefer": "session=same"}
_TIMEOUT_SECONDS = 600  # The service says nothing while it loads or stores a large session.


class NoRoom(Refused):
    """A full store. Unlike `StoreFull`, it is not sent again, since smaller sessions may fit."""


class Remote:
    def __init__(self, url: str | None, token: str | None, patience: float) -> None:
        self._token, self._patience = token, patience
        self._own, self._others = self._connect(url), ExitStack()
        self._owner: str | None = None
        self._as_owner = self._own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._others.close()
        self._own.close()

    def require_plain_url(self, advice: str) -> None:
        if prefix := self._own.link.endpoint.owner_path:
            raise Invalid(f"The URL ends with {prefix}, so it reaches only that name. {advice}")

    def places(self, own: bool) -> list[Place]:
        if own:
            return [Place(None, each["id"]) for each in self._own.sessions()]
        return [Place(each["owner"], each["id"]) for each in all_sessions(self._own, "", None)]

    def names(self) -> list[str]:
        """The names that have a token. Only an admin may ask."""
        return list(self._get(None, "/admin/names")["names"])

    def reach(self, owner: str | None) -> None:
        """Raises unless the service and its store answer, and the caller may act as `owner`."""
        self._get(owner, "/sessions?limit=1")

    def describe(self, place: Place) -> dict[str, Any] | None:
        try:
            return dict(self._get(place.owner, session_path(place.id)))
        except NotFound:
            return None

    def is_readable(self, place: Place) -> bool:
        """Whether its tensors load. A session can be described even if they do not."""
        request = Request("HEAD", f"{session_path(place.id)}/checkpoint", {})
        try:
            run(self._link(place.owner).pinned(place.id).fetch(request))
        except Refused:
            return False
        return True

    def download(self, place: Place, file: BinaryIO) -> None:
        link, path = self._link(place.owner).pinned(place.id), session_path(place.id)
        run(files.download(link, f"{path}/checkpoint", file, _SAME_SESSION))

    def upload(
        self, place: Place, nbytes: int, pieces: Callable[[], Iterable[bytes]], key: str | None
    ) -> None:
        """With a `key`, it makes the session once however often it runs. Without, it replaces."""

        def body() -> Batches:
            with progress.transfer("Uploading", nbytes) as advance:
                for piece in pieces():
                    yield [memoryview(piece)]
                    advance(len(piece))

        def attempt(timeout_scale: float) -> Operation[Reply]:
            try:
                return (yield from link.pipeline([request], timeout_scale))
            except StoreFull as error:
                raise NoRoom(error.detail) from None

        headers = idempotent_headers(media.SAFETENSORS) | _SAME_SESSION
        path = f"{session_path(place.id)}/checkpoint"
        if key:
            headers["Idempotency-Key"] = key
        else:
            path += "?replace=true"
        request = Request("PUT", path, headers, nbytes, body)
        link = self._link(place.owner).pinned(place.id)
        run(link.resend(attempt))

    def raise_unless_one_session_failed(self, place: Place, error: GradwireError) -> None:
        """Raise if the service or the token is at fault, since every session would then fail."""
        if not isinstance(error, Refused) or error.status in (401, 403):
            self.reach(place.owner)

    def _get(self, owner: str | None, path: str) -> Any:
        return run(self._link(owner).call("GET", path))

    def _link(self, owner: str | None) -> Link:
        endpoints = self._own.link.endpoints
        is_anonymous = "Authorization" not in endpoints[0].headers
        if owner is None or (owner == NO_NAME and is_anonymous):  # This suits release 0.1.0 too.
            return self._own.link
        if owner != self._owner:  # Sessions come in order of owner, so one client will do.
            self._others.close()
            urls = ",".join(f"{each.url}/owners/{owner}" for each in endpoints)
            self._owner, self._as_owner = owner, self._connect(urls, self._patience)
            self._others.enter_context(self._as_owner)
        return self._as_owner.link

    def _connect(self, url: str | None, first_patience: float | None = None) -> Client:
        return Client(
            url,
            self._token,
            timeout=_TIMEOUT_SECONDS,
            patience=self._patience,
            first_patience=first_patience,
        )
