"""Every rule defined in this folder, by name."""

from typing import TYPE_CHECKING

from gradwire_service.optim.registry import any_of, members_of
from gradwire_service.optim.rule import Rule

RULES = members_of(Rule, __name__)
del RULES["average"]  # A group asks for it with "average": true.
EXTRAS = {extra.name: extra for rule in RULES.values() for extra in rule.extras}

if TYPE_CHECKING:
    AnyRule = Rule
else:
    AnyRule = any_of("optimizer", RULES)
