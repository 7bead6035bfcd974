"""A whole session as one safetensors file, with its tensors by name."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from gradwire.protocol import packing, safetensors
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array, Layout, Rows
from gradwire_service.optim import Optimizer
from gradwire_service.sessions import creation, events
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.limits import Limits
from gradwire_service.sessions.params import whole
from gradwire_service.sessions.settings import Settings
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.tensors import START, Tensors
from gradwire_service.sessions.vectors import Vector

_LARGEST_COUNT = 2**52
_FOLDERS = ("params", "state", "carry", "start/params", "start/state", "pending")


def write(state: State) -> list[memoryview]:
    """The file, in pieces that are copies: the session may move on while they are sent.

    An open round is left out. Its gradients are unanswered, so their workers will send them again.
    """
    setup, layout, tensors = state.setup, state.setup.layout, state.tensors
    params = layout.split(tensors.optimizer.params) if state.ledger.has_params else {}
    folders: dict[str, Mapping[str, Array | Rows]] = {"params": params}
    folders["state"] = tensors.optimizer.named_arrays()
    folders["carry"] = {} if tensors.carry is None else layout.split(tensors.carry)
    if start := tensors.hunt_start:
        folders["start/params"] = layout.split(start.params)
        folders["start/state"] = start.named_arrays()
    if window := tensors.window:
        hessian = (
            {} if window.hessian is None else {safetensors.extra_entry("hessian"): window.hessian}
        )
        folders["pending"] = packing.unpack(window.packed) | hessian
    entries = {
        f"{folder}/{name}": tensor if isinstance(tensor, Rows) else tensor.copy()
        for folder, named in folders.items()
        for name, tensor in named.items()
    }
    shapes: Any = dict(zip(layout.names, layout.shapes, strict=True))
    if setup.ordered:
        shapes = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    metadata = {
        "gradwire_format": str(events.FORMAT),
        "settings": json.dumps(
            {"shapes": shapes, "dtype": setup.dtype_name} | setup.stored_settings
        ),
        "ledger": msgspec.json.encode(state.ledger).decode(),
    }
    if state.ledger.annex.history_lag:
        metadata["history_step"] = str(state.ledger.history_step)
    return safetensors.dump(entries, metadata)


class Checkpoint:
    """A file whose settings have been checked, and whose tensors have taken no memory yet."""

    def __init__(self, file: memoryview, limits: Limits) -> None:
        arrays, metadata = safetensors.load(file)
        version = metadata.get("gradwire_format", "")
        if not (version.isascii() and version.isdigit() and len(version) < 9):
            raise Invalid(
                "This file is not a Gradwire checkpoint: its metadata has no gradwire_format. "
                "To load plain weights, PUT them as the session's params."
            )
        events.check_format(int(version))
        if "settings" not in metadata:
            raise Invalid("The checkpoint's metadata has no settings, which hold its shapes.")
        self.setup = creation.read_setup(_object(metadata, "settings"), limits)
        self._ledger = _object(metadata, "ledger")
        self._has_ledger = "ledger" in metadata
        self._updates = _count(metadata, "updates")
        self.only_at_step = _count(metadata, "only_at_step")
        self._history_step = _count(metadata, "history_step")
        self._folders: dict[str, dict[str, Array | Rows]] = {folder: {} for folder in _FOLDERS}
        for entry, tensor in safetensors.with_rows(arrays).items():
            folder = next((each for each in _FOLDERS if entry.startswith(f"{each}/")), None)
            if folder is None or (isinstance(tensor, Rows) and folder != "pending"):
                raise Invalid(f"A checkpoint has no entry such as {quoted(entry)}.")
            self._folders[folder][entry[len(folder) + 1 :]] = tensor

    def state(self, setup: Setup) -> State:
        """`setup` is this file's, with the tensors in any order."""
        layout, tensors = setup.layout, Tensors(setup)
        self._load(setup, tensors.optimizer, "")
        if self._folders["start/params"]:
            tensors.hunt_start = tensors.new_optimizer()
            self._load(setup, tensors.hunt_start, START)
        tensors.carry = self._flat(layout, "carry")
        tensors.window = self._pending(layout)
        ledger = _read_ledger(self._ledger)
        if origin := self._ledger.get("origin"):
            ledger.origin = setup.with_settings(Settings.read(origin)).stored_settings
        if bool(ledger.window.count) != bool(tensors.window):
            raise Invalid("The checkpoint's ledger and its pending gradients disagree.")
        ledger.has_params = bool(self._folders["params"])
        if self._has_ledger and self._history_step is not None:
            ledger.annex.history_lag = ledger.step - self._history_step
        return State(setup, ledger, tensors)

    def resume(self, state: State, step: int, live: Ledger) -> None:
        """If the file gives its `updates`, count on from them at the session's `step`."""
        if self._updates is not None:
            past = state.ledger if self._has_ledger else live
            accumulate = state.setup.settings.accumulate
            if self._updates * accumulate > _LARGEST_COUNT:
                raise Invalid("The checkpoint's updates, times accumulate, is out of range.")
            state.ledger.resume(self._updates, past, accumulate, step)

    def _load(self, setup: Setup, optimizer: Optimizer, prefix: str) -> None:
        if (params := self._flat(optimizer.layout, f"{prefix}params")) is not None:
            optimizer.replace_params(params)
        places, entries = optimizer.named_arrays(), self._folders[f"{prefix}state"]
        unused = _unused_entries(setup) if entries.keys() - places.keys() else set()
        for name, given in entries.items():
            if name not in places:
                if name in unused:
                    continue
                raise Invalid(f"This optimizer keeps no {quoted(name)}; {suggestion(name, places)}")
            assert not isinstance(given, Rows)
            _fill(f"{prefix}state/{name}", places[name], given)

    def _flat(self, layout: Layout, folder: str) -> Array | None:
        named = self._folders[folder]
        return whole(layout, named, f"The checkpoint's {folder}").values if named else None

    def _pending(self, layout: Layout) -> Vector | None:
        named = dict(self._folders["pending"])
        hessian = named.pop(safetensors.extra_entry("hessian"), None)
        if not named:
            return None
        vector = Vector(packing.pack(layout, named))
        if name := vector.first_non_finite():
            raise Invalid(f"pending/{name} holds NaN or infinity.")
        if isinstance(hessian, np.ndarray):
            packing.check_shape("hessian", hessian, (layout.size, layout.size))
            vector = vector._replace(
                hessian=hessian.astype(float).reshape(layout.size, layout.size)
            )
        return vector


def _unused_entries(setup: Setup) -> set[str]:
    """The slots that each tensor's rule would keep only under other options."""
    parts = [rule.parts() for rule in setup.rules]
    tensors = zip(setup.layout.names, setup.layout.shapes, setup.group_of.tolist(), strict=True)
    return {
        f"{slot.name}/{name}"
        for name, shape, group in tensors
        for slot in parts[group][setup.rules[group].part_for(shape)][0].slots
        if not slot.used
    }


def _fill(name: str, place: Array, given: Array) -> None:
    packing.check_shape(name, given, place.shape)
    with np.errstate(all="ignore"):
        place[...] = given = given.reshape(place.shape)
        counts = place.dtype.kind == "i"
        if counts and not ((place == given) & (place >= 0) & (place <= _LARGEST_COUNT)).all():
            raise Invalid(f"{quoted(name)} must hold whole numbers from 0.")
    if not np.isfinite(place).all():
        raise Invalid(f"{quoted(name)} holds NaN or infinity.")


def _object(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(metadata.get(key, "{}"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"The checkpoint's {key} cannot be read: {error}.") from None


def _count(metadata: Mapping[str, str], key: str) -> int | None:
    if (text := metadata.get(key)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 17 and int(text) <= _LARGEST_COUNT):
        raise Invalid(f"The checkpoint's {key} must be a whole number from 0, not {quoted(text)}.")
    return int(text)


def _read_ledger(given: dict[str, Any]) -> Ledger:
    try:
        ledger = msgspec.convert(given | {"origin": {}, "keys": []}, Ledger)
    except msgspec.ValidationError as error:
        raise Invalid(f"The checkpoint's ledger cannot be read: {error}.") from None
    if _largest_count(ledger) > _LARGEST_COUNT:
        raise Invalid("The checkpoint's ledger has a count that is out of range.")
    ledger.forget_round()
    ledger.stepped_at = None
    return ledger


def _largest_count(value: Any) -> int:
    """Options are left out: those of a gradient that is in are never used again."""
    if isinstance(value, msgspec.Struct):
        value = [
            field for name, field in msgspec.structs.asdict(value).items() if name != "options"
        ]
    if isinstance(value, list | dict):
        return max(
            map(_largest_count, value.values() if isinstance(value, dict) else value), default=0
        )
    return abs(value) if isinstance(value, int) else 0
