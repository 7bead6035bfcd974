"""Saves and loads the state in `state_dict` and `load_state_dict`. torch handles the groups."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict
from torch.utils.hooks import RemovableHandle

from gradwire.torch.eval_mode import EvalMode, is_training, with_counts
from gradwire.torch.options import is_scheduled
from gradwire.torch.remote import RemoteCore
from gradwire.torch.state_dict import ENTRY, MASTER, RunProgress, check_rule_matches, remote_part

T = TypeVar("T")
Hook = tuple[Callable[..., RemovableHandle], Callable[..., Any]]
"""A method that registers a hook, and the hook."""


def between_hooks(remote: RemoteCore, before: Hook, call: Callable[[], T], after: Hook) -> T:
    """Run torch's `call` with the state hidden, between two hooks of ours.

    Ours run after the user's pre-hooks and before the user's post-hooks. So the user's hooks see
    the whole state, while torch neither rounds it nor moves it to a device.
    """

    def register(hook: Hook, is_after: bool) -> RemovableHandle:
        def run(*arguments: Any) -> Any:
            if is_over:  # Ctrl-C can leave a hook registered.
                return None
            remote.is_state_hidden = not is_after
            with torch.inference_mode(False), torch.no_grad():
                return hook[1](*arguments)

        return hook[0](run, prepend=is_after)

    is_over = False
    try:
        with register(before, is_after=False), register(after, is_after=True):
            return call()
    finally:
        is_over, remote.is_state_hidden = True, False


def save(state_dict: StateDict, remote: RemoteCore, eval_mode: EvalMode) -> None:
    """Put the state in a dict that has only the groups."""
    local = remote.state.local_part()
    slots, progress = remote.export()
    state = {key: own for key, own in local.items() if not isinstance(key, Tensor)}
    for saved, group in zip(state_dict["param_groups"], remote.groups, strict=True):
        saved |= group | {"params": saved["params"]}  # The download may have shown a patch.
        for number, param in zip(saved["params"], group["params"], strict=True):
            if entry := slots.get(param, {}) | local.get(param, {}):
                if (y := eval_mode.training_point.get(param)) is not None:
                    entry[MASTER] = y.clone()
                state[number] = entry
    state_dict["state"] = state
    progress.put_in(state_dict, is_needed=_needs_progress(remote), is_named=remote.is_named)


def load(state_dict: StateDict, remote: RemoteCore, eval_mode: EvalMode, rewind: bool) -> None:
    """Go on from the state in a dict whose groups torch has just loaded."""
    groups, rule = list(remote.groups), remote.rule
    progress = RunProgress.popped_from(state_dict | {"param_groups": groups})
    state = dict(state_dict["state"])
    for saved, group in zip(state_dict["param_groups"], groups, strict=True):
        for number, param in zip(saved["params"], group["params"], strict=True):
            if number in state:
                state[param] = with_counts(dict(state.pop(number) or {}), group)
    rule.complete(groups)
    check_rule_matches(state, rule)
    slots = remote_part(state, rule)
    if rewind or not remote.is_own(slots, progress):
        remote.load(slots, progress, rewind)
    remote.state.start_anew(state)
    reserve_entry(remote)
    masters = {param: each[MASTER] for param, each in slots.items() if MASTER in each}
    kept = {} if is_training(groups) else masters
    eval_mode.training_point = {param: y.to("cpu", copy=True) for param, y in kept.items()}


def reserve_entry(remote: RemoteCore) -> None:
    """Add an empty `gradwire` key to the first group, if a saved state would have one.

    From a flattened file, `torch.distributed.checkpoint` loads only keys that the groups already
    have.
    """
    if _needs_progress(remote):
        remote.groups[0][ENTRY] = b""


def _needs_progress(remote: RemoteCore) -> bool:
    """Whether the next step depends on something that torch's state has no place for."""
    info = remote.adapter.session.settings
    is_search = info.get("stop") or remote.rule.has_solver
    has_more = info["accumulate"] > 1 or info["wire"] or info.get("privacy")
    return bool(is_search or is_scheduled(info) or has_more)
