"""An Optax transformation whose state lives in a Gradwire session."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]

from gradwire.bounds import Setting, to_setting
from gradwire.client import Client
from gradwire.jax.bundles import Bundles
from gradwire.jax.callback import Shaped, on_host
from gradwire.jax.host import Host
from gradwire.jax.lossy_state import LossyState, SavedError, state_has_error
from gradwire.jax.placement import calling_devices, copy_like, placed_like, varying_like
from gradwire.jax.state import STATE_SHAPES, RemoteState
from gradwire.protocol.errors import Invalid, quoted
from gradwire.session import Session
from gradwire.settings import chosen_name
from gradwire.transport.endpoint import Urls
from gradwire.transport.files import Source
from gradwire.trees import LONE_NAME, Tree

State = RemoteState | LossyState

_SETTINGS = {"accumulate", "clip", "dtype", "ema", "groups", "reduce", "schedule", "ttl_seconds"}
_SETTINGS |= {"bounds", "privacy", "shards", "stop", "tags", "wire", "workers"}
_STEP_OPTIONS = ("loss", "lr", "weight")


def remote(
    optimizer: str | Mapping[str, Any] = "adam",
    *,
    client: Client | None = None,
    url: Urls | None = None,
    token: str | None = None,
    id: str | None = None,
    worker: str | int | None = None,
    resume: bool | None = None,
    **options: Any,
) -> Remote:
    """An optimizer that runs on a Gradwire service. Nothing is sent before `init`.

    Args:
        optimizer: A name, or a dict of the name and options.
        client: The client to use, or else one is made from `url` and `token`.
        id: The session that `init` creates or joins. By default each `init` makes a new one,
            which expires after 30 days without a step.
        resume: What to do if that session has had updates, and no saved state is passed or
            restored before the first update. True goes on from the session's weights, and False
            starts over from the caller's. With neither, the caller must hold the session's.
        options: The session's settings (`schedule`, `clip`, `workers`, ...) and the optimizer's
            options, under torch's names. `lr`, or `learning_rate`, may be an Optax schedule.
    """
    rule: dict[str, Any] = {"name": optimizer} if isinstance(optimizer, str) else dict(optimizer)
    settings = {name: options.pop(name) for name in _SETTINGS & options.keys()}
    if "learning_rate" in options and "lr" not in options:
        options["lr"] = options.pop("learning_rate")
    if settings.get("dtype") is not None:
        settings["dtype"] = np.dtype(settings["dtype"]).name
    if settings.get("bounds") is not None:
        settings["bounds"] = _bounds_setting(settings["bounds"])
    settings["optimizer"] = rule = rule | options
    rate = rule.pop("lr") if callable(rule.get("lr")) else None
    if rate and settings.get("schedule"):
        raise Invalid("Give either an Optax schedule as `lr`, or `schedule`, not both.")
    if rate and chosen_name(rule) == "lbfgs":
        raise Invalid("lbfgs finds each step's length itself, so it takes no schedule as `lr`.")
    if client is not None and (url, token) != (None, None):
        raise Invalid("Give either `client`, or `url` and `token`.")
    return Remote(Host(client or Client(url, token), id, worker, resume, settings), rate)


class Remote(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The Optax transformation that `remote` returns.

    Its methods take its state, or the state of a chain that contains it.
    """

    _host: Host

    def __new__(cls, host: Host, rate: Callable[[Any], Any] | None) -> Self:
        def init(params: Tree) -> State:
            named, create = _named(params), partial(host.create, devices=calling_devices())
            place = on_host(create, STATE_SHAPES, Bundles.of(named))
            state: State = place
            if state_has_error(host.settings.get("wire")):
                nbytes = sum(leaf.size for leaf in named.values()) * host.dtype_for(named).itemsize
                state = LossyState(place, jax.tree.map(jnp.zeros_like, SavedError.of(None, nbytes)))
            return jax.tree.map(lambda field: varying_like(field, *named.values()), state)  # type: ignore[no-any-return]

        def update(
            updates: Tree, state: State, params: Tree = None, **extra: Any
        ) -> tuple[Tree, State]:
            place, error = _parts(state)
            # A chain passes every extra argument to every member, so unknown ones are ignored.
            extra = {"loss": extra.get("value"), **extra}
            options = {name: extra[name] for name in _STEP_OPTIONS if extra.get(name) is not None}
            if rate and "lr" not in options:
                options["lr"] = rate(place.calls // (host.settings.get("accumulate") or 1))
            grads, held = _named(updates), None if params is None else _named(params)
            likes = [(held or grads).get(name, grad) for name, grad in grads.items()]
            pairs = list(zip(grads.values(), likes, strict=True))
            shapes = [Shaped(grad.shape, like.dtype) for grad, like in pairs]
            changes, after, error = on_host(
                partial(host.update, devices=calling_devices()),
                (shapes, STATE_SHAPES, error),
                *(place, Bundles.of(grads), options),
                params=None if held is None else Bundles.of(held),
                error=error,
            )
            deltas = {
                name: varying_like(placed_like(change, like), grad)
                for name, change, (grad, like) in zip(grads, changes, pairs, strict=True)
            }
            following = LossyState(after, error) if error else after
            return _as_tree_like(deltas, updates), jax.tree.map(varying_like, following, state)

        self: Self = super().__new__(cls, init, update)
        self._host = host
        return self

    def session(self, state: Tree) -> Session:
        """The session, to `save`, `patch`, `metric`, `leave` or `delete`."""
        place, error = self._own(state)
        return self._host.session(_single_state(place), error and partial(_single_error, error))

    def count(self, state: Tree) -> int:
        """How many times the run has called `update`: where a loop that resumes should start."""
        return int(self._place(state).calls)

    def load(self, state: Tree, params: Tree, view: str | None = None) -> Tree:
        """The session's parameters, in the form of `params`; `view` is "eval" or "best".

        If the run is about to start over, these are `params` themselves.
        """
        like = _named(params)
        if (found := self._host.load(self._place(state), like, view)) is None:
            return params
        return _as_tree_like({name: copy_like(found[name], like[name]) for name in like}, params)

    def restore(self, state: Tree, checkpoint: Source) -> Tree:
        """Put the session back to a checkpoint, even if it is gone, and return the new state."""
        place, feedback = self._host.restore(self._place(state), checkpoint)

        def replaced(node: Tree) -> Tree:
            if not _is_state(node):
                return node
            new: State = place
            if error := _parts(node)[1]:
                new = LossyState(place, SavedError.of(feedback, np.shape(error.values)[-1]))
            return jax.tree.map(
                lambda field, old: jnp.broadcast_to(field, np.shape(old)), new, node
            )

        return jax.tree.map(replaced, state, is_leaf=_is_state)

    def _place(self, state: Tree) -> RemoteState:
        return _single_state(self._own(state)[0])

    def _own(self, state: Tree) -> tuple[RemoteState, SavedError | None]:
        found: list[State] = list(filter(_is_state, jax.tree.leaves(state, _is_state)))
        if len(found) != 1:
            raise Invalid(f"This state holds {len(found)} remote optimizers; pass a part with one.")
        return _parts(found[0])


def _bounds_setting(given: Any) -> Setting:
    """The tensors are not known before `init`, so sides without a name hold for each of them."""
    return to_setting(given if isinstance(given, Mapping) else {"*": given}, {})


def _parts(state: State) -> tuple[RemoteState, SavedError | None]:
    return (state.place, state.error) if isinstance(state, LossyState) else (state, None)


def _single_state(state: RemoteState) -> RemoteState:
    """The one state that all devices hold. Raises if they hold different ones.

    `pmap` stacks a copy for each device, and `shard_map` can hide different copies in one array.
    """
    copies = [
        np.concatenate([np.reshape(part, (-1, *like.shape)) for part in _on_each_device(field)])
        for field, like in zip(state, STATE_SHAPES, strict=True)
    ]
    if any((field != field[0]).any() for field in copies):
        raise Invalid(
            "These are several states with a session each. Pass one member's, or give remote() an "
            "`id` so that the devices share one."
        )
    return RemoteState(*(field[0] for field in copies))


def _single_error(error: SavedError) -> SavedError:
    """The first of the copies that `pmap` has stacked, or the only one."""
    return SavedError(*(field[(0,) * (field.ndim - 1)] for field in map(np.asarray, error)))


def _on_each_device(array: Any) -> list[Any]:
    is_copied = isinstance(array, jax.Array) and array.is_fully_replicated
    return jax.device_get([s.data for s in array.addressable_shards] if is_copied else [array])  # type: ignore[no-any-return]


def _named(tree: Tree) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = _name(path)
        # Copy, as a NumPy array may change later.
        array = leaf if isinstance(leaf, jax.Array) else jnp.array(leaf)
        if name in named:
            raise Invalid(f"Two tensors are both named {quoted(name)}. Rename one.")
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise Invalid(
                f"{quoted(name)} holds {array.dtype} values, and only real floats can be "
                "optimized. Leave it out, as with optax.masked."
            )
        named[name] = array
    # A session's tensors are in this order, whatever the order of the tree.
    return dict(sorted(named.items()))


def _as_tree_like(tensors: Mapping[str, Any], like: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: tensors[_name(path)], like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or LONE_NAME


def _is_state(node: Any) -> bool:
    return isinstance(node, State)
