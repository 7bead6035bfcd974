"""The same walk under a lossy wire, beside a plain `Session` that nothing disturbs."""

import jax
import jax.numpy as jnp
import numpy as np

from gradwire.checkpoint import Checkpoint
from tests.jax_adapter.models import OPTIONS
from tests.jax_adapter.walk import Expected, Walk, rate, widened

LOW_RANK, TOP_K = {"name": "low_rank", "rank": 1}, {"name": "top_k", "fraction": 0.1}
WIRES = ["int4", {"up": TOP_K, "down": LOW_RANK}, LOW_RANK, TOP_K, {"up": "int4", "down": "int8"}]


class LossyWalk(Walk):
    """An `Expected` has that session's checkpoint as its state, and must match bit for bit."""

    shapes = {"b": (), "w": (12, 10)}  # noqa: RUF012

    def choose_settings(self, seed):
        super().choose_settings(seed)
        self.types = dict.fromkeys(self.shapes, jnp.float32)
        self.settings |= {"dtype": "float32", "wire": WIRES[seed % len(WIRES)]}

    def begin(self):
        params, rule = widened(self.params), OPTIONS | {"name": "adamw"}
        twin = self.onlooker.create(params, optimizer=rule, **self.settings)
        self.expected, self.is_stored = Expected(params, twin.checkpoint(), 0), not self.stored
        twin.delete()

    def update(self):
        self.error_before = jax.device_get(self.state.error)
        super().update()

    def save(self):
        """A jump to the session's weights rounds. A later run goes on from the bits it loads."""
        super().save()
        if self.is_stored:
            expected = self.expected._replace(params=widened(self.params))
            self.saves[-1] = self.saves[-1]._replace(expected=expected)

    def after(self, grads):
        """The error goes with the caller's state, so a restart without one has none."""
        params, checkpoint, calls = self.expected
        twin = self.onlooker.restore(checkpoint)
        weights = twin.params()
        twin.feedback = self.error_before.feedback(twin.layout)
        if not all(np.array_equal(weights[name], params[name]) for name in params):
            self.tally["errors dropped"] += twin.feedback is not None
            twin.set_params(weights := {name: np.array(array) for name, array in params.items()})
        self.tally["errors carried"] += twin.feedback is not None
        twin.update(weights, widened(grads), lr=rate(calls // self.accumulate))
        expected = Expected(weights, twin.checkpoint(), calls + 1)
        twin.delete()
        return expected

    def assert_matches(self, found, expected):
        assert self.optimizer.count(self.state) == expected.calls
        np.testing.assert_equal(found.params, expected.params)
        self.assert_near(self.params, expected.params)  # A jump to the session's weights rounds.
        theirs = Checkpoint.read(expected.state)
        if not all(np.array_equal(theirs.params[n], array) for n, array in found.params.items()):
            return  # The parameters were uploaded after that checkpoint, with no update since.
        session = self.optimizer.session(self.state)
        saved = Checkpoint.read(session.checkpoint()).entries
        feedback = jax.device_get(self.state.error).feedback(session.layout)
        in_state = feedback.entries(session.layout, None) if feedback else {}
        np.testing.assert_equal(saved, found.entries | in_state)
        np.testing.assert_equal(saved, theirs.entries if feedback else found.entries)
