import json

import pytest
from pydantic import ValidationError

from gradwire_service.optim import RULES, SCHEDULES, AnyRule, AnySchedule, Options
from tests.optim.settings import RULE_SETTINGS, SCHEDULE_SETTINGS

# As in torch.
UNBOUNDED = {
    RULES["sgd"]: ["dampening"],
    RULES["asgd"]: ["lambd", "alpha", "t0"],
    RULES["adafactor"]: ["beta2_decay"],
}


class Group(Options):
    match: list[str]


class Settings(Options):
    optimizer: AnyRule = RULES["sgd"]()
    schedule: AnySchedule | None = None
    groups: tuple[Group, ...] = ()
    count: int | None = None


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"optimizer": "AdamW"}, {"optimizer": {"name": "adamw"}}),
        ({"optimizer": ["adam"]}, {"optimizer": "adam"}),
        ({"schedule": ["Constant"]}, {"schedule": {"name": "constant"}}),
        (
            {"optimizer": [{"name": ["Adam"], "lr": ["1e-2"], "betas": [[0.5], ["0.6"]]}]},
            {"optimizer": {"name": "adam", "lr": 0.01, "betas": [0.5, 0.6]}},
        ),
        (
            {"schedule": {"name": "piecewise", "boundaries": 5, "values": [1, 2]}},
            {"schedule": {"name": "piecewise", "boundaries": [5], "values": [1, 2]}},
        ),
        ({"groups": {"match": "*.bias"}}, {"groups": [{"match": ["*.bias"]}]}),
        ({"count": [3.0]}, {"count": 3}),
    ],
)
def test_settings_as_other_languages_write_them(written, clean):
    assert Settings.model_validate(written) == Settings.model_validate(clean)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("optimiser", "adam", "did you mean 'optimizer'"),
        ("optimizer", "adamm", "did you mean 'adam'"),
        ("optimizer", "average", "unknown optimizer"),
        ("optimizer", {"lr": 1}, 'give the optimizer a "name"'),
        ("optimizer", 3, 'give the optimizer a "name"'),
        ("optimizer", {"name": "adam", "weight_decy": 1}, "did you mean 'weight_decay'"),
        ("optimizer", {"name": "adam", "lr": True}, "lr takes a number, not true"),
        ("optimizer", {"name": "adam", "betas": [False, 0.9]}, "betas takes a number"),
        ("optimizer", {"name": "adam", "betas": [0.9, 1]}, "less than 1"),
        ("optimizer", {"name": "adam", "lr": "Infinity"}, "finite"),
        ("optimizer", {"name": "adam", "lr": float("nan")}, "finite"),
        ("optimizer", {"name": "adam", "lr": [1, 2]}, "valid number"),
        ("optimizer", {"name": "sgd", "nesterov": True}, "needs a momentum"),
        ("optimizer", {"name": "rprop", "step_sizes": [2, 1]}, "smallest size first"),
        ("schedule", "cosin", "did you mean 'cosine'"),
        ("schedule", "cosine", "total_steps"),
        ("schedule", {"name": "power", "steps": 0}, "greater than 0"),
        ("schedule", {"name": "plateau", "facto": 0.5}, "did you mean 'factor'"),
        ("schedule", {"name": "hunt", "divisor": 1}, "greater than 1"),
        ("schedule", {"name": "piecewise", "boundaries": [1], "values": [1]}, "needs 2 rates"),
        ("schedule", {"name": "piecewise", "boundaries": [2, 1], "values": [1] * 3}, "rising"),
        ("schedule", {"name": "wsd", "total_steps": 5, "decay_steps": 6}, "decay_steps"),
        ("count", [True], "count takes a number"),
    ],
)
def test_a_refusal_names_its_cause(key, value, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings.model_validate({key: value})


@pytest.mark.parametrize(
    "given",
    [{"optimizer": one} for one in RULE_SETTINGS] + [{"schedule": s} for s in SCHEDULE_SETTINGS],
)
def test_settings_round_trip_through_json(given):
    settings = Settings.model_validate(given)
    dumped = json.loads(json.dumps(settings.model_dump(mode="json")))
    ((key, options),) = given.items()
    assert dumped[key].items() >= options.items()
    assert Settings.model_validate(dumped) == settings


def test_the_schema_offers_bare_names_and_named_objects():
    schema = Settings.model_json_schema()
    names, *objects = schema["properties"]["optimizer"]["anyOf"]
    assert names["enum"] == list(RULES)
    assert len(objects) == len(RULES)
    assert schema["$defs"]["Cosine"]["required"] == ["name", "total_steps"]


@pytest.mark.parametrize("kind", [*RULES.values(), *SCHEDULES.values()])
def test_every_option_is_described_and_every_number_bounded(kind):
    assert "=" in kind.__doc__
    for name, option in kind.model_json_schema()["properties"].items():
        assert name == "name" or option["description"]
        if option.get("type") in ("number", "integer") and name not in UNBOUNDED.get(kind, ()):
            assert option.keys() & {"minimum", "exclusiveMinimum"}, name
