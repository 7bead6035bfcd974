"""The change `next_lr`: find the optimizer's rate at which the schedule gives this one next."""

import bisect
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field

from gradwire.protocol.errors import Invalid
from gradwire_service.optim import Options
from gradwire_service.sessions.config.settings import parse, sets_lr, unboxed
from gradwire_service.sessions.machine.state import State

KEY = "next_lr"


class _Wanted(Options):
    next_lr: float | None = Field(None, ge=0)


def resolved(state: State, changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same changes, in terms of settings alone."""
    others = {key: value for key, value in changes.items() if key != KEY}
    if KEY not in changes or (wanted := parse(_Wanted, {KEY: changes[KEY]}).next_lr) is None:
        return others
    if sets_lr(others):
        raise Invalid(f"Give {KEY} or the optimizer's lr, not both.")
    old, ledger = state.setup.settings, state.ledger
    new = old.changed(others)
    schedule, own = new.schedule, new.optimizer.lr
    if new.optimizer.needs_solver:
        raise Invalid(f"{new.optimizer.name} chooses its own steps, so it takes no {KEY}.")
    if new.groups and state.setup.with_settings(new).lr_is_unused:
        raise Invalid(f"Every tensor's group has a rate of its own, so {KEY} would reach none.")

    def rate_at(lr: float, is_new: bool = True) -> float:
        progress = schedule.carried_over(old.schedule, ledger.progress, is_new)
        return schedule.rate(lr, ledger.updates, progress)

    if rate_at(own, own != old.optimizer.lr) == wanted:
        return others
    lr = wanted
    if rate_at(lr) != wanted:
        # Floats from 0 up are in the order of their bits, so this takes 63 tries.
        every_float = range(np.float64(sys.float_info.max).view(np.int64))
        lr = _float(bisect.bisect_left(every_float, wanted, key=lambda bits: rate_at(_float(bits))))
    if not math.isclose(rate_at(lr), wanted):
        raise Invalid(
            f"No lr makes the {schedule.name} schedule give {wanted:g} at update "
            f"{ledger.updates + 1:,}: it has ended, is at its floor, or lists its own rates. "
            "Change the schedule too."
        )
    rule = unboxed(others.get("optimizer", {}))
    options = rule if isinstance(rule, dict) else {"name": new.optimizer.name}
    return others | {"optimizer": options | {"lr": lr}}


def _float(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))
