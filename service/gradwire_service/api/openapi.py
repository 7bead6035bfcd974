"""Describes the routes. They read their own bodies, so FastAPI must be told what those are."""

import inspect
from collections import defaultdict
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gradwire.protocol import errors, media
from gradwire.protocol.errors import PROBLEM_TYPE, Refused, Unavailable, Unreachable
from gradwire_service.api import schemas
from gradwire_service.api.middleware.headers import PreconditionFailed
from gradwire_service.api.negotiation import NotAcceptable

Body = type[BaseModel] | type[bytes] | None

_BYTES = {"schema": {"type": "string", "format": "binary"}}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "With it, a resend changes nothing.",
    "schema": {"type": "string", "maxLength": 64},
}
_AIM = {
    "name": "Gradwire-Created-At",
    "in": "header",
    "description": "The session's `created_at`. A later one of that id then gives 404.",
    "schema": {"type": "number"},
}
_FIELDS_IN_HEADER = [
    {
        "name": "fields",
        "in": "query",
        "description": "Alone in the query string, it says that Gradwire-Fields has the fields.",
        "schema": {"type": "string", "enum": ["header"]},
    },
    {
        "name": "Gradwire-Fields",
        "in": "header",
        "description": "The query string. The URL then stays the same, which saves preflights.",
        "schema": {"type": "string"},
    },
]
_BINARY_FIELDS = {
    "Body": "`deltas` or `params`. For a commit, `previews` if they hold, or else `slices`.",
    "Of": "With `slices`, what they have for the caller: `deltas`, `params` or `zeros`.",
    "Replica": "In the reply to a slice's part, for the commit's `replicas`.",
    "Step": "As in JSON. So are Stamp, Applied, Lr, Grad-Norm and the other fields.",
    "Done": "As in JSON. So is Converged, and Reason but for its percent-encoding.",
    "Loss": "With `view=best`, the loss at that point.",
    "Settings": "In a step's reply, the session's `settings_digest`.",
    "Skip": "The tensors that a raw body leaves out.",
    "Wire": "The lossy form of a raw body, if it has one.",
    "Exact": "The tensors that a lossy body holds without loss.",
    "Basis": "Previews with the same basis as their commit are the deltas.",
}
_HEADERS = {
    f"Gradwire-{name}": {"description": f"With a binary body. {text}", "schema": {"type": "string"}}
    for name, text in _BINARY_FIELDS.items()
}


def route(
    reply: Body,
    status: int = 200,
    *,
    also: int | None = None,
    body: Body = None,
    query: type[BaseModel] | None = None,
    binary: Literal["body", "reply", "both"] | None = None,
    keyed: bool = False,
    aimed: bool = False,
    public: bool = False,
) -> dict[str, Any]:
    """The arguments of a route's decorator. `binary` says where tensors may be in any encoding."""
    success: dict[str, Any] = {"description": "Done."}
    is_negotiated = binary in ("reply", "both")
    if reply:
        success["content"] = _content(reply, is_negotiated)
    if is_negotiated:
        success["headers"] = _HEADERS
    problems = _problems(public, is_negotiated)
    operation: dict[str, Any] = {
        "parameters": [*_parameters(query), *[_KEY] * keyed, *[_AIM] * aimed],
        "responses": {str(code): success for code in (status, also) if code} | problems,
        "security": [] if public else [{"bearer": []}, {}],
    }
    if binary == "both":
        operation["parameters"] += _FIELDS_IN_HEADER
    if body:
        operation["requestBody"] = {"content": _content(body, binary in ("body", "both"))}
    return {"status_code": status, "response_model": None, "openapi_extra": {"x-own": operation}}


def part_route(query: type[BaseModel], has_body: bool = True) -> dict[str, Any]:
    arguments = route(None, 204, query=query)
    operation, raw = arguments["openapi_extra"]["x-own"], {media.RAW: _BYTES}
    fields = operation["parameters"]
    operation["parameters"] = [field for field in fields if field["name"] != "upload"]
    if has_body:
        operation["requestBody"] = {"content": raw}
    operation["responses"]["200"] = {
        "description": "A preview.",
        "content": raw,
        "headers": _HEADERS,
    }
    return arguments


def takes_query(route: APIRoute) -> bool:
    parameters = (route.openapi_extra or {})["x-own"]["parameters"]
    return any(parameter["in"] == "query" for parameter in parameters)


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    for path in document["paths"].values():
        for operation in path.values():
            own = operation.pop("x-own")
            operation.update(own, parameters=operation.get("parameters", []) + own["parameters"])
    models = [
        (model, "validation")
        for model in vars(schemas).values()
        if inspect.isclass(model) and f'/{model.__name__}"' in repr(document).replace("'", '"')
    ]
    _, found = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    document["components"] = {
        "schemas": found["$defs"],
        "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _content(model: type[BaseModel] | type[bytes], binary: bool) -> dict[str, Any]:
    if model is bytes:
        return {media.SAFETENSORS: _BYTES}
    others = {media.RAW: _BYTES, media.SAFETENSORS: _BYTES} if binary else {}
    return {media.JSON: {"schema": _reference(model)}, **others}


def _reference(model: type) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def _parameters(query: type[BaseModel] | None) -> list[dict[str, Any]]:
    parameters = []
    for name, field in (query.model_json_schema()["properties"] if query else {}).items():
        schema = field.get("anyOf", [field])[0]  # A query string has no null.
        # Drop defaults: generated clients would send them with a JSON body, which is refused.
        schema = {k: v for k, v in schema.items() if k not in ("default", "title", "description")}
        if schema["type"] in ("object", "array"):
            schema = {"type": "string", "contentMediaType": media.JSON}
        about = field.get("description", "")
        parameters.append({"name": name, "in": "query", "description": about, "schema": schema})
        if query and query.model_fields[name].is_required():
            parameters[-1]["required"] = True
    return parameters


def _problems(public: bool, is_negotiated: bool) -> dict[str, Any]:
    kinds = [*vars(errors).values(), PreconditionFailed, *[NotAcceptable] * is_negotiated]
    causes = defaultdict(list)
    for kind in [Unavailable] if public else kinds:
        is_sent = inspect.isclass(kind) and issubclass(kind, Refused | Unavailable)
        if is_sent and kind is not Unreachable:
            causes[kind.status].append(f"`{kind.code}`: {inspect.getdoc(kind)}")
    content = {PROBLEM_TYPE: {"schema": _reference(schemas.Problem)}}
    return {
        str(status): {"description": " ".join(texts), "content": content}
        for status, texts in sorted(causes.items())
    }
