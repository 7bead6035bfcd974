"""Metrics in, and the record of a run out."""

import math

from fastapi import APIRouter

from gradwire.protocol.errors import Invalid
from gradwire_service.api import openapi, schemas
from gradwire_service.api.call import SessionId, ThisCall
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import edit, history, offload, parse

router = APIRouter(tags=["History"])


@router.post(
    "/sessions/{id}/metric", **openapi.route(schemas.MetricReply, body=schemas.Metric, keyed=True)
)
async def report_metric(call: ThisCall, id: SessionId) -> Reply:
    """Report a validation metric, for the history and the `plateau` schedule."""
    if (given := await call.json()).get("value", 0) is None:  # JavaScript writes NaN as null.
        given["value"] = math.nan
    metric = parse(schemas.Metric, given)
    key = call.request_key([repr(metric.value), metric.report, *filter(None, [metric.name])])
    session = call.session(id)
    return document(await edit.measure(session, metric.name, metric.value, metric.report, key))


@router.get("/sessions/{id}/history", **openapi.route(schemas.History, query=schemas.Range))
async def show_history(call: ThisCall, id: SessionId) -> Reply:
    """Loss, metrics, rate, norms and staleness by step. Any resolution shows the spikes."""
    asked = call.query(schemas.Range)
    if asked.first > asked.last:
        raise Invalid(f"first is {asked.first:,}, which is after last, {asked.last:,}.")
    found = await history.read(
        call.session(id), asked.first, asked.last, asked.points, call.reserve
    )
    reply = await offload(1024 * len(found["points"]), document, found)
    call.hold_reply(reply.length)
    return reply
