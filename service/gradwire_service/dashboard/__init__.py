"""Serves the dashboard and the API's page.

Both are static and need no token. Their data comes from the API's own routes, which check tokens.
"""

from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.dashboard import swagger

router = APIRouter(include_in_schema=False)

_HERE = Path(__file__).parent

# Listed here, since what `mimetypes` gives for .js depends on the machine.
_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# With Trusted Types and no policy for them, the browser refuses to parse any string as HTML.
_DASHBOARD_POLICY = f"{_POLICY}; require-trusted-types-for 'script'; trusted-types 'none'"


@router.api_route("/", methods=["GET", "HEAD"])
async def dashboard(request: Request) -> Response:
    return _send(request, _HERE / "index.html", _DASHBOARD_POLICY)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def api_docs(request: Request) -> Response:
    return _send(request, _HERE / "docs.html", _POLICY)


@router.api_route("/assets/{name:path}", methods=["GET", "HEAD"])
async def asset(request: Request, name: str) -> Response:
    if name in swagger.FILES:
        return _send(request, swagger.checked_path(name), _POLICY)
    if (path := _assets().get(name)) is None:
        raise NotFound(f"The dashboard has no file {quoted(name)}.")
    return _send(request, path, _POLICY)


@cache
def _assets() -> dict[str, Path]:
    """The dashboard's own files, listed so that no request's text ever becomes a path."""
    folder = _HERE / "assets"
    own = (path for path in folder.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(folder).as_posix(): path for path in own}


def _send(request: Request, path: Path, policy: str) -> Response:
    """The file, or a 304 if the browser has it."""
    response = StaticFiles().file_response(path, path.stat(), request.scope)
    response.headers.update(
        {
            "Content-Type": _MEDIA_TYPES[path.suffix],
            "Content-Security-Policy": policy,
            "Cache-Control": "no-cache",
            "X-Content-Type-Options": "nosniff",
        }
    )
    return response
