"""Keeps a stored session from being rebuilt by plug-in code other than that which made it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from gradwire.protocol.errors import Conflict, Invalid
from gradwire.protocol.layout import Array
from gradwire_service.optim import Rule
from gradwire_service.optim.plugins.source import is_from_plugin, replayed_code
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.records.base import Section

_STATE = "state/"


class Plugins:
    """Those of one session. What schedules and aggregators give is recorded, and not replayed."""

    def __init__(self, settings: Settings, rules: Sequence[Rule]) -> None:
        kinds = {rule.name: type(rule) for rule in rules if is_from_plugin(type(rule))}
        digests = [f"{name}:{replayed_code(kind).digest}" for name, kind in sorted(kinds.items())]
        self.code = " ".join(digests) or None
        """Each event that changes the tensors holds this, for replay to compare."""
        self.has_aggregator = is_from_plugin(type(settings.reduce))
        self.are_used = bool(
            kinds or self.has_aggregator or is_from_plugin(type(settings.schedule))
        )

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

    def check_snapshot(self, sections: Sequence[Section], places: Mapping[str, Array]) -> None:
        stored = {(each.name, each.size) for each in sections}
        kept = {(name, array.nbytes) for name, array in places.items()}
        slots = {name.removeprefix(_STATE) for name, _ in stored ^ kept if name.startswith(_STATE)}
        if slots:
            raise Conflict(
                f"A plug-in has been edited, and its state no longer fits this session's in "
                f"{', '.join(sorted(slots))}. Nothing was changed. Start the service with the old "
                "code, or delete the session."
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
