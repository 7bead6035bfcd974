"""Any input to a decoder gives a right result or a refusal, and what we write reads back."""

import copy
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradwire.protocol import packing
from gradwire.protocol import safetensors as ours
from gradwire.protocol.layout import Layout
from gradwire_service.api import json_text
from gradwire_service.api.encodings import json as json_tensors
from tests.operations import properties, samples

pytestmark = pytest.mark.slow

WORDS = ["w", "b", "s", "indices", "values", "0", "NaN", "", "\ud800", "__indices__.w", "F32"]
EDGES = [0, 1, -1, 2, 2**31, 2**52, 2**63, 10**400, 1e308, -1e308, 5e-324, 0.5, True, None]
names = st.sampled_from(WORDS) | st.text(max_size=4)
scalars = st.sampled_from(EDGES) | st.integers() | st.floats() | names
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3)
)
shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])


def named(tensors):
    return st.dictionaries(st.text(min_size=1, max_size=4), tensors, min_size=1, max_size=3)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    stop = draw(st.sampled_from([start, start + 1, start + 8, len(data)]))
    return data[:start] + draw(st.binary(max_size=8)) + data[stop:]


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@st.composite
def edited(draw, document):
    """The document with a value changed or removed, at any depth."""
    document = copy.deepcopy(document)
    parent, key = draw(st.sampled_from(list(places(document))))
    if draw(st.integers(0, 5)) == 5:
        del parent[key]
    else:
        parent[key] = draw(st.sampled_from([*EDGES, [], {}]) | documents)
    return document


@given(st.dictionaries(names, documents, max_size=3), encodings, st.data())
def test_any_json_whole_or_damaged(document, encoding, data):
    text = json.dumps(document).encode(encoding)
    properties.check_json(text)
    properties.check_json(data.draw(damaged(text)))


@given(st.sampled_from([32, 64]), encodings, st.data())
def test_tensors_written_as_json_read_back_bit_for_bit(width, encoding, data):
    finite = st.floats(width=width, allow_nan=False, allow_infinity=False)
    tensors = data.draw(named(arrays.arrays(f"float{width}", shapes, elements=finite)))
    layout = Layout({name: tensor.shape for name, tensor in tensors.items()}, f"float{width}")
    packed = packing.pack(layout, tensors)

    text = json_tensors.dumps(json_tensors.write_named(packed)).decode()
    read = json_tensors.read_named(json_text.read_object(text.encode(encoding)), "grads")

    assert packing.pack(layout, read).values.tobytes() == packed.values.tobytes()


@given(named(arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?"]), shapes)))
def test_safetensors_agree_with_their_library_both_ways(tensors):
    def exactly(named):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in named.items()}

    assert exactly(ours.load(safetensors.numpy.save(tensors))[0]) == exactly(tensors)
    assert exactly(safetensors.numpy.load(b"".join(ours.dump(tensors)))) == exactly(tensors)


@pytest.fixture(scope="module")
def files(http):
    return samples.make_checkpoints(http)


@settings(max_examples=150)
@given(st.data())
def test_any_safetensors_file_with_an_edited_header_or_damage(files, data):
    file = data.draw(st.sampled_from(files))
    end = 8 + ours.header_size(file)
    header = json.dumps(data.draw(edited(json.loads(file[8:end])))).encode()
    for bad in (len(header).to_bytes(8, "little") + header + file[end:], data.draw(damaged(file))):
        properties.check_safetensors(bad)
        properties.check_checkpoint(bad)


@settings(max_examples=200, phases=[Phase.generate])  # Shrinking would take minutes.
@given(st.data())
def test_an_edited_checkpoint_is_refused_or_makes_a_session_that_works(files, http, data):
    tensors, metadata = samples.take_apart(data.draw(st.sampled_from(files)))
    part = data.draw(st.sampled_from(["ledger", "ledger", "settings", "tensors"]))
    if part == "tensors":
        name = data.draw(st.sampled_from(sorted(tensors)))
        shape = st.just(tensors.pop(name).shape) | shapes
        others = arrays.arrays(st.sampled_from([np.float64, np.int64, np.bool_]), shape)
        tensors |= data.draw(st.just({}) | st.fixed_dictionaries({name: others}))
    else:
        metadata[part] = data.draw(edited(metadata[part]))
    file = samples.put_together(tensors, **{k: json.dumps(v) for k, v in metadata.items()})
    properties.check_checkpoint(file)

    path = "/v1/sessions/edited-checkpoint"
    http.delete(path)
    if (imported := http.put(f"{path}/checkpoint", content=file)).is_client_error:
        assert http.get(path).status_code == 404
        return
    if (session := imported.raise_for_status().json())["ttl_seconds"]:
        return  # It may be gone already.
    if session["workers"]:  # The edit may have added workers to wait for.
        http.patch(path, json={"workers": {"timeout_seconds": 0.001}}).raise_for_status()
    for reply in [
        http.post(f"{path}/step", json={"step": session["step"], **samples.STEP}),
        http.post(f"{path}/metric", json={"value": 2}),
        http.get(f"{path}/params?view=eval"),
    ]:
        assert reply.status_code < 500 or "missing" in reply.json(), reply.text
    for route in ("", "/history", "/checkpoint"):
        http.get(path + route).raise_for_status()
