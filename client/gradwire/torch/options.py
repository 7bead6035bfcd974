"""Keeps torch's parameter groups and the options that the session holds in agreement."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradwire.adapter import Adapter, Phase
from gradwire.session import Document, Session
from gradwire.torch.parameters import Group, ParamSet
from gradwire.torch.rule import Rule, plain

SETTINGS = (
    "schedule",
    "clip",
    "privacy",
    "accumulate",
    "reduce",
    "ema",
    "wire",
    "ttl_seconds",
    "bounds",
    "stop",
    "tags",
    "shards",
)
"""The constructor's keyword arguments that are settings of the session, not of its rule."""

_MOST_NUMBERS = 100  # The most in a step's query string, whose length proxies limit.


class Options:
    """Synchronizes options in both directions.

    Where a group differs from the session, the difference is sent with each step, or patched if a
    step cannot express it. A patch from anywhere else is copied into the groups.
    """

    def __init__(self, rule: Rule, groups: Sequence[Group]) -> None:
        self._rule = rule
        self.first = rule.options(groups)
        """Each group's options as the script first gave them. A rerun joins with the same ones."""
        self._session: Session | None = None
        self._held: list[Document] = []
        """Each group's options as the session holds them."""
        self._is_scheduled = self._has_begun = self._shares_objects = False
        self._digest: str | None = None
        self._stored: Document | None = None

    def note_new(self, groups: Sequence[Group]) -> None:
        """Record the first options of newly added groups, before a scheduler can change them."""
        known = self.first[: len(groups)]
        self.first = known + self._rule.options(groups[len(known) :])

    def attach(self, session: Session) -> None:
        """Start from the session's options, which may include patches by an earlier process."""
        self._session, self._has_begun = session, False
        self._note(session.settings)

    def for_step(self, adapter: Adapter, groups: Sequence[Group], param_set: ParamSet) -> Document:
        """A step's `lr`, `optimizer` and `groups`. Changes that need a patch are sent first."""
        self._follow_adapter(adapter, groups)
        if not self._shares_objects:
            self._share_objects(groups)
        if not (changes := self._changes(groups)):
            return {}
        if self._need_patch(adapter, changes):
            # A restarted worker's scheduler must not set the others' options.
            if not adapter.may_set_options():
                return {}
            changes = self._patch(adapter, groups, param_set, changes)
        return _as_step_options(changes)

    def predict(self, adapter: Adapter, groups: Sequence[Group]) -> Document | None:
        """What `for_step` would return now, or None if it would first have to change anything."""
        if adapter.session is not self._session or len(groups) != len(self._held):
            return None
        if not (changes := self._changes(groups)):
            return {}
        return None if self._need_patch(adapter, changes) else _as_step_options(changes)

    def after_step(self, adapter: Adapter, groups: Sequence[Group]) -> None:
        """Follow any patch that the step's reply has revealed."""
        if (digest := adapter.session.settings_digest) not in (self._digest, None):
            info = adapter.session.info()
            # A worker follows only the settings that its own step saw. A later patch may be another
            # worker's, for a round that this one's scheduler has not reached.
            if not adapter.is_shared or info["settings_digest"] == digest:
                self.follow(adapter, groups, info)

    def after_download(self, adapter: Adapter, groups: Sequence[Group], stored: Document) -> None:
        """Follow any patch that shows in `stored`, the settings of a downloaded checkpoint.

        A worker does not, since the patch may be for a later round. It waits for `after_step`.
        """
        is_alone = adapter.phase is Phase.FOLLOWING and not adapter.is_shared
        if is_alone and stored != self._stored:
            self.follow(adapter, groups, adapter.session.info())
            self._stored = stored

    def follow(self, adapter: Adapter, groups: Sequence[Group], info: Document) -> None:
        """Copy into the groups whatever has been patched since the session was last seen."""
        self._follow_adapter(adapter, groups)
        before = self._held
        self._note(info)
        for group, old, new in zip(groups, before, self._held, strict=False):
            if patched := _differences(new, old):
                assign(group, self._rule.real_changes(patched, self._rule.options([group])[0]))

    def follow_own_patch(
        self, adapter: Adapter, groups: Sequence[Group], patch: Document, info: Document
    ) -> None:
        """Follow the user's own patch. It overrides the groups even if it changed no setting."""
        self.follow(adapter, groups, info)
        if isinstance(given := patch.get("optimizer"), dict):
            named = {key: value for key, value in self._held[0].items() if key in given}
            assign(groups[0], self._rule.real_changes(named, self._rule.options(groups[:1])[0]))

    def _changes(self, groups: Sequence[Group]) -> list[Document]:
        """How each group differs from the session, or an empty list if none does."""
        changes = list(map(_differences, groups, self._held))
        return list(map(self._rule.real_changes, changes, self._held)) if any(changes) else []

    def _follow_adapter(self, adapter: Adapter, groups: Sequence[Group]) -> None:
        """Catch up with an upload or, when a run resumes, with an earlier process's patches."""
        if adapter.session is not self._session:  # An upload has set every option.
            self._session, self._has_begun = adapter.session, True
            self._note(adapter.uploaded_as)
        elif not self._has_begun and adapter.phase is Phase.FOLLOWING:
            self._has_begun = True
            for group, first, held in zip(groups, self.first, self._held, strict=False):
                has_scheduler = "initial_lr" in group
                if not has_scheduler:
                    own = _differences(group, first)
                    patched = self._rule.real_changes(_differences(held, first), first)
                    assign(group, {key: patched[key] for key in patched.keys() - own.keys()})

    def _patch(
        self,
        adapter: Adapter,
        groups: Sequence[Group],
        param_set: ParamSet,
        changes: list[Document],
    ) -> list[Document]:
        """Patch the changes, and return those that must still travel with each step.

        Those switch an option off. In a patch, that would drop the option's slot, which torch
        keeps.
        """
        left = list(map(self._rule.switched_off, changes))
        if not _has_updates(adapter) or sum(map(len, left)) > _MOST_NUMBERS:
            left = [{} for _ in changes]
        if left != changes:
            kept = zip(groups, left, self._held, strict=True)
            wanted = [group | {key: held[key] for key in off} for group, off, held in kept]
            settings = self._rule.settings(wanted, param_set.names_by_group)
            # Setting `lr` needlessly would clear a plateau's cuts.
            settings["optimizer"] = {k: v for k, v in changes[0].items() if k not in left[0]}
            self.follow(adapter, groups, adapter.session.patch(**settings))
        return left

    def _need_patch(self, adapter: Adapter, changes: Sequence[Document]) -> bool:
        if not self._rule.takes_step_options:
            return any(changes)
        # As in torch, an option that is off from the start has no slot until it is switched on.
        if not _has_updates(adapter) and any(map(self._rule.switched_off, changes)):
            return True
        # The service's schedule scales only the rates that it holds.
        is_new = self._is_scheduled or any(map(_switches_on, changes, self._held))
        return is_new or sum(map(_count_numbers, changes)) > _MOST_NUMBERS

    def _share_objects(self, groups: Sequence[Group]) -> None:
        """Reuse the groups' objects for equal values, so that a step can compare by identity."""
        for group, held in zip(groups, self._held, strict=False):
            held |= {k: v for k, v in group.items() if _is_constant(v) and held.get(k, ...) == v}
        self._shares_objects = True

    def _note(self, info: Document) -> None:
        first, self._stored, self._shares_objects = info["optimizer"], None, False
        self._held = self._rule.options([first, *(first | group for group in info["groups"])])
        self._is_scheduled, self._digest = is_scheduled(info), info["settings_digest"]


def is_scheduled(info: Document) -> bool:
    return bool(info["schedule"]["name"] != "constant" or info["schedule"]["warmup_steps"])


def _as_step_options(changes: Sequence[Document]) -> Document:
    first, *rest = changes
    lr = first.pop("lr", None)
    return {"lr": lr, "optimizer": first or None, "groups": rest if any(rest) else None}


def _has_updates(adapter: Adapter) -> bool:
    return adapter.has_stepped or bool(adapter.session.settings["updates"])


def assign(group: Group, options: Document) -> None:
    for key, value in options.items():
        if isinstance(tensor := group.get(key), Tensor):
            tensor.detach().fill_(value)
        else:
            group[key] = value


def _differences(group: Group, held: Document) -> dict[str, Any]:
    return {
        key: value
        for key, old in held.items()
        if (given := group.get(key, old)) is not old and (value := plain(given)) != old
    }


def _is_constant(value: Any) -> bool:
    """Whether a value cannot change in place, as a tensor or a list can."""
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (float, int)


def _switches_on(changes: Document, held: Document) -> bool:
    """Whether a change turns on an option, such as momentum, that may need a new slot of state."""
    return any(key != "lr" and not held[key] for key in changes)


def _count_numbers(changes: Document) -> int:
    return 1 + sum(len(value) if type(value) is tuple else 1 for value in changes.values())
