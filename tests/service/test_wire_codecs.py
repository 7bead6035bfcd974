"""Every codec, and a different one for each direction, between a caller and the real service."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire import Client
from tests.service.calls import (
    ADAMW,
    RAW,
    Session,
    bits,
    new_id,
    ok,
    open_file,
    random_tensors,
    refused,
)
from tests.service.wires import decode_body, encode_body
from tests.support.service import Service

SHAPES = {"a": (40, 30), "mean": (6,), "var": (6,), "b": (12, 5, 9), "c": (700,)}
BUFFERS, BUFFER_PLACES = ("mean", "var"), "1-2"
ORDERED = [{"name": name, "shape": shape} for name, shape in SHAPES.items()]
AVERAGED = [{"match": list(BUFFERS), "average": True}]
UNIT_SGD = {"name": "sgd", "lr": 1}
LOW_RANK, TOP_K = "low_rank;rank=3", "top_k;fraction=0.1"
DIRECTIONS = [
    *((label, label) for label in ("bfloat16", "int8", "int4", LOW_RANK, TOP_K)),
    (TOP_K, "int4"),
    ("int8", LOW_RANK),
    ("int4", None),
    (None, "int4"),
]


@pytest.fixture(params=DIRECTIONS, ids=lambda labels: "{}/{}".format(*labels))
def wire(request):
    return dict(zip(("up", "down"), request.param, strict=True))


def send(session, wire, grads, exact=(), **query):
    """A raw step, in bytes made from the docs."""
    query |= session.skip(grads) | ({"exact": BUFFER_PLACES} if exact else {})
    body = encode_body(grads, wire["up"], session.dtype, exact)
    return session.request(
        "POST", "/step", content=body, params=query, headers={"content-type": RAW}
    )


def step(session, wire, grads, exact=(), **query):
    """The deltas of the tensors that were sent, decoded as the docs say."""
    reply = ok(send(session, wire, grads, exact, **query))
    assert reply.headers.get("gradwire-wire") == wire["down"]
    if wire["down"]:
        assert reply.headers.get("gradwire-exact") == (BUFFER_PLACES if exact else None)
    shapes = {name: session.shapes[name] for name in grads}
    return decode_body(reply.content, shapes, wire["down"], session.dtype, exact)


def as_received(grads, wire, dtype):
    shapes = {name: grad.shape for name, grad in grads.items()}
    return decode_body(encode_body(grads, wire["up"], dtype), shapes, wire["up"], dtype)


def moved(params, deltas):
    return params | {name: params[name] + delta for name, delta in deltas.items()}


def flat(tensors):
    return np.concatenate([tensors[name].ravel() for name in SHAPES])


@pytest.mark.parametrize("exact", [(), BUFFERS], ids=["lossy", "exact"])
def test_the_caller_holds_the_services_bits_whatever_it_skips(create, replica, wire, dtype, exact):
    params = random_tensors(SHAPES, dtype, 0)
    groups = AVERAGED if exact else []
    session = create(params, dtype=dtype, wire=wire, optimizer=ADAMW, groups=groups)
    for number, skipped in enumerate([None, "a", None, "var", "b", "c", None]):
        grads = session.random(number + 1)
        grads.pop(skipped, None)
        params = moved(params, step(session, wire, grads, exact, step=number))
    assert bits(params) == bits(session.params()) == bits(session.on(replica).params())


def test_exact_may_have_spaces_as_skip_may(create):
    session = create(shapes=ORDERED, wire="int8")
    route, body = f"/step?exact=0,+1-{len(ORDERED) - 1}", flat(session.random(0)).tobytes()
    reply = ok(session.request("POST", route, content=body, headers={"content-type": RAW}))
    assert reply.headers["gradwire-exact"] == f"0-{len(ORDERED) - 1}"


def test_the_service_decodes_gradients_as_the_docs_say(create, wire, dtype):
    lossy, twin = (create(shapes=ORDERED, dtype=dtype, wire=w) for w in (wire, None))
    grads = lossy.random(0)
    step(lossy, wire, grads)
    twin.step(as_received(grads, wire, dtype), RAW)
    assert lossy.state().items() >= twin.state().items()


def test_the_service_sends_later_what_it_rounds_away(create, wire):
    session = create(random_tensors(SHAPES, "float64", 0, scale=0), wire=wire, optimizer=UNIT_SGD)
    grads = session.random(1)
    # A rate that changes keeps the deltas off the levels that the gradient was rounded to.
    rates = np.linspace(0.1, 1, 12)
    for lr in rates:
        step(session, wire, grads, lr=lr)
    saved = open_file(session.checkpoint())[0]
    carry = flat({name: saved[f"carry/{name}"] for name in SHAPES}) if wire["down"] else np.zeros(1)
    expected = -rates.sum() * flat(as_received(grads, wire, "float64"))
    assert flat(session.params()) + carry == pytest.approx(expected, abs=1e-9)
    assert carry.any() == bool(wire["down"])


def test_a_resend_a_replica_a_fork_and_a_checkpoint_give_the_same_bytes(
    http, replica, create, wire
):
    params = random_tensors(SHAPES, "float32", 0)
    session = create(params, dtype="float32", wire=wire, optimizer=ADAMW, groups=AVERAGED)
    step(session, wire, session.random(1), BUFFERS)
    twins = [session.fork(), Session.restore(http, session.checkpoint()), session.on(replica)]
    callers = [session, session, *twins]
    replies = [ok(send(each, wire, session.random(2), BUFFERS, step=1)) for each in callers]
    assert len({reply.content for reply in replies}) == 1


def test_sessions_go_on_with_the_same_bits_after_a_kill(second_service, replica, create):
    """The first service keeps each session hot, and the second must replay it."""
    wires = [{"up": up, "down": down} for up, down in DIRECTIONS]
    params = random_tensors(SHAPES, "float32", 0)
    settings = {"dtype": "float32", "optimizer": ADAMW, "groups": AVERAGED}
    twins = [[create(params, wire=wire, **settings) for _ in range(2)] for wire in wires]
    for number in range(4):
        if number == 3:
            second_service.kill()
            second_service.start()
        for wire, (steady, killed) in zip(wires, twins, strict=True):
            grads = steady.random(number + 1)
            deltas = [step(each, wire, grads, BUFFERS) for each in (steady, killed.on(replica))]
            assert bits(deltas[0]) == bits(deltas[1])
    assert all(steady.state() == killed.on(replica).state() for steady, killed in twins)


@pytest.mark.slow
def test_low_rank_is_replayed_to_the_same_bits_under_another_blas(redis, client):
    params = random_tensors({"w": (300, 400)}, "float32", 0)
    session = client.create(params, wire="low_rank", optimizer=ADAMW)
    for seed in range(1, 5):
        session.update(params, random_tensors({"w": (300, 400)}, "float32", seed))
    older_cpu = {"OPENBLAS_CORETYPE": "Nehalem"}
    with Service(redis=redis.url, env=older_cpu) as other, Client(other.url) as reader:
        assert bits(reader.session(session.id).params()) == bits(params)


def test_a_gradient_that_decodes_as_not_finite_is_refused(create, wire):
    session = create(shapes=ORDERED, dtype="float32", wire=wire)
    nbytes = len(encode_body(session.random(0), wire["up"], "float32"))
    with session.unchanged():
        body, headers = b"\xff" * nbytes, {"content-type": RAW}
        refused(session.request("POST", "/step", content=body, headers=headers), 422, "'a'")


@pytest.mark.parametrize("up", [LOW_RANK, TOP_K])
def test_a_codec_of_whole_tensors_is_refused_in_several_parts(create, up):
    session = create(shapes=ORDERED, dtype="float32", wire={"up": up})
    query, headers = {"step": 0, "part_size": 256}, {"content-type": RAW}
    part = session.request("PUT", "/parts/u/0", content=bytes(136), params=query, headers=headers)
    refused(part, 422, up.partition(";")[0], "parts")


def test_the_setting_is_shown_with_its_defaults(create):
    session = create(shapes=ORDERED, wire={"up": "Top_K", "down": {"name": "int4"}})
    assert session.show()["wire"] == {"up": {"name": "top_k", "fraction": 0.02}, "down": "int4"}


def test_the_client_sends_later_what_it_rounds_away(client, wire):
    params = random_tensors(SHAPES, "float64", 0, scale=0)
    session = client.create(params, wire={"up": wire["up"]}, optimizer=UNIT_SGD)
    grads = random_tensors(SHAPES, "float64", 1)
    for _ in range(12):
        session.update(params, grads)
    unsent = session.rounding_error if wire["up"] else np.zeros(1)
    assert flat(params) - unsent == pytest.approx(-12 * flat(grads), abs=1e-9)
    assert unsent.any() == bool(wire["up"])


@pytest.mark.parametrize("parts", [False, True], ids=["whole", "parts"])
def test_the_clients_buffers_are_exact_while_the_rest_is_lossy(service, wire, dtype, parts):
    shapes = SHAPES | {"large": (600, 500)}
    lossy, lossless = (random_tensors(shapes, dtype, 0) for _ in range(2))
    settings = {"optimizer": UNIT_SGD, "groups": AVERAGED}
    with Client(service.url, parts=parts) as client:
        session = client.create(lossy, wire=wire, **settings)
        twin = client.create(lossless, **settings)
        for seed in 1, 2, 3:
            grads = random_tensors(shapes, dtype, seed) | ({"a": None} if seed == 2 else {})
            session.update(lossy, grads)
            twin.update(lossless, grads)
        assert bits(lossy) == bits(session.params())
    same = {name for name in shapes if np.array_equal(lossy[name], lossless[name])}
    assert same >= {*BUFFERS}
    assert not same & {"a", "b", "large"}


def test_sync_workers_hold_the_same_bits_and_exact_buffers(client, wire):
    settings = {"id": new_id(), "workers": {"mode": "sync", "count": 2}, "groups": AVERAGED}

    def work(rank, settings):
        params = random_tensors(SHAPES, "float32", 0)
        session = client.create(params, worker=rank, optimizer=ADAMW, **settings)
        for number in range(4):
            grads = random_tensors(SHAPES, "float32", 10 * rank + number + 1)
            session.update(params, grads | ({"b": None} if number == rank else {}), weight=rank + 1)
        return bits(params), bits(session.params())

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(work, range(2), [settings | {"wire": wire}] * 2)
        (lossless, _), _ = pool.map(work, range(2), [settings | {"id": new_id()}] * 2)
    assert first[0] == first[1] == second[0]
    same = {name for name in SHAPES if first[0][name] == lossless[name]}
    assert same >= {*BUFFERS}
    assert not same & {"a", "b"}
