"""Draws the rates that the service uses under each schedule.

    python examples/schedules.py [schedules.png]

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs matplotlib.
"""

import sys
import textwrap

import numpy as np
from matplotlib.figure import Figure

from gradwire import Client

STEPS, LR = 120, 0.1
SCHEDULES = [
    {"name": "constant", "warmup_steps": 20},
    {"name": "linear", "total_steps": 100, "min_lr": 0.01},
    {"name": "cosine", "total_steps": STEPS, "warmup_steps": 10},
    {"name": "cosine", "total_steps": STEPS, "restarts": 2, "restart_growth": 2},
    {"name": "wsd", "total_steps": STEPS, "warmup_steps": 10, "decay_steps": 30},
    {"name": "one_cycle", "total_steps": STEPS},
    {"name": "cyclic", "step_size_up": 15, "min_lr": 0.01, "mode": "triangular2"},
    {"name": "power", "steps": 20},
    {"name": "exponential", "steps": 80},
    {"name": "piecewise", "boundaries": [50, 90], "values": [0.1, 0.04, 0.01]},
    {"name": "plateau", "every": 5, "patience": 2, "factor": 0.5},
    {"name": "hunt", "probe_steps": 20},
]


def rates(client, schedule):
    """Each step's rate while fitting the mean of noisy samples; plateau and hunt watch the loss."""
    rng, estimate = np.random.default_rng(0), np.full(100, 2.0)
    optimizer = "sgd" if schedule["name"] == "hunt" else {"name": "sgd", "lr": LR}
    session = client.create(estimate, optimizer=optimizer, schedule=schedule)
    used = []
    for _ in range(STEPS):
        error = estimate - rng.standard_normal(estimate.shape)
        used.append(session.update(estimate, error, loss=np.mean(error**2) / 2).lr)
    session.delete()
    return used


def draw(curves):
    figure = Figure(figsize=(11, 6.6), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True).flat
    for axes, schedule, curve in zip(panels, SCHEDULES, curves, strict=True):
        options = [f"{key}={value}".replace(" ", "") for key, value in schedule.items()][1:]
        axes.plot(curve, drawstyle="steps-post" if len(set(curve)) < 10 else "default")
        axes.set_title(schedule["name"], loc="left", fontweight="bold", pad=28)
        label = textwrap.fill("  ".join(options), 38)
        axes.text(0, 1.21, label, transform=axes.transAxes, va="top", fontsize=8.5, color="0.35")
        if schedule["name"] == "hunt":
            axes.set(yscale="log")
            axes.yaxis.set_major_formatter("{x:g}")
        else:
            axes.set(ylim=(0, 1.08 * LR), yticks=[0, LR / 2, LR])
        axes.set(xlim=(-4, STEPS), xticks=range(0, STEPS + 1, 40))
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step")
    figure.supylabel("learning rate")
    return figure


def main(picture="schedules.png"):
    with Client() as client:
        curves = [rates(client, schedule) for schedule in SCHEDULES]
    draw(curves).savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
