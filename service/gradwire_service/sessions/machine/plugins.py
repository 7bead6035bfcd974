"""Keeps a stored session from being rebuilt by plug-in code other than that which made it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec.json import encode
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Conflict, Invalid
from gradwire.protocol.layout import Layout
from gradwire_service.optim import Rule
from gradwire_service.optim.plugins.source import is_from_plugin, replayed_code
from gradwire_service.sessions.config.settings import Settings


class Plugins:
    """Those of one session. What schedules and aggregators give is recorded, and not replayed."""

    def __init__(self, settings: Settings, rules: Sequence[Rule]) -> None:
        own = [rule for rule in rules if is_from_plugin(type(rule))]
        digests = {f"{rule.name}:{replayed_code(type(rule)).digest_for(rule)}" for rule in own}
        self.code = " ".join(sorted(digests)) or None
        """Each event that changes the tensors holds this, for replay to compare."""
        self.has_aggregator = is_from_plugin(type(settings.reduce))
        self.are_used = bool(own or self.has_aggregator or is_from_plugin(type(settings.schedule)))

    def check_replay(self, stored_code: str | None) -> None:
        if stored_code != self.code:
            changed = set((stored_code or "").split()) ^ set((self.code or "").split())
            names = ", ".join(sorted({digest.partition(":")[0] for digest in changed}))
            raise Conflict(
                f"The plug-in for {names} has been edited since this session's latest steps, so "
                "replaying them could give other numbers. Nothing was changed. To go on under the "
                "new code, start the service with the old code, read the session's params, and "
                "stop the service normally. Or delete the session."
            )


def shapes_digests(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """For each slot of a session's state. A snapshot's arrays are flat, and cannot show this."""
    return {
        slot: xxh3_64_hexdigest(encode((layout.names, layout.shapes)))
        for slot, layout in layouts.items()
    }


def check_snapshot(stored: Mapping[str, str], kept: Mapping[str, str]) -> None:
    if slots := sorted({slot for slot, _ in stored.items() ^ kept.items()}):
        raise Conflict(
            "A plug-in has been edited, and its state no longer fits this session's in "
            f"{', '.join(slots)}. Nothing was changed. Start the service with the old code, or "
            "delete the session."
        )


@contextmanager
def reading_stored_settings() -> Iterator[None]:
    """They were valid once. So the fault lies with this service, and not with the request."""
    try:
        yield
    except Invalid as error:
        raise Conflict(
            "This session needs a plug-in that the service has not loaded, or whose options have "
            "changed. Nothing was changed. Start the service with that --plugin, or delete the "
            f"session. {error.detail}"
        ) from None
