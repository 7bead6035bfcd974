"""From a file to a session."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from math import isclose
from typing import Any

import numpy as np
from msgspec.structs import replace

from gradwire.protocol import packing, safetensors
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array, Layout, Rows
from gradwire.protocol.tensor_table import TensorTable
from gradwire_service.optim import Optimizer
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.params import whole
from gradwire_service.sessions.arrays.vectors import SOLVER, Vector, take_extras, vector_of
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine import past
from gradwire_service.sessions.machine.checkpoints import identity, shares
from gradwire_service.sessions.machine.checkpoints.metadata import (
    LARGEST_COUNT,
    read_count,
    read_history,
    read_ledger,
    read_object,
)
from gradwire_service.sessions.machine.checkpoints.writing import TRAVEL, format_of
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import SliceSetup, read_setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import (
    BEST,
    NAMED,
    START,
    Tensors,
    folder_of,
    new_optimizer,
)
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.descent import Descent
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import MOST_METRICS
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.spending import Spending, joined

_CALLERS = "caller/"  # The Python client keeps its own state here, which the service ignores.
# The largest come first, as each is looked for among the entries that are left.
_FOLDERS = [f"{start}{name}/" for start in ("", START) for name in ("state", "params")]
_FOLDERS += [*(f"{name}/" for name in (*NAMED, TRAVEL)), SOLVER, _CALLERS]
_PENDING = re.compile(r"pending(\.[0-9]+)?/")


class Checkpoint:
    """A file whose settings have been checked, and whose tensors have taken no memory yet."""

    def __init__(
        self,
        file: memoryview,
        limits: Limits,
        shards: int | None = None,
        after_reading: Callable[[], None] = lambda: None,
    ) -> None:
        """`shards` replaces the file's own. `after_reading` is called after each slice."""
        self._after_reading, self._limits = after_reading, limits
        rest, metadata = safetensors.load_table(file)
        version = metadata.get("gradwire_format", "")
        if not (version.isascii() and version.isdigit() and len(version) < 9):
            raise Invalid(
                "This file is not a Gradwire checkpoint: its metadata has no gradwire_format. "
                "To make a session from plain weights, POST them to /v1/sessions?id=ID, or run: "
                "gradwire create ID --from FILE. To load them into one, PUT them as its params."
            )
        formats.check_format(int(version), formats.FORMAT)
        if "settings" not in metadata:
            raise Invalid("The checkpoint's metadata has no settings, which hold its shapes.")
        given = read_object(metadata, "settings")
        self.setup = read_setup(given | {"shards": shards} if shards else given, limits)
        self._ledger = read_object(metadata, "ledger")
        self._spent_before = {"spending": read_object(metadata, "spending")}
        self._has_ledger = "ledger" in metadata
        self._identity = metadata.get("identity", "{}")
        self._updates = read_count(metadata, "updates")
        self.only_at_step = read_count(metadata, "only_at_step")
        self._history_step = read_count(metadata, "history_step")
        self._history = metadata.get("history") if self._has_ledger else None
        self._earlier_history = metadata.get("earlier_history")
        self.starts_over = not (self._has_ledger or self._updates)
        self.needs_live_history = not (self._history or self.starts_over)
        self._origin: dict[str, Any] = {}
        if origin := self._ledger.get("origin"):
            self._origin = self.setup.with_settings(Settings.read(origin)).stored_settings
        if self._has_ledger:  # Someone who took the ledger out may have left its stamp behind.
            is_new = formats.has_newer_fields(self._ledger) or rest.has_prefix(f"{TRAVEL}/")
            is_new |= given.get("shards") not in (None, 1)
            needed = format_of(self.setup.stored_settings, self._origin, is_new)
            formats.check_format(int(version), needed)
        self._folders: dict[str, TensorTable] = {}
        for folder in _FOLDERS:
            self._folders[folder], rest = rest.partition(folder)
        pending = sum(array.size for name, array in rest.items() if name.startswith("pending"))
        self.nbytes = (
            self.setup.state_bytes
            + 8 * pending
            + 8 * len(self._history or self._earlier_history or "")
        )
        """About what its `state` takes."""
        self._pending_entries = self._by_pending_folder(rest)
        self.needs_its_order = bool(self.setup.extras or self._folders[SOLVER])
        """Whether it holds arrays over the flat layout, which fit no other order of tensors."""

    def _by_pending_folder(self, rest: TensorTable) -> dict[str, dict[str, Array | Rows]]:
        """The entries that no other folder holds. Only pending gradients may have sparse rows."""
        entries = dict(rest.items())
        if rest.has_prefix(safetensors.INDICES):
            for folder, table in self._folders.items():
                paired = (name for name in table if safetensors.INDICES + folder + name in entries)
                entries |= {folder + name: table[name] for name in paired}
        folders: dict[str, dict[str, Array | Rows]] = defaultdict(dict)
        for entry, tensor in safetensors.with_rows(entries).items():
            if not (found := _PENDING.match(entry)):
                raise Invalid(f"A checkpoint has no entry such as {quoted(entry)}.")
            folders[found[0]][entry[found.end() :]] = tensor
        return folders

    def state(self, setup: Setup) -> State:
        """`setup` is this file's, with the tensors in any order."""
        ledger = read_ledger(self._ledger)
        ledger.spending = joined(ledger.spending, read_ledger(self._spent_before).spending)
        if ledger.spending and not setup.privacy:
            raise Invalid(
                "This state is of a run with privacy, and these settings have none. Give the same "
                "privacy, or start a new run from the weights alone."
            )
        ledger.origin, ledger.has_params = self._origin, bool(self._folders["params/"])
        if self._has_ledger and self._history_step is not None:
            ledger.history_lag = ledger.step - self._history_step
        if setup.is_sharded:
            return State(setup, ledger, SlicedTensors(setup, partial(self._tensors, ledger)))
        return State(setup, ledger, self._tensors(ledger, setup))

    def with_identity(self, state: State) -> State:
        """This file's `state`, as the very session that it was taken from."""
        return identity.put_back(state, identity.read(self._identity), self._limits)

    def _tensors(self, ledger: Ledger, setup: Setup) -> Tensors:
        tensors = Tensors(setup)
        if (travel := self._flat(setup, TRAVEL)) is not None:
            tensors.optimizer.replace_params(travel)  # First, since it restarts the rules' points.
        self._load(setup, tensors.optimizer, "")
        if self._folders[f"{START}params/"]:
            tensors.search_start = new_optimizer(setup)
            self._load(setup, tensors.search_start, START)
        flat = {name: self._flat(setup, name) for name in NAMED}
        tensors.named = {name: array for name, array in flat.items() if array is not None}
        tensors.window = [self._pending(setup, f) for f in self._pending_folders(setup, ledger)]
        if setup.bounding and ledger.has_params:
            setup.bounding.require_inside(tensors.optimizer.params, "Change them, or the bounds.")
        self._load_descent(State(setup, ledger, tensors))
        self._after_reading()
        return tensors

    def resumed(
        self, state: State, step: int, live: Ledger, live_history: History
    ) -> tuple[State, History]:
        """If the file gives its `updates`, count on from them at the session's `step`."""
        ledger, accumulate = replace(state.ledger), state.setup.settings.accumulate
        history = self._history_of(ledger, accumulate, live_history)
        if (updates := self._updates) is not None:
            if updates * accumulate > LARGEST_COUNT:
                raise Invalid("The checkpoint's updates, times accumulate, is out of range.")
            has_account = self._has_ledger or live.spending or ledger.spending
            if (own := state.setup.privacy) and updates and not has_account:
                ledger.spending = Spending().plus("", own.most_cost(updates))
            outlined = ledger if self._has_ledger or self.starts_over else live
            ledger, history, end = past.resumed(ledger, outlined, history, updates, accumulate)
            ledger.history_lag = step - end
            ledger.search_began = ledger.search_began and min(ledger.search_began, updates)
        if len((ledger := past.in_step_with(ledger, history)).named_metrics) > MOST_METRICS:
            raise Invalid(f"The checkpoint has more than {MOST_METRICS} names of metrics.")
        return state._replace(ledger=ledger), history

    def _history_of(self, ledger: Ledger, accumulate: int, live: History) -> History:
        if not self._has_ledger:
            return History() if self.starts_over else live
        if self._history:
            return read_history(self._history)
        known = read_history(self._earlier_history) if self._earlier_history else live
        return past.filled_in(ledger, accumulate, known)

    def _load(self, setup: Setup, optimizer: Optimizer, prefix: str) -> None:
        if (params := self._flat(setup, f"{prefix}params")) is not None:
            optimizer.replace_params(params)
        layouts, arrays = setup.state_layouts, optimizer.arrays()
        rest = self._folders[f"{prefix}state/"]
        left: dict[str, Array] = {}
        in_file = setup.whole.state_layouts if isinstance(setup, SliceSetup) else layouts
        for slot, layout in in_file.items():
            table, rest = rest.partition(f"{slot}/")
            if table and isinstance(setup, SliceSetup):
                left |= {f"{slot}/{n}": v for n, v in shares.narrowed(setup, slot, table).items()}
            elif table and not _fill_at_once(layout, arrays[slot], table):
                left |= {f"{slot}/{name}": given for name, given in table.items()}
        if not (entries := left | rest.to_dict()):
            return
        places = {
            f"{slot}/{name}": place
            for slot, layout in layouts.items()
            for name, place in layout.split(arrays[slot]).items()
        }
        unused = _unused_entries(setup) if entries.keys() - places.keys() else set()
        for name, given in entries.items():
            if name not in places:
                if name in unused:
                    continue
                raise Invalid(f"This optimizer keeps no {quoted(name)}; {suggestion(name, places)}")
            _fill(f"{prefix}state/{name}", places[name], given)

    def _load_descent(self, state: State) -> None:
        tensors, goal, descent = state.tensors, state.setup.goal, state.ledger.descent or Descent()
        tensors.memory = {name: np.array(a) for name, a in sorted(self._folders[SOLVER].items())}
        solver, arrays = goal and goal.solver, tensors.memory.values()
        if tensors.memory and not (
            solver
            and all(array.ndim == 1 and array.dtype.char in "fd" for array in arrays)
            and solver.fits(tensors.memory, state.setup.layout.size)
        ):
            raise Invalid(f"The checkpoint's {SOLVER} entries do not fit its optimizer.")
        lacks_best = descent.best_loss is not None and BEST not in tensors.named
        if lacks_best or (descent.is_searching and not (arrays and descent.best_loss is not None)):
            raise Invalid(f"The checkpoint's ledger and its {BEST}/ or {SOLVER} entries disagree.")
        if state.setup.bounding and descent.best_loss is not None:
            state.setup.bounding.require_inside(tensors.named[BEST], f"That is in {BEST}/.")

    def _flat(self, setup: Setup, folder: str) -> Array | None:
        named: Mapping[str, Array] = self._folders[f"{folder}/"]
        if named and isinstance(setup, SliceSetup):
            named = shares.narrowed(setup, None, named)
        return whole(setup.layout, named, f"The checkpoint's {folder}").values if named else None

    def _pending_folders(self, setup: Setup, ledger: Ledger) -> list[str]:
        """A window holds either a gradient for each of its `weights`, or just their sum."""
        window, keeps_each = ledger.window, setup.keeps_each_gradient
        count = len(window.weights) if keeps_each else min(window.count, 1)
        folders = [folder_of("pending", place) for place in range(count)]
        if (
            set(folders) != self._pending_entries.keys()
            or bool(count) != bool(window.count)
            or (window.weights and not (keeps_each and isclose(sum(window.weights), window.weight)))
        ):
            raise Invalid("The checkpoint's ledger and its pending gradients disagree.")
        return folders

    def _pending(self, setup: Setup, folder: str) -> Vector:
        if isinstance(setup, SliceSetup):
            packed = slicing.cut(self._pending(setup.whole, folder), setup.layout).packed
            return Vector(packed._replace(values=packed.values.copy()))
        named = dict(self._pending_entries[folder])
        extras = take_extras(named)
        if name := (vector := vector_of(setup.layout, named, extras)).first_non_finite():
            raise Invalid(f"{folder}{name} holds NaN or infinity.")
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


def _fill_at_once(layout: Layout, array: Array, table: TensorTable) -> bool:
    """Fill a whole slot. False if an entry is missing or wrong, which `_fill` can then name."""
    is_counts = array.dtype.kind == "i"  # A float64 holds every count that is allowed.
    packed = packing.pack_table(layout, table, np.dtype(np.float64) if is_counts else array.dtype)
    if not (packed and packed.selection.is_everything):
        return False
    if is_sound := _are_counts(packed.values) if is_counts else np.isfinite(packed.values).all():
        array[:] = packed.values
    return bool(is_sound)


def _fill(name: str, place: Array, given: Array) -> None:
    packing.check_shape(name, given, place.shape)
    if place.dtype.kind == "i" and not _are_counts(given.astype(np.float64)):
        raise Invalid(f"{quoted(name)} must hold whole numbers from 0.")
    with np.errstate(all="ignore"):
        place[...] = given.reshape(place.shape)
    if not np.isfinite(place).all():
        raise Invalid(f"{quoted(name)} holds NaN or infinity.")


def _are_counts(values: Array) -> bool:
    return bool(((values >= 0) & (values <= LARGEST_COUNT) & (values == values.round())).all())
