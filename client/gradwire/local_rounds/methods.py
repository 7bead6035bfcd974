"""The outer optimizer that each method stands for."""

from collections.abc import Mapping
from typing import Any

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.session import Document

Choice = str | Mapping[str, Any] | None

METHODS: dict[str, Document] = {
    "fedavg": {"name": "sgd", "lr": 1.0},
    "fedadam": {"name": "fedadam"},
    "fedyogi": {"name": "fedyogi"},
    "fedadagrad": {"name": "fedadagrad"},
    "diloco": {"name": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True},
}
_IN_FIRST_RELEASE: dict[str, Document] = {
    "fedadam": {"name": "adam", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
    "fedyogi": {"name": "yogi", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
}


def outer_optimizer(method: str, optimizer: Choice) -> Document:
    """The method's optimizer with the options in `optimizer`, or another if they have a `name`."""
    if (usual := METHODS.get(method.lower())) is None:
        raise Invalid(f"There is no method {quoted(method)}; {suggestion(method, METHODS)}")
    options = _options(optimizer)
    return options if "name" in options else usual | options


def former_optimizer(method: str, optimizer: Choice) -> Document | None:
    """The optimizer that release 0.1.0 chose for these arguments, if it was a different one."""
    former, options = _IN_FIRST_RELEASE.get(method.lower()), _options(optimizer)
    return None if former is None or "name" in options else former | options


def _options(optimizer: Choice) -> Document:
    return {"name": optimizer} if isinstance(optimizer, str) else dict(optimizer or {})
