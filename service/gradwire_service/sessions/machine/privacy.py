"""What the setting `privacy` does: it adds noise, counts what that spends, and hides the rest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gradwire.protocol.errors import Conflict, Invalid
from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Progress, Sizes
from gradwire_service.optim.aggregator import RunningAggregator
from gradwire_service.optim.noise import add_noise, epsilon_of
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.spending import Spending, joined
from gradwire_service.sessions.records.steps import Arrival, Outcome, Window

if TYPE_CHECKING:
    from gradwire_service.sessions.machine.setup import Setup

_BYTES_PER_SENDER = 512


class Privacy:
    """Each update releases the sum of its clipped gradients plus noise, and nothing else of them.

    What is hidden is all that one worker sent for the update; or with no workers, one gradient.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.privacy
        self._settings, self._options = settings, settings.privacy

    def check(self, setup: "Setup") -> None:
        if not setup.clip_each:
            raise Invalid(
                'privacy needs a bound on each gradient to size its noise, as in "clip":{"each":1}.'
            )
        if obstacle := _obstacle(setup):
            raise Invalid(f"privacy cannot be used with {obstacle}.")

    def held_bytes(self, sizes: Sizes) -> int:
        has_senders = self._settings.workers and sizes.rounds > 1
        return _BYTES_PER_SENDER * sizes.per_update if has_senders else 0

    def admitted(self, arrival: Arrival) -> Arrival:
        """A weight above 1 would outgrow the noise, and a loss would reach the history."""
        return replace(arrival, weight=float(arrival.weight > 0), loss=None)

    def noised(self, combined: Packed, divisor: float) -> Array:
        """All tensors and rows get noise, or the others would see which were sent."""
        assert self._settings.clip and self._settings.clip.each
        whole = arithmetic.scatter(combined, arithmetic.zeros(combined.selection.layout.everything))
        add_noise(whole.values, self._options.noise_multiplier * self._settings.clip.each / divisor)
        return whole.values

    def charged(self, ledger: Ledger, arrivals: Sequence[Arrival], outcome: Outcome) -> Outcome:
        """A worker with m gradients in an update moves it m times as far, and so spends m²."""
        most = max(_with_senders(ledger, arrivals).senders.values(), default=1)
        return replace(outcome, privacy_cost=(most / self._options.noise_multiplier) ** 2)

    def most_cost(self, updates: int) -> float:
        """For a run with no record of its spending, as if it had always had these settings."""
        most = self._settings.accumulate if self._settings.workers else 1
        return updates * (most / self._options.noise_multiplier) ** 2

    def count(self, ledger: Ledger, arrivals: Sequence[Arrival], outcome: Outcome | None) -> None:
        """Edits a ledger that is being made, before its window takes these gradients."""
        if outcome is None:
            ledger.spending = _with_senders(ledger, arrivals)
        else:
            spending = ledger.spending or Spending()
            ledger.spending = spending.plus(ledger.epoch, outcome.privacy_cost or 0.0)

    def spent(self, ledger: Ledger) -> dict[str, Any]:
        cost, delta = ledger.spending.total if ledger.spending else 0.0, self._options.delta
        return {"epsilon": epsilon_of(cost, delta), "delta": delta}


def without_gradients(ledger: Ledger) -> Ledger:
    """For a fork or a checkpoint: nothing of any one gradient, nor of those that await noise."""
    return replace(ledger, window=Window(), round=[], members={}, spending=joined(ledger.spending))


def check_succession(old: Settings, new: Settings) -> None:
    """A session, its forks and what is restored over it keep the promise that it has made."""
    if old.privacy and not new.privacy:
        raise Conflict(
            "This session has privacy, which no change, fork or restore can take away. Make a "
            "new session from its params instead."
        )
    if old.privacy and new.privacy and old.privacy.delta != new.privacy.delta:
        raise Conflict(
            f"privacy.delta is fixed at {old.privacy.delta:g}, so that epsilon can only grow."
        )


def check_waiting(old: Settings, new: Settings, ledger: Ledger) -> None:
    """A gradient gets the noise that its sender was promised."""
    was, now = ((each.privacy, each.clip and each.clip.each) for each in (old, new))
    if new.privacy and was != now and (ledger.round or ledger.window.count):
        raise Conflict(
            "privacy and clip.each cannot change while gradients are waiting for their noise. "
            "Change them after an update."
        )


def check_joiner(present: Settings, wanted: Settings) -> None:
    """It may repeat the settings of the creation, but must not count on noise that has gone."""
    has, asks = present.privacy, wanted.privacy
    if has and asks and has.noise_multiplier < asks.noise_multiplier:
        raise Conflict(
            f"The id is taken, by a session whose privacy.noise_multiplier is only "
            f"{has.noise_multiplier:g}. To join it, give that; or use another id."
        )


def _obstacle(setup: "Setup") -> str | None:
    settings, schedule = setup.settings, setup.settings.schedule
    if not isinstance(settings.reduce, RunningAggregator):
        return f"reduce: {settings.reduce.name}, since its noise is sized for a sum or a mean"
    if setup.averaged is not None:
        return (
            "an average group, whose buffers would get no noise. Leave them out of the session, "
            "or use GroupNorm in place of BatchNorm"
        )
    for extra in setup.extras:
        return f"a rule that takes a {extra}, which would get no noise"
    if settings.stop or schedule.needs_loss(Progress()):
        user = "stop" if settings.stop else f"this {schedule.name} schedule"
        return f"{user}, which goes by the loss. That would get no noise"
    return None


def _with_senders(ledger: Ledger, arrivals: Sequence[Arrival]) -> Spending:
    spending = ledger.spending or Spending()
    return spending.with_senders(each.worker for each in arrivals if each.worker and each.weight)
