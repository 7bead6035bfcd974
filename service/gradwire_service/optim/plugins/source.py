"""Reads a plug-in rule's source, to tell when an edit could change what a replay gives."""

import ast
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gradwire_service.optim.rule import Rule

# What a replay asks of a rule. A NumPy rule's `delta` is not among it: its results are recorded.
_REPLAYED = ["coefficients", "update", "advance", "slots", "scalars", "clipped", "decays_itself"]
_REPLAYED += ["parts", "part_for", "state_shapes", "summaries"]
_LIBRARIES = {"gradwire", "gradwire_service", "numba", "numpy", "pydantic"}
_LIBRARIES |= sys.stdlib_module_names
_WITHOUT_EFFECT = {"annotation", "returns", "decorator_list", "ctx", "kind"}
_UNKNOWN = object()


def is_from_plugin(thing: type | FunctionType) -> bool:
    return not is_library(thing.__module__)


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


class ReplayedCode:
    """The methods that a replay runs, and every function and constant that those reach.

    Comments, docstrings, layout and the rest of the file do not count, so they may be edited.
    """

    def __init__(self, rule: type[Rule]) -> None:
        self.functions: list[FunctionType] = []
        self.options = {"weight_decay", "decoupled_weight_decay", "maximize"}
        """Those that it may read."""
        self._rule, decorators = rule, rule.__pydantic_decorators__
        names = [*_REPLAYED, *decorators.field_validators, *decorators.model_validators]
        members = {name: inspect.getattr_static(rule, name, None) for name in names}
        own = [vars(base) for base in rule.__mro__ if is_from_plugin(base)]
        members = {name: value for name, value in members.items() if any(name in v for v in own)}
        self.digest = _digest_of(self._described(members))

    def digest_for(self, rule: Rule) -> str:
        """With the options' values, since a group takes those that it lacks from the defaults."""
        values = [getattr(rule, option) for option in sorted(self.options)]
        return _digest_of([self.digest, values])

    def _described(self, value: Any) -> Any:
        value = _unwrapped(value)
        if isinstance(value, FunctionType) and is_from_plugin(value):
            return self._described_function(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, Mapping):
            return self._described(list(value.items()))
        if isinstance(value, tuple | list):
            return [self._described(item) for item in value]
        if isinstance(value, int | float | str | None):
            return value
        if isinstance(value, Enum) or (is_dataclass(value) and not isinstance(value, type)):
            return repr(value)
        return getattr(value, "__name__", type(value).__name__)

    def _described_function(self, function: FunctionType) -> Any:
        if function in self.functions:
            return self.functions.index(function)
        self.functions.append(function)
        tree, local = tree_of(function), function.__code__.co_varnames
        scope = {name: value for name, value in function.__globals__.items() if name not in local}
        scope |= {**inspect.getclosurevars(function).nonlocals, "self": self._rule}
        reached = [_value_of(node, scope) for node in ast.walk(tree)]
        values = [value for value in reached if value is not _UNKNOWN and value is not self._rule]
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        self.options |= attributes & self._rule.model_fields.keys() - {"lr"}  # Rates are recorded.
        defaults = [function.__defaults__, function.__kwdefaults__]
        return _outline(tree), self._described([*values, *defaults])


replayed_code = functools.cache(ReplayedCode)
"""First called as the plug-in loads, so that it describes the code that runs."""


@functools.cache
def uses_argument(function: Callable[..., Any], place: int) -> bool:
    tree = tree_of(function)
    named = [argument.arg for argument in (*tree.args.posonlyargs, *tree.args.args)]
    if place >= len(named):
        return True
    return any(isinstance(node, ast.Name) and node.id == named[place] for node in ast.walk(tree))


def _digest_of(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _unwrapped(value: Any) -> Any:
    """The function inside a property, a static method, or a decorator of numba's."""
    if isinstance(value, type | ModuleType):
        return value
    for name in ("fget", "__func__", "func", "py_func", "__wrapped__"):
        if hasattr(value, name):
            return _unwrapped(getattr(value, name))
    return value


@functools.cache
def tree_of(function: Any) -> ast.FunctionDef | ast.Lambda:
    code = _unwrapped(function).__code__
    for node in ast.walk(ast.parse(Path(code.co_filename).read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = [*getattr(node, "decorator_list", ()), node][0]
            if first.lineno == code.co_firstlineno:
                return node
    raise TypeError(f"{code.co_filename} changed while it was being loaded.")


def _value_of(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """What a name such as `BETA`, `helpers.BETA` or `self.helper` stands for. Options are not."""
    if isinstance(node, ast.Name):
        return scope.get(node.id, _UNKNOWN)
    if isinstance(node, ast.Attribute) and (owner := _value_of(node.value, scope)) is not _UNKNOWN:
        return getattr(owner, node.attr, _UNKNOWN)
    return _UNKNOWN


def _outline(node: Any) -> Any:
    """As `ast.dump`, whose text differs between versions of Python."""
    if isinstance(node, list):
        return [_outline(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(k, _outline(v)) for k, v in fields if k not in _WITHOUT_EFFECT]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
