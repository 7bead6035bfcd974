"""Says where in a plug-in an error came from."""

from pathlib import Path
from traceback import walk_tb

from gradwire.protocol.errors import PluginFailed
from gradwire_service.optim.plugins.source import is_library

MODULES: set[str] = set()
"""Those that define a loaded plug-in's classes."""


def failure_in_plugin(error: BaseException) -> PluginFailed | None:
    if any(frame.f_globals.get("__name__") in MODULES for frame, _ in walk_tb(error.__traceback__)):
        return PluginFailed(f"A plug-in failed. {described(error)}")
    return failure_in_plugin(error.__cause__) if error.__cause__ else None


def described(error: BaseException) -> str:
    """Callers may see this, so it has the file's name and not its folder."""
    what = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    frames = [
        (f.f_globals.get("__name__", ""), f.f_code, n) for f, n in walk_tb(error.__traceback__)
    ]
    own = [frame for frame in frames if frame[0] in MODULES]
    for _, code, line in reversed(own or [frame for frame in frames if not is_library(frame[0])]):
        return f"{Path(code.co_filename).name}, line {line}, in {code.co_qualname}: {what}"
    return what
