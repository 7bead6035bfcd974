"""Rules whose state is more than moments, in an Optax loop."""

import optax
import pytest

from gradwire.jax import remote
from tests.jax_adapter.models import assert_close, assert_same, batches, loss, network, train

pytestmark = pytest.mark.slow

DATA = batches(40)


def test_prodigy_matches_optaxs(client):
    ours = remote("prodigy", client=client, d0=1e-3, use_bias_correction=True, weight_decay=0.1)
    theirs = optax.contrib.prodigy(estim_lr0=1e-3, weight_decay=0.1)
    params, state = train(theirs, DATA[:15])
    assert state.estim_lr > 2e-3
    assert_close(train(ours, DATA[:15])[0], params)


def test_soap_trains_alike_in_one_run_and_in_two(client):
    optimizer = remote("soap", client=client, lr=0.03, precondition_frequency=3)
    params, _ = train(optimizer, DATA)
    assert_same(train(optimizer, DATA[20:], train(optimizer, DATA[:20]))[0], params)
    examples = DATA.reshape(-1, 4)
    assert loss(params, examples) < loss(network(), examples) / 2
