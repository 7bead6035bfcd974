"""The parameter shapes that benchmarks step: five models, and two with very many tensors."""

import math
from collections.abc import Iterator
from itertools import pairwise

Shape = tuple[int, ...]
Tensors = Iterator[tuple[str, Shape]]


def _affine(name: str, *weight: int) -> Tensors:
    """A linear or normalization layer: a weight, and a bias for each of its outputs."""
    yield f"{name}.weight", weight
    yield f"{name}.bias", weight[:1]


def _perceptron(*widths: int) -> Tensors:
    for depth, (fan_in, fan_out) in enumerate(pairwise(widths)):
        yield from _affine(f"fc{depth}", fan_out, fan_in)


def _gpt(*, blocks: int, d: int, tokens: int, positions: int) -> Tensors:
    """GPT-2's architecture, whose output layer shares the token embedding."""
    block = {
        "ln_1": (d,),
        "attn.c_attn": (3 * d, d),
        "attn.c_proj": (d, d),
        "ln_2": (d,),
        "mlp.c_fc": (4 * d, d),
        "mlp.c_proj": (d, 4 * d),
    }
    yield "wte.weight", (tokens, d)
    yield "wpe.weight", (positions, d)
    for index in range(blocks):
        for name, weight in block.items():
            yield from _affine(f"h.{index}.{name}", *weight)
    yield from _affine("ln_f", d)


def _convolution(name: str, fan_in: int, fan_out: int, kernel: int) -> Tensors:
    yield f"{name}.conv.weight", (fan_out, fan_in, kernel, kernel)
    yield from _affine(f"{name}.bn", fan_out)


def _resnet(*, stages: tuple[int, ...], classes: int) -> Tensors:
    """A ResNet with two basic blocks in each stage."""
    widths = [stages[0], *sorted(stages * 2)]
    yield from _convolution("stem", 3, widths[0], kernel=7)
    for index, (fan_in, fan_out) in enumerate(pairwise(widths)):
        yield from _convolution(f"block{index}.a", fan_in, fan_out, kernel=3)
        yield from _convolution(f"block{index}.b", fan_out, fan_out, kernel=3)
        if fan_in != fan_out:
            yield from _convolution(f"block{index}.downsample", fan_in, fan_out, kernel=1)
    yield from _affine("fc", classes, widths[-1])


LAYOUTS: dict[str, dict[str, Shape]] = {
    "linear": dict(_perceptron(1000, 1)),
    "mlp": dict(_perceptron(784, 128, 10)),
    "char-gpt": dict(_gpt(blocks=4, d=128, tokens=65, positions=256)),
    "resnet18": dict(_resnet(stages=(64, 128, 256, 512), classes=1000)),
    "gpt2": dict(_gpt(blocks=12, d=768, tokens=50_257, positions=1024)),
    "2000-small": {f"t{index}": (16, 16) for index in range(2000)},
    "5000-tiny": {f"t{index}": (4,) for index in range(5000)},
}


def parameter_count(layout: str) -> int:
    return sum(math.prod(shape) for shape in LAYOUTS[layout].values())
