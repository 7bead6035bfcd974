"""Every schedule, by name."""

from typing import TYPE_CHECKING

from gradwire_service.optim.options import any_of
from gradwire_service.optim.schedule import Schedule
from gradwire_service.optim.schedules import cycles, decays, feedback  # noqa: F401

SCHEDULES: dict[str, type[Schedule]] = dict(sorted(Schedule.alternatives().items()))

if TYPE_CHECKING:
    AnySchedule = Schedule
else:
    AnySchedule = any_of("schedule", SCHEDULES)
