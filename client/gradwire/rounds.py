"""Local training rounds: train alone for a while, send the difference, take the outer step."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, SupportsFloat

import numpy as np

from gradwire.client import Client
from gradwire.protocol.errors import Invalid, Refused, quoted, suggestion
from gradwire.protocol.layout import Array
from gradwire.stepping.replies import StepReply
from gradwire.trees import Tree, is_float, name_leaves, session_dtype

METHODS: dict[str, dict[str, Any]] = {
    "fedavg": {"name": "sgd", "lr": 1.0},
    "fedadam": {"name": "adam", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
    "fedyogi": {"name": "yogi", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
    "diloco": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True},
}
# What torch, Keras and Flax call BatchNorm's statistics.
_STATISTICS = ("*running_mean", "*running_var", "*moving_mean", "*moving_variance", "batch_stats.*")
_CUT_SHORT = "The parameters were replaced during an interrupted sync, so it was not resent."


class LocalRounds:
    """Keeps a model that trains by itself together with the other workers' copies.

    The service's optimizer takes the way back from the trained weights to the round's starting
    point as its gradient.
    """

    def __init__(
        self,
        client: Client,
        params: Tree,
        method: str = "fedavg",
        *,
        optimizer: str | Mapping[str, Any] | None = None,
        buffers: Iterable[str] = (),
        groups: Sequence[Mapping[str, Any]] = (),
        **settings: Any,
    ) -> None:
        """Create or join the session; a joiner's `params` become the session's.

        Args:
            params: NumPy arrays that training changes in place, such as views of torch tensors.
                Those that hold integers or booleans are left alone.
            method: `fedavg`, `fedadam`, `fedyogi` or `diloco`.
            optimizer: Options to change in the method's outer optimizer or, with a `name`, another.
            buffers: Names or patterns of tensors to average and never optimize. BatchNorm's
                statistics are known by their usual names.
            settings: As for `Client.create`: `id`, `worker`, `workers` and so on.
        """
        if (outer := METHODS.get(method.lower())) is None:
            raise Invalid(f"There is no method {quoted(method)}; {suggestion(method, METHODS)}")
        optimizer = {"name": optimizer} if isinstance(optimizer, str) else optimizer or {}
        named = name_leaves(params)
        self._local = _float_arrays(named)
        dtype = settings.setdefault("dtype", session_dtype(self._local.values()))
        self._shared = {name: np.array(array, dtype) for name, array in self._local.items()}
        self._difference: dict[str, Array] | None = None
        """The round that is being ended, until `sync` returns."""
        self._is_sent = False
        self._last_before: StepReply | None = None
        """The session's latest reply before that difference was sent."""
        averaged = _averaged(named, self._local, [buffers] if isinstance(buffers, str) else buffers)
        self.session = client.create(
            self._shared,
            optimizer=dict(optimizer) if "name" in optimizer else {**outer, **optimizer},
            groups=[{"match": averaged, "average": True}, *groups] if averaged else list(groups),
            **settings,
        )
        self._stamp = self._start_round()
        self.session.on_load = self._note_load

    def sync(
        self, *, weight: SupportsFloat | None = None, loss: SupportsFloat | None = None
    ) -> StepReply:
        """End a round, and put the next one's starting point in `params`.

        `weight` is this worker's share, such as its number of examples. After an interruption,
        the next call ends the same round with the same difference.
        """
        reply = self._send(weight, loss)
        # No call follows this one, so Ctrl-C cannot come between ending the round and returning.
        self._stamp, self._difference, self._is_sent = self._start_round(), None, False
        return reply

    def _send(self, weight: SupportsFloat | None, loss: SupportsFloat | None) -> StepReply:
        """Send the round's difference once, and leave the outer step's result in `_shared`."""
        session = self.session
        if session.stamp != self._stamp:  # As by a restore, or a sync that was cut short.
            if session.settings["workers"] and self._difference is None:
                self._difference = self._ways_back()  # The others' progress is not to be undone.
            session.load(self._shared)
            if self._is_sent:
                if session.last is not None and session.last is not self._last_before:
                    return session.last
                return StepReply.unused(session.next_step, _CUT_SHORT)
            self._stamp = session.stamp
        if self._difference is None:
            self._difference = self._ways_back()
        if not self._is_sent:
            self._last_before, self._is_sent = session.last, True
        try:
            return session.update(self._shared, self._difference, weight=weight, loss=loss)
        except Refused:
            if session.is_settled:  # Otherwise an earlier attempt may have counted.
                self._difference, self._is_sent = None, False
            raise

    def _note_load(self, arrays: Sequence[Array]) -> None:
        """A round starts where the model was loaded or set, or the jump would count as training."""
        model = map(self._local.get, self.session.layout.names)
        if any(map(np.may_share_memory, arrays, model)):
            for name, array in self._local.items():
                self._shared[name][...] = array
            self._stamp, self._difference, self._is_sent = "", None, False

    def _ways_back(self) -> dict[str, Array]:
        return {name: self._way_back(name) for name in self._local}

    def _way_back(self, name: str) -> Array:
        local, shared = self._local[name], self._shared[name]
        start = shared.astype(local.dtype, copy=False)  # A narrower model started from a rounding.
        return np.asarray(start.astype(shared.dtype, copy=False) - local.astype(shared.dtype))

    def _start_round(self) -> str:
        """Put the shared model in the caller's arrays, and give the stamp that it has."""
        for name, array in self._local.items():
            array[...] = self._shared[name]
        return self.session.stamp


def _float_arrays(named: Mapping[str, Any]) -> dict[str, Array]:
    for name, leaf in named.items():
        if not isinstance(leaf, np.ndarray) or (is_float(leaf) and not leaf.flags.writeable):
            raise Invalid(
                f"{quoted(name)} must be a writable NumPy array. "
                "For a torch tensor, pass tensor.detach().numpy(), which shares its memory."
            )
        if not (is_float(leaf) or leaf.dtype.kind in "iub"):
            raise Invalid(f"{quoted(name)} holds {leaf.dtype.name} values; use real numbers.")
    return {name: array for name, array in named.items() if is_float(array)}


def _averaged(names: Collection[str], floats: Collection[str], buffers: Iterable[str]) -> list[str]:
    """The patterns that match a tensor of the session."""
    patterns = list(buffers)
    for pattern in patterns:
        if not _matches(pattern, names):
            raise Invalid(
                f"buffers: nothing matches {quoted(pattern)}; {suggestion(pattern, names)}"
            )
    return [pattern for pattern in (*patterns, *_STATISTICS) if _matches(pattern, floats)]


def _matches(pattern: str, names: Collection[str]) -> bool:
    return pattern in names or any(fnmatchcase(name, pattern) for name in names)
