"""How a solver's memory is stored: whole in a snapshot, and as its changes in an event."""

from collections.abc import Mapping

from gradwire.protocol.layout import Array
from gradwire_service.optim import Memory
from gradwire_service.sessions.arrays.vectors import SOLVER
from gradwire_service.sessions.records.descent import MemoryChanges


def stored(memory: Memory) -> dict[str, Array]:
    """The store keeps only bytes, so each name has the dtype too: "solver/float64/name"."""
    return {f"{SOLVER}{array.dtype.name}/{name}": array for name, array in memory.items()}


def stored_in(arrays: Mapping[str, Array]) -> dict[str, Array]:
    found = {key: key.split("/", 2) for key in arrays if key.startswith(SOLVER)}
    return {name: arrays[key].view(dtype) for key, (_, dtype, name) in found.items()}


def changes(
    old: Memory, new: Memory, known: Mapping[str, Array]
) -> tuple[MemoryChanges, dict[str, Array]]:
    """What an event must hold. `known` names the arrays that replay can work out for itself."""
    source_of = {id(array): source for source, array in _sources(old, known).items()}
    changed = {name: array for name, array in new.items() if array is not old.get(name)}
    aliases = {name: source_of[id(a)] for name, a in changed.items() if id(a) in source_of}
    added = {name: array for name, array in changed.items() if name not in aliases}
    return MemoryChanges(tuple(name for name in old if name not in new), aliases), stored(added)


def changed(
    old: Memory, change: MemoryChanges, arrays: Mapping[str, Array], known: Mapping[str, Array]
) -> Memory:
    """The inverse of `changes`. It is sorted, so that no order depends on how it was loaded."""
    sources = _sources(old, known)
    new = {name: array for name, array in old.items() if name not in change.dropped}
    new |= {name: sources[source] for name, source in change.aliases.items()}
    return dict(sorted((new | stored_in(arrays)).items()))


def _sources(old: Memory, known: Mapping[str, Array]) -> dict[str, Array]:
    return {**known, **{SOLVER + name: array for name, array in old.items()}}
