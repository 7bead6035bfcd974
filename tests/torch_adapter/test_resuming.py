"""The rule for a single caller whose `id` already has updates."""

import copy
import secrets

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LambdaLR, LinearLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.checkpoint import checkpoint

from gradwire import Conflict, Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, assert_close, assert_same, perceptron, saved

INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def named(client):
    id = secrets.token_hex(8)

    def make(model, rule="adamw", **arguments):
        params = model.named_parameters() if isinstance(model, nn.Module) else model
        options = ADAMW if rule == "adamw" else {"lr": 0.1}
        return RemoteOptimizer(params, rule, client=client, id=id, **options | arguments)

    return make


def loss_of(model):
    return model(INPUTS.to(model[0].weight.dtype)).square().mean()


def fit(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()


def uninterrupted(client, steps, dtype=torch.float64, rule="adamw", seed=0, **options):
    model = perceptron(dtype, seed)
    options = (ADAMW if rule == "adamw" else {"lr": 0.1}) | options
    fit(model, RemoteOptimizer(model.parameters(), rule, client=client, **options), steps)
    return model


def steps_in(optimizer):
    return [point["step"] for point in optimizer.session().history()]


def hand_back(optimizer):
    """As Accelerate does."""
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize("resume", [None, True, False])
@pytest.mark.parametrize(
    "order", ["model, make, state", "make, model, state", "make, state, model"]
)
@pytest.mark.parametrize(
    ("dtype", "rule", "options"),
    [
        (torch.bfloat16, "adamw", {}),
        (torch.float16, "sgd", {}),
        (torch.float32, "sgd", {"momentum": 0.5}),
    ],
)
def test_a_checkpoint_wins_whole(client, named, resume, order, dtype, rule, options):
    model, later = perceptron(dtype), perceptron(dtype, seed=1)
    fit(model, optimizer := named(model, rule, **options), 3)
    weights, state = saved(model), saved(optimizer)
    fit(model, optimizer, 4)
    for act in order.split(", "):
        if act == "make":
            before = copy.deepcopy(later)
            optimizer = named(later, rule, resume=resume, **options)
            hand_back(optimizer)
            assert_same(later, before)
        elif act == "model":
            later.load_state_dict(weights)
        else:
            optimizer.load_state_dict(state)
    fit(later, optimizer, 2)
    assert_same(later, uninterrupted(client, 5, dtype, rule, **options))
    assert steps_in(optimizer) == [1, 2, 3, 4, 5]
    assert optimizer.session().info()["updates"] == 5


@pytest.mark.parametrize("resume", [None, True])
def test_torchs_own_checkpoint_wins_too(named, resume):
    model, expected, later = perceptron(), perceptron(), perceptron(seed=1)
    fit(model, named(model), 7)
    fit(expected, local := optim.AdamW(expected.parameters(), **ADAMW), 3)
    later.load_state_dict(saved(expected))
    (optimizer := named(later, resume=resume)).load_state_dict(saved(local))
    fit(later, optimizer, 2)
    fit(expected, local, 2)
    assert_close(later, expected)
    assert steps_in(optimizer) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("early", [lambda m, o: o.zero_grad(), lambda m, o: loss_of(m)])
def test_a_checkpoint_wins_even_after_a_trial_pass(client, named, early):
    model, later = perceptron(), perceptron(seed=1)
    fit(model, optimizer := named(model), 3)
    later.load_state_dict(saved(model))
    state = saved(optimizer)
    fit(model, optimizer, 2)
    early(later, optimizer := named(later, resume=True))
    optimizer.load_state_dict(state)
    fit(later, optimizer, 1)
    assert_same(later, uninterrupted(client, 4))


def test_a_load_that_no_step_follows_costs_the_run_nothing(client, named):
    model, later = perceptron(), perceptron(seed=1)
    fit(model, optimizer := named(model), 2)
    state = saved(optimizer)
    fit(model, optimizer, 2)
    named(later).load_state_dict(state)
    assert named(later, resume=True).catch_up() == 4
    assert_same(later, model)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_resuming_takes_the_weights_before_the_first_forward_pass(client, named, dtype):
    model, later = perceptron(dtype), perceptron(dtype, seed=1)
    fit(model, named(model), 3)
    hand_back(optimizer := named(later, resume=True))
    loss_of(perceptron())
    assert_same(later, perceptron(dtype, seed=1))
    with torch.inference_mode():
        assert loss_of(later) == loss_of(model)
    fit(later, optimizer, 2)
    assert_same(later, uninterrupted(client, 5, dtype))
    assert not nn.modules.module._global_forward_pre_hooks


def zero_first(point, optimizer):
    optimizer.zero_grad()
    (point - 3).square().sum().backward()
    optimizer.step()


def zero_between(point, optimizer):
    loss = (point - 3).square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def in_a_closure(point, optimizer):
    point.grad = None
    optimizer.step(lambda: (point - 3).square().sum().backward())


@pytest.mark.parametrize(("step", "count"), [(zero_first, 4), (in_a_closure, 4), (zero_between, 3)])
def test_bare_tensors_resume_and_no_stale_gradient_counts(named, caplog, step, count):
    first, second, expected = (
        torch.zeros(2, dtype=torch.float64, requires_grad=True) for _ in "abc"
    )
    for point in (first, second):
        optimizer = named([point], resume=True)
        step(point, optimizer)
        step(point, optimizer)
    local = optim.AdamW([expected], **ADAMW)
    for _ in range(count):
        step(expected, local)
    torch.testing.assert_close(second, expected)
    assert ("that step is skipped" in caplog.text) == (count == 3)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    "schedule", [lambda o: StepLR(o, 2, 0.5), lambda o: OneCycleLR(o, 0.1, total_steps=10)]
)
def test_a_loop_and_its_scheduler_catch_up(client, named, schedule, accumulate):
    expected = perceptron()
    optimizer = RemoteOptimizer(
        expected.parameters(), "adamw", client=client, accumulate=accumulate, **ADAMW
    )
    fit(expected, optimizer, 8, schedule(optimizer))
    for seed, stop in enumerate((3, 5, 8)):
        optimizer = named(model := perceptron(seed=seed), resume=True, accumulate=accumulate)
        scheduler = schedule(optimizer)
        fit(model, optimizer, stop - optimizer.catch_up(scheduler), scheduler)
    assert_same(model, expected)


@pytest.mark.parametrize("change", [{}, {"lr": 0.2}, {"wire": "int8"}])
def test_starting_over_is_a_new_run(client, named, change):
    model, later = perceptron(), perceptron(seed=1)
    fit(model, optimizer := named(model), 3)
    optimizer.session().patch(clip={"norm": 0.01})
    hand_back(optimizer := named(later, resume=False, **change))
    assert not optimizer.state
    fit(later, optimizer, 2)
    assert_same(later, uninterrupted(client, 2, seed=1, **change))
    assert steps_in(optimizer) == [1, 2]
    assert named(perceptron(), resume=True, **change).catch_up() == 2


def test_starting_over_may_change_the_model_and_the_rule(named):
    fit(model := perceptron(), named(model), 3)
    fit(later := perceptron(hidden=2), optimizer := named(later, "sgd", resume=False), 1)
    info = optimizer.session().info()
    assert (info["updates"], info["optimizer"]["name"], info["parameters"]) == (1, "sgd", 19)


def test_a_patch_before_starting_over_holds(client, named):
    fit(model := perceptron(), named(model), 3)
    optimizer = named(later := perceptron(), resume=False)
    optimizer.session().patch(clip={"value": 0.01}, optimizer={"lr": 0.2})
    fit(later, optimizer, 3)
    assert_same(later, uninterrupted(client, 3, clip={"value": 0.01}, lr=0.2))


@pytest.mark.parametrize("first", [lambda m, o: fit(m, o, 1), lambda _, o: o.catch_up()])
def test_with_no_choice_the_first_step_names_both(named, first):
    fit(model := perceptron(), earlier := named(model), 3)
    hand_back(optimizer := named(later := perceptron(seed=1)))
    LambdaLR(optimizer, lambda step: step / 4)
    for _ in range(2):
        with pytest.raises(Conflict, match=r"3 updates.*resume=True.*resume=False"):
            first(later, optimizer)
    assert_same(later, perceptron(seed=1))
    assert steps_in(earlier) == [1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_holds_the_sessions_weights_needs_no_choice(client, named, dtype):
    fit(model := perceptron(dtype), named(model), 3)
    optimizer = named(later := perceptron(dtype, seed=1))
    later.load_state_dict(saved(model))
    fit(later, optimizer, 2)
    assert_same(later, uninterrupted(client, 5, dtype))


@pytest.mark.parametrize("resume", [None, True])
def test_a_run_without_updates_gives_way_to_the_script(client, named, resume):
    named(perceptron())
    fit(later := perceptron(seed=1), named(later, resume=resume), 2)
    assert_same(later, uninterrupted(client, 2, seed=1))


def test_a_frozen_base_is_neither_uploaded_nor_overwritten(named):
    model, later = perceptron(), perceptron(seed=1)
    for each in (model, later):
        each[0].requires_grad_(False)
    fit(model, named(model), 2)
    (optimizer := named(later, resume=True)).catch_up()
    assert optimizer.session().layout.names == ["2.weight", "2.bias"]
    assert_same(later[0], perceptron(seed=1)[0])
    assert_same(later[2], model[2])


def test_what_an_earlier_process_unfroze_is_resumed(named):
    model, later = perceptron(), perceptron(seed=1)
    for each in (model, later):
        each[0].requires_grad_(False)
    fit(model, optimizer := named(model), 2)
    fit(model.requires_grad_(True), optimizer, 2)
    assert named(later, resume=True).catch_up() == 4
    assert_same(later, model)
    assert steps_in(optimizer) == [1, 2, 3, 4]


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_script_may_add_its_groups_after_the_constructor(named, has_checkpoint):
    def with_groups(model, make):
        optimizer = make(model[0].parameters())
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})
        return optimizer

    model, expected, later = perceptron(), perceptron(), perceptron(seed=1)
    fit(model, earlier := with_groups(model, named), 3)
    later.load_state_dict(saved(model))
    optimizer = with_groups(later, named)
    if has_checkpoint:
        optimizer.load_state_dict(saved(earlier))
    fit(later, optimizer, 2)
    fit(expected, with_groups(expected, lambda params: optim.AdamW(params, **ADAMW)), 5)
    assert_close(later, expected)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"id": None}, "`id`"), ({"resume": "no"}, "'no'")]
)
def test_a_choice_that_means_nothing_is_refused(client, arguments, message):
    with pytest.raises(Invalid, match=message):
        RemoteOptimizer(
            perceptron().parameters(), client=client, **{"id": "x", "resume": True} | arguments
        )


@pytest.mark.parametrize("rule", ["adamw", "sgd"])
def test_another_runs_checkpoint_of_the_same_count_wins_after_a_trial_pass(client, named, rule):
    fit(model := perceptron(), named(model, rule), 3)
    other = perceptron(seed=1)
    options = ADAMW if rule == "adamw" else {"lr": 0.1}
    id = secrets.token_hex(8)
    fit(
        other,
        theirs := RemoteOptimizer(other.parameters(), rule, client=client, id=id, **options),
        3,
    )
    (optimizer := named(other, rule, resume=True)).zero_grad()
    optimizer.load_state_dict(saved(theirs))
    fit(other, optimizer, 1)
    assert_same(other, uninterrupted(client, 4, rule=rule, seed=1))


def test_a_save_before_the_weights_were_taken_is_no_checkpoint(client, named):
    fit(model := perceptron(), named(model), 3)
    state = saved(named(perceptron(seed=1), resume=True))
    (optimizer := named(later := perceptron(seed=1), resume=True)).load_state_dict(state)
    fit(later, optimizer, 1)
    assert_same(later, uninterrupted(client, 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
        lambda model, x: model(x + model[0].weight[0]),
    ],
)
def test_the_weights_never_change_in_the_middle_of_a_gradient(named, forward):
    def step(model, optimizer):
        model.zero_grad()
        forward(model, INPUTS.double()).square().mean().backward()
        optimizer.step()

    step(model := perceptron(), named(model))
    step(later := perceptron(seed=1), optimizer := named(later, resume=True))
    local = optim.AdamW((expected := perceptron()).parameters(), **ADAMW)
    for _ in range(2 if optimizer.last else 1):
        step(expected, local)
    assert_close(later, expected)


@pytest.mark.parametrize("schedule", [lambda o: StepLR(o, 2, 0.5), LinearLR])
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_catches_up_with_a_checkpoint(named, schedule, scheduler_first):
    model = perceptron()
    fit(model, optimizer := named(model), 3, scheduler := schedule(optimizer))
    later, state = copy.deepcopy(model), saved(optimizer)
    fit(model, optimizer, 3, scheduler)
    optimizer = named(later)
    if scheduler_first:
        scheduler = schedule(optimizer)
    optimizer.load_state_dict(state)
    if not scheduler_first:
        scheduler = schedule(optimizer)
    fit(later, optimizer, 6 - optimizer.catch_up(scheduler), scheduler)
    assert_same(later, model)


def test_a_plateaus_cuts_are_caught_up_with(named):
    scheduler = ReduceLROnPlateau(optimizer := named(model := perceptron()), patience=0, factor=0.5)
    for metric in (1, 2, 3):
        scheduler.step(metric)
        fit(model, optimizer, 1)
    optimizer = named(perceptron(), resume=True)
    assert optimizer.catch_up(ReduceLROnPlateau(optimizer)) == 3
    assert optimizer.param_groups[0]["lr"] == ADAMW["lr"] / 4
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_second_optimizer_of_one_id_does_not_erase_the_firsts_updates(named):
    first, second = named(model := perceptron()), named(other := perceptron(seed=1))
    fit(model, first, 2)
    with pytest.raises(Conflict, match="2 updates"):
        fit(other, second, 1)


def test_a_resumed_run_may_train_more_parameters(named):
    model, expected, later = perceptron(), perceptron(), perceptron()
    local = optim.AdamW(expected.parameters(), **ADAMW)
    for each in (model, expected):
        each[0].requires_grad_(False)
    fit(model, named(model), 2)
    fit(later, named(later, resume=True), 2)
    fit(expected, local, 2)
    fit(expected.requires_grad_(True), local, 2)
    assert_close(later, expected)
