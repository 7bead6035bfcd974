"""`python -m scripts.write_reference` rewrites docs/reference.md from the rules and schedules."""

import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gradwire_service.optim import RULES, SCHEDULES, MatrixRule, Options, Rule, Schedule

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

TEMPLATE = """\
<!-- Written by `python -m scripts.write_reference`. Edit the definitions, not this page. -->

# Optimizers and schedules

Give either as a name, or as `{{"name": ..., options}}`. A running service lists the same at
`/v1/optimizers` and `/v1/schedules`. To pick one, see [Choosing an optimizer](choosing.md).

## Optimizers

In the equations, g is the gradient after clipping and L2 decay, w is the parameter, and t counts
the tensor's updates from 1. m̂ and v̂ are as in [adam](#adam). An update of 0 / 0 is 0. A name that
`torch.optim` has takes torch's options and defaults.

Every optimizer takes these options:

{common_rule_options}

Their defaults are below. An elementwise optimizer also takes sparse rows, and gives previews of a
step in parts. The state is what a checkpoint holds by default; some options add to it.

{rule_summary}

{rules}

## Schedules

k counts finished updates, so the first update has k = 0. A schedule scales every group's `lr` by
one factor. Past `total_steps`, the rate keeps its last value. Every schedule takes:

{common_schedule_options}

### Changing lr

A PATCH or a fork that sets the optimizer's `lr` acts as below. An `lr` sent with a step is that
update's rate, whatever the schedule, and changes nothing after it.

{new_rates}

{schedules}
"""

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_ONLY_AGAINST_OVERFLOW = 1e15
_CITATION = re.compile(r'\d{4}, "')


def reference() -> str:
    return TEMPLATE.format(
        common_rule_options=_table(
            ["Option", "Takes", "Meaning"],
            [(name, takes, meaning) for name, _, takes, meaning in _option_rows(_options(Rule))],
        ),
        rule_summary=_table(
            ["Optimizer", "`lr`", "`weight_decay`", "Decoupled", "Elementwise", "State"],
            [_summary_row(kind.model_validate({})) for kind in RULES.values()],
        ),
        rules="\n\n".join(_section(name, kind, Rule) for name, kind in RULES.items()),
        common_schedule_options=_options_table(_options(Schedule)),
        new_rates=_table(
            ["Schedule", "After a new `lr`"],
            [(_link(name), kind.on_new_lr) for name, kind in SCHEDULES.items()],
        ),
        schedules="\n\n".join(_section(name, kind, Schedule) for name, kind in SCHEDULES.items()),
    )


def _summary_row(rule: Rule) -> list[str]:
    state = [slot.name for slot in (*rule.slots, *rule.scalars, *rule.shared) if slot.used]
    if isinstance(rule, MatrixRule):
        state += rule.summaries((2, 2)) | rule.summaries((2,))
    state += ["solver/..."] * rule.needs_solver
    flags = ["yes" if flag else "no" for flag in (rule.decoupled_weight_decay, rule.elementwise)]
    names = ", ".join(f"`{name}`" for name in state)
    return [_link(rule.name), _value(rule.lr), _value(rule.weight_decay), *flags, names or "none"]


def _section(name: str, kind: type[Options], base: type[Options]) -> str:
    """A definition's docstring is a summary, its equations, any remarks and then its paper."""
    summary, equations, *rest = (inspect.getdoc(kind) or "").split("\n\n")
    blocks = [f"### {name}", summary, f"```text\n{textwrap.dedent(equations)}\n```"]
    blocks += [remark for remark in rest if not _CITATION.search(remark)]
    if own := {key: o for key, o in _options(kind).items() if key not in base.model_fields}:
        blocks.append(_options_table(own))
    return "\n\n".join(blocks)


def _options(kind: type[Options]) -> dict[str, Any]:
    return {key: o for key, o in kind.model_json_schema()["properties"].items() if key != "name"}


def _options_table(options: dict[str, Any]) -> str:
    return _table(["Option", "Default", "Takes", "Meaning"], _option_rows(options))


def _option_rows(options: dict[str, Any]) -> Iterable[tuple[str, str, str, str]]:
    for name, schema in options.items():
        default = _value(schema["default"]) if "default" in schema else "required"
        yield f"`{name}`", default, _takes(schema), schema["description"]


def _takes(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_takes, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(map(_value, schema["enum"]))
    if "prefixItems" in schema:
        items = [_takes(item) for item in schema["prefixItems"]]
        return f"{len(items)} of: {items[0]}" if len(set(items)) == 1 else f"[{'; '.join(items)}]"
    if "items" in schema:
        return f"list of: {_takes(schema['items'])}"
    bounds = [
        f"{sign} {_value(schema[key])}"
        for key, sign in _BOUNDS.items()
        if schema.get(key, _ONLY_AGAINST_OVERFLOW) < _ONLY_AGAINST_OVERFLOW
    ]
    return f"{schema['type']} {', '.join(bounds)}".strip()


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        return f"`{value}`"
    return json.dumps(value).removesuffix(".0").replace("e-0", "e-")


def _link(name: str) -> str:
    return f"[{name}](#{name})"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *lines = (f"| {' | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *lines])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
