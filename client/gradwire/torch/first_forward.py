"""Finds the last moment at which a model's weights can change without spoiling a gradient.

With `resume=True` the constructor cannot take the session's weights, since a checkpoint may still
be loaded. At the first step it is too late.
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
    """Call a method whenever a module with any of these parameters starts. Returns the undoing."""
    watched, action = set(map(id, params)), weakref.WeakMethod(method)

    def hook(module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or watched.isdisjoint(map(id, module.parameters())):
            return
        if act := action():
            act()

    return register_module_forward_pre_hook(hook).remove


def is_gradient_under_way(params: Sequence[Tensor]) -> bool:
    """Whether these parameters are in a graph, which alone keeps their gradients' nodes alive."""
    if ModuleTracker().is_bw:  # Gradient checkpointing runs modules during the backward pass.
        return True
    trained = [param for param in params if param.requires_grad]
    for param in trained:
        _notes_on(param)["gradwire"] = True
    return any(_notes_on(param).pop("gradwire", False) for param in trained)


def _notes_on(param: Tensor) -> Any:
    return get_gradient_edge(param).node.metadata
