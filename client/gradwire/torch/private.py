"""Every private name of torch's that Gradwire uses, each with the reason that it is needed.

Check these first when a new release of torch breaks something.
"""

import operator

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

copy_each = torch._foreach_copy_
"""Copies each tensor of its second list into the matching one of its first.

The public way is a `copy_` for each tensor, which is slow for a model of many small tensors.
"""

registries_of = operator.attrgetter("_modules", "_parameters", "_buffers")
"""A module's own dicts of children, parameters and buffers.

Listing them with `named_parameters` and the like takes longer than all the rest of a
`LocalRounds.sync` of small tensors.
"""

# The public `indices` and `values` of a sparse tensor need `coalesce` first, which sums repeated
# rows in the tensor's own float type. The client sums them in float64.
uncoalesced_indices = Tensor._indices
uncoalesced_values = Tensor._values


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook or the profiler needs torch's wrapper around `step`.

    The wrapper's cost shows in a small step, and torch has no public way to ask this.
    """
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or _profiler_enabled()
    )
