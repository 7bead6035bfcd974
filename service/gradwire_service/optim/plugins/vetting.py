"""Finds the mistakes in a plug-in's rule that would otherwise show late, or give wrong numbers."""

import inspect
from collections.abc import Iterator
from numbers import Real
from typing import Any, get_args, get_origin

import numpy as np
from pydantic import ValidationError

from gradwire_service.optim.kernels import abi
from gradwire_service.optim.numpy_rule import RESERVED_NAMES
from gradwire_service.optim.options import choices_in
from gradwire_service.optim.plugins.bases import KernelRule
from gradwire_service.optim.rule import Rule, Slot, StepInfo

_KEYS_OF_GROUPS = {"match", "average", "params"}


def mistakes_in(kind: type[Rule]) -> Iterator[str]:
    """Each reads as the rest of a sentence about the class. Ask only for the first."""
    for option, field in kind.model_fields.items():
        if field.is_required() or field.default_factory:
            yield f"needs a plain default for its option {option}"
        if option in ("slots", "scalars"):
            yield f"must assign {option} with no annotation, or as a ClassVar"
        if option in _KEYS_OF_GROUPS:
            yield f"cannot call an option {option}, which has a meaning in groups"
    try:  # Defaults are stored, and checked when the session is next loaded.
        rule = kind.model_validate(kind.model_validate({}).model_dump(mode="json"))
    except ValidationError as error:
        fault = error.errors()[0]
        yield f"needs a valid default for {(*fault['loc'], 'each option')[0]}: {fault['msg']}"
        return
    if isinstance(rule, KernelRule):
        yield from _mistakes_in_slots(rule)
        yield from _mistakes_in_options(kind)
        yield from _mistakes_in_results(rule)


def _mistakes_in_slots(rule: Rule) -> Iterator[str]:
    for field, most in ("slots", abi.MAX_SLOTS), ("scalars", abi.MAX_SCALARS):
        slots = getattr(rule, field)
        if type(slots) not in (tuple, list) or not all(isinstance(s, Slot) for s in slots):
            yield f'needs a tuple for {field}, as in {field} = (Slot("momentum"),)'
        if len(slots) > most:
            yield f"has {len(slots)} {field}, and a kernel has room for {most}. Use NumpyRule"
    names = [slot.name for slot in (*rule.slots, *rule.scalars)]
    for name in names:
        if not name.isidentifier() or name in RESERVED_NAMES or names.count(name) > 1:
            yield f"needs another name for its slot {name!r}"


def _mistakes_in_options(kind: type[Rule]) -> Iterator[str]:
    lengths = abi.numeric_options(kind)
    if (count := sum(length or 1 for length in lengths.values())) >= abi.OPTIONS_WIDTH:
        yield f"has {count} numbers as options, and a kernel has room for {abi.OPTIONS_WIDTH - 1}"
    for option, length in lengths.items():
        annotation: Any = kind.model_fields[option].annotation
        items = get_args(annotation) if get_origin(annotation) is tuple else [annotation]
        types = {choice for item in items for choice in choices_in(item)}
        if len(items) != (length or 1) or not types <= {int, float, bool}:
            yield f"must give {option} the type of a number, or of a tuple of so many numbers"


def _mistakes_in_results(rule: KernelRule) -> Iterator[str]:
    """Python's own errors say more than the compiler's, so run the methods once in Python."""
    at = StepInfo(rule.lr, 1, False, (*(slot.fill for slot in rule.scalars), 0.0, 0.0)[:2])
    g, w, *state = np.array([0.5, 0.25, *(slot.fill for slot in rule.slots)])
    if not isinstance(inspect.getattr_static(rule, "update"), staticmethod):
        yield "needs @staticmethod on update, which gets its options through coefficients"
    with np.errstate(all="ignore"):
        if not _are_numbers(coefficients := rule.coefficients(at)):
            yield "must return a tuple of numbers from coefficients"
        match rule.update(coefficients, g, w, tuple(state)):
            case (Real(), new) if _are_numbers(new) and len(new) == len(state):
                pass
            case _:
                yield f"must return from update the delta, and a tuple of its {len(state)} slots"
        if not (_are_numbers(scalars := rule.advance(at)) and len(scalars) >= len(rule.scalars)):
            yield f"must return a tuple of its {len(rule.scalars)} scalars from advance"


def _are_numbers(values: Any) -> bool:
    return isinstance(values, tuple) and all(isinstance(v, Real | np.bool_) for v in values)
