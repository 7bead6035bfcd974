"""A plug-in's kernel gives what its Python does, however that is written."""

import numpy as np
import pytest

from gradwire import Conflict, Invalid
from gradwire_service.optim.plugins.source import ReplayedCode
from tests.machine.journal import Journal, created, gradient_step
from tests.plugins.files import HEAVY_BALL, loaded, write

pytestmark = pytest.mark.slow

MATHS = """
    print("A plug-in may print.")

    class Maths(KernelRule):
        name: Literal["maths"] = "maths"
        which: int = 0
        keeps: bool = True

        @property
        def slots(self):
            return (Slot("cube", used=self.keeps),)

        def coefficients(self, at):
            return self.which, 1.8 * (at.step + 1) ** -1 * 1.0**at.step

        @staticmethod
        def update(coefficients, g, w, state):
            which, decay = coefficients
            if which == 0:
                return math.exp(g), state
            if which == 1:
                return math.log(g), state
            if which == 2:
                return g**2 + abs(g) ** 0.5 + abs(g) ** -0.3 + math.pow(g, 3.0) + decay, state
            return 0, (1.0 * g * g * g,)
"""
RNG = np.random.default_rng(0)


@pytest.fixture(scope="module", autouse=True)
def maths(tmp_path_factory):
    with loaded(write(tmp_path_factory.mktemp("plugins") / "my_maths.py", MATHS)):
        yield


def deltas_for(gradient, dtype="float64", **options):
    shapes, optimizer = {"w": [len(gradient)]}, {"name": "maths", **options}
    journal = Journal(created(shapes=shapes, dtype=dtype, optimizer=optimizer))
    return journal.run(gradient_step(journal.live, gradient)).vector.packed.values


@pytest.mark.parametrize(
    ("which", "values", "function"),
    [
        (0, np.r_[RNG.uniform(-700, 709, 500), RNG.normal(size=500), 0, -1e9], np.exp),
        (1, np.r_[np.exp(RNG.uniform(-700, 300, 500)), RNG.uniform(0.5, 2, 500), 1], np.log),
        (2, RNG.normal(size=500) / 2, lambda g: g**2 + abs(g) ** 0.5 + abs(g) ** -0.3 + g**3 + 0.9),
    ],
)
def test_our_exp_log_and_powers_are_numpys(which, values, function):
    np.testing.assert_allclose(deltas_for(values, which=which), function(values), rtol=1e-14)


@pytest.mark.parametrize(("which", "value"), [(0, 710.0), (0, 1e9), (1, -1.0), (1, 0.0)])
def test_a_result_that_is_not_finite_is_refused(which, value):
    with pytest.raises(Invalid, match="overflow"):
        deltas_for([value], which=which)


def test_overflow_is_seen_although_a_literal_widens_the_arithmetic():
    assert deltas_for([1e12], "float32", which=3) == 0
    with pytest.raises(Invalid, match="overflow float32"):
        deltas_for([1e14], "float32", which=3)


def test_an_option_may_switch_a_slot_off():
    assert deltas_for([1e14], "float32", which=3, keeps=False) == 0


def test_a_rule_that_reads_the_parameters_needs_them(tmp_path):
    with loaded(write(tmp_path / "my_reader.py", HEAVY_BALL.replace("[0], g)", "[0], g + w)"))):
        state = created(optimizer="heavy")
        state.ledger.has_params = False
        with pytest.raises(Conflict, match="needs the parameters"):
            Journal(state).run(gradient_step(state, [1.0]))


EDITS = {
    "PULL = 0.5": ("PULL = 0.6", True),
    "* m + g": ("* m - g", True),
    "at.lr * self": ("at.lr / self", True),
    'Slot("m")': ('Slot("m", fill=1)', True),
    "float = 1.0": ("float = 2.0", False),
    "(m, g):\n": ("(m, g, *, k=PULL):\n", True),
    "m = pulled": ('"""Words."""\n            # More.\n            m  =  pulled', False),
    "(m, g):": ("(m: float, g) -> float:", False),
    "    def pulled": ("    m = UNUSED = 3\n\n    def pulled", False),
}


@pytest.mark.parametrize("old", EDITS, ids=repr)
def test_the_digest_follows_all_that_a_replay_runs_and_no_more(tmp_path, old):
    digests, (new, matters) = [], EDITS[old]
    for name, source in ("before", HEAVY_BALL), ("after", HEAVY_BALL.replace(old, new)):
        file = write(tmp_path / f"{name}.py", source)
        exec(compile(file.read_text(), file, "exec"), scope := {"__name__": name})
        digests.append(ReplayedCode(scope["HeavyBall"]).digest)
    assert (digests[0] != digests[1]) == matters
