"""Every schedule by name, with the searches that users choose as a schedule."""

from typing import TYPE_CHECKING

from gradwire_service.optim import searches
from gradwire_service.optim.registry import any_of, members_of
from gradwire_service.optim.schedule import Schedule

SCHEDULES = members_of(Schedule, __name__, searches.__name__)

if TYPE_CHECKING:
    AnySchedule = Schedule
else:
    AnySchedule = any_of("schedule", SCHEDULES)
