"""What the service offers, and how it is doing."""

import inspect
from functools import cache
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from gradwire.protocol.errors import Unavailable
from gradwire_service.api import openapi, schemas
from gradwire_service.api.call import ThisCall
from gradwire_service.api.names import NO_NAME
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import RULES, SCHEDULES, Rule, usage

catalogue = APIRouter(tags=["Service"])
health = APIRouter(tags=["Service"])


@catalogue.get("/optimizers", **openapi.route(schemas.RuleCatalogue))
async def list_optimizers() -> Reply:
    """Each optimizer, with its options and their defaults, and the state that it can keep."""
    return document({name: _describe_rule(name, kind) for name, kind in RULES.items()})


@catalogue.get("/schedules", **openapi.route(schemas.Catalogue))
async def list_schedules() -> Reply:
    """Each schedule, with its options and their defaults."""
    return document({name: _describe(kind) for name, kind in SCHEDULES.items()})


@catalogue.get("/usage", **openapi.route(schemas.Usage))
async def get_usage(call: ThisCall) -> Reply:
    """What the caller's name uses, beside its quotas."""
    found = await usage.describe(call.replica, call.owner)
    return document({"owner": call.owner or NO_NAME, **found})


@health.get("/healthz", **openapi.route(schemas.Health, public=True))
async def check_health() -> Reply:
    """Whether the process answers."""
    return document({"status": "ok"})


@health.get("/readyz", **openapi.route(schemas.Health, public=True))
async def check_readiness(call: ThisCall) -> Reply:
    """Whether the store answers too."""
    if call.replica.draining:
        raise Unavailable("This replica is shutting down.")
    try:
        await call.replica.journal.ping()
    except Unavailable:  # Its message names the store, and this route needs no token.
        raise Unavailable("The store does not answer.") from None
    return document({"status": "ok"})


@cache  # Every RemoteOptimizer asks, and a schema takes a millisecond.
def _describe_rule(name: str, kind: type[Rule]) -> dict[str, Any]:
    return _describe(kind) | {"state": kind.model_construct(name=name).state_kinds()}


def _describe(kind: type[BaseModel]) -> dict[str, Any]:
    options = kind.model_json_schema()["properties"]
    del options["name"]
    return {"description": inspect.getdoc(kind), "options": options}
