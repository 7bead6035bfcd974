"""Metrics in, and the record of a run out."""

import math
from contextlib import suppress
from typing import Any

from fastapi import APIRouter

from gradwire.protocol.errors import Invalid
from gradwire_service.api import aim, openapi, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.negotiation import NotAcceptable
from gradwire_service.api.replies import Reply, document
from gradwire_service.exports import csv_table
from gradwire_service.exports.runs import Run
from gradwire_service.sessions import current, edit, history, offload, parse

router = APIRouter(tags=["Sessions"])  # Generated clients name their modules after the tag.

_CSV = "text/csv"
_WORK_FOR_A_POINT = 1024  # In bytes, as `offload` counts it.


def _also_as_csv(route: dict[str, Any]) -> dict[str, Any]:
    success = route["openapi_extra"]["x-own"]["responses"]["200"]
    success["content"][_CSV] = {"schema": {"type": "string"}}
    return route


@router.post(
    "/sessions/{id}/metric",
    **openapi.route(schemas.MetricReply, body=schemas.Metric, keyed=True, aimed=True),
)
async def report_metric(call: ThisCall, id: SessionId) -> Reply:
    """Report a validation metric, for the history and the `plateau` schedule."""
    if (given := await call.json()).get("value", 0) is None:  # JavaScript writes NaN as null.
        given["value"] = math.nan
    metric = parse(schemas.Metric, given)
    key = call.request_key([repr(metric.value), metric.report, *filter(None, [metric.name])])
    session, meant = call.session(id), aim.created_at(call)
    return document(
        await edit.measure(session, metric.name, metric.value, metric.report, key, meant)
    )


@router.get(
    "/sessions/{id}/history", **_also_as_csv(openapi.route(schemas.History, query=schemas.Range))
)
async def show_history(call: ThisCall, id: SessionId) -> Reply:
    """Loss, metrics, rate, norms and staleness by step. Any resolution shows the spikes.

    With `Accept: text/csv`, the same points are a file with a row for each.
    """
    asked = call.query(schemas.Range)
    if asked.first > asked.last:
        raise Invalid(f"first is {asked.first:,}, which is after last, {asked.last:,}.")
    session = call.session(id)
    found = await history.read(session, asked.first, asked.last, asked.points, call.reserve)
    if _wants_csv(call):
        tags = (await current(session)).setup.settings.tags
        reply = await _csv_file(call, Run(id, tags, found["points"]))
    else:
        reply = await offload(_WORK_FOR_A_POINT * len(found["points"]), document, found)
    call.hold_reply(reply.length)
    return reply


def _wants_csv(call: Call) -> bool:
    """Only if Accept names it, and prefers it to JSON. A wildcard means JSON."""
    with suppress(NotAcceptable):
        is_named = _CSV.encode() in call.headers.get(b"accept", b"").lower()
        return is_named and call.accepted(_CSV) == _CSV
    return False


async def _csv_file(call: Call, run: Run) -> Reply:
    """Each row repeats the tags, so the file's memory is reserved as it grows."""
    pending, pieces = csv_table.encode([run], for_excel=True), []
    while piece := await offload(_WORK_FOR_A_POINT * len(run.points), next, pending, b""):
        call.reserve(len(piece))
        pieces.append(piece)
    saving = b"content-disposition", f'attachment; filename="{run.id}.csv"'.encode()
    return Reply(200, f"{_CSV}; charset=utf-8", pieces, [saving])
