"""The Python client of Gradwire, an optimizer as a service."""

from gradwire.client import AsyncClient, Client
from gradwire.local_rounds import LocalRounds
from gradwire.minimizer import MinimizeResult, minimize
from gradwire.protocol.errors import (
    Conflict,
    Forbidden,
    GradwireError,
    Invalid,
    LostData,
    NotFound,
    Overloaded,
    PluginFailed,
    Refused,
    StepConflict,
    StoreFull,
    TooLarge,
    Unauthorized,
    Unavailable,
    Unreachable,
    UploadStalled,
    WorkersMissing,
)
from gradwire.protocol.layout import Rows
from gradwire.session import AsyncSession, Session
from gradwire.stepping.replies import ParamsReplaced, SendReply, StepReply
from gradwire.study import Study, Turn
from gradwire.version import __version__

__all__ = [
    "AsyncClient",
    "AsyncSession",
    "Client",
    "Conflict",
    "Forbidden",
    "GradwireError",
    "Invalid",
    "LocalRounds",
    "LostData",
    "MinimizeResult",
    "NotFound",
    "Overloaded",
    "ParamsReplaced",
    "PluginFailed",
    "Refused",
    "Rows",
    "SendReply",
    "Session",
    "StepConflict",
    "StepReply",
    "StoreFull",
    "Study",
    "TooLarge",
    "Turn",
    "Unauthorized",
    "Unavailable",
    "Unreachable",
    "UploadStalled",
    "WorkersMissing",
    "__version__",
    "minimize",
]
