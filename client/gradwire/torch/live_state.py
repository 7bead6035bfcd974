"""`optimizer.state`: dicts and tensors that are fetched when touched, and sent back if changed.

A step only marks them as stale. Code may keep any of them across steps, as it can with torch's.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.torch.rule import Rule
from gradwire.torch.state_dict import Slots, are_same, is_remote, remote_part

_DICT_METHODS = (
    *("__contains__", "__delitem__", "__eq__", "__getitem__", "__ior__", "__iter__", "__len__"),
    *("__ne__", "__or__", "__repr__", "__reversed__", "__ror__", "__setitem__"),
    *("clear", "copy", "get", "items", "keys", "pop", "popitem", "setdefault", "update", "values"),
)


class _LiveDict(dict[Any, Any]):
    """A dict whose every method first downloads the state, if that is stale."""

    def __init__(self, owner: "LiveState", local: Any = ()) -> None:
        super().__init__(local)
        self._owner = owner

    def touch(self) -> None:
        self._owner.touch()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _fetching(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def fetch_first(self: _LiveDict, /, *args: Any, **kwargs: Any) -> Any:
        self.touch()
        return method(self, *args, **kwargs)

    return fetch_first


for _name in _DICT_METHODS:
    setattr(_LiveDict, _name, _fetching(getattr(dict, _name)))


class LiveState(_LiveDict):
    """`optimizer.state`. It downloads the service's state on first use after each step.

    `edits` shows what the user has changed since. Entries that the service does not keep, such as
    the user's own, stay here and are never sent.
    """

    def __init__(self, rule: Rule, download: Callable[[], Slots]) -> None:
        self._rule, self._download = rule, download
        self.is_fetched = False
        self.is_assigned = False
        """Whether a parameter's whole entry was set, as `ZeroRedundancyOptimizer` does to load."""
        self._as_fetched: Slots = {}
        self._handed_out: weakref.WeakValueDictionary[tuple[int, str], Tensor]
        """Tensors that other code still holds, by parameter and name. Downloads refill them."""
        self._handed_out = weakref.WeakValueDictionary()
        """The tensors that some code still holds, by parameter and name."""

    def __missing__(self, param: Any) -> dict[str, Any]:
        return self.setdefault(param, _LiveDict(self))  # type: ignore[no-any-return]

    def __setitem__(self, param: Any, slots: Any) -> None:
        super().__setitem__(param, slots)
        self.is_assigned |= bool(remote_part({param: slots}, self._rule))

    def touch(self) -> None:
        """Download the state, unless that has been done since the last step."""
        if not self.is_fetched:
            with torch.inference_mode(False), torch.no_grad():
                self._fill(fetched := self._download())
            self._as_fetched, self.is_fetched = fetched, True
            # Parameters that have left the groups keep their state here, in case they return.
            self._as_fetched = remote_part(self, self._rule) | fetched

    def edits(self) -> Slots | None:
        """All the entries that the service keeps, or None if none has been changed."""
        if not self.is_fetched:
            return None
        now = remote_part(self, self._rule)
        return None if are_same(now, self._as_fetched) else now

    def local_part(self) -> dict[Any, Any]:
        """The entries that the service does not keep. This downloads nothing."""
        return {
            key: {s: v for s, v in dict.items(slots) if not is_remote(s, self._rule)}
            if isinstance(key, Tensor)
            else slots
            for key, slots in dict.items(self)
        }

    def mark_stale(self, params: Iterable[Tensor]) -> None:
        """Drop the local copy of these parameters' state, which the service is about to change."""
        self.is_fetched = self.is_assigned = False
        self._as_fetched = {}
        for param in params:
            if (slots := dict.get(self, param)) is not None:
                if not (isinstance(slots, _LiveDict) and slots._owner is self):
                    dict.__setitem__(self, param, slots := _LiveDict(self, slots))
                for slot in [slot for slot in dict.keys(slots) if is_remote(slot, self._rule)]:
                    dict.pop(slots, slot)

    def successor(self, entries: Mapping[Any, Any]) -> "LiveState":
        """A new state that holds `entries` as edits. This one keeps its present values for good."""
        self.touch()
        state = LiveState(self._rule, self._download)
        state.is_fetched, state._as_fetched = True, self._as_fetched
        for param, slots in entries.items():
            state[param] = slots
        return state

    def start_anew(self, state: Mapping[Any, Any]) -> None:
        """Take a loaded state. As in torch, the earlier dicts and tensors are no longer updated."""
        self.is_fetched = self.is_assigned = False
        self._handed_out.clear()
        dict.clear(self)
        dict.update(self, state)
        self.mark_stale(key for key in state if isinstance(key, Tensor))

    def _fill(self, state: Slots) -> None:
        for param, slots in state.items():
            entry = dict.setdefault(self, param, _LiveDict(self))
            for slot, value in slots.items():
                dict.__setitem__(entry, slot, self._live_tensor(param, slot, value))

    def _live_tensor(self, param: Tensor, slot: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        root = self._handed_out.get((id(param), slot))
        if root is not None and root.shape == value.shape:
            root.copy_(value)
        else:
            root = value.to(value.device if slot == "step" else param.device, copy=True)
            self._handed_out[id(param), slot] = root
        return _LiveTensor.of(root, root, self)


class _LiveTensor(Tensor):
    """A tensor of the state, or a view of one. Any operation first downloads a stale state."""

    _plain: Tensor
    _root: Tensor
    _owner: LiveState

    @classmethod
    def of(cls, plain: Tensor, root: Tensor, owner: LiveState) -> "_LiveTensor":
        live = plain.as_subclass(cls)
        live._plain, live._root, live._owner = plain, root, owner
        return live

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operands: list[_LiveTensor] = []

        def unwrap(value: Any) -> Any:
            if not isinstance(value, _LiveTensor):
                return value
            value._owner.touch()
            operands.append(value)
            return value._plain

        def wrap(value: Any) -> Any:
            if type(value) is Tensor and value.layout == torch.strided:
                for live in operands:
                    if value is live._plain:
                        return live
                    if value.untyped_storage() is live._root.untyped_storage():
                        return cls.of(value, live._root, live._owner)
            return value

        args, kwargs = _mapped(unwrap, (args, kwargs or {}))
        if func in (Tensor.__reduce_ex__, Tensor.__deepcopy__):
            return func(*args)
        return _mapped(wrap, func(*args, **kwargs))


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    if type(value) is dict:
        return {key: _mapped(function, each) for key, each in value.items()}
    return function(value)
