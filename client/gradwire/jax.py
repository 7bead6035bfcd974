"""An Optax transformation whose state lives in a Gradwire session."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jax.experimental import io_callback

from gradwire.client import Client
from gradwire.mirror import Mark, Mirror, Tensors
from gradwire.protocol.errors import Invalid, StepConflict, quoted
from gradwire.session import Session
from gradwire.transport.files import Source
from gradwire.transport.link import to_json
from gradwire.trees import LONE_NAME, Tree, session_dtype

T = TypeVar("T")

_LONGEST_ID = 128
_FORGOTTEN_AFTER = 30 * 86_400  # Seconds. Optax has no moment at which a state is closed.
_SETTINGS = {"accumulate", "clip", "dtype", "ema", "groups", "reduce", "schedule", "ttl_seconds"}
_SETTINGS |= {"wire", "workers"}
_EXTRAS = ("loss", "lr", "weight")


class RemoteState(NamedTuple):
    """A place in a session. It is all arrays, so it can go wherever an Optax state does."""

    id: Any
    """The session's id, as bytes padded with zeros."""
    calls: Any
    step: Any
    settings: Any
    """A checksum of the arguments to `remote`."""


_Shaped: Any = jax.ShapeDtypeStruct
_STATE = RemoteState(_Shaped((_LONGEST_ID,), np.uint8), *[_Shaped((), np.int32)] * 3)


def remote(
    optimizer: str | Mapping[str, Any] = "adam",
    *,
    client: Client | None = None,
    url: str | None = None,
    token: str | None = None,
    id: str | None = None,
    worker: str | int | None = None,
    **options: Any,
) -> Remote:
    """An optimizer that runs on a Gradwire service. Nothing is sent before `init`.

    Args:
        optimizer: A name, or a dict of the name and options.
        client: The client to use, or else one is made from `url` and `token`.
        id: The session that `init` creates or joins. By default each `init` makes a new one,
            which expires after 30 days without a step.
        options: The session's settings (`schedule`, `clip`, `workers`, ...) and the optimizer's
            options, under torch's names. `lr`, or `learning_rate`, may be an Optax schedule.
    """
    rule: dict[str, Any] = {"name": optimizer} if isinstance(optimizer, str) else dict(optimizer)
    settings = {name: options.pop(name) for name in _SETTINGS & options.keys()}
    if "learning_rate" in options and "lr" not in options:
        options["lr"] = options.pop("learning_rate")
    if settings.get("dtype") is not None:
        settings["dtype"] = np.dtype(settings["dtype"]).name
    settings["optimizer"] = rule = rule | options
    rate = rule.pop("lr") if callable(rule.get("lr")) else None
    if rate and settings.get("schedule"):
        raise Invalid("Give either an Optax schedule as `lr`, or `schedule`, not both.")
    return Remote(_Host(client or Client(url, token), id, worker, settings), rate)


class Remote(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """What `remote` returns. Its methods take its state, or that of a chain which holds it."""

    _host: _Host

    def __new__(cls, host: _Host, rate: Callable[[Any], Any] | None) -> Self:
        def init(params: Tree) -> RemoteState:
            return _on_host(host.create, _STATE, _named(params))

        def update(
            updates: Tree, state: RemoteState, params: Tree = None, **extra: Any
        ) -> tuple[Tree, RemoteState]:
            # A chain hands every extra argument to every member, so the rest are not ours.
            extra = {"loss": extra.get("value"), **extra}
            options = {name: extra[name] for name in _EXTRAS if extra.get(name) is not None}
            if rate and "lr" not in options:
                options["lr"] = rate(state.calls // (host.settings.get("accumulate") or 1))
            grads, held = _named(updates), None if params is None else _named(params)
            shapes = {
                name: _Shaped(grad.shape, (held or grads).get(name, grad).dtype)
                for name, grad in grads.items()
            }
            deltas, state = _on_host(host.update, (shapes, _STATE), state, grads, held, options)
            return _unnamed(deltas, updates), state

        self: Self = super().__new__(cls, init, update)
        self._host = host
        return self

    def session(self, state: Tree) -> Session:
        """The session, to `save`, `patch`, `metric`, `leave` or `delete`. Do not step it."""
        return self._host.session(self._own(state))

    def load(self, state: Tree, params: Tree, view: str | None = None) -> Tree:
        """The session's parameters, in the form of `params`; `view="eval"` for those to ship."""
        own, like = self._own(state), _named(params)
        if view is None:
            found = self._host.mirror(own, like).load(like)
        else:
            found = self._host.session(own).params(view)
        return _unnamed({name: jnp.array(found[name], like[name].dtype) for name in like}, params)

    def restore(self, state: Tree, checkpoint: Source) -> Tree:
        """Put the session back to a checkpoint, even if it is gone, and return the new state."""
        own = self._own(state)
        restored = jax.tree.map(jnp.asarray, self._host.restore(own, checkpoint))
        return jax.tree.map(
            lambda node: restored if node is own else node, state, is_leaf=_is_state
        )

    def _own(self, state: Tree) -> RemoteState:
        found: list[RemoteState] = list(filter(_is_state, jax.tree.leaves(state, _is_state)))
        if len(found) != 1:
            raise Invalid(f"This state holds {len(found)} remote optimizers; pass a part with one.")
        return found[0]


class _Host:
    """The side of a transformation that runs outside XLA, on NumPy arrays."""

    def __init__(
        self, client: Client, id: str | None, worker: str | int | None, settings: dict[str, Any]
    ) -> None:
        self.settings = settings
        self._client = client
        self._id = id
        self._worker = worker
        self._checksum = zlib.crc32(to_json(settings, sort_keys=True).encode()) >> 1
        self._mirrors: dict[str, Mirror] = {}
        self._attaching = threading.Lock()

    def create(self, params: Tensors) -> RemoteState:
        if not params:  # As for a label of optax.partition that no tensor has.
            return self._state("", Mark(0, 0))
        defaults: dict[str, Any] = {"dtype": session_dtype(params.values())}
        if self._id is None:
            defaults["ttl_seconds"] = _FORGOTTEN_AFTER
        settings = defaults | self.settings
        theirs = {name: np.array(array, settings["dtype"]) for name, array in params.items()}
        session = self._client.create(theirs, id=self._id, worker=self._worker, **settings)
        mirror = self._mirrors[session.id] = Mirror(session, theirs, params)
        return self._state(session.id, mirror.mark)

    def update(
        self, state: RemoteState, grads: Tensors, params: Tensors | None, options: Tensors
    ) -> tuple[Tensors, RemoteState]:
        if not grads:
            return {}, state
        if state.settings != self._checksum:
            raise Invalid(
                "This state comes from a remote() with other settings, which its session keeps. "
                "Use the same ones, and change them with optimizer.session(state).patch(...)."
            )
        mirror = self.mirror(state, params)
        updates, mark = mirror.update(_mark(state), grads, params, options)
        return {name: updates[name] for name in grads}, self._state(mirror.session.id, mark)

    def session(self, state: RemoteState) -> Session:
        mirror = self._mirrors.get(_id(state))
        return mirror.session if mirror else self._client.session(_id(state), worker=self._worker)

    def mirror(self, state: RemoteState, params: Tensors | None) -> Mirror:
        with self._attaching:
            if (mirror := self._mirrors.get(_id(state))) is None:
                mirror = self._mirrors[_id(state)] = self._attach(state)
        _check_shapes(mirror.session, params)
        return mirror

    def restore(self, state: RemoteState, checkpoint: Source) -> RemoteState:
        session = self._client.restore(checkpoint, id=_id(state), worker=self._worker, replace=True)
        mirror = self._mirrors[session.id] = Mirror(session, session.params())
        return self._state(session.id, mirror.mark)

    def _attach(self, state: RemoteState) -> Mirror:
        """Go on from a state that another process saved."""
        session = self.session(state)
        mirror = Mirror(session, session.params())
        if mirror.mark.step != state.step:
            raise StepConflict(
                f"This state is from step {state.step} of the session {quoted(session.id)}, which "
                f"is at step {mirror.mark.step}. Go back with optimizer.restore(state, checkpoint),"
                " or go on from there by giving remote() that id and calling init.",
                step=mirror.mark.step,
            )
        mirror.mark = _mark(state)
        return mirror

    def _state(self, id: str, mark: Mark) -> RemoteState:
        padded = np.frombuffer(id.encode().ljust(_LONGEST_ID, b"\0"), np.uint8)
        return RemoteState(padded, *map(np.int32, (*mark, self._checksum)))


def _on_host(function: Callable[..., T], shapes: Any, *arguments: Any) -> T:
    """Call `function` with NumPy arrays, now or whenever the code being traced runs."""

    def with_arrays(*arguments: Any) -> T:
        return function(*jax.tree.map(np.asarray, arguments))

    # While tracing, even a new constant is a tracer.
    if any(isinstance(x, jax.core.Tracer) for x in (jnp.zeros(()), *jax.tree.leaves(arguments))):
        # Each call takes the state from the one before, which orders them without `ordered`.
        return io_callback(with_arrays, shapes, *arguments)  # type: ignore[no-any-return]
    return jax.tree.map(jnp.array, with_arrays(*arguments))  # type: ignore[no-any-return]


def _named(tree: Tree) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name, array = _name(path), jnp.asarray(leaf)
        if name in named:
            raise Invalid(f"Two tensors are both named {quoted(name)}. Rename one.")
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise Invalid(
                f"{quoted(name)} holds {array.dtype} values, and only real floats can be "
                "optimized. Leave it out, as with optax.masked."
            )
        named[name] = array
    return dict(sorted(named.items()))  # As a callback gets them, so that the layout is the same.


def _unnamed(tensors: Mapping[str, Any], like: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: tensors[_name(path)], like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or LONE_NAME


def _check_shapes(session: Session, params: Tensors | None) -> None:
    if params is None:
        return
    shapes = dict(zip(session.layout.names, session.layout.shapes, strict=True))
    if odd := shapes.items() ^ {name: array.shape for name, array in params.items()}.items():
        raise Invalid(f"The parameters differ from the session's at {quoted(min(odd)[0])}.")


def _is_state(node: Any) -> bool:
    return isinstance(node, RemoteState)


def _id(state: RemoteState) -> str:
    return np.asarray(state.id).tobytes().rstrip(b"\0").decode()


def _mark(state: RemoteState) -> Mark:
    return Mark(int(state.calls), int(state.step))
