"""Detects a model's first forward pass, which is when `resume=True` must take the weights.

The constructor is too early, since a checkpoint may still be loaded. The first step is too late,
since its gradient has been computed at the old weights.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.module_tracker import ModuleTracker


def before_forward(params: Sequence[Tensor], method: Callable[[], None]) -> Callable[[], None]:
    """Call `method` before each forward pass of a module that has any of these parameters.

    Returns a function that removes the hook.
    """
    watched, action = set(map(id, params)), weakref.WeakMethod(method)

    def hook(module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or watched.isdisjoint(map(id, module.parameters())):
            return
        if act := action():
            act()

    return register_module_forward_pre_hook(hook).remove


def is_gradient_under_way(params: Sequence[Tensor]) -> bool:
    """Whether any of these parameters is in an autograd graph.

    Only a graph keeps a parameter's gradient node alive. So a mark on the node survives until the
    next look only if there is one.
    """
    if ModuleTracker().is_bw:  # Gradient checkpointing runs modules during the backward pass.
        return True
    trained = [param for param in params if param.requires_grad]
    for param in trained:
        _grad_node_metadata(param)["gradwire"] = True
    return any(_grad_node_metadata(param).pop("gradwire", False) for param in trained)


def _grad_node_metadata(param: Tensor) -> Any:
    return get_gradient_edge(param).node.metadata
