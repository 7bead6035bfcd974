"""From a session to its file."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradwire.protocol import safetensors
from gradwire.protocol.layout import Array
from gradwire.protocol.safetensors import Block
from gradwire_service.sessions.arrays.vectors import SOLVER, Vector
from gradwire_service.sessions.machine import privacy
from gradwire_service.sessions.machine.checkpoints import identity
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import (
    START,
    folder_of,
)
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.full_history import History

TRAVEL = "travel"  # Without params, a solver or a rule with points must know how far it has come.


class FlatArray(NamedTuple):
    prefix: str
    slot: str | None
    """Of the optimizer's state, or None if it has a value for each parameter."""
    values: Array


def write(
    state: State, history: History | None = None, with_identity: bool = False
) -> list[memoryview]:
    """The file, in pieces that are copies: the session may move on while they are sent.

    An open round is left out. Its gradients are unanswered, so their workers will send them again.
    """
    setup, tensors, blocks = state.setup, state.tensors, []
    layouts = setup.state_layouts
    for prefix, slot, values in flat_arrays(state):
        layout = layouts[slot] if slot else setup.layout
        blocks.append(Block(prefix, layout.names, layout.shapes, values.copy()))
    blocks += [
        Block(SOLVER, [name], [array.shape], array) for name, array in tensors.memory.items()
    ]
    return file_of(state, history, blocks, [] if setup.privacy else tensors.window, with_identity)


def flat_arrays(state: State) -> list[FlatArray]:
    tensors = state.tensors
    flat = {"params/": tensors.optimizer.params} if state.ledger.has_params else {}
    if _has_travel(state):
        flat[f"{TRAVEL}/"] = tensors.optimizer.params
    flat |= {f"{name}/": array for name, array in tensors.named.items()}
    optimizers = {"": tensors.optimizer}
    if start := tensors.search_start:
        flat[f"{START}params/"], optimizers[START] = start.params, start
    arrays = [FlatArray(prefix, None, values) for prefix, values in flat.items()]
    for slot in state.setup.state_layouts:
        for prefix, optimizer in optimizers.items():
            arrays.append(FlatArray(f"{prefix}state/{slot}/", slot, optimizer.arrays()[slot]))
    return arrays


def file_of(
    state: State,
    history: History | None,
    blocks: list[Block],
    window: Sequence[Vector],
    with_identity: bool,
) -> list[memoryview]:
    """The pieces share the memory of `blocks` and of `window`, whose gradients never change."""
    setup, layout = state.setup, state.setup.layout
    more = identity.metadata_of(state) if with_identity else {}
    if setup.privacy:
        state = state._replace(ledger=privacy.without_gradients(state.ledger))
    for place, held in enumerate(window):
        blocks += safetensors.blocks_of(held.packed, folder := folder_of("pending", place))
        for name, array in held.extras.items():
            blocks.append(Block(folder, [safetensors.extra_entry(name)], [array.shape], array))
    shapes: Any = dict(zip(layout.names, layout.shapes, strict=True))
    if setup.ordered:
        shapes = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    is_new = bool(state.ledger.descent or state.ledger.named_metrics or _has_travel(state))
    metadata = {
        "gradwire_format": str(format_of(setup.stored_settings, state.ledger.origin, is_new)),
        "settings": json.dumps(
            {"shapes": shapes, "dtype": setup.dtype_name} | setup.stored_settings
        ),
        "ledger": formats.write_ledger(state.ledger, for_checkpoint=True).decode(),
    }
    if state.ledger.history_lag:
        metadata["history_step"] = str(state.ledger.history_step)
    if history and history.size:  # Not an entry, which release 0.1.0 would refuse.
        metadata["history"] = base64.b64encode(history.to_bytes()).decode()
    return safetensors.dump_blocks(blocks, metadata | more)


def format_of(settings: Mapping[str, Any], origin: Mapping[str, Any], has_new_entries: bool) -> int:
    return 2 if has_new_entries else formats.format_of(settings, origin)


def _has_travel(state: State) -> bool:
    has_points = any(slot.is_point for rule in state.setup.used_rules for slot in rule.slots)
    has_moved = has_points and bool(state.ledger.updates)
    return not state.ledger.has_params and bool(state.ledger.descent or has_moved)
