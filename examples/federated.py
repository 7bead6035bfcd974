"""A hundred clients learn handwritten digits together, ten at a time, and some of them lie.

    python examples/federated.py [federated.png] [rounds]

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs scikit-learn and
matplotlib. Each client has about 14 images, most often of only two digits.
"""

import sys
from typing import NamedTuple

import numpy as np
from digits import accuracy, initial_params, load_data, loss_and_gradients
from matplotlib.figure import Figure

from gradwire import Client, Study

CLIENTS, PER_ROUND, LOCAL_STEPS, LOCAL_LR = 100, 10, 5, 0.1
# A hostile client sends its change backwards, and this many times as long.
ATTACK = 5
# Under privacy, no client's change may be longer than this.
CLIP = 0.3
# Accuracy swings with the clients that are drawn, so it is averaged over this many rounds.
WINDOW = 10
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]


class Run(NamedTuple):
    name: str
    settings: dict
    hostile: int = 0


def private(noise):
    privacy = {"noise_multiplier": noise, "delta": 1e-5}
    return Run(f"noise {noise:g}", {"clip": {"each": CLIP}, "privacy": privacy})


PANELS = {
    "One client in ten drops out": [
        Run("FedAvg", {"method": "fedavg", "dropout": 0.1}),
        Run("FedAdam", {"method": "fedadam", "dropout": 0.1}),
    ],
    "Two clients a round are hostile": [
        Run("mean", {"reduce": "mean"}, hostile=2),
        Run("median", {"reduce": "median"}, hostile=2),
        Run("Krum", {"reduce": {"name": "krum", "hostile": 2}}, hostile=2),
        Run("multi-Krum", {"reduce": {"name": "krum", "hostile": 2, "select": 5}}, hostile=2),
    ],
    "Each client has differential privacy": [private(0.5), private(1), private(2)],
}


def deal(labels):
    """Each client's images: two shards of the data in order of label (McMahan et al. 2017)."""
    shards = np.array_split(np.argsort(labels, kind="stable"), 2 * CLIENTS)
    pairs = np.random.default_rng(0).permutation(len(shards)).reshape(CLIENTS, 2)
    return [np.concatenate([shards[first], shards[second]]) for first, second in pairs]


def simulate(client, run, rounds):
    """The run's label, and its held-out accuracy by round."""
    images, held_out_images, labels, held_out_labels = load_data()
    holdings, params = deal(labels), initial_params(np.random.default_rng(0))

    def train(turn):
        own, start = holdings[turn.client], {name: w.copy() for name, w in params.items()}
        for _ in range(LOCAL_STEPS):
            loss, grads = loss_and_gradients(params, images[own], labels[own])
            for name, w in params.items():
                w -= LOCAL_LR * grads[name]
        if turn.place < run.hostile:
            for name, w in params.items():
                w[...] = start[name] - ATTACK * (w - start[name])
        return {"weight": len(own), "loss": loss}

    study = Study(client, params, clients=CLIENTS, per_round=PER_ROUND, **run.settings)
    scores = study.run(rounds, train, lambda: accuracy(params, held_out_images, held_out_labels))
    spent = study.session.info().get("privacy_spent")
    study.session.delete()
    label = f"{run.name}, epsilon {spent['epsilon']:.0f}" if spent else run.name
    return label, np.array(list(scores.values()))


def running_mean(scores):
    return [scores[max(0, end - WINDOW) : end].mean() for end in range(1, len(scores) + 1)]


def draw(results):
    figure = Figure(figsize=(14, 4.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (title, curves) in zip(panels, results.items(), strict=True):
        for color, (label, scores) in zip(COLORS, curves, strict=False):
            axes.plot(scores, color=color, linewidth=0.8, alpha=0.25)
            axes.plot(running_mean(scores), color=color, linewidth=2, label=label)
        axes.set(xlabel="round", xmargin=0, ylim=(0, 1))
        axes.set_title(title, fontsize=11)
        axes.grid(axis="y", color="0.92")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"held-out accuracy ({WINDOW}-round mean in bold)")
    panels[0].yaxis.set_major_formatter("{x:.0%}")
    figure.suptitle(f"{CLIENTS} clients with few digits each, {PER_ROUND} a round")
    return figure


def main(picture="federated.png", rounds=100):
    rounds, results = int(rounds), {}
    with Client() as client:
        for title, runs in PANELS.items():
            print(title)
            results[title] = [simulate(client, run, rounds) for run in runs]
            for label, scores in results[title]:
                print(f"  {label:28}{running_mean(scores)[-1]:6.1%}")
    draw(results).savefig(picture, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
