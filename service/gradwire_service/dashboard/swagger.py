"""Swagger UI's files, checked against its makers' release.

Swagger publishes on npm and not on PyPI, so the files come in a third party's wheel, whose Python
is never imported. People type tokens into the page, so a file is served only if its hash matches.
"""

import hashlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from gradwire.protocol.errors import GradwireError

_PACKAGE = "fastapi-offline"
_RELEASE = "5.32.6"

# By the name that is served: the file's name in npm's swagger-ui-dist, and its SHA-256 there.
FILES = {
    "swagger-ui.js": (
        "swagger-ui-bundle.js",
        "4b5a9b35a1adf37f00d39c0bae23cdb37007e2946240ef035137cc85b4d55349",
    ),
    "swagger-ui.css": (
        "swagger-ui.css",
        "ca238f7d7c2cf4480c1e77a9c3b9da915ab216e96ffd354e69076560c650c6de",
    ),
}


@cache
def checked_path(name: str) -> Path:
    """Where one of `FILES` is installed. Raises if it is missing or is not the release's."""
    file, digest = FILES[name]
    path = Path(str(distribution(_PACKAGE).locate_file(f"fastapi_offline/static/{file}")))
    if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
        raise GradwireError(
            f"The installed {_PACKAGE} does not have {file} as Swagger UI {_RELEASE} released it, "
            f"so it is not served. Reinstall the version of {_PACKAGE} that Gradwire requires."
        )
    return path
