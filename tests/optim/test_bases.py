"""What a new rule gets from its base class. These rules have no default name, so none is listed."""

import numpy as np
import pytest

from gradwire_service.optim import RULES, ElementwiseRule, MatrixRule
from gradwire_service.optim.kernels.abi import Variant
from tests.optim.engine import Run


class Centred(MatrixRule):
    """Subtracts from each row the sum of its means so far."""

    def summaries(self, shape):
        return {"total": (*shape[:-1], 1)}

    def summarise(self, draft):
        return {"total": draft.summaries["total"] + draft.values.mean(1, keepdims=True)}

    def refine(self, draft):
        draft.values[...] = -draft.lr * (draft.values - draft.summaries["total"])


def test_every_rule_but_prodigy_has_one_of_the_two_bases():
    for kind in set(RULES.values()) - {RULES["prodigy"]}:
        assert issubclass(kind, ElementwiseRule) is kind.elementwise
        assert issubclass(kind, MatrixRule) is not kind.elementwise
    solving = {
        name for name, kind in RULES.items() if issubclass(kind, MatrixRule) and kind.solves()
    }
    assert solving == {"muon", "newton", "soap"}


def test_an_elementwise_rule_must_have_a_kernel():
    with pytest.raises(TypeError, match="update"):
        ElementwiseRule(name="empty")


@pytest.mark.slow
def test_a_matrix_rule_needs_only_numpy():
    rule = Centred(name="centred", lr=0.5)
    run = Run(rule, params={"w": np.zeros((1, 2))})
    deltas = [run.step({"w": np.array([[1.0, 3.0]])})["w"].tolist() for _ in range(2)]
    assert deltas == [[[0.5, -0.5]], [[1.5, 0.5]]]
    assert run.optimizer.named_arrays()["total/w"].tolist() == [[4.0]]
    assert run.solution.arrays == {}
    assert rule.state_kinds() == {"total": "summary"}


@pytest.mark.slow
def test_a_matrix_rule_that_refines_nothing_moves_by_its_drafts():
    run = Run(MatrixRule(name="bare"), params={"w": np.zeros(2)})
    assert run.step({"w": [1.0, 3.0]})["w"].tolist() == [1.0, 3.0]


@pytest.mark.slow
def test_a_kernel_that_can_raise_is_refused():
    from gradwire_service.optim.kernels import build, machine

    class Raising(ElementwiseRule):
        @staticmethod
        def update(coefficients, g, w, state):
            if g > w:
                raise ValueError
            return g, state

    source = build.translate(Variant.of(Raising(name="raising"), np.dtype("float32")))
    with pytest.raises(TypeError, match="may not raise"):
        build.optimize(source, next(iter(machine.CPUS)))
