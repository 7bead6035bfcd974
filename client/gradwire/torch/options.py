"""torch's parameter groups as a session's settings, and as the options of one step."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradwire.client import Client
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.session import Document
from gradwire.torch.members import Group

SETTINGS = ("schedule", "clip", "accumulate", "reduce", "ema", "wire", "ttl_seconds")
"""Those of the session that are no option of its rule."""

_ALIASES = {"sparseadam": "adam"}
_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # They say how torch computes, not what.
_MOST_NUMBERS = 100  # In a step's query string, whose length proxies limit.


class Rule:
    """An optimizer of the service, with the options that every parameter group has for it."""

    def __init__(self, client: Client, name: str, given: Mapping[str, Any]) -> None:
        if not isinstance(name, str):
            raise TypeError(f'Name the optimizer, as in "adamw", instead of {quoted(name)}.')
        self.asked = name.lower()
        self.name = _ALIASES.get(self.asked, self.asked)
        known = client.optimizers()
        if self.name not in known:
            raise Invalid(f"There is no optimizer {quoted(name)}; {suggestion(name, known)}")
        schemas = known[self.name]["options"]
        self.keys = [key for key in schemas if key != "name"]
        self.defaults = {key: _plain(schemas[key]["default"]) for key in self.keys}
        for key, value in given.items():
            if key == "differentiable" and value:
                raise Invalid("A step on the service cannot be differentiable.")
            if key not in (*self.keys, *_KERNEL_CHOICES, "differentiable"):
                raise TypeError(
                    f"{name} takes no option {quoted(key)}; {suggestion(key, self.keys)}"
                )
            if key in self.keys:
                self.defaults[key] = value

    def settings(self, groups: Sequence[Group], names: Sequence[Sequence[str]]) -> Document:
        """The first group's options are the session's own, so the history shows its rate."""
        first, *rest = self.options(groups)
        return {
            "optimizer": {"name": self.name, **first},
            "groups": [{"match": m, **own} for m, own in zip(names[1:], rest, strict=True)],
        }

    def options(self, groups: Sequence[Group]) -> list[Document]:
        return [{key: _plain(group[key]) for key in self.keys} for group in groups]

    def moves_every_row(self, group: Group) -> bool:
        """Whether torch's class of this name also moves the rows that a sparse gradient lacks."""
        return self.name == "sgd" and bool(group["momentum"])


class Held:
    """The options that a session holds. A step carries those that differ from them."""

    def __init__(self, rule: Rule, info: Document) -> None:
        self._options = rule.options([info["optimizer"], *info["groups"]])
        self._is_scheduled = is_scheduled(info)

    def overrides(self, groups: Sequence[Group]) -> Document | None:
        """A step's `lr`, `optimizer` and `groups`, or None if the session itself must change."""
        changes = list(map(_differences, groups, self._options))
        if not any(changes):
            return {}
        # The service's schedule scales only the rates that it holds.
        if self._is_scheduled or any(map(_switches_on, changes, self._options)):
            return None
        if sum(map(_count_numbers, changes)) > _MOST_NUMBERS:
            return None
        first, *rest = changes
        lr = first.pop("lr", None)
        return {"lr": lr, "optimizer": first or None, "groups": rest if any(rest) else None}

    def patch(self, settings: Document) -> Document:
        """Without what is already so, since setting `lr` would clear a schedule's cuts."""
        return {**settings, "optimizer": _differences(settings["optimizer"], self._options[0])}


def is_scheduled(info: Document) -> bool:
    return bool(info["schedule"]["name"] != "constant" or info["schedule"]["warmup_steps"])


def _differences(group: Group, held: Document) -> Document:
    return {key: value for key, old in held.items() if (value := _plain(group[key])) != old}


def _switches_on(changes: Document, held: Document) -> bool:
    """Such an option may need state that the session does not keep yet, as momentum does."""
    return any(key != "lr" and not held[key] for key in changes)


def _count_numbers(changes: Document) -> int:
    return 1 + sum(len(value) if type(value) is tuple else 1 for value in changes.values())


def _plain(value: Any) -> Any:
    """Rates and betas may be tensors, and JSON gives lists where torch has tuples."""
    if type(value) in (float, bool):
        return value
    if hasattr(value, "tolist"):
        value = value.item() if value.reshape(-1).shape == (1,) else value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value
