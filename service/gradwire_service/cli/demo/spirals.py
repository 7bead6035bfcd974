"""The demo's task: tell three interleaved spirals apart, with a small network in NumPy."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Labels = NDArray[np.int64]
Params = dict[str, Floats]

ARMS = 3
_WIDTHS = (2, 64, 64, ARMS)
_LAYERS = [f"layer{number}" for number in range(1, len(_WIDTHS))]


def sample(rng: np.random.Generator, count: int) -> tuple[Floats, Labels]:
    """Points in the plane, and the arm that each lies on."""
    labels = rng.integers(ARMS, size=count)
    radius = rng.uniform(0.2, 2.0, count)
    angle = 2 * np.pi * labels / ARMS + 4 * radius + rng.normal(0, 0.3, count)
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points.astype(np.float32), labels


def initial_params(rng: np.random.Generator) -> Params:
    params = {}
    for layer, (inputs, outputs) in zip(_LAYERS, pairwise(_WIDTHS), strict=True):
        params[f"{layer}.weight"] = rng.normal(0, inputs**-0.5, (inputs, outputs))
        params[f"{layer}.bias"] = np.zeros(outputs)
    return {name: array.astype(np.float32) for name, array in params.items()}


def accuracy(params: Params, points: Floats, labels: Labels) -> float:
    logits = _forward(params, points)[-1]
    return float(np.mean(logits.argmax(axis=1) == labels))


def loss_and_grads(params: Params, points: Floats, labels: Labels) -> tuple[float, Params]:
    """Mean cross-entropy, and its gradient by backpropagation."""
    *inputs, logits = _forward(params, points)
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    targets = np.eye(ARMS, dtype=np.float32)[labels]
    loss = -float((targets * log_probabilities).sum()) / len(labels)

    grads: Params = {}
    upstream = (np.exp(log_probabilities) - targets) / np.float32(len(labels))
    for layer, activations in zip(reversed(_LAYERS), reversed(inputs), strict=True):
        grads[f"{layer}.weight"] = activations.T @ upstream
        grads[f"{layer}.bias"] = upstream.sum(axis=0)
        upstream = upstream @ params[f"{layer}.weight"].T * (activations > 0)
    return loss, grads


def _forward(params: Params, points: Floats) -> list[Floats]:
    """Each layer's input, then the logits."""
    activations = [points]
    for layer in _LAYERS:
        output = activations[-1] @ params[f"{layer}.weight"] + params[f"{layer}.bias"]
        activations.append(output if layer == _LAYERS[-1] else np.maximum(output, 0))
    return activations
