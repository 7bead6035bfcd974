"""Handles the dummy step of `torch.distributed.checkpoint`: zero gradients at a rate of zero.

torch takes that step to learn the shape of an empty optimizer's state. It is not an update of the
run, so it must not advance a schedule, join a round or decide how to resume.
"""

from collections.abc import Sequence

import numpy as np

from gradwire.checkpoint import Checkpoint
from gradwire.client import Client
from gradwire.torch.master_weights import MasterWeights
from gradwire.torch.parameters import Group, ParamSet, is_trained, listed
from gradwire.torch.rule import Rule
from gradwire.torch.state_dict import Slots, slots_in

_SCRATCH_SECONDS = 3600


def is_dummy(groups: Sequence[Group]) -> bool:
    grads = (param.grad for param in listed(groups) if param.grad is not None)
    is_still = not any(group["lr"] for group in groups)
    return is_still and not any(grad.to_dense().any() for grad in grads)


def state_after(client: Client, rule: Rule, groups: Sequence[Group], ema: float | None) -> Slots:
    """The state that the dummy step would leave, worked out in a temporary session."""
    param_set = ParamSet(groups, is_trained)
    has_masters = any(
        param.itemsize < param_set.layout.dtype.itemsize for param in param_set.params
    )
    if not (rule.keeps_state(groups) or has_masters or ema is not None):
        return {}
    params = MasterWeights(param_set).named
    settings = rule.settings(groups, param_set.names_by_group)
    scratch = client.create(params, ema=ema, ttl_seconds=_SCRATCH_SECONDS, **settings)
    try:
        named = zip(params.items(), param_set.params, strict=True)
        scratch.step({name: np.zeros_like(a) for (name, a), p in named if p.grad is not None})
        return slots_in(Checkpoint.read(scratch.checkpoint()), param_set, rule)
    finally:
        scratch.delete()
