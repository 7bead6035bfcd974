"""From what a caller asks for to a new session's setup, and whether a caller may join one."""

import math
import re
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from gradwire.protocol.errors import Conflict, Invalid, quoted
from gradwire.protocol.layout import Layout, Shape
from gradwire_service.optim import Options
from gradwire_service.sessions.annex import Annex
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.limits import Limits
from gradwire_service.sessions.names import unique_name
from gradwire_service.sessions.repeats import RequestKey
from gradwire_service.sessions.settings import IN_ANY_CASE, Settings, parse, unboxed
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
Dimensions = Annotated[list[Annotated[int, Field(ge=0, le=2**40)]], Field(max_length=32)]
is_id = re.compile(ID_PATTERN).fullmatch


class NamedShape(Options):
    name: str
    shape: Dimensions
    offset: int | None = Field(None, description="Ignored, so that a `layout` can be sent back.")


class Form(Options):
    shapes: list[NamedShape] = Field(min_length=1)
    dtype: Annotated[Literal["float32", "float64"], IN_ANY_CASE] = "float64"


def read_id(given: Any) -> str:
    """An id as a caller wrote it; or given none, an unguessable one."""
    if (id := unboxed(given)) in (None, {}, []):
        return secrets.token_hex(16)
    if type(id) not in (str, int) or not is_id(str(id)):
        raise Invalid(
            f"id {quoted(id)} cannot be used. Write up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return str(id)


def listed_shapes(given: Any) -> Any:
    """MATLAB writes a list of one object as that object."""
    is_one = isinstance(given, dict) and "shape" in given and isinstance(given.get("name"), str)
    return [given] if is_one else given


def read_setup(given: Mapping[str, Any], limits: Limits) -> Setup:
    """`given` holds `shapes`, and may hold `dtype` and any settings."""
    settings = Settings.read({k: v for k, v in given.items() if k not in ("shapes", "dtype")})
    shapes = listed_shapes(given.get("shapes"))
    if not shapes or not isinstance(shapes, list | dict):
        raise Invalid('Give params, as in {"w":[1,2]}, or shapes, as in {"w":[2,3]}.')
    limits.check("max_tensors", len(shapes), "The number of tensors")
    ordered = isinstance(shapes, list)
    if isinstance(shapes, dict):
        shapes = [
            parse(NamedShape, {"name": name, "shape": shape}, f"shapes.{name}")
            for name, shape in shapes.items()
        ]
    form = parse(Form, {"shapes": shapes, "dtype": given.get("dtype")})
    by_name: dict[str, Shape] = {tensor.name: tuple(tensor.shape) for tensor in form.shapes}
    if len(by_name) < len(form.shapes):
        ((name, _),) = Counter(tensor.name for tensor in form.shapes).most_common(1)
        raise Invalid(f"shapes has {quoted(name)} twice; give each tensor its own name.")
    limits.check("max_name_length", max(map(len, by_name)), "The longest tensor name")
    extent = sum(math.prod(n or 1 for n in shape) for shape in by_name.values())
    limits.check("max_parameters", extent, "The number of parameters")
    setup = Setup(Layout(by_name, form.dtype), ordered, settings)
    setup.check(limits)
    return setup


def newborn(setup: Setup, ledger: Ledger, key: RequestKey | None = None) -> Ledger:
    """Make `ledger` that of a new session. A copy keeps the `origin` that it came with."""
    ledger.birth, ledger.origin = unique_name(), ledger.origin or setup.stored_settings
    ledger.created_at = ledger.updated_at = time.time()
    ledger.stamps, ledger.first_stamps = [ledger.birth], []
    ledger.keys, ledger.annex = [], Annex(history_lag=ledger.annex.history_lag)
    if ledger.origin != setup.stored_settings:
        ledger.annex.copied_settings = setup.stored_settings
    if setup.mode:
        ledger.forget_workers()
    if key:
        ledger.remember(key.text, State(setup, ledger).lr)
    return ledger


def check_same_tensors(ours: Layout, theirs: Layout, advice: str) -> None:
    held, given = (dict(zip(x.names, x.shapes, strict=True)) for x in (ours, theirs))
    for name in held | given:
        if held.get(name) != given.get(name):
            there, here = (list(s[name]) if name in s else "absent" for s in (held, given))
            raise Conflict(f"{quoted(name)} is {there} in the session and {here} here. {advice}")
    if ours.dtype != theirs.dtype:
        raise Conflict(f"dtype is {ours.dtype} in the session and {theirs.dtype} here. {advice}")


def check_joins(state: State, wanted: Setup) -> None:
    advice = "The id is taken: to join that session, repeat its creation; or use another id."
    check_same_tensors(state.setup.layout, wanted.layout, advice)
    if state.setup.ordered and wanted.ordered and state.setup.layout.names != wanted.layout.names:
        raise Conflict(f"shapes lists the tensors in another order than the session's. {advice}")
    earlier = filter(None, (state.ledger.origin, state.ledger.annex.copied_settings))
    setups = [*(state.setup.with_settings(Settings.read(each)) for each in earlier), state.setup]
    for name, theirs in wanted.shown_settings.items():
        if difference := _difference(name, theirs, [each.shown_settings[name] for each in setups]):
            raise Conflict(f"{difference}. {advice}")


def _difference(name: str, theirs: Any, ours: list[Any]) -> str | None:
    """A joiner may give each option as any of `ours` has it: from the creation to now."""
    if theirs in ours:
        return None
    objects = [each for each in ours if isinstance(each, dict)] if isinstance(theirs, dict) else []
    alike = [
        each for each in objects if all(each.get(k) == theirs.get(k) for k in ("name", "mode"))
    ]
    if alike := alike or objects[:1]:
        found = (
            _difference(f"{name}.{key}", theirs.get(key), [each.get(key) for each in alike])
            for key in alike[0] | theirs
        )
        return next(filter(None, found), None)
    changed = f" and is {quoted(ours[-1])} now" * (ours[-1] != ours[0])
    return f"{name} was {quoted(ours[0])} at creation{changed}, not {quoted(theirs)}"
