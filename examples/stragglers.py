"""Races four ways for workers to share a model while one of them straggles.

    python examples/stragglers.py [stragglers.png] [seconds]

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs scikit-learn and
matplotlib. Threads stand for machines, and sleep for the time that a large model's gradient takes.
"""

import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from digits import initial_params, load_data, loss_and_gradients
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from gradwire import Client

WORKERS, BATCH_SIZE = 4, 64
# The workers take turns at being the slow one.
USUAL_SECONDS, SLOW_SECONDS, TURN_SECONDS = 0.15, 0.9, 1.8
MODES = {
    "sync": {"mode": "sync", "count": WORKERS},
    "backup worker": {"mode": "sync", "count": WORKERS, "quorum": WORKERS - 1, "grace_seconds": 0},
    "ssp, lead of 3": {"mode": "ssp", "count": WORKERS, "max_lead": 3},
    "async": {"mode": "async"},
}
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
SECONDS_SHOWN = WORKERS * TURN_SECONDS


class Gradient(NamedTuple):
    worker: int
    began: float
    sent: float
    answered: float
    applied: bool
    step: int
    params: dict


def race(client, workers, images, labels, seconds):
    """Every gradient of one mode's run, with the parameters that its worker then held."""
    models = [initial_params(np.random.default_rng(0)) for _ in range(WORKERS)]
    # Summed, a gradient moves the model as far in a round as it does alone.
    settings = {"optimizer": {"name": "sgd", "lr": 0.1}, "reduce": "sum", "workers": workers}
    id = f"stragglers-{secrets.token_hex(4)}"
    sessions = [client.create(m, id=id, worker=rank, **settings) for rank, m in enumerate(models)]
    start, gradients = time.monotonic(), []

    def now():
        return time.monotonic() - start

    def work(rank):
        session, params, rng = sessions[rank], models[rank], np.random.default_rng(rank)
        while (began := now()) < seconds:
            batch = rng.choice(np.arange(rank, len(labels), WORKERS), BATCH_SIZE)
            loss, grads = loss_and_gradients(params, images[batch], labels[batch])
            is_slow = began // TURN_SECONDS % WORKERS == rank
            time.sleep(SLOW_SECONDS if is_slow else USUAL_SECONDS)
            sent, reply = now(), session.update(params, grads, loss=loss)
            held = {name: array.copy() for name, array in params.items()}
            gradients.append(Gradient(rank, began, sent, now(), reply.applied, reply.step, held))
        session.leave()  # Or the others would wait for this one.

    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(work, range(WORKERS)))
    sessions[0].delete()
    return [gradient for gradient in gradients if gradient.answered <= seconds]


def loss_curve(gradients, images, labels):
    """When each step was first answered, and the loss there."""
    points = {0: (0, initial_params(np.random.default_rng(0)))}
    for gradient in sorted(gradients, key=lambda gradient: (gradient.step, gradient.answered)):
        points.setdefault(gradient.step, (gradient.answered, gradient.params))
    return np.array([(t, loss_and_gradients(p, images, labels)[0]) for t, p in points.values()]).T


def draw(runs, curves):
    figure = Figure(figsize=(11, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, wspace=0.03)
    losses, timelines = left.subplots(), right.subplots(len(MODES), sharex=True)
    for name, color, gradients, curve, timeline in zip(
        MODES, COLORS, runs, curves, timelines, strict=True
    ):
        losses.semilogy(*curve, color=color, linewidth=1.6, label=name)
        for worker, began, sent, _, applied, *_ in gradients:
            fill = color if applied else "0.8"
            timeline.barh(worker, sent - began, 0.8, began, color=fill, edgecolor="white", lw=0.6)
        timeline.set(xlim=(0, SECONDS_SHOWN), ylim=(WORKERS - 0.4, -0.6), yticks=[])
        timeline.set_title(name, loc="left", fontsize=10, pad=2)
        timeline.spines[["top", "right", "left"]].set_visible(False)
    losses.set(xlabel="seconds", ylabel="held-out loss", xmargin=0)
    losses.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    losses.yaxis.set_major_formatter("{x:g}")
    losses.minorticks_off()
    losses.grid(axis="y", color="0.92")
    losses.legend(frameon=False)
    losses.spines[["top", "right"]].set_visible(False)
    timelines[-1].set_xlabel("seconds")
    late = Patch(color="0.8", label="too late to be used")
    timelines[1].legend(
        handles=[late], loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False
    ).set_in_layout(False)
    left.suptitle("Four workers, which take turns at being six times slower")
    right.suptitle("A row is a worker, a bar a gradient, and a gap a wait")
    return figure


def main(picture="stragglers.png", seconds=20):
    images, held_out_images, labels, held_out_labels = load_data()
    with Client() as client, ThreadPoolExecutor(len(MODES)) as pool:
        races = [
            pool.submit(race, client, w, images, labels, float(seconds)) for w in MODES.values()
        ]
        runs = [running.result() for running in races]
    curves = [loss_curve(gradients, held_out_images, held_out_labels) for gradients in runs]
    for name, gradients, (_, losses) in zip(MODES, runs, curves, strict=True):
        used = sum(gradient.applied for gradient in gradients)
        print(f"{name:16}{used:4} used{len(gradients) - used:4} late   loss {losses[-1]:.3f}")
    draw(runs, curves).savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
