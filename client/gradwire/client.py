"""`Client` and `AsyncClient`, which create and find sessions."""

from __future__ import annotations

import ssl
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gradwire import checkpoint_files
from gradwire.protocol.errors import GradwireError, Invalid, MethodNotAllowed, Refused
from gradwire.protocol.packing import check_shape
from gradwire.session import (
    AsyncSession,
    BaseSession,
    Document,
    Session,
    new_id,
    session_path,
    worker_path,
)
from gradwire.settings import for_service
from gradwire.stepping.options import escape
from gradwire.transport import files
from gradwire.transport.effects import Operation, awaitable, blocking
from gradwire.transport.endpoint import Urls, endpoints_of
from gradwire.transport.link import Link, idempotent_headers, json_request, to_json
from gradwire.transport.messages import Request
from gradwire.trees import Tree, session_dtype, to_array, trained_leaves

S = TypeVar("S", bound=BaseSession)
Shapes = Mapping[str, int | Sequence[int]] | Sequence[Mapping[str, Any]]


class BaseClient(Generic[S]):
    """The calls of both clients, each written once as an `Operation`."""

    _session_type: type[S]

    def __init__(
        self,
        url: Urls | None = None,
        token: str | None = None,
        *,
        timeout: float = 60.0,
        patience: float = 120.0,
        first_patience: float | None = None,
        tls: ssl.SSLContext | None = None,
        parts: bool | None = None,
    ) -> None:
        """Nothing is sent until the first call.

        Args:
            url: Where the service is. By default GRADWIRE_URL, or else this machine's port 8000.
                For replicas that share a store, a list or a string with commas. Each session
                keeps to one of them, and moves to another while that one is dead.
            token: The bearer token's secret. By default GRADWIRE_TOKEN.
            timeout: Seconds of silence that count as a lost reply, beyond any wait for workers.
            patience: Seconds for which a call that keeps failing is sent again.
            first_patience: The same until the service has answered once; by default 3 at most.
            tls: For https, in place of the usual certificate authorities.
            parts: True or False to force steps in parts on or off, where the client would choose.
        """
        if first_patience is None:
            first_patience = min(patience, 3.0)
        self._link = Link(endpoints_of(url, token, tls), timeout, patience, first_patience)
        self._parts = parts
        self.url = ",".join(endpoint.url for endpoint in self._link.endpoints)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    @property
    def link(self) -> Link:
        """The connections, which an `Adapter` uses for routes that have no call here."""
        return self._link

    def _create(
        self,
        params: Tree = None,
        *,
        shapes: Shapes | None = None,
        id: str | None = None,
        worker: str | int | None = None,
        **settings: Any,
    ) -> Operation[S]:
        """Create a session, or join the one with this `id` and load its weights into `params`.

        With `shapes` in place of `params`, the service never sees the weights. `settings` have
        the protocol's names: `optimizer`, `schedule`, `groups`, `clip`, `workers` and so on.
        """
        body = {"id": new_id() if id is None else id, **_describe(params, shapes, settings)}
        link = self._link.pinned(body["id"])
        reply = yield from link.fetch(json_request("POST", "/sessions", body))
        info = yield from self._join(reply.json(), worker)
        session = self._attach(info, worker)
        if params is None:
            session.joined = id is not None and reply.status == 200
            return session
        try:
            yield from session._start_from(params, info["has_params"])
        except Refused as error:
            # Only this call knows an id that it chose. A named session whose start is refused must
            # go too, or it would block the same call with other bounds.
            if id is None or (reply.status == 201 and isinstance(error, Invalid)):
                with suppress(GradwireError):
                    yield from session._delete()
            raise
        return session

    def _create_from(
        self,
        file: files.Source,
        *,
        id: str | None = None,
        worker: str | int | None = None,
        exclude: str | Sequence[str] = (),
        **settings: Any,
    ) -> Operation[S]:
        """`create` from a safetensors file of weights: a path, a binary file or bytes.

        Tensors of integers or booleans are left out, as are those that match `exclude`.
        """
        settings["exclude"] = [exclude] if isinstance(exclude, str) else list(exclude)
        if not isinstance(settings.get("bounds"), Mapping | None):
            raise Invalid('With a file, give the bounds by name or pattern, as in {"*": (0, 1)}.')
        settings = for_service(settings, {})
        fields = {"id": new_id() if id is None else str(id)}
        fields |= {key: to_json(value) for key, value in _with_dtype_name(settings).items()}
        query = "&".join(f"{escape(key)}={escape(text)}" for key, text in fields.items())
        link = self._link.pinned(fields["id"])
        reply = yield from files.upload_file(link, f"/sessions?{query}", file, "POST")
        session = self._attach((yield from self._join(reply.json(), worker)), worker)
        session.joined = reply.status == 200
        return session

    def _session(
        self, id: str, *, worker: str | int | None = None, join: bool = True
    ) -> Operation[S]:
        """Attach to an existing session. With `join=False`, a `worker` that left stays out."""
        info = yield from self._link.pinned(id).call("GET", session_path(id))
        if join:
            info = yield from self._join(info, worker)
        return self._attach(info, worker)

    def _restore(
        self,
        checkpoint: files.Source,
        *,
        id: str | None = None,
        worker: str | int | None = None,
        replace: bool = False,
        shards: int | None = None,
    ) -> Operation[S]:
        """Make a session from a checkpoint: a path, a file or bytes.

        Pass `replace=True` to overwrite a session that already has this `id`. `shards` gives the
        session that setting.
        """
        id = new_id() if id is None else id
        fields = ["replace=true"] if replace else []
        if shards is not None:
            fields.append(f"shards={escape(str(shards))}")
        path = f"{session_path(id)}/checkpoint" + "?" * bool(fields) + "&".join(fields)
        link = self._link.pinned(id)
        if replace:
            link = link.aimed_at(0)
            with suppress(Refused):  # Asking first only saves sending the file twice.
                link = link.aimed_at((yield from link.call("GET", session_path(id)))["created_at"])
        info, entries = yield from checkpoint_files.upload(link, path, checkpoint)
        session = self._attach(info, worker)
        session.resume_feedback(entries)
        return session

    def _sessions(self, search: str | None = None) -> Operation[list[Document]]:
        """A summary of every session, in order of id.

        With `search`, only those that have each of its words in their id, optimizer, mode or tags.
        """
        fields = [f"search={escape(search)}"] if search else []
        page = yield from self._link.call("GET", "?".join(["/sessions", *fields]))
        sessions: list[Document] = page["sessions"]
        while page.get("next"):
            query = "&".join([*fields, f"after={escape(page['next'])}"])
            page = yield from self._link.call("GET", f"/sessions?{query}")
            sessions += page["sessions"]
        return sessions

    def _optimizers(self) -> Operation[Document]:
        """Each optimizer's name, with its description, options and state."""
        return self._link.call("GET", "/optimizers")

    def _schedules(self) -> Operation[Document]:
        """Each schedule's name, with its description and options."""
        return self._link.call("GET", "/schedules")

    def _close(self) -> Operation[None]:
        """Close the connections. Sessions stay on the service until they are deleted."""
        return self._link.close()

    def _join(self, info: Document, worker: str | int | None) -> Operation[Document]:
        """If a worker has left, put `worker` in its place. Returns the up-to-date description."""
        members = info["roster"]["members"] if info["roster"] else []
        if worker is None or not any(member["state"] == "left" for member in members):
            return info
        link = self._link.pinned(info["id"])
        # A 0.1.0 service lacks this route. There, a worker joins with its next step.
        with suppress(MethodNotAllowed):
            yield from link.aimed_at(info["created_at"]).fetch(
                Request("PUT", worker_path(info["id"], worker), idempotent_headers())
            )
        described: Document = yield from link.call("GET", session_path(info["id"]))
        return described

    def _attach(self, info: Document, worker: str | int | None) -> S:
        return self._session_type(self._link, info, worker, self._parts)


def _describe(params: Tree, shapes: Shapes | None, settings: Document) -> Document:
    """The body of a request to create a session.

    The shapes are sent as a list, which fixes their order for raw steps.
    """
    if (params is None) == (shapes is None):
        raise Invalid("Give either `params`, or `shapes` to keep the weights from the service.")
    dtype = settings.get("dtype")
    if shapes is None:
        arrays = {name: to_array(name, leaf) for name, leaf in trained_leaves(params).items()}
        for name, array in arrays.items():
            check_shape(name, array, array.shape)
        shapes = {name: array.shape for name, array in arrays.items()}
        dtype = session_dtype(arrays.values()) if dtype is None else dtype
    if isinstance(shapes, Mapping):
        shapes = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    by_name = {}
    if settings.get("bounds") is not None:  # Only they need the shapes, which may be many.
        by_name = {each["name"]: tuple(np.atleast_1d(each["shape"]).tolist()) for each in shapes}
    settings = for_service(settings, by_name)
    return {"shapes": shapes, **_with_dtype_name(settings | {"dtype": dtype})}


def _with_dtype_name(settings: Document) -> Document:
    """`dtype` may be one of NumPy's types, or None for the service's default."""
    others = {key: value for key, value in settings.items() if key != "dtype"}
    if (dtype := settings.get("dtype")) is None:
        return others
    return others | {"dtype": dtype if isinstance(dtype, str) else np.dtype(dtype).name}


class Client(BaseClient[Session]):
    """A connection to a Gradwire service. Threads may share it, each with its own sessions."""

    _session_type = Session

    create = blocking(BaseClient[Session]._create)
    create_from = blocking(BaseClient[Session]._create_from)
    session = blocking(BaseClient[Session]._session)
    restore = blocking(BaseClient[Session]._restore)
    sessions = blocking(BaseClient[Session]._sessions)
    optimizers = blocking(BaseClient[Session]._optimizers)
    schedules = blocking(BaseClient[Session]._schedules)
    close = blocking(BaseClient[Session]._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncSession]):
    """`Client` for asyncio: the same calls, awaited. It serves one event loop at a time."""

    _session_type = AsyncSession

    create = awaitable(BaseClient[AsyncSession]._create)
    create_from = awaitable(BaseClient[AsyncSession]._create_from)
    session = awaitable(BaseClient[AsyncSession]._session)
    restore = awaitable(BaseClient[AsyncSession]._restore)
    sessions = awaitable(BaseClient[AsyncSession]._sessions)
    optimizers = awaitable(BaseClient[AsyncSession]._optimizers)
    schedules = awaitable(BaseClient[AsyncSession]._schedules)
    close = awaitable(BaseClient[AsyncSession]._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
