"""The tables of the docs. Each is measured in one run, in a private network."""

from typing import NamedTuple

from benchmarks.two_hosts import LOOPBACK

Cell = str | float | None
Rows = list[list[Cell]]
"""The first is the heading."""


class Table(NamedTuple):
    """`measure` names a function that returns rows, and `draw` one that is given them as text.

    `install` names one that runs first, outside the private network.
    """

    measure: str
    link: str = LOOPBACK
    draw: str | None = None
    page: str = "speed.md"
    install: str | None = None


TABLES = {
    "training": Table("training:step_times"),
    "codecs": Table("training:codecs"),
    "time_to_loss": Table("training:time_to_loss", draw="training:draw_losses"),
    "shards": Table("sharded:against_all_reduce"),
    "link": Table("against_peers:across_a_link", "1gbit", draw="against_peers:draw_link"),
    "loopback": Table("against_peers:on_loopback"),
    "pauses": Table("against_peers:pauses"),
    "callers": Table("against_peers:many_callers"),
    "rounds": Table("against_peers:rounds"),
    "flower": Table("federated:against_flower", install="benchmarks.federated:install_flower"),
    "kernels": Table("against_peers:kernels"),
    "interfaces": Table("interfaces:by_interface"),
    "features": Table("features:by_feature"),
    "rules": Table("features:by_rule"),
    "solver_steps": Table("features:by_solver_size"),
    "calls": Table("features:other_calls"),
    "history": Table("history:by_length", page="history.md"),
    "tokens": Table("team:by_token"),
    "backups": Table("team:backups"),
    "budgets": Table("budgets:budgets"),
    "plumbing": Table("plumbing:plumbing"),
    "cutest": Table("minima:against_scipy", draw="minima:draw_profile", page="solver-results.md"),
    "nist": Table("regressions:nist", page="solver-results.md"),
}


def shown(cell: Cell) -> str:
    """A figure to three digits, which is more than a run repeats to."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:#.3g}"


def with_ratio(figure: float, ratio: float) -> str:
    return f"{shown(figure)} ({ratio:.2f}x)"
