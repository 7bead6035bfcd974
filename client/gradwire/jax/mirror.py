"""Updates for a caller whose arrays are immutable, and which may change them as it likes."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import buffers, packing
from gradwire.protocol.errors import Conflict, Invalid, StepConflict, quoted
from gradwire.protocol.layout import Array, Packed
from gradwire.session import Session
from gradwire.stepping.replies import ParamsReplaced

Tensors = Mapping[str, Array]


class Mark(NamedTuple):
    """How far a caller has come: the gradients or rounds so far, and the session's `step`."""

    calls: int
    step: int


class _Update(NamedTuple):
    start: Mark
    gradient: Packed
    options: Tensors
    updates: Tensors


class _Loaded(NamedTuple):
    """Parameters that the caller was given. It may go on from them, or only look at them."""

    session: Session
    theirs: Tensors


class Mirror:
    """A copy of the session's parameters, and of what the caller should be holding.

    The two differ where the caller's type is narrower than the session's. Each update makes up
    the difference, so that changes too small for that type still add up.
    """

    def __init__(self, session: Session, theirs: Tensors, held: Tensors | None = None) -> None:
        """`theirs` are the session's parameters, and `held` the caller's, if they are known."""
        self.session = session
        settings = session.settings
        self.mark = Mark(_calls_in(settings), session.next_step)
        self._is_shared = bool(settings.get("workers"))
        self._theirs = self._held = theirs
        self._must_load = False
        self._loaded: _Loaded | None = None
        self._latest: _Update | None = None
        self._lock = threading.Lock()  # Under pmap, each device sends the same update.
        if held is not None:
            self._held = _cast(theirs, held)
            self._must_load = not _same(held, self._held)

    def load(self, attached: Session) -> Tensors:
        """The session's parameters as they now are. `attached` is a new handle on it."""
        theirs: Tensors = attached.params()
        is_unmoved = attached.next_step == self.session.next_step and _same(theirs, self._theirs)
        self._loaded = _Loaded(self.session if is_unmoved else attached, theirs)
        return theirs

    def update(
        self, start: Mark, grads: Tensors, params: Tensors | None, options: Mapping[str, Any]
    ) -> tuple[Tensors, Mark]:
        """What to add to the parameters. The latest update may be asked for again."""
        with self._lock:
            if start == self.mark:
                self._advance(grads, params, options)
            elif not self._is_repeat(start, grads, params, options):
                raise StepConflict(
                    "This optimizer state has been used already, and a remote one cannot go back. "
                    "Pass the state that the latest update returned. In place of "
                    "optax.MultiSteps, use accumulate=. Under vmap, give init stacked parameters, "
                    "so that each member has a session.",
                    step=self.mark.step,
                )
            assert self._latest
            return self._latest.updates, self.mark

    def _advance(self, grads: Tensors, params: Tensors | None, options: Mapping[str, Any]) -> None:
        handle = self.session
        if self._loaded:
            self._go_on_from(self._loaded, grads, params)
        if params is not None:
            self._follow(params)
        if self._must_load:
            raise self._out_of_step()
        held, before, layout = self._held, self._theirs, self.session.layout
        try:
            deltas = self.session.step({**dict.fromkeys(before), **grads}, **options)
            after = layout.split(buffers.empty(layout.size, layout.dtype))
            for name, array in after.items():
                np.add(before[name], deltas[name], out=array)
        except ParamsReplaced as replaced:
            before = after = replaced.params
            deltas = dict.fromkeys(after, 0)
        updates, self._held = {}, dict(after)
        for name, array in held.items():
            dtype = (params or grads).get(name, array).dtype
            if array is before[name] and dtype == array.dtype:
                updates[name] = deltas[name]
            else:
                updates[name] = np.asarray(before[name] - array + deltas[name], dtype)
                moved = np.asarray(array + updates[name], array.dtype)
                self._held[name] = _keep(moved, after[name])
        self._latest = _Update(self.mark, packing.pack(layout, grads), _copy(options), updates)
        step, reply = self.session.next_step, self.session.last
        calls = self.mark.calls + (step - self.mark.step if self._is_shared else 1)
        self._theirs, self.mark = after, Mark(calls, step)
        # Another worker may have restored the session. This comes last, since asking can fail.
        if self._is_shared and not (self.session is handle and reply and reply.applied):
            self.mark = Mark(_calls_in(self.session.info()), step)

    def _go_on_from(self, loaded: _Loaded, grads: Tensors, params: Tensors | None) -> None:
        """If the caller has taken those parameters."""
        if params is None and loaded.session is not self.session and not self._must_load:
            raise Invalid(
                "Give this update `params`, which show whether you took those that load returned."
            )
        held = _cast(loaded.theirs, {**loaded.theirs, **(params or grads)})
        # A caller that is alone may also have taken them and made a change of its own.
        is_taken = (
            params is None or _same(params, held) or not (self._is_shared or self._holds(params))
        )
        if is_taken:
            self.session, self._theirs = loaded
            self._held, self._must_load = held, False
        self._loaded = None

    def _holds(self, params: Tensors) -> bool:
        return not self._must_load and _same(params, _cast(self._held, params))

    def _follow(self, params: Tensors) -> None:
        """Tell the service of whatever else has changed the parameters, as decay needs them."""
        held = _cast(self._held, params)
        if not _same(params, held):
            if self._must_load or self._is_shared:
                raise self._out_of_step()
            theirs = {
                name: np.where(params[name] == held[name], array, params[name].astype(array.dtype))
                for name, array in self._theirs.items()
            }
            self.session.set_params(theirs)
            self._theirs = theirs
            held = {name: _keep(params[name], array) for name, array in theirs.items()}
        self._held, self._must_load = held, False

    def _is_repeat(
        self, start: Mark, grads: Tensors, params: Tensors | None, options: Tensors
    ) -> bool:
        if (latest := self._latest) is None or latest.start != start:
            return False
        if params is not None:
            moved = {name: array + latest.updates[name] for name, array in params.items()}
            if not _same(moved, self._held):
                return False
        sent, given = map(
            packing.unpack, (latest.gradient, packing.pack(self.session.layout, grads))
        )
        return _same(given, sent) and _same(options, latest.options)

    def _out_of_step(self) -> Conflict:
        return Conflict(
            f"These are not the parameters of the session {quoted(self.session.id)}, which this "
            "caller joined or shares. Take those with params = optimizer.load(state, params), "
            "and change them only by adding the updates."
        )


def _calls_in(info: Mapping[str, Any]) -> int:
    return int(info["updates"] * info["accumulate"])


def _cast(tensors: Tensors, like: Tensors) -> Tensors:
    return {name: array.astype(like[name].dtype, copy=False) for name, array in tensors.items()}


def _keep(held: Array, theirs: Array) -> Array:
    """A copy of `held`. Where `theirs` is one, that says that there is nothing to make up."""
    return theirs if held.dtype == theirs.dtype and np.array_equal(held, theirs) else held.copy()


def _copy(tensors: Tensors) -> Tensors:
    return {name: np.array(array) for name, array in tensors.items()}


def _same(some: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    return some.keys() == others.keys() and all(
        np.array_equal(array, others[name]) or array.tobytes() == others[name].tobytes()  # NaN
        for name, array in some.items()
    )
