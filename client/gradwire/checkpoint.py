"""A session's checkpoint file, opened so that an adapter can read it, change it and put it back."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from gradwire.client import Client
from gradwire.protocol import safetensors
from gradwire.protocol.errors import Conflict, Invalid, NotFound, StoreFull, TooLarge, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.session import Document, Session
from gradwire.settings import with_shards
from gradwire.stepping import saved_error
from gradwire.stepping.held_params import checksum
from gradwire.transport.link import to_json

_PARAMS = "params/"
_CHECKSUM = f"{saved_error.FOLDER}params_crc32"
ROUNDING_ERRORS = ("carry/", saved_error.FOLDER)
"""The folders of entries that hold the service's rounding error and the caller's."""
SEARCH = ("best/", "solver/")
"""The folders of a run that looks for a minimum. They go with the ledger's `descent`."""
_TOKENS_END = (
    "The session %s is made again, since its tensors or settings have changed. That ends its %d "
    "tokens, so give their holders new ones."
)
_log = logging.getLogger("gradwire")


@dataclass
class Checkpoint:
    """The contents of a checkpoint file. One that has only `settings` is a run not yet begun."""

    settings: Document
    """The settings as `create` takes them, without `shapes` and `dtype`."""
    params: dict[str, Array] = field(default_factory=dict)
    entries: dict[str, Array] = field(default_factory=dict)
    """All other tensors, by their names in the file, such as `state/exp_avg/w`."""
    updates: int = 0
    ledger: str | None = None
    """The counters, the schedule's progress and the history's outline, as the service wrote."""
    history: str | None = None
    """The full history. Without it, a session keeps what it has of the same run."""
    is_downloaded: bool = False
    """Whether the service wrote it, in which case even tensors never stepped have entries."""
    only_at_step: int | None = None
    """If set, restoring a session that is at another step raises `StepConflict`."""
    spending: str | None = None
    """The privacy that an earlier session of its id has spent, which it takes on too."""
    earlier_history: str | None = None
    """That session's history, of which it takes on what is of the same run."""

    @classmethod
    def read(cls, file: bytes) -> Self:
        """Parse a checkpoint file. The arrays are read-only views of `file`."""
        arrays, metadata = safetensors.load(file)
        if "settings" not in metadata:
            raise Invalid("This file is not a Gradwire checkpoint: its metadata has no settings.")
        settings = json.loads(metadata["settings"])
        ledger = metadata.get("ledger")
        return cls(
            {key: value for key, value in settings.items() if key not in ("shapes", "dtype")},
            {key.removeprefix(_PARAMS): a for key, a in arrays.items() if key.startswith(_PARAMS)},
            {key: array for key, array in arrays.items() if not key.startswith(_PARAMS)},
            int(metadata.get("updates") or updates_in(ledger)),
            ledger,
            metadata.get("history"),
            is_downloaded=True,
        )

    def file(self, layout: Layout) -> bytes:
        """The bytes of the file. A session restored from it numbers its history from `updates`."""
        metadata = {
            "gradwire_format": "1",
            "settings": to_json(self.settings | layout_settings(layout)),
            "updates": str(self.updates),
        }
        for key in ("ledger", "history", "only_at_step", "spending", "earlier_history"):
            if (value := getattr(self, key)) is not None:
                metadata[key] = str(value)
        params = {_PARAMS + name: array for name, array in self.params.items()}
        return b"".join(safetensors.dump(params | self.entries, metadata))

    def restore(
        self, client: Client, id: str, layout: Layout, creation: Document, worker: str | int | None
    ) -> Session:
        """Make the session `id` hold this checkpoint, whatever it holds now. It is safe to repeat.

        Afterwards, a `create` with the settings in `creation` joins the session, so that the same
        script can resume it. The shards are those of `creation`, whatever the saved run had.
        """
        create = partial(client.create, id=id, **layout_settings(layout), **creation)
        restore = partial(client.restore, id=id, worker=worker, replace=True)
        kept = replace(self, settings=with_shards(self.settings, creation.get("shards")))
        file = kept.file(layout)
        try:
            create()
            return restore(file)
        except Conflict:
            if creation.get("workers"):  # Recreating it would cut off the other workers.
                raise
        if self.updates and self.ledger is None:
            with suppress(Conflict):  # Keep the session's history, unless its shapes differ.
                kept = self.read(restore(file).checkpoint())
                kept.settings = with_shards(kept.settings, creation.get("shards"))
        with suppress(NotFound):
            kept = kept._succeeding(client.session(id))
        file = kept.file(layout)
        # A session's shapes and creation settings cannot change, so delete it and create it again.
        # A temporary session keeps the run safe meanwhile.
        draft = client.restore(file)
        with suppress(NotFound):
            _delete_to_remake(client.session(id))
        try:
            create()
            session = restore(file)
        except (TooLarge, StoreFull):
            # A run that has grown may fit once but not twice, and its id must not be left empty.
            draft.delete()
            create()
            return restore(file)
        draft.delete()
        return session

    def _succeeding(self, old: Session) -> Self:
        """A copy that keeps the history and privacy account of `old`, soon to be deleted."""
        promised, lacks_history = old.settings.get("privacy"), self.ledger and not self.history
        if not (promised or lacks_history):
            return self
        if (
            promised
            and float((self.settings.get("privacy") or {}).get("delta", 0)) != promised["delta"]
        ):
            raise Conflict(
                f"The session {quoted(old.id)} has privacy with a delta of {promised['delta']:g}, "
                "which a run under its id must keep. Give that, or use another id."
            )
        last = self.read(old.checkpoint(history=bool(lacks_history)))
        spending = _parsed(last.ledger).get("spending")
        return replace(
            self, spending=spending and json.dumps(spending), earlier_history=last.history
        )

    def tied_to_params(self, layout: Layout) -> Self:
        """A copy that records which parameters its rounding errors or its search belong to.

        An adapter may save the state apart from the parameters, and be given others with it.
        """
        has_errors = any(key.startswith(ROUNDING_ERRORS) for key in self.entries)
        if not (self.params and (has_errors or has_search(self.ledger))):
            return self
        crc = checksum(self.params[name] for name in layout.names)
        return replace(self, entries=self.entries | {_CHECKSUM: np.array(crc, np.int64)})

    def entries_for(self, params: Array) -> dict[str, Array]:
        """The entries to go on with from these flat parameters: no rounding errors of others."""
        saved = self.entries.get(_CHECKSUM)
        if saved is None or saved == checksum([params]):
            return self.entries
        tied = (*ROUNDING_ERRORS, *SEARCH)
        return {key: array for key, array in self.entries.items() if not key.startswith(tied)}

    def with_params(self, layout: Layout, params: Array) -> Self:
        """A copy that goes on from these flat parameters. From others, a search starts afresh."""
        entries = self.entries_for(params)
        ledger = self.ledger if entries is self.entries else without_search(self.ledger)
        return replace(self, params=layout.split(params), entries=entries, ledger=ledger)

    def has_state_of(self, other: "Checkpoint") -> bool:
        """Whether this looks like a copy of `other`.

        Only this one's entries are compared, since a state that torch wrote lacks some.
        """
        if (
            self.ledger
            and other.ledger
            and _parsed(self.ledger)["stamps"] == _parsed(other.ledger)["stamps"]
        ):
            return True
        shared = {k: a for k, a in self.entries.items() if not k.startswith(saved_error.FOLDER)}
        return bool(shared) and all(
            key in other.entries and np.array_equal(array, other.entries[key])
            for key, array in shared.items()
        )

    @property
    def accumulated(self) -> int:
        """The number of gradients that have been accumulated towards the next update."""
        return int(_parsed(self.ledger).get("window", {}).get("count", 0))

    @property
    def count(self) -> int:
        """How many gradients, or rounds of them, its run has had."""
        return int(self.updates * (self.settings.get("accumulate") or 1) + self.accumulated)

    @property
    def step(self) -> int:
        """The `step` of the session that it was downloaded from."""
        return int(_parsed(self.ledger).get("step", 0))

    @property
    def updated_at(self) -> float | None:
        return _parsed(self.ledger).get("updated_at")


def layout_settings(layout: Layout) -> Document:
    """A layout as the `shapes` and `dtype` settings of a creation or a checkpoint."""
    shapes = [{"name": n, "shape": s} for n, s in zip(layout.names, layout.shapes, strict=True)]
    return {"shapes": shapes, "dtype": layout.dtype.name}


def updates_in(ledger: str | None) -> int:
    return int(_parsed(ledger).get("updates", 0))


def has_search(ledger: str | None) -> bool:
    return bool(_parsed(ledger).get("descent"))


def without_search(ledger: str | None) -> str | None:
    if not has_search(ledger):
        return ledger
    return json.dumps({key: value for key, value in _parsed(ledger).items() if key != "descent"})


def _delete_to_remake(session: Session) -> None:
    tokens = []
    with suppress(NotFound):  # Release 0.1.0 has no such route.
        tokens = session.tokens()
    session.delete()
    if tokens:
        _log.warning(_TOKENS_END, session.id, len(tokens))


def _parsed(ledger: str | None) -> Document:
    return dict(json.loads(ledger or "{}"))
