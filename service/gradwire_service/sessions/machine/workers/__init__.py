"""The worker policies, by `workers.mode`."""

from gradwire_service.sessions.machine.workers.async_ import Async
from gradwire_service.sessions.machine.workers.policy import Policy
from gradwire_service.sessions.machine.workers.population import Population
from gradwire_service.sessions.machine.workers.solo import Solo
from gradwire_service.sessions.machine.workers.ssp import Ssp
from gradwire_service.sessions.machine.workers.sync import Sync

POLICIES: dict[str | None, type[Policy]] = {
    None: Solo,
    "sync": Sync,
    "async": Async,
    "ssp": Ssp,
    "population": Population,
}
