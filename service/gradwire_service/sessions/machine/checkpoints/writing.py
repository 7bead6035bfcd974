"""From a session to its file."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from gradwire.protocol import safetensors
from gradwire.protocol.safetensors import Block
from gradwire_service.sessions.arrays.vectors import SOLVER
from gradwire_service.sessions.machine import privacy
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import (
    START,
    folder_of,
)
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.full_history import History

TRAVEL = "travel"  # Without params, a solver or a rule with points must know how far it has come.


def write(state: State, history: History | None = None) -> list[memoryview]:
    """The file, in pieces that are copies: the session may move on while they are sent.

    An open round is left out. Its gradients are unanswered, so their workers will send them again.
    """
    setup, layout, tensors = state.setup, state.setup.layout, state.tensors
    if setup.privacy:
        state = state._replace(ledger=privacy.without_gradients(state.ledger))
    flat = {"params/": tensors.optimizer.params} if state.ledger.has_params else {}
    has_points = any(slot.is_point for rule in setup.used_rules for slot in rule.slots)
    has_moved = has_points and bool(state.ledger.updates)
    if has_travel := not state.ledger.has_params and bool(state.ledger.descent or has_moved):
        flat[f"{TRAVEL}/"] = tensors.optimizer.params
    flat |= {f"{name}/": array for name, array in tensors.named.items()}
    optimizers = {"": tensors.optimizer}
    if start := tensors.search_start:
        flat[f"{START}params/"], optimizers[START] = start.params, start
    blocks = [Block(folder, layout.names, layout.shapes, array) for folder, array in flat.items()]
    for slot, own in setup.state_layouts.items():
        for prefix, optimizer in optimizers.items():
            array = optimizer.arrays()[slot]
            blocks.append(Block(f"{prefix}state/{slot}/", own.names, own.shapes, array))
    blocks = [block._replace(values=block.values.copy()) for block in blocks]
    for place, held in enumerate([] if setup.privacy else tensors.window):  # These never change.
        blocks += safetensors.blocks_of(held.packed, folder := folder_of("pending", place))
        for name, array in held.extras.items():
            blocks.append(Block(folder, [safetensors.extra_entry(name)], [array.shape], array))
    blocks += [
        Block(SOLVER, [name], [array.shape], array) for name, array in tensors.memory.items()
    ]
    shapes: Any = dict(zip(layout.names, layout.shapes, strict=True))
    if setup.ordered:
        shapes = [{"name": name, "shape": shape} for name, shape in shapes.items()]
    is_new = bool(state.ledger.descent or state.ledger.named_metrics or has_travel)
    metadata = {
        "gradwire_format": str(format_of(setup, state.ledger.origin, is_new)),
        "settings": json.dumps(
            {"shapes": shapes, "dtype": setup.dtype_name} | setup.stored_settings
        ),
        "ledger": formats.write_ledger(state.ledger, for_checkpoint=True).decode(),
    }
    if state.ledger.history_lag:
        metadata["history_step"] = str(state.ledger.history_step)
    if history and history.size:  # Not an entry, which release 0.1.0 would refuse.
        metadata["history"] = base64.b64encode(history.to_bytes()).decode()
    return safetensors.dump_blocks(blocks, metadata)


def format_of(setup: Setup, origin: Mapping[str, Any], has_new_entries: bool) -> int:
    return 2 if has_new_entries else formats.format_of(setup.stored_settings, origin)
