"""The job: a transformer of 834,000 parameters predicts the next character of Python's help text.

The text comes with the interpreter, so losses can be compared only within one version of Python.
"""

import math
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

ADAMW = {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}

_ALPHABET, _WIDTH, _HEADS, _LAYERS, _CONTEXT = 128, 128, 4, 4, 64
_WINDOW = _CONTEXT + 1  # The inputs, and the character that follows the last one.
_WINDOWS_PER_BATCH, _WINDOWS_PER_EVALUATION = 8, 32
_PAGE, _HELD_OUT_EVERY = 1024, 10
_RAMP_STEPS = 30


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.split = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.merge = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, stream: Tensor) -> Tensor:
        by_head = self.split(stream).view(len(stream), _CONTEXT, 3 * _HEADS, -1).transpose(1, 2)
        attended = scaled_dot_product_attention(*by_head.chunk(3, dim=1), is_causal=True)
        return self.merge(attended.transpose(1, 2).reshape(stream.shape))


class _Residual(nn.Sequential):
    def __init__(self, *branch: nn.Module) -> None:
        super().__init__(nn.LayerNorm(_WIDTH), *branch)

    def forward(self, stream: Tensor) -> Tensor:
        return stream + super().forward(stream)


class Transformer(nn.Module):
    """Maps windows of text to the mean loss of predicting each character from those before it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.characters = nn.Embedding(_ALPHABET, _WIDTH)
        self.places = nn.Embedding(_CONTEXT, _WIDTH)
        self.layers = nn.Sequential()
        for _ in range(_LAYERS):
            self.layers.append(_Residual(_Attention()))
            widen, narrow = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
            self.layers.append(_Residual(widen, nn.GELU(), narrow))
        self.readout = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _ALPHABET, bias=False))
        nn.init.normal_(self.characters.weight, std=0.1)
        nn.init.normal_(self.places.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        inputs, targets = windows[:, :_CONTEXT], windows[:, 1:]
        scores = self.readout(self.layers(self.characters(inputs) + self.places.weight))
        return cross_entropy(scores.view(-1, _ALPHABET), targets.reshape(-1))


@cache
def _texts() -> tuple[Tensor, Tensor]:
    """The training text, and every tenth page of the whole, which is held out."""
    codes = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8)
    pages = codes[: len(codes) - len(codes) % _PAGE].reshape(-1, _PAGE).astype(np.int64)
    held_out = slice(None, None, _HELD_OUT_EVERY)
    training = np.delete(pages, held_out, axis=0)
    return torch.from_numpy(training.ravel()), torch.from_numpy(pages[held_out].ravel())


def batch(seed: int, worker: int, step: int) -> Tensor:
    """Random windows of the training text, which are the same under every method."""
    windows = _texts()[0].unfold(0, _WINDOW, 1)
    random = torch.Generator().manual_seed(step + 100_003 * (worker + 1009 * seed))
    return windows[torch.randint(len(windows), (_WINDOWS_PER_BATCH,), generator=random)]


def share_of_rate(length: int, step: int) -> float:
    """A linear ramp, times a cosine that falls to zero over a run of `length` steps."""
    ramp = min((step + 1) / _RAMP_STEPS, 1)
    return ramp * math.cos(math.pi / 2 * step / length) ** 2


def held_out_loss(model: Transformer, share: int = 0, shares: int = 1) -> float:
    """What one of `shares` parts of the held-out text adds to the loss on all of it."""
    windows = _texts()[1].unfold(0, _WINDOW, _WINDOW)
    with torch.no_grad():
        batches = windows[share::shares].split(_WINDOWS_PER_EVALUATION)
        return sum(len(each) * float(model(each)) for each in batches) / len(windows)
