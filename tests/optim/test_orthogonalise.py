"""Muon's iteration: its kernel against torch, on every path that a matrix can take."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire_service.optim import orthogonalise
from gradwire_service.optim.kernels import abi, library, machine
from tests.optim.engine import Run, random_tensors

pytestmark = pytest.mark.slow

SIDES = [1, 2, 7, 8, 31, 33, 64, 97]  # Around the edges of a word, a tile and a panel.
SHAPES = {f"{r}x{c}": (r, c) for r, c in [*itertools.product(SIDES, SIDES), (130, 300), (5000, 1)]}
# With no decay and no momentum, a delta is the orthogonalised gradient times a rate.
PLAIN = {"name": "muon", "lr": 1, "weight_decay": 0, "momentum": 0}
OTHER = PLAIN | {"lr": 0.5, "ns_steps": 2, "ns_coefficients": [2, -1.5, 0.5], "eps": 20}
OTHER |= {"adjust_lr_fn": "match_rms_adamw"}


def by_torch(settings, gradient):
    import torch

    param = torch.zeros(gradient.shape, dtype=torch.from_numpy(gradient).dtype)
    param.grad = torch.tensor(gradient)
    torch.optim.Muon([param], **{k: v for k, v in settings.items() if k != "name"}).step()
    return param.numpy()


def all_by_kernel(monkeypatch):
    monkeypatch.setattr(orthogonalise, "_fits_kernel", lambda short, long: short > 0)


@pytest.mark.parametrize(
    ("path", "dtype"),
    [("chosen", "float32"), ("kernel", "float64"), ("emulated", "float32"), ("blas", "float32")],
)
def test_each_shape_matches_torch(path, dtype, monkeypatch):
    if path == "blas":
        monkeypatch.setattr(orthogonalise, "_fits_kernel", lambda short, long: short < 0)
    elif path != "chosen":
        all_by_kernel(monkeypatch)
    if path == "emulated":
        monkeypatch.setattr(machine, "runnable_cpus", lambda: [next(iter(machine.CPUS))])
        others = {
            v: code for v, code in library._loaded.items() if v.source != orthogonalise.KERNEL
        }
        monkeypatch.setattr(library, "_loaded", others)
    rng = np.random.default_rng(0)
    shapes = {"before": (5,), "empty": (0, 4), **SHAPES, "after": (2, 2, 2)}
    grads, group_of = random_tensors(rng, dtype, shapes), rng.integers(0, 2, len(shapes)).tolist()
    run = Run([PLAIN, OTHER], dtype, grads, group_of=group_of)
    del grads["8x8"]
    deltas, errors = run.step(grads), {}
    for name in SHAPES.keys() & grads.keys():
        theirs = by_torch([PLAIN, OTHER][group_of[run.layout.index[name]]], grads[name])
        errors[name] = np.linalg.norm(deltas[name] - theirs) / np.linalg.norm(theirs)
    # A sum in another order can tip a rounding, which later rounds spread. Most tip none.
    assert max(errors.values()) < 0.03, errors
    assert np.median(list(errors.values())) < 1e-6


def test_threads_give_the_bits_of_one(monkeypatch):
    all_by_kernel(monkeypatch)
    grads = random_tensors(np.random.default_rng(1), "float32", SHAPES)
    run = Run(PLAIN, "float32", grads)
    plan, gradient = run.plan(grads)

    def solved(_=None):
        return run.optimizer.solve(plan, gradient, {}).arrays["solved"].tobytes()

    monkeypatch.setattr(orthogonalise, "THREADS", 1)
    alone = solved()
    monkeypatch.setattr(orthogonalise, "THREADS", 4)
    monkeypatch.setattr(orthogonalise, "_WORK_PER_THREAD", 1)
    with ThreadPoolExecutor(3) as helpers, ThreadPoolExecutor(2) as callers:
        monkeypatch.setattr(orthogonalise, "_helpers", helpers)
        assert set(callers.map(solved, range(6))) == {alone}


def test_the_kernel_ignores_what_its_scratch_held_and_stays_inside_it():
    run = library.kernel(abi.Variant(orthogonalise.KERNEL, (), "f"), 0)
    for rows, columns in SHAPES.values():
        job = abi.MatrixJob(1, rows, columns, 1.0, abi.Iteration(3.4, -4.8, 2.0, 1e-7, 2))
        jobs, results = np.array([job], abi.MATRIX_JOB), set()
        words = abi.scratch_words(jobs["rows"], jobs["columns"])
        for fill in (0, 0xFFFFFFFF):
            values = np.cos(np.arange(rows * columns + 2), dtype=np.float32)
            edges, taken = values[[0, -1]], np.zeros(1, np.int64)
            scratch = np.full(2 * words, fill, np.uint32)
            run(values.ctypes.data, jobs.ctypes.data, 1, taken.ctypes.data, scratch.ctypes.data)
            assert (scratch[words:] == fill).all()
            assert (values[[0, -1]] == edges).all()
            results.add(values.tobytes())
        assert len(results) == 1


def test_an_iteration_that_diverges_is_refused():
    run = Run(PLAIN | {"ns_coefficients": [9, 9, 9], "ns_steps": 20}, "float32")
    assert run.step({"tall": np.ones((13, 6))}) is None


def test_the_record_holds_the_matrices_of_the_step_end_to_end():
    shapes = {"a": (2, 3), "b": (4,), "c": (3, 2), "d": (2, 2), "e": (1, 5)}
    grads = random_tensors(np.random.default_rng(2), "float32", shapes)
    run = Run(PLAIN, "float32", grads)
    del grads["d"]
    deltas = run.step(grads)
    assert np.array_equal(run.solution.arrays["solved"], run.flat(deltas[name] for name in "ace"))
    run.step({"b": grads["b"]})
    assert run.solution.arrays == {}
    with pytest.raises(ValueError, match="muon needs the values from solve"):
        run.optimizer.apply(*run.plan(grads))
