"""Under a lossy wire, a resume has the bits of a run that was never stopped."""

import pickle
import uuid

import jax
import pytest

from gradwire.jax import LossyState, RemoteState, remote
from tests.jax_adapter.models import OPTIONS, assert_same, batches, eagerly, flat, network, train

pytestmark = pytest.mark.slow

DATA = batches(6)
# The spike makes the clip cut the rounding error, by the norm of the gradient before it.
DATA[3] *= 40
LOW_RANK, TOP_K = {"name": "low_rank", "rank": 1}, {"name": "top_k", "fraction": 0.1}
WIRES = {"int4": "int4", "low_rank": LOW_RANK, "each way": {"up": TOP_K, "down": "int8"}}


@pytest.fixture
def script(client):
    def script(wire, id=None, **options):
        settings = OPTIONS | {"wire": wire, "clip": {"norm": 0.01}} | options
        return remote("adamw", client=client, id=id, **settings)

    return script


@pytest.mark.parametrize("wire", WIRES.values(), ids=WIRES)
@pytest.mark.parametrize("loads", [False, True])
def test_a_saved_state_restores_the_rounding_error(script, wire, loads):
    calm, id = eagerly(script(wire), DATA)[0], uuid.uuid4().hex
    saved = pickle.dumps(jax.device_get(eagerly(script(wire, id), DATA[:3])))
    params, state = pickle.loads(saved)
    optimizer = script(wire, id)
    if loads:
        optimizer.init(network(7))
        params = optimizer.load(state, network(7))
    assert_same(eagerly(optimizer, DATA[3:], (params, state))[0], calm)


def test_a_worker_resumes_in_float64_under_jit(script):
    options = {"dtype": "float64", "workers": {"mode": "async"}, "worker": "a"}
    calm, id = train(script("int4", **options), DATA)[0], uuid.uuid4().hex
    saved = jax.device_get(train(script("int4", id, **options), DATA[:3]))
    optimizer = script("int4", id, **options)
    optimizer.init(network(7))
    assert_same(train(optimizer, DATA[3:], saved)[0], calm)


@pytest.mark.parametrize("wire", ["int8", *WIRES.values()], ids=["int8", *WIRES])
def test_a_checkpoint_restores_it_from_a_handle_of_any_age(script, wire, tmp_path):
    calm, optimizer = eagerly(script(wire), DATA)[0], script(wire)
    carry = network(), optimizer.init(network())
    session = optimizer.session(carry[1])
    carry = eagerly(optimizer, DATA[:3], carry)
    session.save(tmp_path / "run")
    eagerly(optimizer, DATA[:1], carry)

    optimizer = script(wire)
    state = optimizer.restore(optimizer.init(network(7)), tmp_path / "run")
    carry = optimizer.load(state, network(7)), state
    if wire != "int8":  # The restored state has it too, for yet another process.
        optimizer = script(wire)
    assert_same(eagerly(optimizer, DATA[3:], carry)[0], calm)


@pytest.mark.parametrize("inits", [False, True])
def test_a_new_process_saves_it_before_and_after_its_first_update(script, inits):
    calm, id = eagerly(script("int4"), DATA)[0], uuid.uuid4().hex
    carry = jax.device_get(eagerly(script("int4", id), DATA[:3]))
    optimizer = script("int4", id)
    if inits:
        optimizer.init(network(7))
    session = optimizer.session(carry[1])
    files = {3: session.checkpoint()}
    eagerly(optimizer, DATA[3:4], carry)
    files[4] = session.checkpoint()
    for done, file in files.items():
        optimizer = script("int4")
        state = optimizer.restore(optimizer.init(network(7)), file)
        carry = optimizer.load(state, network(7)), state
        assert_same(eagerly(optimizer, DATA[done:], carry)[0], calm)


def test_other_parameters_drop_it(script):
    def go_on(parameters_are_other, has_error):
        params, state = eagerly(script("int4"), DATA[:3])
        if not has_error:
            state = state._replace(error=jax.tree.map(lambda field: 0 * field, state.error))
        carry = network(7) if parameters_are_other else params, state
        return flat(eagerly(script("int4"), DATA[4:], carry)[0]).tolist()

    assert go_on(False, has_error=True) != go_on(False, has_error=False)
    assert go_on(True, has_error=True) == go_on(True, has_error=False)


def test_the_state_grows_only_for_a_wire_that_is_new_and_rounds_gradients(script):
    for wire in None, "int8", "bfloat16", {"down": "int4"}:
        assert type(script(wire).init(network())) is RemoteState
    assert type(script({"up": "int8"}).init(network())) is LossyState
