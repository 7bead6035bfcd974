"""How a command fails: one line on stderr, and an exit code that a script can act on."""

import sys

from gradwire_service.cli.text import printable

FAILED = 1
_EXIT_CODE_OF_STATUS = {404: 3, 409: 4, 401: 5, 403: 5, 408: 6, 429: 6, 503: 6, 507: 6}

EXIT_CODES_HELP = (
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such session, 4 conflict, "
    "5 not authorized, 6 service unavailable, 130 interrupted."
)


def report(error: Exception) -> int:
    """Print a failure that the user can mend, and return its exit code. A bug is raised again."""
    from gradwire import GradwireError

    if isinstance(error, GradwireError):
        complain(error.detail)
        return _EXIT_CODE_OF_STATUS.get(error.status, FAILED)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        complain(f"{error.filename}: {cause}." if error.filename else f"{cause}.")
        return FAILED
    raise error


def complain(message: str) -> None:
    print(f"gradwire: {printable(message)}", file=sys.stderr)
