"""Structures, memory layouts and ownership of the caller's arrays."""

from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest

from gradwire import Invalid, Rows
from tests.client.models import HALVING, MIXED, SMALL, bits, draw, run, start

Layer = namedtuple("Layer", "weight bias")

STRUCTURES = {
    "w": lambda a, b: a,
    "0 1": lambda a, b: [a, b],
    "0 2": lambda a, b: (a, None, b),
    "z a": lambda a, b: {"z": a, "a": b},
    "1 0": lambda a, b: {1: a, 0: b},
    "net.0.w net.1.0": lambda a, b: {"net": [{"w": a}, (b,)], "unused": {}},
    "fc.weight fc.bias": lambda a, b: {"fc": Layer(a, b)},
    "indices values": lambda a, b: {"indices": a, "values": b},
    "0": lambda a, b: [a],
}
REARRANGED = {
    "fortran": lambda a: np.array(a, order="F"),
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a,
    "strided": lambda a: np.stack([a, a], axis=-1)[..., 0],
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": lambda a: np.frombuffer(bytearray(b"x" + a.tobytes()), "f4", offset=1).reshape(
        a.shape
    ),
}


def each(change, tensors):
    return {name: change(array) for name, array in tensors.items()}


@pytest.mark.parametrize("names", STRUCTURES)
def test_results_have_the_callers_structure(client, names):
    def tree(scale):
        return STRUCTURES[names](scale * np.array([1.0, 2]), scale * np.array([[3.0]]))

    params = tree(1)
    session = client.create(params, optimizer=HALVING)
    assert session.layout.names == names.split()
    assert repr(session.params()) == repr(tree(1))
    session.update(params, tree(4))
    assert repr(params) == repr(tree(-1))
    attached = client.session(session.id)
    assert repr(attached.step(tree(2))) == repr(tree(-1))
    assert repr(attached.params()) == repr(tree(-2))


def test_lists_of_numbers_are_tensors(client):
    session = client.create({"w": [[1, 2]], "b": 3}, optimizer=HALVING)
    deltas = session.step({"w": [2, 4], "b": [6]})
    assert (deltas["w"].tolist(), deltas["b"].tolist()) == ([[-1, -2]], -3)
    assert client.create([1, 2], optimizer=HALVING).step([2, 4]).tolist() == [-1, -2]


def test_a_list_of_scalars_stays_a_list(client):
    session = client.create([np.array(1.0), np.array(2.0)], optimizer=HALVING)
    assert session.step([np.float64(2), 4.0]) == [-1, -2]


def test_flat_lists_follow_the_layouts_order(client):
    session, params = start(client, MIXED)
    session.update(list(params.values()), list(draw(MIXED, 1).values()))
    assert bits(params) == run(client, [1], MIXED)


def test_five_thousand_tensors_with_every_other_skipped(client):
    params = [np.zeros(2) for _ in range(5000)]
    session = client.create(params, optimizer=HALVING)
    session.update(params, [np.full(2, 2.0 * place) for place in range(5000)])
    session.update(params, [None, np.full(2, 2.0)] * 2500)
    assert [array[1] for array in params] == [-place - place % 2 for place in range(5000)]


@pytest.mark.parametrize("how", REARRANGED)
def test_any_memory_layout_gives_the_same_bits(client, how):
    params = each(REARRANGED[how], draw(MIXED, 0))
    session = client.create(params, optimizer={"name": "adamw", "lr": 0.01, "weight_decay": 0.1})
    for seed in 1, 2:
        session.update(params, each(REARRANGED[how], draw(MIXED, seed)))
    assert bits(each(lambda a: a.astype("f4"), params)) == run(client, [1, 2], MIXED)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int32])
def test_gradients_may_be_of_any_real_type(client, dtype):
    session, _ = start(client, MIXED, optimizer=HALVING)
    grads = draw(MIXED, 1, dtype) | {"c": np.ones((3, 3), np.float16)}
    for name, delta in session.step(grads).items():
        assert np.array_equal(delta, grads[name].astype(np.float32) / -2)


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [("ff", "float32"), ("ee", "float32"), ("fd", "float64"), ("fi", "float32"), ("ii", "float64")],
)
def test_the_session_takes_its_dtype_from_the_arrays(client, dtypes, expected):
    assert client.create([np.ones(2, dtype) for dtype in dtypes]).layout.dtype == expected


@pytest.mark.parametrize("wire", [None, "int8"])
def test_gradients_and_results_are_never_written_to(client, wire):
    shapes = {"w": (50_000,), "b": (3,)}
    session, params = start(client, shapes, wire=wire)
    grads = draw(shapes, 1)
    for array in grads.values():
        array.flags.writeable = False
    handed_out = [session.params(), {"view": session.step(grads)["w"][10:20]}]
    before = [bits(tensors) for tensors in handed_out]
    for seed in range(2, 8):
        session.step(draw(shapes, seed))
        session.update(params, grads)
    assert [bits(tensors) for tensors in handed_out] == before
    handed_out[0]["w"] += 1


def test_the_gradient_may_be_the_parameter_itself(client):
    params = np.full(50_000, 8.0)
    session = client.create(params, optimizer=HALVING)
    session.update(params, params)
    client.session(session.id).update(params, params)
    assert (params == 2).all()


def test_update_follows_arrays_that_are_swapped(client):
    session, params = start(client)
    session.update(params, draw(SMALL, 1))
    old, params["bias"] = params["bias"], params["bias"].copy()
    kept = old.copy()
    session.update(params, draw(SMALL, 2))
    assert (bits(params), old.tolist()) == (run(client, [1, 2]), kept.tolist())


@pytest.mark.parametrize("skipped", [{"b": None, "f": None}, {}])
def test_skipped_tensors_get_zero_deltas_and_no_decay(proxied, proxy, skipped):
    session, params = start(proxied, MIXED)
    grads = {name: array for name, array in draw(MIXED, 1).items() if name not in "bf"} | skipped
    deltas = session.fork().step(grads)
    assert "skip=1,6" in proxy.requests[-1]
    session.update(params, grads)
    assert (deltas["b"].shape, deltas["b"].any(), deltas["e"].all()) == ((90, 101), False, True)
    assert bits(params) == bits({name: a + deltas[name] for name, a in draw(MIXED, 0).items()})


def test_sparse_rows_come_back_in_the_form_they_were_sent(client):
    params = {"table": np.zeros((5, 2)), "bias": np.zeros(2)}
    session = client.create(params, optimizer=HALVING)
    rows = Rows([3, 1, 3], [[2, 2], [4, 4], [4, 6]])
    session.update(params, {"table": rows, "bias": np.ones(2)})
    assert params["table"].tolist() == [[0, 0], [-2, -2], [0, 0], [-3, -4], [0, 0]]
    assert bits(params) == bits(session.params())
    expected = Rows(np.array([1, 3]), np.array([[-2.0, -2], [-3, -4]]))
    assert repr(session.step({"table": rows})["table"]) == repr(expected)
    assert repr(session.step({"table": rows._asdict()})["table"]) == repr(expected._asdict())
    lone = client.create(np.zeros((5, 2)), optimizer=HALVING)
    assert repr(lone.step(rows)) == repr(expected)
    assert repr(lone.step(rows._asdict())) == repr(expected._asdict())


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (None, "'bias'.*missing"),
        ([1.0, 2, 3], "a list, not a NumPy array"),
        (np.zeros(3), "float64 and the session is float32"),
        (np.zeros(3, np.float16), "float16 and the session is float32"),
        (np.zeros((3, 1), np.float32), r"\[3, 1\], not \[3\]"),
        (np.frombuffer(bytes(12), np.float32), "read-only"),
        (np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (3,), (0,)), "broadcast"),
    ],
)
def test_update_refuses_parameters_before_it_sends(proxied, proxy, bias, message):
    session, params = start(proxied)
    with pytest.raises(Invalid, match=message):
        session.update(params | {"bias": bias}, draw(SMALL, 1))
    assert proxy.count("/step") == 0


def test_update_notices_an_array_that_became_read_only(client):
    session, params = start(client)
    session.update(params, draw(SMALL, 1))
    params["scale"].flags.writeable = False
    with pytest.raises(Invalid, match="read-only"):
        session.update(params, draw(SMALL, 2))
    assert bits(params) == bits(session.params())


def test_tied_parameters_are_refused_and_interleaved_ones_are_not(client):
    memory = np.zeros(6)
    session = client.create([memory[::2], memory[1::2]], optimizer=HALVING)
    with pytest.raises(Invalid, match="'0' and '1' share memory"):
        session.update([memory[:3], memory[2:5]], [np.ones(3)] * 2)
    session.update([memory[::2], memory[1::2]], [np.full(3, 2), np.full(3, 4)])
    assert memory.tolist() == [-1, -2] * 3


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"wieght": np.ones(12)}, "did you mean 'weight'"),
        ({"weight": np.ones((4, 3))}, "transposed"),
        ({"bias": np.ones(3, complex)}, "real numbers"),
        ({"bias": [[1], [2, 3]]}, "'bias' cannot be read as an array"),
        ({"bias": [1, None, 3]}, "real numbers"),
        ({"bias": {"rows": [1]}}, "`indices` and `values`"),
        ({"bias": np.array([1, np.nan, 3])}, "bias"),
        ({"bias": np.array([1, 1e300, 3])}, "bias"),
        (np.ones(16), "several tensors"),
        ({"bias": None}, "gradient"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_bad_gradient_is_named_and_changes_nothing(client, grads, message):
    session, params = start(client)
    with pytest.raises(Invalid, match=message):
        session.update(params, grads)
    session.update(params, draw(SMALL, 1))
    assert bits(params) == run(client, [1])


def test_names_that_collide_are_refused(client):
    with pytest.raises(Invalid, match=r"both named 'a\.b'"):
        client.create({"a.b": np.ones(1), "a": {"b": np.ones(1)}})


def test_a_masked_array_cannot_be_updated_in_place(client):
    session = client.create(np.zeros(2))
    with pytest.raises(Invalid, match="masked"):
        session.update(np.ma.array([0.0, 0.0], mask=[0, 1]), np.ones(2))


def test_an_update_after_loading_the_eval_view_is_back_on_the_servers_bits(client):
    params = np.ones(2)
    session = client.create(params, optimizer={"name": "sgd", "lr": 0.1}, ema=0.5)
    session.update(params, np.ones(2))
    session.load(params, "eval")
    assert not session.update(params, np.ones(2)).applied
    assert params.tolist() == session.params().tolist() == [0.9, 0.9]


def batch_norm():
    """As `state_dict` has it, and a mask."""
    stats = {"running_mean": np.zeros(2, np.float32), "num_batches_tracked": np.array(7)}
    return {"mask": np.array([True, False]), "weight": np.ones(2, np.float32), "bn": stats}


def test_integer_and_boolean_arrays_beside_floats_are_left_alone(client):
    params, expected = batch_norm(), batch_norm()
    session = client.create(params, optimizer=HALVING | {"weight_decay": 1})
    assert (session.layout.names, session.layout.dtype) == (["weight", "bn.running_mean"], "f4")
    session.update(params, {"weight": [3, 1]})
    expected["weight"][:] = -1, 0
    assert repr(params) == repr(session.params()) == repr(session.fork().params()) == repr(expected)
    session.set_params(params)
    client.session(session.id).load(attached := batch_norm())
    assert repr(attached) == repr(expected)
    deltas = session.step({"weight": [3, 1], "mask": np.zeros(2), "bn": {"running_mean": None}})
    params["mask"] += deltas["mask"]
    assert params["mask"].tolist() == [True, False]


@pytest.mark.parametrize("form", [dict, lambda pairs: [array for _, array in pairs]])
@pytest.mark.parametrize("order", ["nwb", "wnb", "wbn"])
def test_a_counter_may_stand_anywhere(client, form, order):
    def tree(w, b, n):
        arrays = {"w": np.float32([w]), "b": np.float32([b]), "n": np.array([n])}
        return form((name, arrays[name]) for name in order)

    session = client.create(params := tree(1, 2, 3), optimizer=HALVING)
    for _ in range(2):
        session.update(params, tree(2, 4, 0))
    assert repr(params) == repr(session.params()) == repr(tree(-1, -2, 3))
    assert repr(session.step(tree(2, 4, 0))) == repr(tree(-1, -2, 0))


def test_a_gradient_for_an_integer_array_is_refused_by_name(client):
    session = client.create(params := batch_norm())
    with pytest.raises(Invalid, match=r"'bn\.num_batches_tracked' holds integers"):
        session.update(params, {"weight": [1, 1], "bn": {"num_batches_tracked": np.array(1)}})
    with pytest.raises(Invalid, match="did you mean 'weight'"):
        session.update(params, {"wieght": np.array([1, 1]), "bn": {"running_mean": [1, 1]}})
    assert session.next_step == 0


@pytest.mark.parametrize(
    "params", [{"w": np.array([1, 2]), "b": np.array(3)}, {"w": np.array([1.0, 2]), "b": 3}]
)
def test_a_starting_point_in_whole_numbers_is_trained(client, params):
    session = client.create(params, optimizer=HALVING)
    session.step({"w": [1, 1], "b": 1})
    assert [array.tolist() for array in session.params().values()] == [[0.5, 1.5], 2.5]
