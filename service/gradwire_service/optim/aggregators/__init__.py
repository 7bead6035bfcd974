"""Every aggregator defined in this folder, by name."""

from typing import TYPE_CHECKING

from gradwire_service.optim.aggregator import Aggregator
from gradwire_service.optim.registry import any_of, members_of

AGGREGATORS = members_of(Aggregator, __name__)

if TYPE_CHECKING:
    AnyAggregator = Aggregator
else:
    AnyAggregator = any_of("aggregator", AGGREGATORS)
