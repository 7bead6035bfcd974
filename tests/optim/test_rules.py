"""Each rule against torch, Optax, its authors' package or the textbook's equations."""

import inspect

import pytest

from gradwire_service.optim import RULES, SCHEDULES
from tests.optim.engine import Run, assert_close, each, gradients
from tests.optim.oracles import oracle_for, torch_class
from tests.optim.settings import RULE_SETTINGS, SCHEDULE_SETTINGS, UPDATE_RULES

IN_FILES_OF_THEIR_OWN = ("newton", "prodigy", "soap")
EVERY_SETTING = [*RULE_SETTINGS, *({"name": name} for name in UPDATE_RULES)]
COMPARED_HERE = [one for one in EVERY_SETTING if one["name"] not in IN_FILES_OF_THEIR_OWN]
NEED_JAX = "lion", "lamb", "yogi"
TOLERANCES = {"float32": 3e-5, "float64": 1e-11}
BFLOAT16_TOLERANCE = 3e-3  # A sum in another order can tip one of Muon's roundings.
HOW_TORCH_RUNS = {"params", "foreach", "fused", "capturable", "differentiable"}


@pytest.fixture
def dtype(request):
    import torch

    # torch keeps NAdam's and ASGD's scalars in its default type.
    torch.set_default_dtype(getattr(torch, request.param))
    yield request.param
    torch.set_default_dtype(torch.float32)


@pytest.mark.every_case
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize("settings", each(COMPARED_HERE, slow=NEED_JAX))
def test_200_steps_match_the_oracle(settings, dtype):
    run = Run(settings, dtype)
    oracles = {name: oracle_for(run.rules[0], w) for name, w in run.params.items()}
    tolerance = TOLERANCES[dtype]
    for step, grads in enumerate(gradients(200, dtype), 1):
        run.step(grads)
        for name, g in grads.items():
            oracles[name].step(g)
        if step > 10 and step % 10:  # Comparing costs more than stepping.
            continue
        for name, w in run.params.items():
            rounded = settings["name"] == "muon" and w.ndim == 2
            allowed = BFLOAT16_TOLERANCE if rounded else tolerance
            assert_close({name: w}, {name: oracles[name].w}, allowed)

    if settings["name"] == "muon":
        tolerance = BFLOAT16_TOLERANCE
    theirs = {f"{s}/{name}": v for name, o in oracles.items() for s, v in o.state().items()}
    if settings["name"] == "asgd" and settings.get("decoupled_weight_decay"):
        # Our average includes the decay that the oracle's wrapper adds only afterwards.
        return assert_close(run.eval_params, run.params, 0)
    assert_close({key: run.optimizer.named_arrays()[key] for key in theirs}, theirs, tolerance)
    points = {name: oracle.eval_point() for name, oracle in oracles.items()}
    return assert_close(run.eval_params, points, tolerance)


@pytest.mark.slow
def test_torchs_names_take_its_options_and_defaults():
    shared = {name: kind for name in UPDATE_RULES if (kind := torch_class(name))}
    assert len(shared) == 14
    for name, kind in shared.items():
        parameters = inspect.signature(kind).parameters
        theirs = {key: p.default for key, p in parameters.items() if key not in HOW_TORCH_RUNS}
        assert RULES[name]().model_dump(include=set(theirs)) == theirs


# A `metric` changes nothing until one is reported, which tests/history/test_metrics.py does.
TESTED_ELSEWHERE = ("name", "weight_decay", "decoupled_weight_decay", "maximize", "metric")


@pytest.mark.parametrize(
    ("classes", "table"), [(UPDATE_RULES, RULE_SETTINGS), (SCHEDULES, SCHEDULE_SETTINGS)]
)
def test_the_settings_move_every_option_from_its_default(classes, table):
    for name, kind in classes.items():
        examples = [kind.model_validate(settings) for settings in table if settings["name"] == name]
        for option, field in kind.model_fields.items():
            if option not in TESTED_ELSEWHERE:
                assert any(getattr(one, option) != field.default for one in examples), option
