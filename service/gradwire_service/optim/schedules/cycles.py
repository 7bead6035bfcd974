"""Schedules for a run of known length. Past its end, the rate keeps its last value."""

import bisect
import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradwire_service.optim.schedule import MinRate, Progress, Schedule, Steps, floor_of

TotalSteps = Annotated[Steps, Field(description="Updates in the whole run, warm-up included.")]

# How much of the way is left, from 1 to 0, once a share of the time has passed.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cos": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "sqrt": lambda passed: 1 - math.sqrt(passed),
}


def _anneal(shape: str, start: float, end: float, steps: float, length: float) -> float:
    passed = max(steps, 0) / length if steps < length else float(steps >= 0)
    return end + (start - end) * _SHAPES[shape](passed)


class _ToFloor(Schedule):
    min_lr: MinRate = 0.0

    on_new_lr = "The peak moves to the new rate; `min_lr` stays, and k goes on."


class Cosine(_ToFloor):
    """Half a cosine wave down to `min_lr`, once or in several cycles that share the run.

        rate = min_lr + (lr - min_lr) (1 + cos(π k / total_steps)) / 2

    Loshchilov and Hutter 2017, "SGDR: stochastic gradient descent with warm restarts".
    """

    name: Literal["cosine"] = "cosine"
    total_steps: TotalSteps
    restarts: int = Field(0, ge=0, le=10**6, description="How often the rate goes back up.")
    restart_growth: float = Field(
        1.0, ge=1, le=100, description="Each cycle's length over the last one's (torch's T_mult)."
    )
    restart_decay: float = Field(1.0, gt=0, le=1, description="Each peak over the last one.")

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        cycle = bisect.bisect_right(range(self.restarts + 1), k, key=self._cycle_start) - 1
        start, end = self._cycle_start(cycle), self._cycle_start(cycle + 1)
        floor = floor_of(self.min_lr, lr)
        return _anneal("cos", max(self.restart_decay**cycle, floor), floor, k - start, end - start)

    def _cycle_start(self, cycle: int) -> int:
        cycles, growth = self.restarts + 1, self.restart_growth
        if growth == 1:
            return self.total_steps * cycle // cycles
        first = growth**-cycles  # Negative powers cannot overflow.
        return round(self.total_steps * (growth ** (cycle - cycles) - first) / (1 - first))


class Linear(_ToFloor):
    """A straight line down to `min_lr`.

    rate = lr + (min_lr - lr) k / total_steps
    """

    name: Literal["linear"] = "linear"
    total_steps: TotalSteps

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return _anneal("linear", 1.0, floor_of(self.min_lr, lr), k, self.total_steps)


class WarmupStableDecay(_ToFloor):
    """Warm-up, a stable rate, and a short fall at the end.

        rate = lr until total_steps - decay_steps, then down to min_lr

    Hägele et al. 2024, "Scaling laws and compute-optimal training beyond fixed training durations".
    """

    name: Literal["wsd"] = "wsd"
    total_steps: TotalSteps
    decay_steps: Steps | None = Field(None, description="The fall's length; a tenth by default.")
    decay_shape: Literal["linear", "cos", "sqrt"] = Field("linear", description="The fall's shape.")

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if (self.decay_steps or 0) > self.total_steps:
            raise ValueError("decay_steps must not be more than total_steps")
        return self

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        length = self.decay_steps or math.ceil(self.total_steps / 10)
        fallen = k - (self.total_steps - length)
        return _anneal(self.decay_shape, 1.0, floor_of(self.min_lr, lr), fallen, length)


class Cyclic(_ToFloor):
    """Triangles, as in torch's CyclicLR with `min_lr` as base_lr and lr as max_lr.

        rate = min_lr up to lr over step_size_up, and back over step_size_down

    Smith 2017, "Cyclical learning rates for training neural networks".
    """

    name: Literal["cyclic"] = "cyclic"
    step_size_up: Steps = Field(2000, description="Updates on the way up.")
    step_size_down: Steps | None = Field(None, description="On the way down; the same by default.")
    mode: Literal["triangular", "triangular2", "exp_range"] = Field(
        "triangular", description="Keep the height, halve it each cycle, or scale it by gamma ^ k."
    )
    gamma: float = Field(1.0, gt=0, le=1, description="For exp_range.")
    total_steps: Steps | None = Field(None, description="When to stop cycling; never by default.")

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        k = min(k, self.total_steps or k)
        up, down = self.step_size_up, self.step_size_down or self.step_size_up
        cycle, steps = divmod(k, up + down)
        height = steps / up if steps <= up else (up + down - steps) / down
        height *= {"triangular": 1, "triangular2": 0.5**cycle, "exp_range": self.gamma**k}[
            self.mode
        ]
        floor = floor_of(self.min_lr, lr)
        return floor + (1 - floor) * height


class OneCycle(Schedule):
    """Up to lr and far down again, as in torch's OneCycleLR. Momentum is not cycled.

        rate = lr / div_factor, up to lr, then down to lr / div_factor / final_div_factor

    Smith and Topin 2019, "Super-convergence: very fast training of neural networks using large
    learning rates".
    """

    name: Literal["one_cycle"] = "one_cycle"
    total_steps: TotalSteps
    pct_start: float = Field(0.3, ge=0, le=1, description="Share of the run spent rising.")
    anneal_strategy: Literal["cos", "linear"] = Field("cos", description="Each phase's shape.")
    div_factor: float = Field(25.0, ge=1, description="The peak over the first rate.")
    final_div_factor: float = Field(1e4, ge=1e-30, description="The first rate over the last.")
    three_phase: bool = Field(False, description="Return to the first rate before the last fall.")

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        if self.three_phase and self.pct_start > 0.5:
            raise ValueError("with three_phase, pct_start must not be more than 0.5")
        return self

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        first, top = 1 / self.div_factor, self.pct_start * self.total_steps - 1
        corners = [(0.0, first), (top, 1.0), *[(2 * top, first)] * self.three_phase]
        corners.append((self.total_steps - 1, first / self.final_div_factor))
        k = min(k, self.total_steps - 1)
        phase = next(i for i in range(1, len(corners)) if k <= corners[i][0])
        (start, before), (end, after) = corners[phase - 1 : phase + 1]
        return _anneal(self.anneal_strategy, before, after, k - start, end - start)
