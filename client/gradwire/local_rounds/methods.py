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
DELAYED = "delayed_nesterov"
_IN_FIRST_RELEASE: dict[str, Document] = {
    "fedadam": {"name": "adam", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
    "fedyogi": {"name": "yogi", "lr": 0.01, "betas": [0.9, 0.99], "eps": 1e-3},
}


def outer_optimizer(method: str, optimizer: Choice, settings: Mapping[str, Any]) -> Document:
    """The method's optimizer with the options in `optimizer`, or another if they have a `name`."""
    if (usual := METHODS.get(method.lower())) is None:
        raise Invalid(f"There is no method {quoted(method)}; {suggestion(method, METHODS)}")
    options = _options(optimizer)
    if "name" in options:
        return options
    if not _is_delayed(method, settings):
        return usual | options
    if follows_team(method, optimizer, settings) and options.get("momentum_share"):
        raise Invalid(
            "momentum_share is bounded by 1 / period, so give the optimizer a period too."
        )
    count, accumulate = settings["workers"].get("count"), settings.get("accumulate")
    period = updates_a_round(count, accumulate) if isinstance(accumulate, int) and count else count
    delayed = {"name": DELAYED, "lr": usual["lr"], "momentum": usual["momentum"]}
    return delayed | {"period": period or 1} | options


def follows_team(method: str, optimizer: Choice, settings: Mapping[str, Any]) -> bool:
    """Whether the outer optimizer has a period that only the number of workers seen can give."""
    is_open = _is_delayed(method, settings) and not settings["workers"].get("count")
    return is_open and not _options(optimizer).keys() & {"name", "period"}


def updates_a_round(workers: int, accumulate: int) -> int:
    """How many updates async workers make when each of them sends one gradient."""
    return -(-int(workers) // max(accumulate, 1))


def former_optimizer(
    method: str, optimizer: Choice, settings: Mapping[str, Any]
) -> Document | None:
    """The optimizer that release 0.1.0 chose for these arguments, if it was a different one."""
    is_delayed, options = _is_delayed(method, settings), _options(optimizer)
    former = METHODS["diloco"] if is_delayed else _IN_FIRST_RELEASE.get(method.lower())
    return None if former is None or "name" in options else former | options


def _is_delayed(method: str, settings: Mapping[str, Any]) -> bool:
    """Whether this is DiLoCo with stale differences, on which plain momentum overshoots."""
    workers = settings.get("workers")
    mode = str(workers.get("mode")).lower() if isinstance(workers, Mapping) else None
    return method.lower() == "diloco" and mode in ("async", "ssp")


def _options(optimizer: Choice) -> Document:
    return {"name": optimizer} if isinstance(optimizer, str) else dict(optimizer or {})
