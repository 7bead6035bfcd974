"""SOAP against pytorch-optimizer's, on problems whose eigenvectors are well determined.

A first gradient of low rank leaves most of a basis to LAPACK's whim, and near-equal eigenvalues
let rounding reorder it. So each axis here has full rank, and scales that lie well apart.
"""

import numpy as np
import pytest

from gradwire.protocol.layout import Layout
from gradwire_service.optim import RULES, optimizer_bytes
from tests.optim.engine import Run, assert_close, random_tensors
from tests.optim.oracles import Soap
from tests.optim.settings import RULE_SETTINGS

pytestmark = pytest.mark.slow

SHAPES = {"square": (4, 4), "kernel": (4, 3, 2, 2), "pointwise": (3, 3, 1, 1), "scalar": ()}
PLAIN, MERGING = (one for one in RULE_SETTINGS if one["name"] == "soap")
PROBLEMS = {
    "defaults": ({"name": "soap"}, SHAPES | {"bias": (7,)}),
    "plain": (PLAIN, SHAPES | {"embedding": (40, 4), "bias": (5,), "huge": (9, 8)}),
    "merging": (MERGING, {"kernel": (2, 3, 3, 2), "embedding": (40, 2, 2), "pair": (2,)}),
}
TOLERANCE = 1e-4  # The oracle's QR is in float32, whatever the tensor's type.


def graded_gradient(rng, shape, dtype):
    g = rng.standard_normal(shape)
    for axis, length in enumerate(shape):
        scales = np.geomspace(1, 0.2, length)
        g = np.moveaxis(np.moveaxis(g, axis, -1) * scales, -1, axis)
    return np.asarray(3 * g, dtype)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_60_steps_match_the_oracle(problem, dtype, seed):
    (settings, shapes), rng = PROBLEMS[problem], np.random.default_rng(seed)
    run = Run(settings, dtype, random_tensors(rng, dtype, shapes))
    oracles = {name: Soap(run.rules[0], w) for name, w in run.params.items()}
    for _ in range(60):
        present = [name for name in shapes if rng.random() > 0.2] or list(shapes)
        run.step(grads := {name: graded_gradient(rng, shapes[name], dtype) for name in present})
        for name, g in grads.items():
            oracles[name].step(g)
        assert_close(run.params, {name: oracle.w for name, oracle in oracles.items()}, TOLERANCE)


def test_it_has_the_oracles_defaults():
    import torch
    from pytorch_optimizer import SOAP

    theirs = SOAP([torch.zeros(1)]).defaults
    assert RULES["soap"]().model_dump(include=set(theirs)) == theirs


def test_it_solves_a_problem_on_which_adam_crawls():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((n, n))).Q for n in (12, 5))
    left, right = left * np.geomspace(1, 0.03, 12), right * np.geomspace(1, 0.03, 5)
    start, losses = {"w": rng.standard_normal((12, 5))}, {}
    for name in ("soap", "adamw"):
        run = Run({"name": name, "lr": 0.03, "betas": [0.9, 0.99], "weight_decay": 0}, params=start)
        for _ in range(300):
            residual = left.T @ run.params["w"] @ right
            run.step({"w": left @ residual @ right.T})
        losses[name] = np.sum(residual**2)
    assert losses["soap"] < losses["adamw"] / 5


def test_the_bases_are_recorded_only_when_they_are_refreshed():
    run, rng = Run(PLAIN, params={"w": np.ones((4, 4))}), np.random.default_rng(0)
    sizes = []
    for _ in range(5):
        run.step({"w": rng.standard_normal((4, 4))})
        sizes.append(run.solution.arrays["new_state"].size - 4)
    moments, grams, bases = 32, 32, 32
    usual = moments + grams
    assert sizes == [grams + bases, usual, usual, usual + bases, usual]


def test_an_embedding_has_a_basis_for_its_width_alone():
    layout = Layout({"table": (50_000, 64)}, "float32")
    held = optimizer_bytes(layout, [RULES["soap"]()], np.zeros(1, int), None)
    assert held == 3 * layout.nbytes + 2 * 4 * 64**2


def test_a_new_limit_restarts_only_the_tensors_that_it_changes():
    rng, shapes = np.random.default_rng(0), {"small": (3, 3), "large": (6, 3)}
    run = Run("soap", params=random_tensors(rng, "float64", shapes))
    for _ in range(3):
        run.step(random_tensors(rng, "float64", shapes))
    before = {key: array.copy() for key, array in run.optimizer.named_arrays().items()}
    run.reconfigure({"name": "soap", "max_precondition_dim": 4})
    for key, array in run.optimizer.named_arrays().items():
        assert np.array_equal(array, before[key]) if key.endswith("small") else not array.any()
