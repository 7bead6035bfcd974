"""Reads the texts in a file's header, which anyone may have edited."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from gradwire.protocol.errors import Invalid, quoted
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger

LARGEST_COUNT = 2**52


def read_object(metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(metadata.get(key, "{}"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Invalid(f"The checkpoint's {key} cannot be read: {error}.") from None


def read_count(metadata: Mapping[str, str], key: str) -> int | None:
    if (text := metadata.get(key)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 17 and int(text) <= LARGEST_COUNT):
        raise Invalid(f"The checkpoint's {key} must be a whole number from 0, not {quoted(text)}.")
    return int(text)


def read_history(text: str) -> History:
    try:
        (history := History.from_bytes(base64.b64decode(text, validate=True))).check()
    except ValueError as error:
        raise Invalid(f"The checkpoint's history cannot be read: {error}.") from None
    return history


def read_ledger(given: dict[str, Any]) -> Ledger:
    try:
        ledger = formats.read_checkpoint_ledger(given)
    except msgspec.ValidationError as error:
        raise Invalid(f"The checkpoint's ledger cannot be read: {error}.") from None
    if largest_count(ledger) > LARGEST_COUNT:
        raise Invalid("The checkpoint's ledger has a count that is out of range.")
    return replace(without_round(ledger), stepped_at=None)


def largest_count(value: Any) -> int:
    """Options are left out, since those of a past gradient are never used again."""
    if isinstance(value, msgspec.Struct):
        value = [
            field for name, field in msgspec.structs.asdict(value).items() if name != "options"
        ]
    if isinstance(value, list | dict):
        return max(
            map(largest_count, value.values() if isinstance(value, dict) else value), default=0
        )
    return abs(value) if isinstance(value, int) else 0


def without_round(ledger: Ledger) -> Ledger:
    """For a copy of the session: the waiting workers can send their gradients to it again."""
    members = {n: replace(m, latest=None) if m.in_round else m for n, m in ledger.members.items()}
    return replace(ledger, round=[], members=members)
