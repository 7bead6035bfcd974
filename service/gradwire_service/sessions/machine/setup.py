"""A session's layout and settings, resolved into the parts that do its work."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Conflict, Invalid, quoted
from gradwire.protocol.layout import Indices, Layout, Packed
from gradwire.protocol.safetensors import INDICES, METADATA, extra_entry
from gradwire_service.optim import (
    EXTRAS,
    Average,
    Box,
    Rule,
    Search,
    Sizes,
    check_together,
    optimizer_bytes,
    recorded_state_bytes,
    working_bytes,
)
from gradwire_service.optim.aggregator import BatchAggregator, RunningAggregator
from gradwire_service.optim.state_layouts import state_layouts
from gradwire_service.sessions.arrays.norms import Norm, Norms
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.grouping import Grouping
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.rules import has_own_rate, rules_of, with_options
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine.bounding import Bounding
from gradwire_service.sessions.machine.goal import Goal, check_goal
from gradwire_service.sessions.machine.plugins import Plugins, shapes_digests
from gradwire_service.sessions.machine.privacy import Privacy
from gradwire_service.sessions.machine.wiring import Wiring
from gradwire_service.sessions.machine.workers import POLICIES
from gradwire_service.sessions.machine.workers.policy import Duplex
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Image

_TENSOR_BYTES = 1024


class Setup:
    """The rules, policy, aggregator, search, wire, bounds and goal that some settings select.

    `rules` has one rule for each group, then the optimizer's own for the other tensors. A setup
    never changes: new settings make a new one.
    """

    is_sharded = False
    """If so, the session's arrays are in slices, each with a setup of its own."""

    def __init__(
        self, layout: Layout, ordered: bool, settings: Settings, earlier: "Setup | None" = None
    ) -> None:
        """What still holds of `earlier`, which has the same layout, is not worked out again."""
        self.layout, self.dtype_name, self.settings = layout, layout.dtype.name, settings
        self.ordered = ordered or len(layout) == 1
        self.mode = settings.workers.mode if settings.workers else None
        self.policy = POLICIES[self.mode](settings)
        self.aggregator = settings.reduce
        self.keeps_each_gradient = isinstance(self.aggregator, BatchAggregator)
        self.search = settings.schedule if isinstance(settings.schedule, Search) else None
        self.clip_each = settings.clip.each if settings.clip else None
        self.clip_value = settings.clip.value if settings.clip else None
        self.clip_norm = settings.clip.norm if settings.clip else None
        self.rules: list[Rule] = rules_of(
            settings, (earlier.settings, earlier.rules) if earlier else None
        )
        matches = [group.match for group in settings.groups]
        self.grouping: Grouping = (
            earlier.grouping
            if earlier and earlier.grouping.matches == matches
            else Grouping(layout, matches)
        )
        self.group_of = self._groups()
        self.used_groups: list[int] = np.unique(self.group_of).tolist()
        self.used_rules = [self.rules[group] for group in self.used_groups]
        self.extras = {extra.name: extra for rule in self.used_rules for extra in rule.extras}
        self.elementwise = all(rule.elementwise for rule in self.used_rules)
        averaged = np.array([isinstance(rule, Average) for rule in self.rules])[self.group_of]
        self.averaged = averaged if averaged.any() else None
        """Marks the tensors that are averaged and not trained, if there are any."""
        self._norms = Norms(layout, self.averaged)
        self.wiring = Wiring(layout, settings.wire, self.averaged)
        self.bounding: Bounding | None = None
        if earlier and earlier.settings.bounds == settings.bounds:
            self.bounding = earlier.bounding
        elif settings.bounds:
            self.bounding = Bounding(layout, settings.bounds)
        self.goal = Goal.of(layout, settings, self.rules, self.group_of)
        self.privacy = Privacy(settings) if settings.privacy else None
        self.plugins = Plugins(settings, self.used_rules)
        self._last_overridden: tuple[list[dict[str, Any]], list[Rule]] = [], self.rules

    def with_settings(self, settings: Settings) -> "Setup":
        return Setup(self.layout, self.ordered, settings, self)

    def has_same_protocol(self, other: "Setup") -> bool:
        ours, theirs = ((s.mode, s.wiring.wire, s.settings.shards) for s in (self, other))
        return ours == theirs

    def norm(self, packed: Packed, clip_value: float | None = None) -> Norm:
        return self._norms.begin(packed, clip_value)

    def rounds_deltas_of(self, gradients: Sequence[Vector]) -> bool:
        return bool(gradients) and self.policy.gives_deltas and self.wiring.rounds(gradients)

    def image(self, ledger: bytes) -> Image:
        shapes = list(zip(self.layout.names, self.layout.shapes, strict=True))
        facts = shapes, self.dtype_name, self.ordered, self.stored_settings
        return Image(*facts, msgspec.Raw(ledger), plugin_state=self.plugin_state)

    @property
    def shown_slices(self) -> dict[str, Any]:
        """What a sharded session's description has besides."""
        return {}

    @property
    def lr_is_unused(self) -> bool:
        """Whether every tensor is in a group that has a rate of its own."""
        groups = self.settings.groups
        return all(each < len(groups) and has_own_rate(groups[each]) for each in self.used_groups)

    @cached_property
    def takes_gradient_as_is(self) -> bool:
        """Whether a lone gradient of weight 1 needs no combining, as in nearly every step."""
        if not isinstance(self.aggregator, RunningAggregator) or self.clip_each:
            return False
        return self.aggregator.divisor(1.0) == 1

    @cached_property
    def box(self) -> Box:
        layout = self.layout
        return self.bounding.box if self.bounding else Box.endless(layout.size, layout.dtype)

    @cached_property
    def duplex(self) -> Duplex | None:
        """The policy's, if a stretch of the deltas follows from that stretch of the gradients."""
        is_stretchwise = self.elementwise and self.wiring.is_divisible and not self.goal
        needs_whole_gradients = self.keeps_each_gradient or self.clip_each
        if not is_stretchwise or needs_whole_gradients or self.settings.accumulate > 1:
            return None
        # Previews of parameters would be several times a lossy upload, and hold up its commit.
        return None if self.policy.duplex == "params" and self.wiring.up else self.policy.duplex

    @cached_property
    def sizes(self) -> Sizes:
        settings, layout, workers = self.settings, self.layout, self.settings.workers
        return Sizes(
            model=layout.nbytes,
            optimizer=optimizer_bytes(layout, self.rules, self.group_of, settings.ema),
            gradient=layout.nbytes + sum(e.nbytes(layout.size) for e in self.extras.values()),
            coded=self.wiring.coded_bytes(),
            per_round=(self.policy.holds_rounds and workers and workers.count) or 1,
            rounds=settings.accumulate,
        )

    @cached_property
    def state_bytes(self) -> int:
        """About what a fork copies. It shares the window's gradients, which never change."""
        sizes = self.sizes
        held = self.search.held_bytes(sizes) if self.search else 0
        held += self.goal.held_bytes if self.goal else 0
        held += sizes.model * (2 if self.wiring.down else 1)  # The last deltas, and their error.
        return sizes.optimizer + held + _TENSOR_BYTES * len(self.layout)

    @cached_property
    def snapshot_bytes(self) -> int:
        """About what a snapshot takes at most."""
        held = self.policy.held_bytes(self.sizes) + self.aggregator.held_bytes(self.sizes)
        held += self.privacy.held_bytes(self.sizes) if self.privacy else 0
        return self.state_bytes + held

    @cached_property
    def recorded_state_bytes(self) -> int:
        """The most of the rules' state that one step's record holds."""
        return recorded_state_bytes(self.layout, self.rules, self.group_of)

    @cached_property
    def nbytes(self) -> int:
        """About what a hot copy takes."""
        working = self.goal.working_bytes if self.goal else 0
        working += working_bytes(self.layout, self.rules, self.group_of)
        working += 2 * self.layout.nbytes if self.bounding else 0
        working += self.sizes.per_round * self.layout.nbytes if self.clip_each else 0
        working += 2 * self.layout.nbytes if self.privacy else 0
        return self.snapshot_bytes + self.aggregator.working_bytes(self.sizes) + working

    @cached_property
    def state_layouts(self) -> dict[str, Layout]:
        return state_layouts(self.layout, self.rules, self.group_of, self.settings.ema is not None)

    @cached_property
    def plugin_state(self) -> dict[str, str]:
        return shapes_digests(self.state_layouts) if self.plugins.code else {}

    @cached_property
    def stored_settings(self) -> dict[str, Any]:
        return formats.stored_settings(self.settings.model_dump(mode="json"))

    @cached_property
    def settings_digest(self) -> str:
        return xxh3_64_hexdigest(msgspec.json.encode(self.shown_settings, order="sorted"))

    @cached_property
    def shown_settings(self) -> dict[str, Any]:
        """With defaults filled in. A group has only its own options, so it can be sent back."""
        workers = self.settings.workers
        return (
            dict.fromkeys(Settings.model_fields)
            | self.stored_settings
            | {
                "shards": self.settings.shards,
                "schedule": self.settings.schedule.model_dump(mode="json"),
                "groups": [
                    group.model_dump()
                    | rule.model_dump(mode="json", include=set(group.model_extra or ()))
                    for group, rule in zip(self.settings.groups, self.rules, strict=False)
                ],
                "workers": workers and workers.with_defaults().model_dump(mode="json"),
            }
        )

    def rules_with(self, options: Sequence[Mapping[str, Any]]) -> list[Rule]:
        """The rules with one step's own options, apart from `lr`, which is given as a rate."""
        if not options:
            return self.rules
        changes = [{key: value for key, value in own.items() if key != "lr"} for own in options]
        if not any(changes):
            return self.rules
        known, rules = self._last_overridden
        if changes != known:
            rules = with_options(self.rules, changes)
            self._last_overridden = changes, rules
        return rules

    def check(self, limits: Limits) -> None:
        """Refuse what cannot be served, before memory is taken for it."""
        layout, workers = self.layout, self.settings.workers
        if workers and workers.count:
            limits.check("max_workers", workers.count, "workers.count")
        reserved = {METADATA, *map(extra_entry, EXTRAS)}
        for name in layout.names:
            if not name or name in reserved or name.startswith(INDICES):
                raise Invalid(f"{quoted(name)} cannot name a tensor; choose another name.")
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        for rule in self.used_rules:
            rule.check(shapes)
        check_together(self.used_rules)
        for name in self.extras:
            self.require_order(name)
            if self.keeps_each_gradient:
                raise Invalid(
                    f"reduce: {self.aggregator.name} cannot combine the {name} that comes with "
                    "each gradient. Use mean or sum."
                )
        if self.privacy:
            self.privacy.check(self)
        check_goal(self.settings, self.used_rules)
        self.aggregator.check(self.sizes)
        if self.bounding and self.wiring.down and self.policy.gives_deltas:
            raise Invalid(
                "bounds cannot be used with a wire that rounds the deltas, which could take the "
                'parameters outside them. Round only the gradients: "wire":{"up":...}.'
            )
        fix = "" if self.is_sharded else 'Cut it into slices, as with "shards": 4'
        limits.check("max_cache_bytes", self.nbytes, "The memory that this session needs", fix)

    def check_effects(self, before: "Setup | None" = None) -> None:
        """Refuse settings that would do nothing, unless the session had them `before`.

        A stored session or a checkpoint may hold such settings, and must go on working.
        """
        self.grouping.check(before.grouping if before else None)
        if self._ignores_scaling and not (before and before._ignores_scaling):
            raise Invalid(
                f"staleness_scaling would do nothing, since {self.used_rules[0].name} reads "
                "only the signs of a gradient. Use max_staleness instead."
            )

    @property
    def _ignores_scaling(self) -> bool:
        workers = self.settings.workers
        scales = workers is not None and workers.staleness_scaling not in (None, "none")
        is_alone = self.settings.accumulate == 1
        return scales and is_alone and all(rule.reads_only_signs for rule in self.used_rules)

    def require_order(self, what: str) -> None:
        if not self.ordered:
            raise Invalid(
                f"{what} depends on the order of the tensors, which a JSON object does not fix. "
                'Create the session with shapes as a list: [{"name":"w","shape":[2,3]}, ...].'
            )

    def require_same_tensors(self, other: "Setup", advice: str) -> None:
        ours, theirs = self.layout, other.layout
        held, given = (dict(zip(x.names, x.shapes, strict=True)) for x in (ours, theirs))
        for name in held | given:
            if held.get(name) != given.get(name):
                there, here = (list(s[name]) if name in s else "absent" for s in (held, given))
                raise Conflict(
                    f"{quoted(name)} is {there} in the session and {here} here. {advice}"
                )
        if ours.dtype != theirs.dtype:
            raise Conflict(
                f"dtype is {ours.dtype} in the session and {theirs.dtype} here. {advice}"
            )

    def _groups(self) -> Indices:
        return self.grouping.group_of
