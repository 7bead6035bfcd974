"""Lets the pages of listed origins send any header and read every header of a reply."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

# The longest that Chromium keeps a preflight's answer. An origin that is taken off the list gains
# nothing by it, since `Access` checks each request's origin or token.
_PREFLIGHT_SECONDS = 7200


def with_cors(app: ASGIApp, origins: Collection[str], methods: Collection[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=methods,
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["*"],
        max_age=_PREFLIGHT_SECONDS,
    )
