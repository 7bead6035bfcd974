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


class BeforeFirstForward:
    """Calls a method once, as a module with any of these parameters begins a training pass."""

    def __init__(self, params: Sequence[Tensor], method: Callable[[], None]) -> None:
        watched, action = set(map(id, params)), weakref.WeakMethod(method)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def hook(module: nn.Module, _: Any) -> None:
            # Frameworks run a model without gradients, to summarize it, before they load.
            is_training = torch.is_grad_enabled()
            if is_training and not watched.isdisjoint(map(id, module.parameters())):
                if act := action():
                    act()
                handle.remove()

        handle = register_module_forward_pre_hook(hook)
        self.cancel = weakref.finalize(self, handle.remove)


def await_backward(params: Sequence[Tensor]) -> bool:
    """Whether a graph of these parameters exists. Only a graph keeps their last nodes alive."""
    trained = [param for param in params if param.requires_grad]
    for param in trained:
        _notes_on(param)["gradwire"] = True
    return any(_notes_on(param).pop("gradwire", False) for param in trained)


def _notes_on(param: Tensor) -> Any:
    return get_gradient_edge(param).node.metadata
