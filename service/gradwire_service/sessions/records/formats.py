"""How records are written and read, and the lowest format that each one needs.

Format 1 is what release 0.1.0 reads. A record that uses nothing newer is written in it, so that
both releases can serve one store. Facts that format 1 has no field for go where 0.1.0 keeps text
without reading it: among the ledger's `keys`, and in the names of empty sections.
"""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import or_
from typing import Any, TypeVar, cast

import msgspec
from msgspec.json import Decoder, decode, encode
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Conflict
from gradwire_service.sessions.arrays.vectors import EXACT
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.base import Event, Image, NotFinite, Section
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.repeats import BEFORE_DIGEST, FirstReply, RequestKey
from gradwire_service.sessions.records.team import RollAction

FORMAT = 2
Body = TypeVar("Body", Event, Image)

# All that format 1 can name. Anything else needs format 2, so these lists never grow.
_CHOICES = {
    "optimizer": "adadelta adafactor adagrad adam adamax adamw asgd lamb lion momentum muon nadam "
    "nesterov newton radam rmsprop rprop schedule_free_adamw sgd yogi",
    "schedule": "constant cosine cyclic exponential hunt linear one_cycle piecewise plateau power "
    "wsd",
    "reduce": "mean sum",
    "wire": "bfloat16 int8",
    "workers": "sync async ssp",
}
_OPTIONS = {
    "clip": "value norm",
    "workers": "mode count quorum grace_seconds timeout_seconds max_lead max_staleness "
    "staleness_scaling",
}
_SETTINGS = {*_CHOICES, *_OPTIONS, "groups", "accumulate", "ema", "ttl_seconds"}
_EVENT_ARRAYS = {"values", "form", "solved"}

_FIELDS = Ledger.__struct_fields__
_NOT_IN_FORMAT_1 = _FIELDS[_FIELDS.index("repeats") :]
_LEDGER_OF_FORMAT_2 = {"descent", "spending", "named_metrics", "tokens"}
_JOINED, _DIGEST, _ROLL, _NOT_FINITE = "joined:", "request:", "roll:", "not-finite:"
_ENVELOPES, _OBJECTS = Decoder(tuple[int, msgspec.Raw]), Decoder(dict[str, msgspec.Raw])
IMAGES = Decoder(Image)
EVENTS: Decoder[Event] = Decoder(reduce(or_, Event.__subclasses__()))


def write(record: Event | Image) -> bytes:
    return encode((_lowest_format(record), record if isinstance(record, Image) else _spell(record)))


def read(header: bytes, decoder: Decoder[Body]) -> Body:
    version, body = _ENVELOPES.decode(header)
    check_format(version, FORMAT)
    record = decoder.decode(body)
    record = record if isinstance(record, Image) else _unspell(record)
    if version > 1:
        check_format(version, _lowest_format(record))
    return record


def check_format(version: int, known: int) -> None:
    """`known` is the format of all that this release can see in a record or a file.

    Writers stamp the lowest format that will do. A higher stamp means that there is more in it.
    """
    if version > known:
        raise Conflict(
            f"This was stored in format {version}, with something that this release of Gradwire "
            "cannot read. Nothing was changed; use a newer release."
        )


def format_of(*settings: Mapping[str, Any]) -> int:
    """The lowest format that can hold all of these stored settings."""
    for each in settings:
        groups = [("optimizer", group) for group in each.get("groups", ())]
        if not all(_is_in_format_1(key, choice) for key, choice in [*each.items(), *groups]):
            return 2
    return 1


def _is_in_format_1(key: str, choice: Any) -> bool:
    if isinstance(choice, dict):
        if key == "wire" or (key in _OPTIONS and choice.keys() - _OPTIONS[key].split()):
            return False
        if key == "schedule" and "metric" in choice:
            return False
        choice = choice.get("mode" if key == "workers" else "name")
    is_new_choice = key in _CHOICES and choice and choice not in _CHOICES[key].split()
    return key in _SETTINGS and not is_new_choice


def stored_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """What format 1 lacks is left out while it is null, since 0.1.0 would refuse it."""
    shards = None if settings.get("shards") == 1 else settings.get("shards")
    stored = _without_new_nulls(settings | {"shards": shards}, _SETTINGS)
    for key, known in _OPTIONS.items():
        if stored.get(key):
            stored[key] = _without_new_nulls(stored[key], known.split())
    if (schedule := stored["schedule"])["name"] == "plateau":
        stored["schedule"] = _without_new_nulls(schedule, schedule.keys() - {"metric"})
    return stored


def _without_new_nulls(given: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in known or value is not None}


def write_ledger(ledger: Ledger, for_checkpoint: bool = False) -> bytes:
    fields = _OBJECTS.decode(encode(ledger))
    added = {name: fields.pop(name) for name in _NOT_IN_FORMAT_1 if name in fields}
    if for_checkpoint:
        fields.pop("tokens", None)
        return encode(fields)
    return encode(fields | {"keys": [encode(added).decode(), *ledger.keys]})


def read_ledger(text: bytes | msgspec.Raw) -> Ledger:
    fields = _OBJECTS.decode(text)
    keys = decode(fields.pop("keys", b"[]"), type=list[str])
    if keys and keys[0].startswith("{"):  # Real keys start with a route's name.
        fields |= _OBJECTS.decode(keys.pop(0))
    ledger = replace(decode(encode(fields), type=Ledger), keys=keys)
    for key in map(RequestKey.read, keys):
        if not ledger.repeats.knows(key):  # Release 0.1.0 stored it, without its first reply.
            first = FirstReply("", ledger.step, ledger.stamp, ledger.updates, None)
            ledger.repeats = ledger.repeats.plus(key, first)
    return ledger


def read_checkpoint_ledger(given: dict[str, Any]) -> Ledger:
    fields = {name: value for name, value in given.items() if name not in _NOT_IN_FORMAT_1}
    return msgspec.convert(fields | {"origin": {}, "keys": [], "tokens": {}}, Ledger)


def has_newer_fields(ledger: Mapping[str, Any]) -> bool:
    """Whether a ledger, as its JSON has it, needs format 2."""
    return not _LEDGER_OF_FORMAT_2.isdisjoint(ledger)


def _lowest_format(record: Event | Image) -> int:
    if isinstance(record, Event) and (record.code or record.follows):
        return 2
    if isinstance(record, (events.Granted, events.Revoked)):
        return 2
    if isinstance(record, events.Restored):
        record = record.image
    if isinstance(record, Image):
        if any(section.name.endswith("/" + EXACT) for section in record.sections):
            return 2
        ledger = _OBJECTS.decode(record.ledger)
        origin = decode(ledger.get("origin", b"{}"))
        return 2 if has_newer_fields(ledger) else format_of(record.settings, origin)
    if isinstance(record, (events.Changed, events.RollActed)):
        return format_of(record.settings)
    if (outcome := getattr(record, "outcome", None)) and (outcome.finding or outcome.privacy_cost):
        return 2
    if isinstance(record, events.Rewound) and record.spending:
        return 2
    if isinstance(record, events.Measured) and record.name:
        return 2
    return 1 if _EVENT_ARRAYS.issuperset([section.name for section in record.sections]) else 2


def _spell(event: Event) -> Event:
    """To release 0.1.0, a roll action changes nothing, and a worker that joined is still away."""
    if isinstance(event, events.RollActed):
        sections = [_empty_section(_ROLL + encode(event.action).decode())]
        fields = {"key": event.key, "sections": sections, **_place(event)}
        event = events.Changed(event.settings, event.progress, **fields)
    if kind := event.not_finite:
        sections = [*event.sections, _empty_section(_NOT_FINITE + kind)]
        event = replace(event, not_finite=None, sections=sections)
    if not (event.key or isinstance(event, events.Joined)):
        return event
    key, _, digest = (event.key or "").partition(BEFORE_DIGEST)
    sections = [*event.sections, _empty_section(_DIGEST + digest)]
    if isinstance(event, events.Joined):
        event, key = events.Left(event.worker, **_place(event)), _JOINED + key
    return replace(event, key=key, sections=sections)


def _unspell(event: Event) -> Event:
    key, digest = event.key, _take_section(event, _DIGEST)
    if isinstance(event, events.Changed) and (spelled := _take_section(event, _ROLL)):
        action = decode(spelled, type=RollAction)
        event = events.RollActed(action, event.settings, event.progress, **_place(event))
    event.not_finite = cast(NotFinite | None, _take_section(event, _NOT_FINITE) or None)
    if not key:
        return event
    if isinstance(event, events.Left) and key.startswith(_JOINED):
        event = events.Joined(event.worker, **_place(event))
        key = key.removeprefix(_JOINED)
    event.key = key + BEFORE_DIGEST + digest if key else None
    return event


def _place(event: Event) -> dict[str, Any]:
    """Where an event is in its journal, which it keeps when it is spelled as another kind."""
    return {"step": event.step, "time": event.time, "follows": event.follows}


def _take_section(event: Event, prefix: str) -> str:
    """The rest of the last section's name, if that starts so."""
    is_there = event.sections and event.sections[-1].name.startswith(prefix)
    return event.sections.pop().name.removeprefix(prefix) if is_there else ""


def _empty_section(name: str) -> Section:
    return Section(name, 0, xxh3_64_hexdigest(b""), 0)
