"""How much of the store a session takes, and how much it may come to need.

What any training takes is counted from the start. What only some sessions come to hold, such as
many names or many row indices, is counted when it comes. The figures follow from the session's
state alone, so all replicas agree on them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.json import encode

from gradwire.protocol.layout import Indices, Layout
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine.apply import Transition
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.repeats import KEPT_FOR_EACH_ROUTE, RequestKey
from gradwire_service.sessions.replica.pages import bytes_of, pages_in
from gradwire_service.store import Promise, Record

_LEDGER_BYTES = 160 << 10
"""A ledger whose outlines, stamps and lineage have filled up."""
_LISTS_STEP = 8 << 10
"""Room for lists is granted in such steps, so that few events have to ask for it."""
_WORKER_BYTES, _KEY_BYTES, _EVENT_BYTES, _RULE_BYTES = 768, 96, 2 << 10, 256
_NAME_COPIES, _USUAL_NAME_BYTES = 7, 64
"""A name is in the members, its last gradient, the team, the roll, the round and its sections."""
_USUAL_KEYS_BYTES, _JOIN_AND_LEAVE_BYTES = 8 << 10, 512
_REPORTS_BYTES, _INDEX_BYTES = 512, 8
_MOST_ROUNDED_BYTES = 128 << 10


class Lists(NamedTuple):
    """The bytes of the parts of a snapshot's header whose size the callers choose."""

    settings: int
    workers: int
    keys: int
    metrics: int
    tokens: int

    @classmethod
    def of(cls, state: State) -> "Lists":
        setup, ledger = state.setup, state.ledger
        texts = setup.layout.names, setup.stored_settings, ledger.origin
        routes = ledger.repeats.by_route.values()
        return cls(
            len(encode(texts)) + _quoted_bytes(ledger.copied_settings),
            sum(_worker_bytes(ledger, name) for name in ledger.members),
            sum(_key_bytes(key) for replies in routes for key in replies),
            _metrics_bytes(ledger),
            len(encode(ledger.tokens)),
        )

    def after(self, before: State, event: Event, transition: Transition) -> "Lists":
        """As `of` the next state, but quick. Returns this very object if nothing changes."""
        after, name, settings, workers = transition.state, transition.worker, 0, 0
        if after.setup is not before.setup:
            old, new = (len(encode(state.setup.stored_settings)) for state in (before, after))
            settings = new - old
        if name is not None and _options_of(before.ledger, name) != _options_of(after.ledger, name):
            workers = _worker_bytes(after.ledger, name) - _worker_bytes(before.ledger, name)
        keys = _key_growth(before.ledger, event.key) if event.key else 0
        has_new_names = after.ledger.named_metrics is not before.ledger.named_metrics
        metrics = _metrics_bytes(after.ledger) if has_new_names else self.metrics
        has_new_tokens = after.ledger.tokens is not before.ledger.tokens
        tokens = len(encode(after.ledger.tokens)) if has_new_tokens else self.tokens
        if not (settings or workers or keys or metrics != self.metrics or tokens != self.tokens):
            return self
        grown = self.settings + settings, self.workers + workers, self.keys + keys
        return Lists(*grown, metrics, tokens)


class Need(NamedTuple):
    """The least room in which a session can train on: it then takes a snapshot at every update."""

    snapshot: int
    """Its state at the largest. A new session stores far less, as its moments are still zero."""
    journal: int
    """The records of one update."""

    @classmethod
    def of(cls, setup: Setup, lists: Lists, extra_bytes: int) -> "Need":
        workers = setup.settings.workers
        count = (workers and workers.count) or 1
        options = _RULE_BYTES * len(setup.rules)
        team = count * (_WORKER_BYTES + _NAME_COPIES * _USUAL_NAME_BYTES + 2 * options)
        keys = _USUAL_KEYS_BYTES + count * _JOIN_AND_LEAVE_BYTES
        listed = lists.settings + lists.metrics + max(team, lists.workers) + max(keys, lists.keys)
        ledger = _LEDGER_BYTES + _rounded_up(listed + lists.tokens, _LISTS_STEP)
        # An event may record what a matrix rule solved, a gradient from a batch or with noise, and
        # the coded deltas, which are as large as plain ones if a caller lists all as exact.
        down = setup.wiring.down
        records_deltas = bool(down and not down.is_portable and setup.policy.gives_deltas)
        records_gradient = setup.keeps_each_gradient or bool(setup.privacy)
        recorded = setup.sizes.model * ((not setup.elementwise) + records_gradient)
        recorded = max(recorded, setup.goal.recorded_bytes) if setup.goal else recorded
        new_state = setup.recorded_state_bytes
        event = _EVENT_BYTES + options
        gradients = setup.sizes.per_round * in_store(setup.sizes.gradient + event)
        snapshot = in_store(setup.snapshot_bytes + extra_bytes + recorded + ledger, arrays=4)
        results = recorded + new_state + records_deltas * setup.sizes.model + event
        return cls(snapshot, gradients + in_store(results, arrays=2 if new_state else 1))

    def promise(self, stored: int, commit: str) -> Promise:
        """For a session whose present snapshot has this size and commit."""
        return Promise(max(self.snapshot, in_store(stored)), self.journal, stored, commit)


def extra_bytes(state: State, coming: Vector | None = None) -> int:
    """What the session holds beyond `Setup.nbytes`, which counts each vector as a dense one.

    For row indices, it covers the sum that the gathered gradients will make. So neither a dense
    gradient nor the close of a round can raise it, and neither is ever refused for it.
    """
    setup, tensors, surplus = state.setup, state.loaded, 0
    if held := len(state.ledger.window.weights):  # `accumulate` may have been lowered since.
        as_planned = setup.aggregator.held_bytes(setup.sizes)
        as_held = setup.aggregator.held_bytes(setup.sizes._replace(rounds=held + 1, per_round=1))
        surplus = max(0, as_held - as_planned)
    if tensors is None:
        return surplus
    layout, waiting = setup.layout, _rows_in(*tensors.round.values())
    gathered = waiting + _rows_in(*tensors.window, coming)
    if setup.keeps_each_gradient:
        waiting = gathered
    elif setup.policy.holds_rounds:
        waiting += _rows_in(coming)
    # The deltas go when the next sum is made, so the two are never held at once.
    combined = max(_overflow(layout, gathered), _overflow(layout, _rows_in(tensors.deltas)))
    return surplus + combined + sum(_overflow(layout, [rows]) for rows in waiting)


def most_sparse_bytes(state: State) -> int:
    """What row indices take, with every row of every tensor in each vector."""
    workers, shapes = state.setup.settings.workers, state.setup.layout.shapes
    vectors = 1 + ((workers and workers.count) or 0) + len(state.ledger.window.weights)
    return _INDEX_BYTES * vectors * sum(shape[0] for shape in shapes if shape)


def size_of(record: Record) -> int:
    return len(record.header) + len(record.inline) + sum(chunk.size for chunk in record.chunks)


def snapshot_size(snapshot: Record) -> int:
    """Without the history, which grows only from spare room and so is no part of a promise."""
    return size_of(snapshot) - bytes_of(pages_in(snapshot))


def in_store(nbytes: int, arrays: int = 1) -> int:
    """With the store's overhead. Redis rounds each array's last chunk up, by a quarter at most."""
    return nbytes + nbytes // 64 + min(nbytes // 4, arrays * _MOST_ROUNDED_BYTES)


def _rows_in(*vectors: Vector | None) -> list[Mapping[int, Indices]]:
    return [rows for vector in vectors if vector and (rows := vector.packed.selection.rows)]


def _overflow(layout: Layout, summed: list[Mapping[int, Indices]]) -> int:
    """How many more bytes these rows can take, summed and with indices, than whole tensors."""
    counts: dict[int, int] = {}
    for rows in summed:
        for tensor, indices in rows.items():
            counts[tensor] = counts.get(tensor, 0) + len(indices)
    overflow = 0
    for tensor, count in counts.items():
        height, *rest = layout.shapes[tensor]
        row = math.prod(rest) * layout.dtype.itemsize
        overflow += max(0, min(count, height) * (row + _INDEX_BYTES) - height * row)
    return overflow


def _options_of(ledger: Ledger, name: str) -> list[dict[str, Any]] | None:
    """None if there is no such member."""
    if (member := ledger.members.get(name)) is None:
        return None
    return member.latest.options if member.latest else []


def _worker_bytes(ledger: Ledger, name: str) -> int:
    if (options := _options_of(ledger, name)) is None:
        return 0
    # Options count twice, as a waiting gradient is also in the round. Rounded, as digits vary.
    options_bytes = 2 * _rounded_up(len(encode(options)), _RULE_BYTES) if options else 0
    return _WORKER_BYTES + _NAME_COPIES * len(encode(name)) + options_bytes


def _metrics_bytes(ledger: Ledger) -> int:
    """A name is also among the reports that a restore has kept."""
    return 3 * len(encode(list(ledger.named_metrics))) + _REPORTS_BYTES * len(ledger.named_metrics)


def _key_growth(ledger: Ledger, text: str) -> int:
    route, key, _ = RequestKey.read(text)
    replies = ledger.repeats.by_route.get(route, {})
    if key in replies:
        return 0
    if len(replies) < KEPT_FOR_EACH_ROUTE:
        return _key_bytes(key)
    return _key_bytes(key) - _key_bytes(next(iter(replies)))


def _key_bytes(key: str) -> int:
    """Twice, since the latest keys are also listed for release 0.1.0."""
    return _KEY_BYTES + 2 * _quoted_bytes(key)


def _rounded_up(nbytes: int, step: int) -> int:
    return step * math.ceil(nbytes / step)


def _quoted_bytes(value: Any) -> int:
    """In a part of the ledger that is stored as JSON within a JSON string."""
    return len(encode(encode(value).decode()))
