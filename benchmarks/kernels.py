"""Each rule's time for one float32 update, beside torch's, on one thread and with no service.

python -m benchmarks.kernels [LAYOUT [RULE ...]]
"""

import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.layouts import LAYOUTS
from benchmarks.timing import mean_ms
from gradwire.protocol.layout import Array, Layout, Shape
from gradwire_service.optim import RULES, Optimizer, Plan, orthogonalise
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.rules import newton

SECONDS = 0.3
IN_TORCH = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
FUSED_IN_TORCH = {"adagrad", "adam", "adamw", "sgd"}


class KernelTimes(NamedTuple):
    """Median milliseconds. Serving an update takes `preview` and then `apply`."""

    rule: str
    preview: float  # Writes the delta and checks that all stays finite; includes any solve.
    apply: float  # Changes the state, and adds the previewed delta to the parameters.
    one_pass: float  # State and parameters at once, as in a replay. This is torch's work.
    torch_default: float | None
    torch_fused: float | None


def kernel_times(
    shapes: Mapping[str, Shape], rules: Iterable[str] = RULES, seconds: float = SECONDS
) -> list[KernelTimes]:
    """A row for each of `rules` whose update can serve these shapes, with its default options."""
    layout = Layout(shapes, np.float32)
    params, gradient = np.random.default_rng(0).standard_normal((2, layout.size), np.float32)
    given = layout, params, gradient, seconds
    torch.set_num_threads(1)
    with threadpool_limits(1), patch.object(orthogonalise, "THREADS", 1):
        return [
            KernelTimes(
                name,
                *_time_gradwire(name, *given),
                _time_torch(name, *given) if name in IN_TORCH else None,
                _time_torch(name, *given, fused=True) if name in FUSED_IN_TORCH else None,
            )
            for name in rules
            if not (RULES[name].needs_solver or issubclass(RULES[name], NumpyRule))
            and (name != "newton" or layout.size <= newton.MAX_PARAMETERS)
        ]


def _time_gradwire(
    name: str, layout: Layout, params: Array, gradient: Array, seconds: float
) -> tuple[float, float, float]:
    rule = RULES[name].model_validate({})
    optimizer = Optimizer(layout, [rule], np.zeros(len(layout), np.int64), None)
    optimizer.replace_params(params)
    extras = {"hessian": np.eye(layout.size) + 0.1} if name == "newton" else {}
    delta = np.empty_like(gradient)

    def preview() -> tuple[Plan, Mapping[str, Array]]:
        plan = optimizer.plan(
            layout.everything, rules=[rule], rates=[rule.lr], clip_value=None, clip_factor=1.0
        )
        recorded = optimizer.solve(plan, gradient, extras).arrays
        if not optimizer.preview(plan, gradient, delta, 0, layout.size, recorded):
            raise ArithmeticError(f"{name} did not stay finite")
        return plan, recorded

    plan, recorded = preview()
    return (
        mean_ms(preview, seconds),
        mean_ms(lambda: optimizer.apply(plan, gradient, recorded, delta), seconds),
        mean_ms(lambda: optimizer.apply(plan, gradient, recorded), seconds),
    )


def _time_torch(
    name: str, layout: Layout, params: Array, gradient: Array, seconds: float, **options: bool
) -> float:
    tensors = [torch.tensor(values) for values in layout.split(params).values()]
    for tensor, values in zip(tensors, layout.split(gradient).values(), strict=True):
        tensor.grad = torch.tensor(values)
    by_rule: dict[str, list[torch.Tensor]] = {}
    for tensor in tensors:  # torch's Muon takes matrices only.
        own = "adamw" if name == "muon" and tensor.ndim != 2 else name
        by_rule.setdefault(own, []).append(tensor)
    optimizers = [IN_TORCH[own](group, **options) for own, group in by_rule.items()]
    return mean_ms(lambda: [optimizer.step() for optimizer in optimizers], seconds)


def main(layout: str = "char-gpt", *rules: str) -> None:
    print(f"{layout + ', ms':20}" + "".join(f"{column:>15}" for column in KernelTimes._fields[1:]))
    for name, *times in kernel_times(LAYOUTS[layout], rules or RULES):
        cells = ["" if time is None else f"{time:.4f}" for time in times]
        print(f"{name:20}" + "".join(f"{cell:>15}" for cell in cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
