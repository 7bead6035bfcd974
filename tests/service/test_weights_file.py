"""A session from a plain safetensors file, with its settings in the query string."""

import io
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.service.calls import RAW, SAFETENSORS, bits, new_id, ok, refused

WEIGHTS = {
    "fc.weight": np.arange(6, dtype=np.float16).reshape(2, 3) / 8,
    "fc.bias": np.array([0.5, -1.5], ml_dtypes.bfloat16),
    "scale": np.array(3, np.float32),
    "unused": np.zeros((0, 4), np.float32),
}
BUFFERS = {"bn.num_batches_tracked": np.array(7), "mask": np.eye(2, dtype=bool)}
FILE = safetensors.numpy.save(WEIGHTS | BUFFERS, {"format": "pt"})


@pytest.fixture
def post(http):
    made = set()

    def post(query="", file=FILE, kind=SAFETENSORS, **headers):
        headers["Content-Type"] = kind
        reply = http.post(f"/v1/sessions?{query}", content=file, headers=headers)
        if reply.is_success:
            made.add(reply.json()["id"])
        return reply

    yield post
    for id in made:
        http.delete(f"/v1/sessions/{id}")


def params_of(http, id):
    reply = http.get(f"/v1/sessions/{id}/params", headers={"Accept": SAFETENSORS})
    return safetensors.numpy.load(ok(reply).content)


def converted(tensors, dtype):
    return {name: array.astype(dtype) for name, array in tensors.items()}


@pytest.mark.parametrize("kind", [SAFETENSORS, RAW])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_floats_become_a_session_that_takes_raw_steps(http, post, kind, is_chunked):
    file = iter([FILE[:5], FILE[5:50], FILE[50:]]) if is_chunked else FILE
    shown = ok(post("optimizer=sgd&lr=0.5", file, kind), 201).json()
    assert [tensor["name"] for tensor in shown["layout"]] == sorted(WEIGHTS)
    assert bits(params_of(http, shown["id"])) == bits(converted(WEIGHTS, "float32"))
    gradient, path = np.ones(9, np.float32).tobytes(), f"/v1/sessions/{shown['id']}/step"
    reply = ok(http.post(path, content=gradient, headers={"Content-Type": RAW}))
    assert np.frombuffer(reply.content, np.float32).tolist() == [-0.5] * 9


def test_the_dtype_loses_nothing_unless_it_is_given(http, post):
    wide = WEIGHTS | {"fine": np.array([0.1])}
    for query, dtype in [("", "float64"), ("dtype=float32", "float32")]:
        id = ok(post(query, safetensors.numpy.save(wide)), 201).json()["id"]
        assert bits(params_of(http, id)) == bits(converted(wide, dtype))


@pytest.mark.parametrize(
    "query",
    [
        "lr=1e-02&weight_decay=0.25&optimizer=AdamW&clip.norm=1e+01&accumulate=2",
        'optimizer={"name":"adamw","lr":0.01,"weight_decay":0.25}&clip={"norm":1e+01}&accumulate=2',
        "optimizer.lr=0.01&optimizer=%7B%22name%22%3A+%22adamw%22%7D&optimizer.weight_decay=.25"
        "&clip%2Enorm=10&accumulate=2",
    ],
)
def test_settings_may_be_words_json_or_dotted_keys(post, query):
    shown = ok(post(query), 201).json()
    wanted = {"name": "adamw", "lr": 0.01, "weight_decay": 0.25}
    assert shown["optimizer"].items() >= wanted.items()
    assert (shown["clip"]["norm"], shown["accumulate"]) == (10, 2)


def test_a_rate_alone_goes_to_the_default_optimizer_and_an_id_stays_text(post):
    shown = ok(post("lr=0.25&id=1e5"), 201).json()
    assert (shown["id"], shown["optimizer"]["name"], shown["lr"]) == ("1e5", "adam", 0.25)


def test_a_mask_of_floats_can_be_left_out(post):
    masks = {f"h.{n}.mask": np.float32([0, -np.inf]) for n in range(2)}
    file = safetensors.numpy.save(WEIGHTS | masks)
    refused(post("", file), 422, "h.0.mask", "exclude")
    for exclude in ("*.mask,scale", '["*.mask","scale"]'):
        shown = ok(post(f"exclude={exclude}", file), 201).json()
        assert {tensor["name"] for tensor in shown["layout"]} == WEIGHTS.keys() - {"scale"}


def test_the_same_shapes_and_settings_join_in_any_order(http, post, create):
    session = create(converted(WEIGHTS, "float32") | {"scale": np.float32(9)}, dtype="float32")
    assert ok(post(f"id={session.id}")).json()["layout"] == session.created["layout"]
    assert params_of(http, session.id)["scale"] == 9
    refused(post(f"id={session.id}&lr=5"), 409, "optimizer.lr")
    refused(post(f"id={session.id}&exclude=scale"), 409, "scale")


def test_a_resend_with_a_key_finds_the_same_session(post):
    key = {"Idempotency-Key": new_id()}
    first, again = (ok(post("lr=0.1", **key), 201).json() for _ in range(2))
    assert first["id"] == again["id"]
    refused(post("lr=0.2", **key), 422, "Idempotency-Key")
    other = safetensors.numpy.save(WEIGHTS | BUFFERS | {"scale": np.array(4, np.float32)})
    refused(post("lr=0.1", other, **key), 422, "Idempotency-Key")


def test_the_same_file_can_be_put_as_params_and_is_no_checkpoint(http, post):
    path = f"/v1/sessions/{ok(post(), 201).json()['id']}"
    headers = {"Content-Type": SAFETENSORS}
    assert ok(http.put(f"{path}/params", content=FILE, headers=headers)).json()["applied"]
    reply = http.put(f"{path}/checkpoint", content=FILE, headers=headers)
    refused(reply, 422, "POST them to /v1/sessions", "gradwire create")
    refused(post("", http.get(f"{path}/checkpoint").content), 422, "/checkpoint", "gradwire import")


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("optimiser=sgd", "optimizer"),
        ("optimizer=adamm", "adam"),
        ("optimizer=sgd&betas=[0.9,0.99]", "betas"),
        ("lr=fast", "optimizer.lr"),
        ("lr=1&lr=2", "twice"),
        ("dtype=float16", "float32"),
        ("shapes={}", "The file gives"),
        ("id=a/b", "cannot be used"),
        ("exclude=fc.wieght", "fc.weight"),
        ("exclude=*", "leaves no tensor"),
        ("exclude=" + "*," * 101, "100 entries"),
        ("a." * 2000 + "b=1", "no setting"),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_in_the_query_is_named(post, query, words):
    refused(post(query), 422, words)


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return file.getvalue()


@pytest.mark.parametrize(
    ("words", "status", "file"),
    [
        ("zip archive", 400, zipped()),
        ("pickle", 400, pickle.dumps({"weight": [1.0]}, 2)),
        ("sharded", 400, json.dumps({"metadata": {}, "weight_map": {}}, indent=2).encode()),
        ("git lfs pull", 400, b"version https://git-lfs.github.com/spec/v1\nsize 1\n"),
        ("web page", 400, b"<!DOCTYPE html>"),
        ("truncated", 400, b""),
        ("truncated", 400, FILE[:20]),
        ("--data-binary", 400, FILE[:-1]),
        ("too long", 400, FILE + b" "),
        ("no tensor of floats", 422, safetensors.numpy.save(BUFFERS)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(post, words, status, file):
    refused(post("", file), status, words)
    assert post("", iter([file])).status_code == status


def test_without_its_content_type_the_caller_is_told_which_to_set(post):
    refused(post("id=x", kind="application/x-www-form-urlencoded"), 422, SAFETENSORS)
    refused(post("", kind="application/x-www-form-urlencoded"), 400, "Content-Type")
