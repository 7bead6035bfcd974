"""The memory of `lbfgs` is small, keeps its format, and is all that a run depends on."""

import tracemalloc

import numpy as np
import pytest

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Evaluation, Tolerances
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton
from tests.solvers.driver import run
from tests.solvers.losses import rosenbrock


class Watched(QuasiNewton):
    """It checks the promises that a solver makes about memory, at every move."""

    def advance(self, memory, found, box, wanted):
        size, itemsize = len(found.point), found.point.itemsize
        tracemalloc.start()
        try:
            move = super().advance(memory, found, box, wanted)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        known = {id(array) for array in (*memory.values(), found.point, found.gradient)}
        new = [array for array in move.memory.values() if id(array) not in known]
        assert len(new) <= 4
        assert peak <= self.working_bytes(size, itemsize)
        assert sum(each.nbytes for each in move.memory.values()) <= self.held_bytes(size, itemsize)
        self.memory = move.memory
        return move


class Reloaded(QuasiNewton):
    """It sees only a copy of its memory, in another order, as after a restart."""

    def advance(self, memory, found, box, wanted):
        copy = {name: memory[name].copy() for name in sorted(memory, reverse=True)}
        return super().advance(copy, found, box, wanted)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("size", [2, 100, 50_000])
def test_it_keeps_within_the_bytes_that_it_names(size, dtype):
    weights, centre = np.linspace(1, 10, size), np.linspace(-2, 2, size)

    def loss(x):
        return weights @ np.cosh(x - centre), weights * np.sinh(x - centre)

    box = np.full(size, -1), np.full(size, 1)
    found = run(Watched(4), loss, np.zeros(size), box, dtype=dtype)
    assert found.ending.converged
    np.testing.assert_allclose(found.best, centre.clip(-1, 1), atol=0.05)


def test_a_copy_of_the_memory_goes_on_with_the_same_bits():
    runs = [run(kind(12), rosenbrock, [-1.2, 1, 0.5]) for kind in (QuasiNewton, Reloaded)]
    np.testing.assert_array_equal(runs[0].points, runs[1].points)
    assert runs[0].ending == runs[1].ending


@pytest.fixture
def memory():
    solver = Watched(2)
    run(solver, rosenbrock, [-1.2, 1], max_steps=5)
    return dict(solver.memory)


def test_the_stored_format(memory):
    vectors = ["point", "gradient", "lowest_point", "lowest_gradient", "direction"]
    vectors += ["step3", "change3", "step4", "change4"]
    sizes = {name: len(array) for name, array in memory.items()}
    assert sizes == dict.fromkeys(vectors, 2) | {"numbers": 28}


def test_a_damaged_memory_does_not_fit(memory):
    fits, numbers = QuasiNewton().fits, memory["numbers"]
    assert fits(memory, 2)
    assert not fits(memory, 3)
    assert not fits(memory | {"other": numbers}, 2)
    for damaged in numbers[1:], numbers * np.nan, -abs(numbers):
        assert not fits(memory | {"numbers": damaged}, 2)
    for lost in memory:
        assert not fits({name: array for name, array in memory.items() if name != lost}, 2)


def test_a_new_start_forgets_the_losses_and_keeps_the_curvature(memory):
    point = np.array([3.0, 3.0])
    start = Evaluation(point, *rosenbrock(point), is_start=True)
    move = QuasiNewton(1).advance(memory, start, Box.endless(2, float), Tolerances())
    assert move.memory["lowest_point"] is point
    assert move.memory["step4"] is memory["step4"]
    assert "step3" not in move.memory
