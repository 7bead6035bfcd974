"""Every point of a run, by series, and the bytes that pages and checkpoints hold them in."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import msgspec
import numpy as np

from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.history import METRIC, NAMED, UPDATES, Point
from gradwire_service.sessions.records.tracks import Stretches, Table, Track

EXACT_UPDATES, EXACT_POINTS = 100_000, 500_000
"""So many of the latest updates are never folded, unless with the metrics they make more points."""
_MOST_STRETCHES, _STRETCHES_IN_ALL = 2048, 16_384
_MOST_BYTES, _LARGEST_COUNT = 64 << 20, 2**53
_TABLES = msgspec.msgpack.Decoder(dict[str, tuple[bytes, bytes]])


class History:
    """The updates and each metric, or some part of them. It never changes."""

    def __init__(self, by_series: Mapping[str, Track] = {}) -> None:
        # The updates come first, so that a metric can join the point of its step.
        order = sorted(by_series, key=lambda series: (series != UPDATES, series))
        self.tracks = {series: by_series[series] for series in order if by_series[series].size}

    @classmethod
    def of(cls, points: Iterable[tuple[str, Point]]) -> "History":
        by_series = defaultdict(list)
        for series, point in points:
            by_series[series].append(point)
        return cls({series: Track.of(series, own) for series, own in by_series.items()})

    @classmethod
    def joined(cls, parts: Iterable["History"]) -> "History":
        by_series = defaultdict(list)
        for part in parts:
            for series, track in part.tracks.items():
                by_series[series].append(track)
        return cls({series: Track.joined(own) for series, own in by_series.items()})

    def __getitem__(self, series: str) -> Track:
        return self.tracks[series] if series in self.tracks else Track.of(series)

    @property
    def size(self) -> int:
        return sum(track.size for track in self.tracks.values())

    @property
    def names(self) -> list[str]:
        return [series.removeprefix(NAMED) for series in self.tracks if series.startswith(NAMED)]

    def changed(self, change: Callable[[Track], Track]) -> "History":
        return History({series: change(track) for series, track in self.tracks.items()})

    def after(self, start: "History") -> "History | None":
        """The rest, if it begins with `start` and all of its stretches are in that."""
        rest = dict(self.tracks)
        for series, track in start.tracks.items():
            own = self[series].part(0, track.size)
            if not all(
                np.array_equal(a, b, equal_nan=True) for a, b in zip(own, track, strict=True)
            ):
                return None
            rest[series] = self[series].part(track.size)
        return None if any(track.folded.size for track in rest.values()) else History(rest)

    def folded(self) -> "History":
        most = min(_MOST_STRETCHES, _STRETCHES_IN_ALL // max(len(self.tracks), 1))
        return self.changed(lambda track: track.folded_to(most))

    def to_bytes(self, level: int = 1) -> bytes:
        """zlib of a MessagePack map, from each series to its two tables."""
        tables = {series: list(map(_bytes_of, track)) for series, track in self.tracks.items()}
        return zlib.compress(msgspec.msgpack.encode(tables), level)

    @classmethod
    def from_bytes(cls, data: bytes | memoryview) -> "History":
        """Raises ValueError."""
        try:
            text = (stream := zlib.decompressobj()).decompress(data, _MOST_BYTES)
            if not stream.eof:
                raise ValueError("it is cut short, or too long")
            found = _TABLES.decode(text)
        except (zlib.error, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        return cls(
            {
                series: Track(*map(_table_in, tables, map(len, Track.of(series))))
                for series, tables in found.items()
            }
        )

    def check(self) -> None:
        """Raise ValueError unless the service could have recorded these numbers."""
        for series, (folded, exact) in self.tracks.items():
            if series not in (UPDATES, METRIC) and not series.startswith(NAMED):
                raise ValueError("it has a series of an unknown kind")
            if not (_are_points(exact) and _are_stretches(Stretches.of(folded))):
                raise ValueError("it has a number that is out of range")


def _bytes_of(table: Table) -> bytes:
    """The first byte of every number, then the second, and so on, which compresses far better."""
    return np.ascontiguousarray(table, "<f8").view(np.uint8).reshape(-1, 8).T.tobytes()


def _table_in(data: bytes, fields: int) -> Table:
    if len(data) % (8 * fields):
        raise ValueError("a table has the wrong length")
    by_number = np.frombuffer(data, np.uint8).reshape(8, -1).T.copy()
    return by_number.view("<f8").reshape(fields, -1)


def _are_points(table: Table) -> bool:
    return (
        _are_counts(table[[tracks.STEP, tracks.UPDATES_SO_FAR]])
        and _are_counts(table[tracks.KIND], len(tracks.KINDS) - 1)
        and bool(np.isfinite(table[tracks.TIME]).all() and not np.isinf(table).any())
    )


def _are_stretches(parts: Stretches) -> bool:
    extent, measures = parts.extent, np.stack([parts.mean, parts.least, parts.greatest])
    return (
        _are_points(parts.point)
        and _are_counts(np.delete(extent, [tracks.BEGAN, tracks.ENDED], axis=0))
        and _are_counts(parts.finite)
        and bool(np.isfinite(extent).all() and extent[tracks.COUNT].all())
        and bool(np.where(parts.finite, np.isfinite(measures), np.isnan(measures)).all())
    )


def _are_counts(values: Table, most: int = _LARGEST_COUNT) -> bool:
    return bool(((values >= 0) & (values <= most)).all() and (values == values.round()).all())
