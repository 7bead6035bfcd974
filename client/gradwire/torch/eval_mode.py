"""Moves a Schedule-Free model between y, where it trains, and x, where it is evaluated."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.torch.parameters import Group
from gradwire.torch.state_dict import MASTER


class EvalMode:
    """Keeps the training point y while the model holds the evaluation point x.

    y could be recomputed from x, but not bit for bit. So it is kept here, and saved in state dicts.
    """

    def __init__(self) -> None:
        self.training_point: dict[Tensor, Tensor] = {}

    def enter(self, groups: Sequence[Group], state: Mapping[Any, Any]) -> None:
        moves, kept = {}, {}
        for group in groups:
            for param in group["params"]:
                if "z" in (slots := state.get(param, {})):
                    z = slots["z"]
                    y = slots.get(MASTER, param).to(z)
                    y = torch.where(y.to(param.dtype) == param, y, param)
                    moves[param], kept[param] = _x(y, z, group), y.cpu()
        self.training_point = kept
        _move(moves, groups, train_mode=False)

    def leave(self, groups: Sequence[Group], state: Mapping[Any, Any]) -> None:
        moves = {}
        for group in groups:
            for param in group["params"]:
                if "z" in (slots := state.get(param, {})):
                    z = slots["z"]
                    y = param.to(z).lerp(z, 1 - group["betas"][0])
                    if (kept := self.training_point.get(param)) is not None:
                        kept = kept.to(z)
                        y = torch.where(_x(kept, z, group).to(param.dtype) == param, kept, y)
                    moves[param] = y
        _move(moves, groups, train_mode=True)
        self.training_point = {}


def is_training(groups: Sequence[Group]) -> bool:
    return bool(groups[0].get("train_mode", True))


def with_counts(slots: dict[str, Any], group: Group) -> dict[str, Any]:
    """Add the counters that `schedulefree` keeps by group, and the service by tensor."""
    if "k" not in group or "z" not in slots:
        return slots
    return {
        "step": group["k"],
        "weight_sum": group["weight_sum"],
        "lr_max": group["lr_max"],
    } | slots


def _x(y: Tensor, z: Tensor, group: Group) -> Tensor:
    return y.lerp(z, 1 - 1 / group["betas"][0])


def _move(moves: dict[Tensor, Tensor], groups: Sequence[Group], train_mode: bool) -> None:
    deque(map(Tensor.copy_, moves, moves.values()), 0)  # One call into C: Ctrl-C cannot split it.
    for group in groups:
        group["train_mode"] = train_mode
