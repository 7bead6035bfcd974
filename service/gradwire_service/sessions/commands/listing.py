"""An owner's sessions, a page at a time, from the summaries that the store keeps."""

from typing import Any

import msgspec

from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.replica.replica import Replica

_SEARCHED_AT_ONCE = 1000
# A summary that release 0.1.0 wrote lacks these.
_NEWER = dict.fromkeys(["last_loss", "stepped_at", "round_began_at", "tags"])


async def page(replica: Replica, owner: str, after: str, limit: int, search: str) -> Document:
    """With `search`, only the sessions that have each of its words."""
    words, found = search.casefold().split(), list[Document]()
    batch = _SEARCHED_AT_ONCE if words else limit + 1
    while len(found) <= limit:
        summaries = await replica.journal.summaries(owner, after, batch)
        listed = ({"id": id, **_NEWER, **msgspec.json.decode(text)} for id, text in summaries)
        found += [each for each in listed if not words or _has(each, words)]
        if len(summaries) < batch:
            break
        after = summaries[-1][0]
    return {"sessions": found[:limit], "next": found[limit - 1]["id"] if found[limit:] else None}


def _has(summary: Document, words: list[str]) -> bool:
    tags = summary["tags"] or []
    if isinstance(tags, dict):
        tags = [f"{key}={_text_of(value)}" for key, value in tags.items()]
    text = " ".join([summary["id"], summary["optimizer"], summary["mode"] or "", *tags]).casefold()
    # A key with its value must match whole, or seed=1 would find seed=10.
    return all(word in (text.split() if "=" in word[1:-1] else text) for word in words)


def _text_of(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
