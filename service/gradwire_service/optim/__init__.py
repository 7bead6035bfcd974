"""Update rules, schedules and the engine that runs them: maths only."""

from gradwire_service.optim.box import Box
from gradwire_service.optim.compatibility import check_together
from gradwire_service.optim.kernels.library import (
    kernels_loaded,
    load_kernels,
    sum_of_squares,
    sums_of_squares,
)
from gradwire_service.optim.matrix_rule import CompiledMatrixRule, MatrixRule
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.optimizer import Optimizer
from gradwire_service.optim.options import Options
from gradwire_service.optim.plan import Plan, Solution
from gradwire_service.optim.plugins.blame import failure_in_plugin
from gradwire_service.optim.plugins.loading import load_plugins
from gradwire_service.optim.rule import ElementwiseRule, Extra, Rule, StepInfo
from gradwire_service.optim.rule_bytes import optimizer_bytes, recorded_state_bytes, working_bytes
from gradwire_service.optim.rules import EXTRAS, RULES, AnyRule
from gradwire_service.optim.rules.average import Average
from gradwire_service.optim.schedule import MetricName, Progress, Schedule
from gradwire_service.optim.schedules import SCHEDULES, AnySchedule
from gradwire_service.optim.search import Search
from gradwire_service.optim.sizes import Sizes
from gradwire_service.optim.solver import Ending, Evaluation, Memory, Solver, Tolerances

__all__ = [
    "EXTRAS",
    "RULES",
    "SCHEDULES",
    "AnyRule",
    "AnySchedule",
    "Average",
    "Box",
    "CompiledMatrixRule",
    "ElementwiseRule",
    "Ending",
    "Evaluation",
    "Extra",
    "MatrixRule",
    "Memory",
    "MetricName",
    "NumpyRule",
    "Optimizer",
    "Options",
    "Plan",
    "Progress",
    "Rule",
    "Schedule",
    "Search",
    "Sizes",
    "Solution",
    "Solver",
    "StepInfo",
    "Tolerances",
    "check_together",
    "failure_in_plugin",
    "kernels_loaded",
    "load_kernels",
    "load_plugins",
    "optimizer_bytes",
    "recorded_state_bytes",
    "sum_of_squares",
    "sums_of_squares",
    "working_bytes",
]
