"""The rule that each group follows, and one step's own options for those rules."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

from pydantic import ConfigDict, Field, RootModel

from gradwire.protocol.errors import Invalid
from gradwire_service.optim import AnyRule, Average, Options, Rule
from gradwire_service.sessions.config.fields import StepFields
from gradwire_service.sessions.config.settings import Group, Settings, parse

_NamedRule = RootModel[AnyRule]


class _Override(Options):
    """One step's own options. The rule checks the others."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    lr: float | None = Field(None, ge=0)


def rules_of(settings: Settings, earlier: tuple[Settings, list[Rule]] | None) -> list[Rule]:
    """One for each group, then the optimizer's own."""
    groups, optimizer = settings.groups, settings.optimizer
    # A scheduler may change `lr` at every step, so that alone must not validate each group again.
    if earlier and earlier[0].groups == groups:
        (*of_groups, own), new_rate = earlier[1], {"lr": optimizer.lr}
        if own.model_copy(update=new_rate).model_dump() == optimizer.model_dump():
            return [
                rule if has_own_rate(group) else rule.model_copy(update=new_rate)
                for group, rule in zip(groups, of_groups, strict=True)
            ] + [optimizer]
    rules = [_rule_of(group, optimizer, f"groups.{place}") for place, group in enumerate(groups)]
    return [*rules, optimizer]


def with_options(rules: Sequence[Rule], options: Sequence[Mapping[str, Any]]) -> list[Rule]:
    return [
        parse(type(rule), {**rule.model_dump(), **own}, "optimizer") if own else rule
        for rule, own in zip(rules, options, strict=True)
    ]


def options_by_rule(
    given: StepFields, groups: Sequence[Group], rules: Sequence[Rule]
) -> list[dict[str, Any]]:
    """One step's own options: for each rule, or for none."""
    if given.lr is None and not given.optimizer and not given.groups:
        return []
    if given.groups and len(given.groups) != len(groups):
        raise Invalid(
            f"groups has {len(given.groups)} entries and the session has {len(groups)} groups. "
            "Give an object, which may be empty, for each."
        )
    shared = _checked(given.optimizer or {}, rules[-1], "optimizer")
    if given.lr is not None:
        shared["lr"] = given.lr
    by_group = []
    for group, rule, own in zip(groups, rules, given.groups or repeat({}), strict=False):
        inherited = () if group.name or group.average else shared.keys() - (group.model_extra or ())
        by_group.append({key: shared[key] for key in inherited} | _checked(own, rule, "groups"))
    return [*by_group, shared]


def _checked(options: dict[str, Any], rule: Rule, where: str) -> dict[str, Any]:
    checked = parse(_Override, options, where).model_dump(exclude_none=True) if options else {}
    if "name" in checked and checked.pop("name").lower() != rule.name:
        raise Invalid(
            f"{where}: one step cannot change {rule.name} to another optimizer. Use PATCH."
        )
    return checked


def has_own_rate(group: Group) -> bool:
    return bool(group.name is not None or group.average or "lr" in (group.model_extra or ()))


def _rule_of(group: Group, optimizer: Rule, where: str) -> Rule:
    options = group.model_extra or {}
    if group.average:
        if options or group.name:
            raise Invalid(f"{where}: an average group has no optimizer; leave its options out.")
        return Average()
    inherited = optimizer.model_dump() if group.name is None else {"name": group.name}
    return parse(_NamedRule, inherited | options, where).root
