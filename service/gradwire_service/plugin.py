"""All that a plug-in imports. Only these names stay the same from release to release."""

from pydantic import Field

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.aggregator import BatchAggregator as Aggregator
from gradwire_service.optim.fields import Beta, Decoupled, Eps, Rate
from gradwire_service.optim.kernels.maths import ONE, ZERO, clamp, lerp, ratio, sign
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.plugins.bases import KernelRule, Schedule
from gradwire_service.optim.rule import Floats, Slot, StepInfo

__all__ = [
    "ONE",
    "ZERO",
    "Aggregator",
    "Array",
    "Beta",
    "Decoupled",
    "Eps",
    "Field",
    "Floats",
    "Invalid",
    "KernelRule",
    "NumpyRule",
    "Rate",
    "Schedule",
    "Shape",
    "Slot",
    "StepInfo",
    "clamp",
    "lerp",
    "ratio",
    "sign",
]
