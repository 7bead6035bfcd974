"""Whether the rules of several groups can serve one session."""

from collections.abc import Sequence

from gradwire.protocol.errors import Invalid
from gradwire_service.optim.rule import Rule


def check_together(rules: Sequence[Rule]) -> None:
    """Raises `Invalid` with the cause if they cannot."""
    check_shared_options(rules)
    kinds = {type(rule): rule for rule in rules}
    if len(kinds) > 1 and any(kind.scalars or kind.shared for kind in kinds):
        _check_state_names(list(kinds.values()))


def check_shared_options(rules: Sequence[Rule]) -> None:
    firsts: dict[str, Rule] = {}
    for rule in rules:
        if rule.shared and (first := firsts.setdefault(rule.name, rule)) is not rule:
            for option, value in first.shared_options.items():
                if (other := rule.shared_options[option]) != value:
                    raise Invalid(
                        f"All groups that use {rule.name} share one estimate, so they need the "
                        f"same {option}. One has {value} and another {other}."
                    )


def _check_state_names(rules: Sequence[Rule]) -> None:
    """State of one name is one array, which is in float64 for scalars."""
    kinds = [(rule, rule.state_kinds()) for rule in rules]
    scalars = {name: rule for rule, own in kinds for name in own if own[name] == "scalar"}
    for rule, own in kinds:
        for name in own.keys() & scalars.keys():
            if own[name] != "scalar":
                raise Invalid(
                    f"{rule.name} and {scalars[name].name} cannot share a session: each keeps "
                    f"another kind of state under the name {name}."
                )
