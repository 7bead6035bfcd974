"""What both stores agree on: the bytes of a record, the format's version, and the bounds."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from gradwire.protocol.errors import GradwireError, LostData

from .journal import Chunk, Record, SessionKey, Tail

FORMAT = 1
STAGED_SECONDS: float = 60
"""How long a staged chunk lasts unless it is renewed or committed."""
CLAIM_SECONDS: float = 10
"""How long a claim lasts unless it is renewed. It is short, since steps queue behind a claim."""
READ_BYTES = 2 << 20
"""A read stops once it has this many bytes of records, so that it does not hold up others."""

_encode = msgspec.msgpack.Encoder().encode
_decode_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw]).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode


def encode(record: Record) -> bytes:
    return _encode((FORMAT, record))


def decode(key: SessionKey, data: bytes | None) -> Record:
    try:
        version, body = _decode_envelope(data or b"")
        check_format(version)
        return _decode_record(body)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise lost_record(key) from None


def decode_tail(
    key: SessionKey,
    head: tuple[int, str],
    snapshot_number: int,
    position: int | None,
    found: Iterable[bytes | None],
) -> Tail:
    """`found` holds the records after `position` or, if that is None, the snapshot first."""
    records = [decode(key, data) for data in found]
    snapshot = records.pop(0) if position is None else None
    start = snapshot_number if position is None else position
    in_order = all(record.number == number for number, record in enumerate(records, start + 1))
    if not in_order or (start < head[0] and not records):
        raise lost_record(key)
    return Tail(*head, snapshot_number, snapshot, records)


def key_text(key: SessionKey) -> str:
    return f"{key.owner}:{key.id}"


def parse_key(text: str) -> SessionKey:
    return SessionKey(*text.split(":"))


def chunk_buffers(chunks: Sequence[Chunk], buffer: memoryview) -> Iterator[tuple[str, memoryview]]:
    """Each chunk's name, with its part of a buffer that holds them end to end."""
    flat, start = buffer.cast("B"), 0
    if sum(chunk.size for chunk in chunks) > len(flat):
        raise ValueError("The chunks do not fit in the buffer.")
    for chunk in chunks:
        yield chunk.name, flat[start : start + chunk.size]
        start += chunk.size


def check_format(version: int) -> None:
    if version > FORMAT:
        raise newer_format(version)


def newer_format(version: int) -> GradwireError:
    return GradwireError(
        f"The store holds data in format {version}, and this Gradwire reads only format {FORMAT}."
        " Nothing was changed; upgrade Gradwire."
    )


def lost_record(key: SessionKey) -> LostData:
    return LostData(
        f"The store has lost or damaged a record of session {key.id!r}."
        " Restore the session from a checkpoint, or delete it."
    )
