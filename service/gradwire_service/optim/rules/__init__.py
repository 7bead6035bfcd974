"""Every rule defined in this folder, by name."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from gradwire_service.optim.options import any_of
from gradwire_service.optim.rule import Rule

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

RULES: dict[str, type[Rule]] = dict(sorted(Rule.alternatives().items()))
del RULES["average"]  # A group asks for it with "average": true.
EXTRAS = {extra.name: extra for rule in RULES.values() for extra in rule.extras}

if TYPE_CHECKING:
    AnyRule = Rule
else:
    AnyRule = any_of("optimizer", RULES)
