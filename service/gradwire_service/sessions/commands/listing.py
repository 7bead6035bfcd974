"""Sessions, a page at a time, from the summaries that the store keeps. None of them is loaded."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.replica.replica import Replica
from gradwire_service.store import SessionKey

_SEARCHED_AT_ONCE = 1000
# A summary that release 0.1.0 wrote lacks these.
_NEWER = dict.fromkeys(["last_loss", "stepped_at", "round_began_at", "tags"])
_DAMAGED = {
    "optimizer": "unknown",
    "dtype": "float64",
    "parameters": 0,
    "step": 0,
    "created_at": 0.0,
    "updated_at": 0.0,
    "mode": None,
    "loss": None,
    "steps_per_second": None,
}


def read_summary(text: bytes | None) -> Document:
    """A damaged one reads as an empty session, which can then be listed and deleted."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if (summary := msgspec.json.decode(text or b"", type=Document)).keys() >= _DAMAGED.keys():
            return _NEWER | summary
    return _NEWER | _DAMAGED


async def page(replica: Replica, owner: str, after: str, limit: int, search: str) -> Document:
    """With `search`, only the sessions that have each of its words."""
    found = await _matches(replica, owner, after, limit + 1, search)
    return {"sessions": found[:limit], "next": found[limit - 1]["id"] if found[limit:] else None}


async def across(
    replica: Replica, owners: Sequence[str], after: SessionKey, limit: int, search: str
) -> list[tuple[str, Document]]:
    """The next `limit` sessions of these owners, each after its owner, in order of owner and id."""
    found: list[tuple[str, Document]] = []
    for owner in owners:
        if owner >= after.owner and len(found) < limit:
            start = after.id if owner == after.owner else ""
            own = await _matches(replica, owner, start, limit - len(found), search)
            found += [(owner, each) for each in own]
    return found


async def _matches(
    replica: Replica, owner: str, after: str, limit: int, search: str
) -> list[Document]:
    words, found = search.casefold().split(), list[Document]()
    batch = _SEARCHED_AT_ONCE if words else limit
    while len(found) < limit:
        summaries = await replica.journal.summaries(owner, after, batch)
        listed = ({"id": id, **read_summary(text)} for id, text in summaries)
        found += [each for each in listed if not words or _has(each, words)]
        if len(summaries) < batch:
            break
        after = summaries[-1][0]
    return found[:limit]


def _has(summary: Document, words: list[str]) -> bool:
    tags = summary["tags"] or []
    if isinstance(tags, dict):
        tags = [f"{key}={_text_of(value)}" for key, value in tags.items()]
    text = " ".join([summary["id"], summary["optimizer"], summary["mode"] or "", *tags]).casefold()
    # A key with its value must match whole, or seed=1 would find seed=10.
    return all(word in (text.split() if "=" in word[1:-1] else text) for word in words)


def _text_of(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
