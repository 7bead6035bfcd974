"""The pictures in docs/images that the tables are drawn in."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.two_hosts import ROOT

IMAGES = ROOT / "docs" / "images"

_BARS = {
    "Ray actor": "#c3c7cf",
    "torch RPC": "#8b919c",
    "**Gradwire**": "#1f6feb",
    "Gradwire, `bfloat16`": "#5a9bf6",
    "Gradwire, `int8`": "#8ab8f9",
    "Gradwire, `int4`": "#b9d5fc",
}
_OUR_COLOURS = ["#7fb0f7", "#1f6feb", "#0a3069"]
_PEER_COLOURS = ["#6e7781", "#afb8c1", "#d4a72c", "#cf5f2e"]


def draw_bars(rows: list[list[str]], file: str) -> None:
    cells = {row[0]: row[1:] for row in rows}
    names = [name.replace("*", "").replace("`", "") for name in _BARS]
    figure, panels = plt.subplots(
        1, len(rows[0]) - 1, figsize=(11, 3), sharey=True, layout="constrained"
    )
    for column, (panel, layout) in enumerate(zip(panels, rows[0][1:], strict=True)):
        labels = [cells[name][column].split()[0] for name in _BARS]
        times = np.array([float(label.replace(",", "")) for label in labels])
        panel.bar_label(panel.barh(names, times, color=list(_BARS.values())), labels, padding=3)
        panel.set(
            title=layout, xlim=(0, 1.25 * times.max()), xticks=[], ylim=(len(names) - 0.5, -0.5)
        )
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Milliseconds for one AdamW step across a 1 Gb/s link", weight="bold")
    figure.savefig(IMAGES / file, dpi=130)


def draw_losses(curves: Mapping[str, Mapping[float, float]], goal: float, file: str) -> None:
    """Each curve maps seconds to a loss. Those named for Gradwire are blue."""
    figure, panel = plt.subplots(figsize=(9, 4.2), layout="constrained")
    ours, peers = iter(_OUR_COLOURS), iter(_PEER_COLOURS)
    for name, curve in curves.items():
        is_ours = "Gradwire" in name
        style = {"color": next(ours if is_ours else peers), "linewidth": 2.6 if is_ours else 1.7}
        panel.plot(list(curve), list(curve.values()), label=name.replace("`", ""), **style)
    panel.axhline(goal, color="black", linewidth=0.8, linestyle=":")
    panel.set(xscale="log", xlabel="seconds", ylabel="held-out loss", ylim=(goal - 0.08, 2.5))
    panel.set_xlim(left=min(t for c in curves.values() for t, loss in c.items() if loss < 2.5) / 2)
    panel.set_yticks([goal, 1.6, 1.8, 2.0, 2.2, 2.4])
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    panel.xaxis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle("A small transformer on four workers with 20 Mb/s links", weight="bold")
    figure.savefig(IMAGES / file, dpi=130)


def draw_profile(counts: Mapping[str, list[float]], title: str, file: str) -> None:
    """A performance profile of two solvers, with ours first. A failure counts as infinity."""
    figure, panel = plt.subplots(figsize=(8, 4.2), layout="constrained")
    fewest, widest = np.min(list(counts.values()), axis=0), 16
    factors = np.geomspace(1, widest, 1000)
    colours = _OUR_COLOURS[1], _PEER_COLOURS[0]
    for (name, own), colour in zip(counts.items(), colours, strict=True):
        shares = np.mean(np.array(own) <= factors[:, None] * fewest, axis=1)
        panel.step(factors, 100 * shares, where="post", label=name, color=colour, linewidth=2.2)
    panel.set_xscale("log", base=2)
    panel.set(xlim=(1, widest), xlabel="evaluations, as a multiple of the better solver's")
    panel.set(ylim=(0, 100), ylabel="problems solved")
    panel.xaxis.set_major_formatter("{x:g}x")
    panel.yaxis.set_major_formatter("{x:g}%")
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle(title, weight="bold")
    figure.savefig(IMAGES / file, dpi=130)
