"""Advances a new process's schedulers to the step that a resumed run is at."""

import warnings
from collections.abc import Sequence

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradwire.adapter import Adapter, Phase
from gradwire.torch.options import assign
from gradwire.torch.parameters import Group


def advance(
    schedulers: Sequence[LRScheduler], steps: int, groups: Sequence[Group], adapter: Adapter
) -> None:
    counted = [each for each in schedulers if not isinstance(each, ReduceLROnPlateau)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")
        for scheduler in counted:
            for _ in range(getattr(scheduler, "last_epoch", 0), steps):
                scheduler.step()
    if not (steps and schedulers):
        return
    if adapter.phase in (Phase.LOADED, Phase.RESTORED):
        # Put the loaded rates back. They already include these steps, and most schedulers multiply
        # the current rate, so they have just been applied twice.
        settings = adapter.checkpoint().settings
        for group, saved in zip(groups, [settings["optimizer"], *settings["groups"]], strict=False):
            assign(group, {"lr": saved["lr"]})
    elif len(counted) < len(schedulers):
        _repeat_cuts(groups, adapter)


def _repeat_cuts(groups: Sequence[Group], adapter: Adapter) -> None:
    """Redo the cuts of a `ReduceLROnPlateau`.

    The metrics that caused them are gone, so scale all groups to the first one's last rate in the
    history.
    """
    points = adapter.session.history(points=2)
    rates = [point["lr"] for point in points if point["lr"] is not None]
    if rates and (first := float(groups[0]["lr"])):
        for group in groups:
            assign(group, {"lr": float(group["lr"]) / first * rates[-1]})
