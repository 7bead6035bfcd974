"""What a `NumpyRule` is given, and what it is kept from. None of these has a default name."""

from collections.abc import Callable

import numpy as np
import pytest

from gradwire.protocol.errors import Invalid, PluginFailed
from gradwire_service.optim import (
    NumpyRule,
    check_together,
    optimizer_bytes,
    recorded_state_bytes,
    working_bytes,
)
from tests.optim.engine import SHAPES, Run, assert_close, gradients, rule

pytestmark = pytest.mark.slow


class Remembering(NumpyRule):
    """Momentum SGD, which also keeps the first gradient, in as many copies as it is told."""

    name: str
    copies: int = 2

    def state_shapes(self, shape):
        return {"momentum": shape, "first": (self.copies, *shape), "calls": ()}

    def delta(self, g, w, state, at):
        state["momentum"] = 0.5 * state["momentum"] + g
        state["calls"] += 1
        if at.step == 1:
            state["first"][:] = g
        return -at.lr * state["momentum"]


class Scripted(NumpyRule):
    name: str
    script: Callable
    shapes: dict = {"m": (2,)}  # noqa: RUF012

    def state_shapes(self, shape):
        return self.shapes

    def delta(self, g, w, state, at):
        return self.script(g, w, state)


def remembering(**options):
    return Remembering(name="remembering", lr=0.1, **options)


def scripted(script, **options):
    return Run(Scripted(name="scripted", script=script, **options), "float32", {"w": [1.0, 2.0]})


@pytest.mark.parametrize("decoupled", [False, True])
def test_clip_maximize_and_decay_are_done_for_it(decoupled):
    options = {"weight_decay": 0.2, "decoupled_weight_decay": decoupled, "maximize": True}
    params = {name: np.ones(shape) for name, shape in {**SHAPES, "empty": (0, 3)}.items()}
    ours = Run(remembering(**options), params=params)
    sgd = Run({"name": "sgd", "lr": 0.1, "momentum": 0.5, **options}, params=params)
    for grads in gradients(8, "float64", {name: w.shape for name, w in params.items()}):
        clip = {"clip_value": 0.7, "clip_factor": 0.5}
        assert_close(ours.step(grads, **clip), sgd.step(grads, **clip), 1e-14)


def test_a_preview_changes_nothing_and_replay_does_not_call_the_rule(monkeypatch):
    run, replayed, steps = Run(remembering()), Run(remembering()), []
    for grads in gradients(5, "float64"):
        before = run.bits()
        run.optimizer.solve(*run.plan(grads), {})
        assert run.bits() == before
        run.step(grads)
        steps.append((grads, run.solution.arrays))
    monkeypatch.setattr(Remembering, "delta", None)
    for grads, recorded in steps:
        replayed.optimizer.apply(*replayed.plan(grads), recorded)
    assert replayed.bits() == run.bits()


def test_state_that_did_not_change_is_not_recorded():
    run, sizes = Run(remembering(), params={"w": np.ones(10)}), []
    for _ in range(2):
        run.step({"w": np.ones(10)})
        sizes.append(run.solution.arrays["new_state"].size)
    assert sizes == [3 + 31, 3 + 11]
    assert run.optimizer.named_arrays()["first/w"].tolist() == [[1] * 10] * 2


def test_the_declared_bytes_cover_the_state_and_the_record():
    run = Run(remembering(), "float32")
    run.step({name: np.ones(shape) for name, shape in SHAPES.items()})
    given, recorded = (run.layout, run.rules, run.group_of), run.solution.arrays
    held = [run.optimizer.params, *run.optimizer.arrays().values()]
    assert optimizer_bytes(*given, None) == sum(a.nbytes for a in held if a.dtype == np.float32)
    assert recorded_state_bytes(*given) == recorded["new_state"].nbytes
    largest = 4 * (4 * 13 * 6 + 1)
    assert working_bytes(*given) == sum(a.nbytes for a in recorded.values()) + 4 * largest


def test_it_shares_a_session_with_other_rules():
    settings = [remembering(), {"name": "muon"}, {"name": "adafactor"}]
    group_of = [1, 0, 2, 0, 1]
    mixed, alone = Run(settings, group_of=group_of), [Run(one) for one in settings]
    for grads in gradients(10, "float64"):
        deltas = [run.step(grads) for run in alone]
        expected = {name: deltas[group_of[mixed.layout.index[name]]][name] for name in grads}
        assert_close(mixed.step(grads), expected, 0)


def test_the_gradient_itself_can_be_kept_as_state():
    run = scripted(lambda g, w, state: state.update(m=g) or -2 * g)
    assert run.step({"w": [3, 4]})["w"].tolist() == [-6, -8]
    assert run.optimizer.named_arrays()["m/w"].tolist() == [3, 4]


def test_the_parameters_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        scripted(lambda g, w, state: w.fill(0)).step({"w": [3, 4]})


@pytest.mark.parametrize(
    "script",
    [
        lambda g, w, state: g / 0,
        lambda g, w, state: state.update(m=g * np.nan) or g,
        lambda g, w, state: state.update(m=np.full(2, 1e300)) or g,
    ],
)
def test_results_that_are_not_finite_are_refused(script):
    run = scripted(script)
    before = run.bits()
    assert run.step({"w": [3, 4]}) is None
    assert run.bits() == before


def test_a_failure_of_lapack_refuses_the_step():
    with pytest.raises(Invalid, match=r"scripted cannot update .w.: Singular"):
        scripted(lambda g, w, state: np.linalg.solve(np.zeros((2, 2)), g)).step({"w": [3, 4]})


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda g, w, state: None, "gave None as the delta"),
        (lambda g, w, state: g[:1], r"gave float32 of shape \(1,\) as the delta"),
        (lambda g, w, state: g * 1j, "gave complex64 .* as the delta"),
        (lambda g, w, state: state.update(m=0.0) or g, r"gave .* as state\['m'\]"),
        (lambda g, w, state: state.update(v=g) or g, r"set.* state\['v'\]"),
        (lambda g, w, state: state.pop("m"), r"removed state\['m'\]"),
    ],
)
def test_a_mistake_in_the_results_names_the_rule_and_the_key(script, message):
    with pytest.raises(PluginFailed, match=f"scripted {message}"):
        scripted(script).step({"w": [3, 4]})


@pytest.mark.parametrize("shapes", [{"step": ()}, {"a/b": ()}, {"m": 2}, {"m": (-1,)}])
def test_a_mistake_in_the_state_shapes_names_the_rule_and_the_key(shapes):
    with pytest.raises(PluginFailed, match=f"scripted .*'{next(iter(shapes))}'"):
        scripted(lambda g, w, state: g, shapes=shapes)


def test_its_state_cannot_have_the_name_of_another_groups_scalar():
    own = Scripted(name="scripted", script=print, shapes={"mu": (2,)})
    check_together([own, rule("adam")])
    with pytest.raises(Invalid, match=r"scripted and asgd cannot share a session.* mu"):
        check_together([own, rule("asgd")])


def test_options_that_change_the_shapes_restart_the_state_and_need_a_patch():
    run = Run(remembering())
    run.step(grads := next(gradients(1, "float64")))
    with pytest.raises(Invalid, match=r"other shapes.*PATCH"):
        run.plan(grads, override=remembering(copies=3))
    before = run.bits()
    run.reconfigure(remembering(maximize=True))
    assert run.bits() == before
    run.reconfigure(remembering(copies=3))
    assert run.bits() == Run(remembering(copies=3), params=run.params).bits()


def test_a_rule_needs_the_parameters_unless_it_says_otherwise():
    class Blind(Remembering):
        reads_params = False

    assert remembering().needs_params
    assert not Blind(name="blind").needs_params
    assert Blind(name="blind", weight_decay=0.1).needs_params


def test_the_listed_state_covers_a_rule_for_matrices_alone_and_options_that_are_off():
    class Rows(Remembering):
        centered: bool = False

        def state_shapes(self, shape):
            rows, _ = shape
            return {"gram": (rows, rows)} | ({"mean": (rows,)} if self.centered else {})

    assert Rows(name="rows").state_kinds() == {"gram": "summary", "mean": "summary"}
