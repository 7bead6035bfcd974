"""The step of zero gradients at a rate of zero that `torch.distributed.checkpoint` takes.

It does so to learn what an empty state will look like. That is no update of the run: it must not
move a schedule, join a round or decide a resume.
"""

from collections.abc import Sequence

import numpy as np

from gradwire.checkpoint import Checkpoint
from gradwire.client import Client
from gradwire.torch.master_weights import MasterWeights
from gradwire.torch.members import Group, Members, is_trained, listed
from gradwire.torch.rule import Rule
from gradwire.torch.state_dict import Slots, slots_in

_SCRATCH_SECONDS = 3600


def is_dummy(groups: Sequence[Group]) -> bool:
    grads = (param.grad for param in listed(groups) if param.grad is not None)
    is_still = not any(group["lr"] for group in groups)
    return is_still and not any(grad.to_dense().any() for grad in grads)


def state_after(client: Client, rule: Rule, groups: Sequence[Group], ema: float | None) -> Slots:
    """The state that the step leaves, from a session that is made for the purpose."""
    members = Members(groups, is_trained)
    has_masters = any(param.itemsize < members.layout.dtype.itemsize for param in members.params)
    if not (rule.keeps_state(groups) or has_masters or ema is not None):
        return {}
    params = MasterWeights(members).named
    settings = rule.settings(groups, members.names_by_group)
    scratch = client.create(params, ema=ema, ttl_seconds=_SCRATCH_SECONDS, **settings)
    try:
        named = zip(params.items(), members.params, strict=True)
        scratch.step({name: np.zeros_like(a) for (name, a), p in named if p.grad is not None})
        return slots_in(Checkpoint.read(scratch.checkpoint()), members, rule)
    finally:
        scratch.delete()
