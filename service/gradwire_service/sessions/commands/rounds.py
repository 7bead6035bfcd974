"""A population's rounds, in which nobody need wait. So other requests close them."""

from gradwire_service.sessions.commands import aim
from gradwire_service.sessions.machine.commands import CloseRound
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.transaction import current, run


async def close(session: HotSession, step: int, created_at: float | None) -> Document:
    """Close this step's round with the gradients that it has, whatever the quorum."""
    return await aim.run(session, CloseRound(step, limits=session.replica.limits), created_at)


async def close_if_overdue(session: HotSession) -> None:
    """Call this before a read, which then finds the round as if it had closed on time."""
    policy = (await current(session, allow_stale=True)).setup.policy
    if not policy.has_unattended_rounds:
        return
    state = await current(session)
    if state.setup.policy.is_round_overdue(state.ledger, session.now().steady):
        await run(session, CloseRound(None, limits=session.replica.limits))
