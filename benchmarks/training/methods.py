"""The ways to train one model on several workers. The fields of each class are its options."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn.parallel import DistributedDataParallel

from benchmarks.training.job import ADAMW
from benchmarks.training.switch import Links
from gradwire import Client, LocalRounds
from gradwire.torch import RemoteOptimizer


class Seat(NamedTuple):
    """A worker's place in a run. Peers meet through a file, and Gradwire's workers at a URL."""

    rank: int
    links: Links
    run_id: str
    meeting_file: str
    url: str


class Training(NamedTuple):
    """What the training loop calls. `after_step` is given the number of steps so far."""

    module: nn.Module
    optimizer: torch.optim.Optimizer
    after_step: Callable[[int], object] = lambda _: None


class Method(ABC):
    period = 1
    """The steps after which every weight has been exchanged once."""

    @abstractmethod
    def join(self, model: nn.Module, seat: Seat) -> AbstractContextManager[Training]: ...


@dataclass(frozen=True)
class DDP(Method):
    """torch's DistributedDataParallel on gloo."""

    bucket_mb: float | None = None

    @contextmanager
    def join(self, model: nn.Module, seat: Seat) -> Iterator[Training]:
        # The fastest of 0.1, 0.3, 1 and 25 MB. Each bucket costs several round trips.
        bucket_mb = self.bucket_mb or (1 if seat.links.rtt_ms else 0.3)
        with _process_group(seat):
            # Every worker makes the same weights from the seed, so none need be sent.
            module = DistributedDataParallel(
                model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, init_sync=False
            )
            self.add_hook(module)
            yield Training(module, _fused_adamw(model))

    def add_hook(self, module: DistributedDataParallel) -> None:
        pass


@dataclass(frozen=True)
class HalfDDP(DDP):
    """DDP with its hook that all-reduces in float16. The bfloat16 hook needs CUDA."""

    def add_hook(self, module: DistributedDataParallel) -> None:
        module.register_comm_hook(None, fp16_compress_hook)


@dataclass(frozen=True)
class PowerSGD(DDP):
    """DDP with its PowerSGD hook, from the third step, which is the earliest that it allows."""

    rank: int = 16
    # One bucket, because workers would start the all-reduces of several in different orders.
    bucket_mb: float = 100

    def add_hook(self, module: DistributedDataParallel) -> None:
        state = PowerSGDState(
            None, self.rank, start_powerSGD_iter=2, batch_tensors_with_same_shape=True
        )
        module.register_comm_hook(state, powerSGD_hook)


@dataclass(frozen=True)
class LocalSGD(Method):
    """Each worker runs AdamW alone, and an all-reduce averages the weights after each period."""

    period: int = 50

    @contextmanager
    def join(self, model: nn.Module, seat: Seat) -> Iterator[Training]:
        def average(steps: int) -> None:
            if steps % self.period == 0:
                average_parameters(model.parameters(), None)

        with _process_group(seat):
            yield Training(model, _fused_adamw(model), average)


@dataclass(frozen=True)
class Gradwire(Method):
    """`RemoteOptimizer` with sync workers. `wire` is a codec's name, or the setting as JSON."""

    wire: str | None = None
    overlap: bool = True

    @contextmanager
    def join(self, model: nn.Module, seat: Seat) -> Iterator[Training]:
        options = ADAMW | _settings(seat, self.wire) | ({} if self.overlap else {"overlap": False})
        optimizer = RemoteOptimizer(model.parameters(), "adamw", url=seat.url, **options)
        with closing(optimizer):
            yield Training(model, optimizer)


@dataclass(frozen=True)
class GradwireRounds(Method):
    """Each worker runs AdamW alone, and `LocalRounds` takes a DiLoCo step for each period."""

    period: int = 8
    wire: str | None = None
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
    fragments: int = 1
    delay: int = 0
    ramp_rounds: int | None = None
    """The rounds in which the outer rate rises from `first_lr` to `outer_lr`."""
    first_lr: float = 0.2

    @contextmanager
    def join(self, model: nn.Module, seat: Seat) -> Iterator[Training]:
        options = _settings(seat, self.wire) | {
            "optimizer": {"lr": self.outer_lr, "momentum": self.outer_momentum},
            "local_steps": self.period,
            "fragments": self.fragments,
            "delay": self.delay,
        }
        if self.ramp_rounds:
            rise = {"min_lr": self.first_lr, "step_size_up": self.ramp_rounds}
            options["schedule"] = {"name": "cyclic", **rise}
        with Client(seat.url) as client, LocalRounds(client, model, "diloco", **options) as rounds:
            yield Training(model, _fused_adamw(model), lambda _: rounds.step())


METHODS: dict[str, type[Method]] = {
    "ddp": DDP,
    "fp16": HalfDDP,
    "powersgd": PowerSGD,
    "local-sgd": LocalSGD,
    "gradwire": Gradwire,
    "rounds": GradwireRounds,
}


@contextmanager
def _process_group(seat: Seat) -> Iterator[None]:
    meeting = f"file://{seat.meeting_file}"
    distributed.init_process_group("gloo", meeting, rank=seat.rank, world_size=seat.links.workers)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def _fused_adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)


def _settings(seat: Seat, wire: str | None) -> dict[str, Any]:
    return {
        "id": seat.run_id,
        "worker": seat.rank,
        "workers": {"mode": "sync", "count": seat.links.workers},
        "wire": json.loads(wire) if wire and wire.startswith("{") else wire,
    }
