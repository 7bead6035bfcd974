"""Who sent a request, and what it may say."""

from dataclasses import dataclass

from gradwire.protocol.errors import Forbidden, quoted
from gradwire_service.sessions import Proof, StepFields


@dataclass(frozen=True, slots=True)
class Caller:
    """Has all rights over the sessions of its name."""

    name: str = ""
    """Empty without a token."""
    is_admin: bool = False
    proof: Proof | None = None
    """Only a `Guest` has one."""

    def check_creation(self, id: str) -> None:
        """Raise unless the caller may create or join the session with this id."""

    def check_worker(self, worker: str | None) -> None:
        """Raise unless the caller may act as this worker."""

    def check_step(self, fields: StepFields) -> None:
        """Raise unless the caller may send a gradient with these fields."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Guest(Caller):
    """Holds a token for one session of `name`. `middleware/guests.py` limits its routes."""

    session_id: str
    worker: str | None

    def check_creation(self, id: str) -> None:
        if id != self.session_id:
            raise Forbidden(
                f"This token can join the session {quoted(self.session_id)}, and make no other. "
                "Give that id."
            )

    def check_worker(self, worker: str | None) -> None:
        if self.worker not in (None, worker):
            given = "names no worker" if worker is None else f"is for {quoted(worker)}"
            raise Forbidden(
                f"This token is for the worker {quoted(self.worker)}, and the request {given}."
            )

    def check_step(self, fields: StepFields) -> None:
        self.check_worker(fields.worker)
        has_lr, has_groups = fields.lr is not None, any(fields.groups or ())
        if has_lr or fields.optimizer or has_groups:
            name = "lr" if has_lr else "groups" if has_groups else "optimizer"
            raise Forbidden(
                f"A worker's token cannot send {name} with a gradient, as a scheduler in the "
                "worker would. Leave it out: the session's owner can set its options and schedule."
            )


ANONYMOUS = Caller()
