"""A history as a TensorBoard event file. It needs the `tensorboard` extra."""

import json
import struct
from collections.abc import Iterator

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_STRING

from gradwire_service.exports.runs import NAMED, Point, Run, sent_values

FILE_NAME = "events.out.tfevents.gradwire"
"""Always the same, so that a second export replaces the first and does not double its curves."""


def encode(run: Run) -> Iterator[bytes]:
    """The file in pieces. Its events are in order of step, as TensorBoard expects."""
    began = run.points[0]["time"] if run.points else 0
    yield _record(Event(wall_time=began, file_version="brain.Event:2"))
    if run.tags:
        yield _record(_tags_event(run, began))
    for point in run.points:
        event = Event(wall_time=point["time"], step=point["step"])
        add = event.summary.value.add
        for tag, value in _scalars(point):
            add(tag=tag, simple_value=float(value))
        yield _record(event)


def _scalars(point: Point) -> Iterator[tuple[str, float | str]]:
    """The values at the point's step. A stretch's least and greatest are curves of their own."""
    for key, value in sent_values(point).items():
        yield _tag(key), value
    if stretch := point.get("stretch"):
        for key, summary in stretch["values"].items():
            if summary["count"]:
                for statistic in ("mean", "min", "max"):
                    yield f"{statistic}/{_tag(key)}", summary[statistic]
            if summary["not_finite"]:
                yield f"not_finite/{_tag(key)}", summary["not_finite"]


def _tag(key: str) -> str:
    """TensorBoard groups curves by what comes before a slash."""
    return key.replace(NAMED, "metrics/", 1)


def _tags_event(run: Run, time: float) -> Event:
    """The tags, for TensorBoard's Text tab. It renders Markdown, so they are indented as code."""
    event = Event(wall_time=time)
    value = event.summary.value.add(tag="tags")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(f"    {json.dumps(run.tags, ensure_ascii=False)}".encode())
    return event


def _record(event: Event) -> bytes:
    """An event as a TFRecord. TensorBoard's own writer computes checksums slowly, in Python."""
    content: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(content))
    return length + _masked_checksum(length) + content + _masked_checksum(content)


def _masked_checksum(content: bytes) -> bytes:
    checksum = google_crc32c.value(content)
    return struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)
