"""How a command fails: one line on stderr, and an exit code that a script can act on."""

import sys

from gradwire_service.cli.text import printable

FAILED = 1

EXIT_CODES_HELP = (
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 3 no such session, 4 conflict, "
    "5 not authorized, 6 service unavailable, 130 interrupted."
)


def report(error: Exception) -> int:
    """Print a failure that the user can mend, and return its exit code. A bug is raised again."""
    from gradwire import Conflict, Forbidden, GradwireError, NotFound, Unauthorized, Unavailable

    if isinstance(error, GradwireError):
        complain(error.detail)
        # By class, not status: another server's 404 does not say that the session is missing.
        codes = {NotFound: 3, Conflict: 4, Unauthorized: 5, Forbidden: 5, Unavailable: 6}
        return next((code for kind, code in codes.items() if isinstance(error, kind)), FAILED)
    if isinstance(error, OSError):
        cause = error.strerror or str(error)
        complain(f"{error.filename}: {cause}." if error.filename else f"{cause}.")
        return FAILED
    raise error


def complain(message: str) -> None:
    print(f"gradwire: {printable(message)}", file=sys.stderr)
