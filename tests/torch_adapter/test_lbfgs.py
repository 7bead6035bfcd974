"""`RemoteOptimizer(params, "lbfgs").step(closure)`, as users of `torch.optim.LBFGS` call it."""

import copy
import io
import secrets

import pytest
import torch

from gradwire import Invalid
from gradwire.torch import RemoteOptimizer


class Rosenbrock:
    """A closure that lists the losses that it has returned."""

    def __init__(self, client, dtype=torch.float64, **options):
        self.x = torch.tensor([-1.2, 1], dtype=dtype, requires_grad=True)
        self.optimizer = RemoteOptimizer([self.x], "lbfgs", client=client, **options)
        self.losses = []

    def loss(self):
        return 100 * (self.x[1] - self.x[0] ** 2) ** 2 + (1 - self.x[0]) ** 2

    def __call__(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        self.losses.append(loss.item())
        return loss

    def run(self, calls):
        for _ in range(calls):
            self.optimizer.step(self)
        return self.x.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("max_iter", [1, 4, 20])
def test_each_call_returns_the_first_loss_and_ends_on_a_better_point(client, dtype, max_iter):
    fit = Rosenbrock(client, dtype, max_iter=max_iter, line_search_fn="strong_wolfe")
    for _ in range(200 // max_iter):
        before, fit.losses = fit.loss().item(), []
        assert fit.optimizer.step(fit).item() == before
        if fit.loss() < 1e-7:
            break
        assert fit.loss().item() == min(fit.losses) < before
    assert fit.x.tolist() == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize(("options", "count"), [({}, 25), ({"max_eval": 7}, 7), ({"lr": 0}, 1)])
def test_a_call_takes_max_eval_evaluations(client, options, count):
    fit = Rosenbrock(client, **options)
    fit.x.data[:] = torch.tensor([-30, 900.5])  # Far along the valley, so no call can converge.
    fit.run(1)
    assert len(fit.losses) == count


def test_a_call_after_convergence_evaluates_once_unless_the_tolerance_is_tighter(client):
    fit = Rosenbrock(client, max_iter=100, tolerance_grad=0.1)
    found, fit.losses = fit.run(1), []
    assert fit.run(3) == found and len(fit.losses) == 3 and fit.optimizer.last.converged
    fit.optimizer.param_groups[0] |= {"tolerance_grad": 1e-9, "tolerance_change": -1}
    assert fit.run(1) == pytest.approx([1, 1], abs=1e-8)


def test_a_call_after_convergence_with_weight_decay_evaluates_once(client):
    fit = Rosenbrock(client, max_iter=200, tolerance_grad=1e-3, weight_decay=0.3)
    found, fit.losses = fit.run(1), []
    assert fit.run(2) == found and len(fit.losses) == 2 and fit.optimizer.last.converged


def test_the_sessions_own_stop_and_bounds_hold_over_all_calls(client):
    fit = Rosenbrock(client, max_eval=5, stop={"max_steps": 12})
    assert fit.run(3) == fit.run(2) and len(fit.losses) == 12 + 2
    bounded = Rosenbrock(client, max_iter=99, bounds={"0": (-2, [0.5, 9])})
    assert bounded.run(1) == pytest.approx([0.5, 0.25], abs=1e-4)


def test_a_scheduler_changes_nothing_and_a_new_history_size_is_patched(client):
    fit, plain = Rosenbrock(client, lr=0.1, max_eval=5), Rosenbrock(client, max_eval=5)
    scheduler = torch.optim.lr_scheduler.StepLR(fit.optimizer, 1)
    for _ in range(3):
        assert fit.run(1) == plain.run(1)
        scheduler.step()
    fit.optimizer.param_groups[0]["history_size"] = 2
    fit.run(1)
    assert fit.optimizer.session().settings["optimizer"]["history_size"] == 2


def test_batches_may_change_between_calls_and_parameters_be_frozen_or_thawed(client):
    torch.manual_seed(0)
    model, truth = torch.nn.Linear(5, 1), torch.randn(5, 1)
    bias = model.bias.requires_grad_(False).clone()
    optimizer = RemoteOptimizer(model.parameters(), "lbfgs", client=client, max_iter=4)

    def train(offset):
        for inputs in torch.randn(12, 16, 5):

            def closure(inputs=inputs):
                optimizer.zero_grad()
                (loss := (model(inputs) - inputs @ truth - offset).square().mean()).backward()
                return loss.item()

            optimizer.step(closure)
        torch.testing.assert_close(model.weight, truth.T, atol=1e-3, rtol=0)

    train(bias)
    assert model.bias == bias
    model.bias.requires_grad_()
    train(3)
    assert model.bias.item() == pytest.approx(3, abs=1e-3)


def test_equal_gradients_are_no_retries_and_may_be_sparse(client):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    optimizer = RemoteOptimizer(table.parameters(), "lbfgs", client=client, bounds=(-500, None))

    def closure():
        optimizer.zero_grad()
        (loss := table(torch.tensor([1])).sum()).backward()
        return loss

    optimizer.step(closure)
    assert optimizer.last.converged and table.weight.T.tolist() == [[0, -500, 0]] * 2


def test_an_error_in_the_closure_leaves_the_best_point(client):
    fit = Rosenbrock(client, max_iter=100)

    def failing():
        if len(fit.losses) == 6:
            raise KeyboardInterrupt
        return fit()

    with pytest.raises(KeyboardInterrupt):
        fit.optimizer.step(failing)
    assert fit.loss().item() == min(fit.losses)
    assert fit.run(1) == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize("way", ["state_dict", "back", "id", "deepcopy"])
def test_a_resumed_run_has_the_same_bits(client, way):
    options = {"max_eval": 6, "id": secrets.token_hex(8)}
    expected = Rosenbrock(client, max_eval=6).run(4)
    (fit := Rosenbrock(client, **options)).run(2)
    torch.save([fit.x, fit.optimizer.state_dict()], file := io.BytesIO())
    if way == "id":
        fit = Rosenbrock(client, resume=True, **options)
    elif way == "deepcopy":
        fit = copy.deepcopy(fit)
    else:
        fit.run(1)
        fit = fit if way == "back" else Rosenbrock(client, max_eval=6)
        x, state = torch.load(io.BytesIO(file.getvalue()))
        fit.optimizer.load_state_dict(state)
        fit.x.data.copy_(x)
    assert fit.run(2) == expected


def test_a_state_that_belongs_to_other_weights_or_to_torch_starts_afresh(client):
    (finished := Rosenbrock(client, max_iter=100)).run(1)
    torchs = torch.optim.LBFGS([finished.x])
    torchs.step(finished)
    for state in (finished.optimizer.state_dict(), torchs.state_dict()):
        fit = Rosenbrock(client)
        fit.optimizer.load_state_dict(state)
        assert fit.run(4) == pytest.approx([1, 1], abs=1e-3)


def test_what_cannot_work_is_refused_with_its_cause(client):
    fit = Rosenbrock(client)
    with pytest.raises(Invalid, match=r"step\(closure\)"):
        fit.optimizer.step()
    with pytest.raises(Invalid, match="returns the loss"):
        fit.optimizer.step(lambda: None)
    refusals = {
        "Convert it to float32": {"dtype": torch.bfloat16},
        "workers": {"workers": 2, "id": "never-made"},
        "accumulate": {"accumulate": 2},
        "strong_wolfe": {"line_search_fn": "armijo"},
        "clip": {"clip": {"norm": 1}},
    }
    for words, options in refusals.items():
        with pytest.raises(Invalid, match=words):
            Rosenbrock(client, **options)
    groups = [{"params": [torch.ones(1, requires_grad=True)]} for _ in range(2)]
    with pytest.raises(Invalid, match="groups"):
        RemoteOptimizer(groups, "lbfgs", client=client)


@pytest.mark.slow
def test_under_lightning(client):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.zeros(3))

        def training_step(self, batch):
            return (batch @ (self.weights - 2)).square().mean()

        def configure_optimizers(self):
            return RemoteOptimizer(self.parameters(), "lbfgs", client=client, max_iter=5)

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.randn(32, 3), 8))
    assert module.weights.tolist() == pytest.approx([2] * 3, abs=1e-3)
