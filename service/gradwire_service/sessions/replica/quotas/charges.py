"""What a session counts for against `max_stored_bytes`. It follows from the state alone."""

from weakref import WeakKeyDictionary

from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.setups import ShardedSetup, SliceSetup
from gradwire_service.sessions.replica.archive import ALLOWED_BYTES
from gradwire_service.sessions.replica.room.footprints import Lists, Need

_HISTORY_SHARE, _MOST_HISTORY_BYTES = 16, 32 << 20
_NO_LISTS = Lists(*[0] * len(Lists._fields))
_in_slices: WeakKeyDictionary[Setup, int] = WeakKeyDictionary()


def charge_for(setup: Setup, need: Need, history_bytes: int) -> int:
    """All that it needs to train on, with its slices, and its history."""
    # Each slice has the ledger too.
    nbytes = sum(need) * journals_of(setup) + _arrays_in_slices(setup)
    # Folding a large model's history would free next to nothing, so its room is set aside.
    set_aside = max(ALLOWED_BYTES, min(nbytes // _HISTORY_SHARE, _MOST_HISTORY_BYTES))
    return nbytes + max(history_bytes, set_aside)


def journals_of(setup: Setup) -> int:
    return 1 + len(setup.shards) if isinstance(setup, ShardedSetup) else 1


def _arrays_in_slices(setup: Setup) -> int:
    if not isinstance(setup, ShardedSetup):
        return 0
    if setup not in _in_slices:
        ledger = sum(Need.of(setup, _NO_LISTS, 0))
        needs = (Need.of(SliceSetup(setup, shard), _NO_LISTS, 0) for shard in setup.shards)
        _in_slices[setup] = sum(max(0, sum(need) - ledger) for need in needs)
    return _in_slices[setup]
