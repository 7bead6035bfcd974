"""From the caller's arguments to a model and its session."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradwire.adapter import Adapter
from gradwire.local_rounds.array_model import ArrayModel
from gradwire.local_rounds.methods import Choice, former_optimizer, outer_optimizer
from gradwire.local_rounds.model import Model
from gradwire.protocol.errors import Conflict, Invalid
from gradwire.settings import chosen_name

_FORMER_RULE = (
    "The session %s has options or a past from release 0.1.0, so it uses %s. "
    "For the paper's numbers from here on, call rounds.session.patch(optimizer=%r)."
)
_NO_MINIMUM = (
    "LocalRounds cannot be used with {}, which needs the loss and its gradient at the session's "
    "weights. A round gives the change that training made, and a loss from other weights."
)
_log = logging.getLogger("gradwire")


def is_module(params: Any) -> bool:
    """Whether `params` is a torch module. It does not import torch, which may not be installed."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(params, torch.nn.Module)


def open_model(params: Any, buffers: str | Iterable[str]) -> Model:
    if not is_module(params):
        return ArrayModel(params, buffers)
    from gradwire.torch.module_model import ModuleModel

    return ModuleModel(params, buffers)


def open_session(
    create: Callable[..., Adapter], method: str, optimizer: Choice, settings: Mapping[str, Any]
) -> Adapter:
    """Create or join the session, even one that release 0.1.0 made from the same arguments."""
    outer = outer_optimizer(method, optimizer, settings)
    if settings.get("stop") or chosen_name(outer) == "lbfgs":
        raise Invalid(_NO_MINIMUM.format("stop" if settings.get("stop") else "lbfgs"))
    try:
        return create(optimizer=outer)
    # Invalid means an option that only the 0.1.0 optimizer has.
    except (Conflict, Invalid) as refusal:
        if (former := former_optimizer(method, optimizer, settings)) is None:
            raise
        try:
            adapter = create(optimizer=former)
        except (Conflict, Invalid):
            raise refusal from None
    rule = "plain Nesterov" if former["name"] == "sgd" else f"the bias-corrected {former['name']}"
    _log.warning(_FORMER_RULE, adapter.session.id, rule, outer)
    return adapter
