"""Races optimizers along a long thin valley, and draws their paths and losses.

    python examples/valley.py [valley.png]

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs matplotlib.
"""

import sys

import numpy as np
from matplotlib.figure import Figure

from gradwire import Client

STEPS = 100
START = (-9.0, 0.2)
# A quadratic bowl, 100 times as curved across as along, and tilted so that no axis follows it.
ALONG, ACROSS = np.array([[24, 7], [-7, 24]]) / 25
HESSIAN = 0.1 * np.outer(ALONG, ALONG) + 10 * np.outer(ACROSS, ACROSS)
RUNNERS = [
    {"name": "sgd", "lr": 0.17},
    {"name": "momentum", "lr": 0.05},
    {"name": "nesterov", "lr": 0.05},
    {"name": "adagrad", "lr": 1.0},
    {"name": "rmsprop", "lr": 0.2, "alpha": 0.9},
    {"name": "adam", "lr": 0.7},
    {"name": "rprop", "lr": 0.1},
    {"name": "newton", "lr": 1.0},
]
LOWEST_LOSS_SHOWN = 1e-7


def loss(points):
    return ((points @ HESSIAN) * points).sum(axis=-1) / 2


def race(client, optimizer):
    """The points that the optimizer passes."""
    point = np.array(START)
    session = client.create(point, optimizer=optimizer)
    extras = {"hessian": HESSIAN} if optimizer["name"] == "newton" else {}
    path = [point]
    for _ in range(STEPS):
        point = point + session.step(HESSIAN @ point, **extras)
        path.append(point)
    session.delete()
    return np.array(path)


def draw(paths):
    figure = Figure(figsize=(11, 7), layout="constrained")
    upper, lower = figure.subfigures(2)
    maps, losses = upper.subplots(2, 4).flat, lower.subplots()
    x, y = np.meshgrid(np.linspace(-10.5, 3, 200), np.linspace(-5.5, 2, 200))
    heights = loss(np.stack([x, y], axis=-1))
    for number, (axes, runner, path) in enumerate(zip(maps, RUNNERS, paths, strict=True)):
        color = f"C{number}"
        axes.contour(x, y, heights, np.geomspace(0.2, 200, 7), colors="0.82", linewidths=0.7)
        axes.plot(*path.T, ".-", color=color, linewidth=0.9, markersize=3)
        axes.plot(*START, "ko", 0, 0, "k+", markersize=6, fillstyle="none")
        axes.set(title=f"{runner['name']}, lr {runner['lr']:g}", xticks=[], yticks=[], aspect=1)
        losses.semilogy(loss(path), color=color, linewidth=1.4, label=runner["name"])
    losses.set(xlabel="step", ylabel="loss", xlim=(-2, STEPS), ylim=(LOWEST_LOSS_SHOWN, 100))
    losses.text(1.5, 3 * LOWEST_LOSS_SHOWN, "newton: one step", color="0.35")
    losses.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    losses.spines[["top", "right"]].set_visible(False)
    return figure


def main(picture="valley.png"):
    with Client() as client:
        paths = [race(client, runner) for runner in RUNNERS]
    for runner, path in zip(RUNNERS, paths, strict=True):
        print(f"{runner['name']:10}{loss(path[-1]):.1e}")
    draw(paths).savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
