"""Keeps averaged tensors from overshooting where workers do not wait for one another.

Their updates add up. If each moved a BatchNorm statistic all the way from the value that it began
at, the statistic would swing ever wider, and a variance would turn negative.
"""

from gradwire.adapter import Adapter
from gradwire.local_rounds.methods import updates_a_round
from gradwire.session import Document


def buffer_share(adapter: Adapter) -> float:
    """The share of its change to an averaged tensor that a worker should send now.

    If no update takes away more than 1 / N of a variance, then (1 - 1 / N) ^ s of it is left after
    s updates. A worker whose start is that old may take away 1 / N of this, and so keeps the rule.
    """
    session, team = adapter.session, adapter.team
    if not team or session.settings["workers"]["mode"] == "sync":
        return 1.0
    roll, info = team.look(), session.info()
    members = {each["name"]: each for each in info["roster"]["members"]}
    # With resume=False, a worker that joins calls the roll. Those that answer are then on no list
    # until they send a gradient, so it cannot count them yet.
    has_called = adapter.resume is False and session.joined and roll.first == "alive"
    if has_called and not members.get(session.worker, {}).get("gradients"):
        return 0.0
    staleness = max(info["step"] - max(session.next_step, roll.restored_at_step), 0)
    n = _training_at_once(info, {*roll.silent} - {session.worker}, session.worker, staleness)
    # The others' gradients may yet arrive before this one.
    return (1 - 1 / n) ** max(staleness, n - 1) / n


def _training_at_once(info: Document, started: set[str], own: str | None, staleness: int) -> int:
    """How many workers' rounds overlap. Clients that each pull, train and sync in turn are one."""
    members = info["roster"]["members"]
    present = [each for each in members if each["state"] != "left"]
    others = [each for each in present if each["name"] != own]
    names = {each["name"] for each in members}
    unseen = max(len(started - names), info["roster"]["unseen"] - (own not in names))
    yet_to_send = unseen + sum(not each["gradients"] for each in others)
    behind = max([staleness, *(each["staleness"] or 0 for each in present)])
    overlapping = behind + updates_a_round(yet_to_send, info["accumulate"])
    return int(1 + min(overlapping, len(others) + unseen))
