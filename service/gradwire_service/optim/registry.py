"""The rules, schedules and aggregators by name, and the settings that choose one of them."""

import functools
import importlib
import inspect
import operator
import pkgutil
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, cast

from pydantic import GetJsonSchemaHandler, PlainValidator, SerializeAsAny, TypeAdapter

from gradwire.protocol.errors import quoted, suggestion
from gradwire_service.optim.options import Named, fit

Kind = TypeVar("Kind", bound=Named)

_IS_NAME = re.compile("[a-z][a-z0-9_-]{0,63}").fullmatch


def members_of(kind: Callable[..., Kind], *packages: str) -> dict[str, type[Kind]]:
    """Import every file in these packages, and return the subclasses of `kind` by name."""
    for package in packages:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
    members: dict[str, type[Kind]] = {}
    classes = [cast(type[Kind], kind)]
    for member in classes:
        classes += [each for each in member.__subclasses__() if each not in classes]
        if is_base(member) or (inspect.isabstract(member) and not name_of(member)):
            continue
        if fault := fault_in(member, members):
            raise TypeError(f"{member.__module__}.{member.__name__} {fault}.")
        members[name_of(member)] = member
    return dict(sorted(members.items()))


def name_of(member: type[Named]) -> str:
    """What callers choose it by. Empty if it has none."""
    name = member.model_fields["name"].default
    return name if isinstance(name, str) else ""


def is_base(member: type[Named]) -> bool:
    """Whether it is there only for others to inherit from."""
    return not name_of(member) and bool(member.__subclasses__())


def fault_in(member: type[Named], others: Collection[str]) -> str | None:
    """Why callers could not choose it, as the rest of a sentence about it."""
    if not _IS_NAME(name := name_of(member)):
        return 'needs its own lower-case name, as in name: Literal["x"] = "x"'
    if name in others:
        return f"needs its own name, since {name!r} is taken"
    if inspect.isabstract(member):
        return f"must define {', '.join(sorted(member.__abstractmethods__))}"
    return None


def any_of(kind: str, members: Mapping[str, type[Named]]) -> Any:
    """The type of a field that takes one of `members`, as a bare name or as an object."""
    choice = _Choice(kind, members)
    return Annotated[SerializeAsAny[Named], PlainValidator(choice.read), choice]


@dataclass(frozen=True, eq=False)
class _Choice:
    """It looks at `members` each time, since plug-ins join them after the models are built."""

    kind: str
    members: Mapping[str, type[Named]]

    def __get_pydantic_json_schema__(self, _: Any, handler: GetJsonSchemaHandler) -> Any:
        union = functools.reduce(operator.or_, self.members.values())
        bare_name: Any = Literal[tuple(self.members)]
        return handler(TypeAdapter(bare_name | union).core_schema)

    def read(self, given: Any) -> Named:
        given = fit(self.kind, given, str)
        if isinstance(given, Named):
            return given
        options = given if isinstance(given, Mapping) else {"name": given}
        name = fit("name", options.get("name"), str)
        if not isinstance(name, str):
            raise ValueError(f'give the {self.kind} a "name": {suggestion("", self.members)}')
        if (member := self.members.get(name.lower())) is None:
            raise ValueError(
                f"unknown {self.kind} {quoted(name)}: {suggestion(name, self.members)}"
            )
        return member.model_validate({**options, "name": name.lower()})
