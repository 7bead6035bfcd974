"""How much privacy a session has spent."""

from collections import Counter
from collections.abc import Iterable

from gradwire_service.sessions.records.base import Amount, Frozen, Natural

_MOST_COST = 1e100


class Spending(Frozen, frozen=True):
    costs: dict[str, Amount] = {}
    """By the epoch of the session that spent it. A fork starts with its source's entries.

    So a restore can join two lines of descent, and count what they share only once.
    """
    senders: dict[str, Natural] = {}
    """How many gradients each worker has in the window."""

    @property
    def total(self) -> float:
        return min(sum(self.costs.values()), _MOST_COST)

    def plus(self, epoch: str, cost: float) -> "Spending":
        return Spending(self.costs | {epoch: min(self.costs.get(epoch, 0.0) + cost, _MOST_COST)})

    def with_senders(self, workers: Iterable[str]) -> "Spending":
        return Spending(self.costs, dict(Counter(self.senders) + Counter(workers)))


def joined(*spendings: Spending | None) -> Spending | None:
    """All that any of them has spent, with an empty window."""
    costs: dict[str, float] = {}
    for spending in filter(None, spendings):
        costs |= {epoch: max(cost, costs.get(epoch, 0.0)) for epoch, cost in spending.costs.items()}
    return Spending(costs) if costs else None
