"""`LocalRounds.session`: the calls of a session, made safe for a model that trains by itself."""

from collections import deque
from typing import Any

import numpy as np

from gradwire.adapter import Adapter, Phase
from gradwire.local_rounds.model import Model
from gradwire.local_rounds.opening import is_module, open_model
from gradwire.local_rounds.start import RoundStart
from gradwire.local_rounds.streaming.settings import in_updates
from gradwire.local_rounds.streaming.stream import Stream
from gradwire.session import Document, Session
from gradwire.transport import files
from gradwire.trees import Structure

_POSITION = ("next_step", "stamp", "last", "is_settled", "rounding_error")
_AFTER_EXCHANGE = (*_POSITION, "params", "metric", "history", "checkpoint", "save", "fork")


class RoundsSession:
    """Has all the calls of a `Session`. Its `load` and `set_params` also take a torch module.

    When given the model itself, those two start a new round. Otherwise the jump in its weights
    would count as training. A call whose result depends on an exchange in the background waits
    for that first.
    """

    def __init__(self, adapter: Adapter, start: RoundStart, stream: Stream | None) -> None:
        self._adapter, self._start, self._stream = adapter, start, stream
        self.joined = adapter.session.joined
        self._attach()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _AFTER_EXCHANGE:
            self._wait()
        return getattr(self._adapter.session if name in _POSITION else self._handle, name)

    def __repr__(self) -> str:
        return repr(self._adapter.session)

    def load(self, params: Any, view: str | None = None) -> None:
        """Copy the service's parameters into `params`."""
        start, view = self._start, None if view == "train" else view
        self._wait()
        start.model.refresh()
        if view is None and params is start.model.source:
            self._pull()
            return
        module = open_model(params, start.layout.names) if is_module(params) else None
        arrays = self._by_name(module or params)
        if view is None and self._is_model(arrays):
            self._pull()
            for name, array in arrays.items():  # Some may be the model's, and others not.
                if array is not None:
                    array[...] = start.named[name]
        else:
            self._handle.load(arrays, view)
        if module:
            deque(module.write_back(), 0)

    def set_params(self, params: Any) -> None:
        """Replace the service's parameters, keeping the outer optimizer's state."""
        model = self._start.model
        self._wait()
        model.refresh()
        is_model = params is model.source
        if is_model or is_module(params):
            params = model if is_model else open_model(params, model.names)
        arrays = self._by_name(params)
        starts_round = is_model or self._is_model(arrays)
        if starts_round:  # The upload below may put other weights in the model.
            arrays = {name: array.copy() for name, array in arrays.items() if array is not None}
        self._upload_pending()
        self._handle.set_params(arrays)
        if starts_round:
            self._pull()

    def restore(self, checkpoint: files.Source) -> None:
        """Put the session back to a checkpoint. Then call `load`, or the next round is dropped."""
        self._wait()
        self._start.model.refresh()
        self._upload_pending()
        self._handle.restore(checkpoint)

    def patch(self, **settings: Any) -> Document:
        """Change settings from the next update on, and return the session's description."""
        if self._stream:
            settings = in_updates(settings, self._stream.plan, self._adapter.session.settings)
        if settings.keys() != {"workers"}:  # The exchange may be waiting for this very change.
            self._wait()
        return self._handle.patch(**settings)

    def leave(self, worker: str | int | None = None) -> None:
        """Stop the others waiting for this worker, or for the one named."""
        if worker is None or str(worker) == self._handle.worker:
            self._wait()  # A difference that arrived afterwards would join the team again.
        self._handle.leave(worker)

    def _wait(self) -> None:
        if self._stream:
            self._stream.wait()

    @property
    def _handle(self) -> Session:
        if self._attached_to is not self._adapter.session:  # An upload replaced the session.
            self._attach()
        return self._attached

    def _attach(self) -> None:
        adapter = self._adapter

        def follow_patch(*_: object) -> None:
            adapter.session.info()  # Steps depend on `clip` and on the workers' timeout.

        self._attached, self._attached_to = adapter.handle(follow_patch), adapter.session

    def _pull(self) -> None:
        start, stream = self._start, self._stream
        if stream:
            stream.drop()
        self._upload_pending()
        self._adapter.take()
        if not start.moved:
            start.copy_into_model()
        start.unreported = None
        if stream:
            stream.align()

    def _upload_pending(self) -> None:
        """Upload a loaded state, or start over, now. Later, that would undo the user's call."""
        adapter = self._adapter
        if (adapter.phase is Phase.LOADED or adapter.resume is False) and not adapter.prepare():
            self._start.is_void = True

    def _by_name(self, tree: Any) -> dict[str, Any]:
        layout = self._start.layout
        if isinstance(tree, Model):  # Another module may have more tensors than the session.
            named = tree.named()
            return {name: named.get(name) for name in layout.names}
        leaves = Structure(layout, ordered=True).leaves(tree, are_params=True)
        return dict(zip(layout.names, leaves, strict=True))

    def _is_model(self, arrays: dict[str, Any]) -> bool:
        pairs = zip(arrays.values(), self._start.model.arrays, strict=True)
        return any(isinstance(a, np.ndarray) and np.may_share_memory(a, own) for a, own in pairs)
