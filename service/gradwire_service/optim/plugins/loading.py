"""Adds a plug-in's classes to the registries, once they have been checked and compiled."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gradwire.protocol.errors import GradwireError, Invalid
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.optim.aggregators import AGGREGATORS
from gradwire_service.optim.kernels.library import load_kernels
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.options import Named
from gradwire_service.optim.plugins import blame, importing
from gradwire_service.optim.plugins.bases import KernelRule, Schedule
from gradwire_service.optim.plugins.source import is_from_plugin, replayed_code
from gradwire_service.optim.plugins.vetting import mistakes_in
from gradwire_service.optim.registry import fault_in, is_base, name_of
from gradwire_service.optim.rule import Rule
from gradwire_service.optim.rules import RULES
from gradwire_service.optim.rules.average import Average
from gradwire_service.optim.schedules import SCHEDULES

_REGISTRIES: dict[type, dict[str, Any]] = {
    KernelRule: RULES,
    NumpyRule: RULES,
    Schedule: SCHEDULES,
    BatchAggregator: AGGREGATORS,
}


class _Mistake(Exception):
    pass


def load_plugins(plugins: Iterable[str]) -> list[type[Named]]:
    """Returns their classes. Raises `Invalid`, with the place of the mistake, if one is unfit."""
    members = list(dict.fromkeys(member for given in plugins for member in register(given)))
    # Now, so that a mistake stops the start, and so that the files may be edited afterwards.
    rules = [member.model_validate({}) for member in members if issubclass(member, Rule)]
    if rules:
        load_kernels(rules, "float32", "float64")
    return members


def register(given: str) -> list[type[Named]]:
    try:
        values = [value for m in importing.modules_of(given) for value in vars(m).values()]
        classes = [v for v in values if inspect.isclass(v) and issubclass(v, Named)]
        members = [each for each in classes if is_from_plugin(each) and not is_base(each)]
        if not members:
            raise _Mistake("It has no subclass of a class in gradwire_service.plugin.")
        for member in members:
            _add(member)
    except (Exception, SystemExit) as error:
        raise Invalid(f"The plug-in {given} cannot be loaded. {_cause(error)}") from None
    return members


def _add(member: type[Named]) -> None:
    registry = next((r for base, r in _REGISTRIES.items() if issubclass(member, base)), None)
    if registry is None:
        bases = "KernelRule, NumpyRule, Schedule or Aggregator"
        raise _Mistake(f"{_place(member)} must subclass {bases}, from gradwire_service.plugin.")
    if member in registry.values():
        return
    if mistake := fault_in(member, registry | {"average": Average}):
        raise _Mistake(f"{_place(member)} {mistake}.")
    member.model_json_schema()  # Or one bad option would break the API's description for all.
    if issubclass(member, Rule):
        if mistake := next(mistakes_in(member), None):
            raise _Mistake(f"{_place(member)} {mistake}.")
        replayed_code(member)
    blame.MODULES.update(base.__module__ for base in member.__mro__ if is_from_plugin(base))
    registry[name_of(member)] = member


def _place(member: type) -> str:
    file, line = Path(inspect.getfile(member)).name, inspect.getsourcelines(member)[1]
    return f"{member.__name__} ({file}, line {line})"


def _cause(error: BaseException) -> str:
    if isinstance(error, _Mistake | GradwireError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{Path(error.filename or '').name}, line {error.lineno}: {error.msg}."
    return blame.described(error)
