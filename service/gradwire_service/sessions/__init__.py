"""Sessions, as `api/` sees them. It imports nothing else of the service."""

from gradwire_service.optim import (
    EXTRAS,
    RULES,
    SCHEDULES,
    MetricName,
    Options,
    Rule,
    failure_in_plugin,
    load_plugins,
)
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.params import require_finite, whole
from gradwire_service.sessions.arrays.slicing import whole_form
from gradwire_service.sessions.arrays.vectors import Vector, take_extras, vector_of
from gradwire_service.sessions.commands import (
    deleting,
    describe,
    edit,
    history,
    lifecycle,
    listing,
    rounds,
    slices,
    tokens,
    upload,
    usage,
)
from gradwire_service.sessions.commands.aim import require_created_at
from gradwire_service.sessions.commands.export import File, export
from gradwire_service.sessions.commands.reassigning import Move
from gradwire_service.sessions.commands.round_parts import read_round_part
from gradwire_service.sessions.commands.sharded_step import stepping_for
from gradwire_service.sessions.commands.step import Stepping
from gradwire_service.sessions.config import creation
from gradwire_service.sessions.config.fields import (
    MOST_PARTS,
    MOST_SHARDS,
    UPLOAD_PATTERN,
    FloatOrNaN,
    PointCount,
    RawFields,
    RoundPartFields,
    SliceFields,
    StepFields,
    Whole,
)
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.quotas import Quota, Quotas
from gradwire_service.sessions.config.settings import Settings, advice_on_option, parse
from gradwire_service.sessions.config.tags import Tags
from gradwire_service.sessions.machine.checkpoints import Checkpoint
from gradwire_service.sessions.machine.commands import Acknowledgement, StepResult
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.setups import read_setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.records.base import NotFinite
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.steps import Receipt
from gradwire_service.sessions.records.team import Role, RollAction, RollActionKind
from gradwire_service.sessions.records.tokens import Proof, TokenRole
from gradwire_service.sessions.replica.memory import SMALL_BYTES, Reservation, reserve_for
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.replica import Replica
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.spool import Spool
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import current
from gradwire_service.sessions.replica.uploads import PartPreview
from gradwire_service.store import SessionKey

__all__ = [
    "EXTRAS",
    "MOST_PARTS",
    "MOST_SHARDS",
    "RULES",
    "SCHEDULES",
    "SMALL_BYTES",
    "UPLOAD_PATTERN",
    "Acknowledgement",
    "Checkpoint",
    "File",
    "FloatOrNaN",
    "HotSession",
    "Limits",
    "MetricName",
    "Move",
    "NotFinite",
    "Options",
    "PartPreview",
    "PointCount",
    "Proof",
    "Quota",
    "Quotas",
    "RawFields",
    "RawForm",
    "Receipt",
    "Replica",
    "RequestKey",
    "Reservation",
    "Role",
    "RollAction",
    "RollActionKind",
    "RoundPartFields",
    "Rule",
    "SessionKey",
    "Settings",
    "Setup",
    "SliceFields",
    "Spool",
    "State",
    "StepFields",
    "StepResult",
    "Stepping",
    "Tags",
    "TokenRole",
    "Vector",
    "Whole",
    "advice_on_option",
    "arithmetic",
    "creation",
    "current",
    "deleting",
    "describe",
    "edit",
    "export",
    "failure_in_plugin",
    "history",
    "lifecycle",
    "listing",
    "load_plugins",
    "offload",
    "parse",
    "read_round_part",
    "read_setup",
    "require_created_at",
    "require_finite",
    "reserve_for",
    "rounds",
    "slices",
    "stepping_for",
    "take_extras",
    "tokens",
    "unique_name",
    "upload",
    "usage",
    "vector_of",
    "whole",
    "whole_form",
]
