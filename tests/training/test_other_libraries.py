"""The tables in docs/choosing.md, row by row, against the libraries themselves."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "choosing.md").read_text("utf-8")
LR = 0.125
START = np.linspace(-1, 2, 10).reshape(2, 5)
# Each parameter has gradients of its own size, down to where the place of eps matters.
SIZES = 0.1 ** np.arange(10).reshape(2, 5)
GRADIENTS = np.random.default_rng(0).standard_normal((30, 2, 5)) * SIZES


def rows(library):
    section = PAGE.split(f"### {library}\n")[1].split("###")[0]
    found = re.findall(r"^\| `(.+)` \| `(\{.+\})` \|$", section, re.MULTILINE)
    assert len(found) == section.count("(lr")
    return [pytest.param(call, json.loads(ours), id=call) for call, ours in found]


def through_the_service(create, optimizer):
    w = START.copy()
    session = create(w, optimizer=optimizer | {"lr": LR})
    for gradient in GRADIENTS:
        session.update(w, gradient)
    return w


@pytest.fixture
def float64_jax():
    import jax

    with jax.enable_x64(True):
        yield


def through_optax(call):
    import optax

    theirs, w = eval(call, vars(optax) | {"lr": LR}), START
    state = theirs.init(w)
    for gradient in GRADIENTS:
        delta, state = theirs.update(gradient, state, w)
        w = w + np.asarray(delta)
    return w


@pytest.mark.parametrize(("call", "ours"), rows("Optax"))
def test_optax(create, float64_jax, call, ours):
    assert through_the_service(create, ours) == pytest.approx(through_optax(call), abs=1e-12)


@pytest.mark.parametrize("name", ["amsgrad", "nadam", "radam", "adafactor"])
def test_the_rules_that_optax_defines_otherwise(create, float64_jax, name):
    nearest = {"name": "adam", "amsgrad": True} if name == "amsgrad" else {"name": name}
    assert abs(through_the_service(create, nearest) - through_optax(f"{name}(lr)")).max() > 1e-3


@pytest.mark.parametrize(("call", "ours"), rows("Keras"))
def test_keras(create, monkeypatch, tmp_path, call, ours):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    monkeypatch.setenv("KERAS_X64_MODE", "explicit_x64")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    theirs = eval(call, vars(keras.optimizers) | {"lr": LR})
    w = keras.Variable(START, dtype="float64")
    for gradient in GRADIENTS:
        theirs.apply([keras.ops.convert_to_tensor(gradient)], [w])
    assert through_the_service(create, ours) == pytest.approx(w.numpy(), abs=1e-12)
