"""A session's layout and settings, resolved into the rule that each tensor follows."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from pydantic import ConfigDict, Field, RootModel
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.codecs import CODECS
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Layout
from gradwire.protocol.safetensors import INDICES, METADATA, extra_entry
from gradwire_service.optim import (
    AnyRule,
    Average,
    Options,
    Progress,
    Rule,
    kernels_loaded,
    load_kernels,
    optimizer_bytes,
)
from gradwire_service.sessions.grouping import Grouping
from gradwire_service.sessions.limits import Limits
from gradwire_service.sessions.settings import Group, Settings, StepOptions, parse

_NamedRule = RootModel[AnyRule]
_TENSOR_BYTES = 1024


class _Override(Options):
    """One step's own options. The rule checks the others."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    lr: float | None = Field(None, ge=0)


class Setup:
    """`rules` has one rule for each group, then the optimizer's own for the other tensors."""

    def __init__(
        self, layout: Layout, ordered: bool, settings: Settings, earlier: "Setup | None" = None
    ) -> None:
        """What still holds of `earlier`, which has the same layout, is not worked out again."""
        self.layout = layout
        self.ordered = ordered or len(layout) == 1
        self.dtype_name = layout.dtype.name
        self.settings = settings
        self.mode = settings.workers.mode if settings.workers else None
        self.gives_deltas = self.mode in (None, "sync")
        self.wire = CODECS[settings.wire] if settings.wire else None
        self.clip_value = settings.clip.value if settings.clip else None
        self.clip_norm = settings.clip.norm if settings.clip else None
        self.rules: list[Rule] = [*_rules_of_groups(settings, earlier), settings.optimizer]
        matches = [group.match for group in settings.groups]
        self.grouping: Grouping = (
            earlier.grouping
            if earlier and earlier.grouping.matches == matches
            else Grouping(layout, matches)
        )
        self.group_of = self.grouping.group_of
        self.averaged = np.array([isinstance(rule, Average) for rule in self.rules])[self.group_of]
        self.has_averages = bool(self.averaged.any())
        self.used = np.unique(self.group_of).tolist()
        self.needs_hessian = any(self.rules[group].extras for group in self.used)
        self.elementwise = all(self.rules[group].elementwise for group in self.used)
        self._has_kernels = False
        self._last_overridden: tuple[list[dict[str, Any]], list[Rule]] = [], self.rules

    async def load_kernels(self) -> None:
        if not (self._has_kernels or kernels_loaded(self.rules, self.layout.dtype)):
            await asyncio.to_thread(load_kernels, self.rules, self.layout.dtype)
        self._has_kernels = True

    def with_settings(self, settings: Settings) -> "Setup":
        return Setup(self.layout, self.ordered, settings, self)

    def speaks_as(self, other: "Setup") -> bool:
        return (self.mode, self.wire) == (other.mode, other.wire)

    @property
    def previews(self) -> bool:
        """Whether a stretch of the deltas follows from the same stretch of one gradient."""
        return self.elementwise and self.mode is None and self.settings.accumulate == 1

    @cached_property
    def nbytes(self) -> int:
        """About what a hot copy takes: its state, and a waiting gradient from each worker."""
        workers, layout = self.settings.workers, self.layout
        coded = self.wire.nbytes(layout.size) if self.wire else 0
        waiting = (workers and workers.count) or 0
        return self.state_bytes + waiting * (layout.nbytes + coded + self.hessian_bytes)

    @cached_property
    def state_bytes(self) -> int:
        """The parameters, the last deltas, and all else that a fork or a checkpoint copies."""
        settings, model = self.settings, self.layout.nbytes
        optimizer = optimizer_bytes(self.layout, self.rules, self.group_of, settings.ema)
        held = optimizer * (1 + settings.schedule.probing(Progress()))  # A hunt keeps its start.
        held += model * (1 + (self.wire is not None))
        held += (model + self.hessian_bytes) * (settings.accumulate > 1)
        return held + _TENSOR_BYTES * len(self.layout)

    @property
    def hessian_bytes(self) -> int:
        return 8 * self.layout.size**2 * self.needs_hessian

    @cached_property
    def stored_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @cached_property
    def settings_digest(self) -> str:
        return xxh3_64_hexdigest(msgspec.json.encode(self.shown_settings, order="sorted"))

    @cached_property
    def shown_settings(self) -> dict[str, Any]:
        """With defaults filled in. A group has only its own options, so it can be sent back."""
        workers = self.settings.workers
        return self.stored_settings | {
            "groups": [
                group.model_dump()
                | rule.model_dump(mode="json", include=set(group.model_extra or ()))
                for group, rule in zip(self.settings.groups, self.rules, strict=False)
            ],
            "workers": workers and workers.with_defaults().model_dump(mode="json"),
        }

    def rules_with(self, options: Sequence[Mapping[str, Any]]) -> list[Rule]:
        """The rules with one step's own options, apart from `lr`, which is given as a rate."""
        if not options:
            return self.rules
        changes = [{key: value for key, value in own.items() if key != "lr"} for own in options]
        if not any(changes):
            return self.rules
        known, rules = self._last_overridden
        if changes != known:
            rules = [
                parse(type(rule), rule.model_dump() | own, "optimizer") if own else rule
                for rule, own in zip(self.rules, changes, strict=True)
            ]
            self._last_overridden = changes, rules
        return rules

    def options_by_rule(self, given: StepOptions) -> list[dict[str, Any]]:
        """One step's own options: for each rule, or for none."""
        if given.lr is None and not given.optimizer and not given.groups:
            return []
        groups = self.settings.groups
        if given.groups and len(given.groups) != len(groups):
            raise Invalid(
                f"groups has {len(given.groups)} entries and the session has {len(groups)} groups. "
                "Give an object, which may be empty, for each."
            )
        shared = _checked(given.optimizer or {}, self.rules[-1], "optimizer")
        if given.lr is not None:
            shared["lr"] = given.lr
        by_group = []
        for group, rule, own in zip(groups, self.rules, given.groups or repeat({}), strict=False):
            inherited = (
                () if group.name or group.average else shared.keys() - (group.model_extra or ())
            )
            by_group.append({key: shared[key] for key in inherited} | _checked(own, rule, "groups"))
        return [*by_group, shared]

    def check(self, limits: Limits) -> None:
        """Refuse what cannot be served, before memory is taken for it."""
        layout, workers = self.layout, self.settings.workers
        if workers and workers.count:
            limits.check("max_workers", workers.count, "workers.count")
        for name in layout.names:
            if not name or name in (METADATA, extra_entry("hessian")) or name.startswith(INDICES):
                raise Invalid(f"{quoted(name)} cannot name a tensor; choose another name.")
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        for group in self.used:
            self.rules[group].check(shapes)
        if self.needs_hessian:
            self.require_order("hessian")
        limits.check("max_cache_bytes", self.nbytes, "The memory that this session needs")

    def check_effects(self, before: "Setup | None" = None) -> None:
        """Refuse settings that would do nothing, unless the session had them `before`.

        A stored session or a checkpoint may hold such settings, and must go on working.
        """
        self.grouping.check(before.grouping if before else None)
        if self._ignores_scaling and not (before and before._ignores_scaling):
            raise Invalid(
                f"staleness_scaling would do nothing, since {self.rules[self.used[0]].name} reads "
                "only the signs of a gradient. Use max_staleness instead."
            )

    @property
    def _ignores_scaling(self) -> bool:
        workers = self.settings.workers
        scales = bool(workers and workers.scale(1) != 1) and self.settings.accumulate == 1
        return scales and all(self.rules[group].reads_only_signs for group in self.used)

    def require_order(self, what: str) -> None:
        if not self.ordered:
            raise Invalid(
                f"{what} depends on the order of the tensors, which a JSON object does not fix. "
                'Create the session with shapes as a list: [{"name":"w","shape":[2,3]}, ...].'
            )


def _checked(options: dict[str, Any], rule: Rule, where: str) -> dict[str, Any]:
    checked = parse(_Override, options, where).model_dump(exclude_none=True) if options else {}
    if "name" in checked and checked.pop("name").lower() != rule.name:
        raise Invalid(
            f"{where}: one step cannot change {rule.name} to another optimizer. Use PATCH."
        )
    return checked


def _rules_of_groups(settings: Settings, earlier: Setup | None) -> list[Rule]:
    """A scheduler may change `lr` at every step, so that alone must be cheap."""
    groups, optimizer = settings.groups, settings.optimizer
    if earlier and earlier.settings.groups == groups:
        new_rate = {"lr": optimizer.lr}
        if earlier.rules[-1].model_copy(update=new_rate).model_dump() == optimizer.model_dump():
            return [
                rule if _has_own_rate(group) else rule.model_copy(update=new_rate)
                for group, rule in zip(groups, earlier.rules, strict=False)
            ]
    return [_rule_of(group, optimizer, f"groups.{place}") for place, group in enumerate(groups)]


def _has_own_rate(group: Group) -> bool:
    return bool(group.name is not None or group.average or "lr" in (group.model_extra or ()))


def _rule_of(group: Group, optimizer: Rule, where: str) -> Rule:
    options = group.model_extra or {}
    if group.average:
        if options or group.name:
            raise Invalid(f"{where}: an average group has no optimizer; leave its options out.")
        return Average()
    inherited = optimizer.model_dump() if group.name is None else {"name": group.name}
    return parse(_NamedRule, inherited | options, where).root
