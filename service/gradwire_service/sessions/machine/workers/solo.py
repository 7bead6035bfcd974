from gradwire.protocol.errors import Invalid, StepConflict
from gradwire_service.sessions.machine.workers.policy import Apply, Policy
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival, Receipt

_REPLACED = "The parameters were replaced after this gradient's step."


class Solo(Policy):
    """One caller, whose gradients must each be for the session's current step."""

    def caller(self, worker: str | None, step: int | None) -> str:
        if step is None and worker is not None:
            raise Invalid(
                "This step names a worker, but the session has no workers, so each caller would "
                "miss the others' deltas. Create it with workers; or for one caller, send step too."
            )
        return ""

    def bring_up_to_date(
        self, ledger: Ledger, step: int, stamp: str | None, is_resend: bool
    ) -> Receipt | None:
        if ledger.replaced_since(step, stamp):
            return Receipt(step, is_resend, reason=_REPLACED)
        if step < ledger.step:
            used = "was applied already" if is_resend else "was used with other gradients"
            raise StepConflict(
                f"step {step} {used}, and the session is at step {ledger.step}. "
                "Load its params, and go on from there.",
                step=ledger.step,
            )
        return None

    def place(self, ledger: Ledger, arrival: Arrival, stamp: str | None, now: float) -> Apply:
        return Apply(arrival)
