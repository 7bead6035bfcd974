"""The protocol over plain HTTP, written from docs/protocol.md and without the Python client."""

import json
import secrets
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import safetensors.numpy

from tests.service.wires import decode_wire, encode_wire

JSON = "application/json"
RAW = "application/octet-stream"
SAFETENSORS = "application/x-safetensors"
ENCODINGS = (JSON, RAW, SAFETENSORS)
DTYPES = ("float32", "float64")
INDICES = "__indices__."
SGD = {"name": "sgd", "lr": 0.1}
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1}

_TEXT_HEADERS = ("stamp", "reason", "body", "basis", "wire", "skip")


class Rows(NamedTuple):
    indices: np.ndarray
    values: np.ndarray


def new_id():
    return secrets.token_hex(8)


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response


def refused(response, status, *mentions, code=None):
    """The response is a problem with this status, and its detail has all these words."""
    problem = ok(response, status).json()
    assert response.headers["content-type"] == "application/problem+json"
    assert problem["status"] == status
    assert problem["title"]
    assert problem["type"].startswith(f"urn:gradwire:{code or ''}")
    for words in mentions:
        assert words in problem["detail"]
    return problem


def random_tensors(shapes, dtype, seed, scale=1.0):
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(scale * random.standard_normal(shape), dtype)
        for name, shape in shapes.items()
    }


def bits(tensors):
    """In a form that `==` compares exactly."""
    return {
        name: bits(t._asdict()) if isinstance(t, Rows) else (t.dtype.name, t.shape, t.tobytes())
        for name, t in tensors.items()
    }


def without_traffic(shown):
    """A description, less what each replica tells the others only once a second."""
    return shown | {"bytes_in": None, "bytes_out": None}


def open_file(file):
    """A safetensors file's arrays and metadata."""
    header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
    return safetensors.numpy.load(file), header.get("__metadata__", {})


def header_fields(response):
    """Those of the step. The settings' digest tells of the session, and has no twin in JSON."""
    fields = {}
    for header, text in response.headers.items():
        if (name := header.removeprefix("gradwire-")) not in (header, "settings"):
            value = unquote(text) if name in _TEXT_HEADERS else json.loads(text)
            fields[name.replace("-", "_")] = value
    return fields


def _query(fields):
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()}


def _listed(tensor):
    if isinstance(tensor, Rows):
        return {key: _listed(array) for key, array in tensor._asdict().items()}
    return np.asarray(tensor).tolist()


class Session:
    """One session on one replica. `send` and `request` return responses; the rest expect 2xx."""

    def __init__(self, http, shown):
        self.http, self.created, self.id = http, shown, shown["id"]
        self.dtype, self.wire = shown["dtype"], shown["wire"]
        self.shapes = {tensor["name"]: tuple(tensor["shape"]) for tensor in shown["layout"]}

    @classmethod
    def create(cls, http, params=None, **settings):
        """In the order of `params`, so that every encoding can be used."""
        if params is not None:
            shapes = [{"name": name, "shape": np.shape(array)} for name, array in params.items()]
            listed = {name: _listed(array) for name, array in params.items()}
            settings = {"shapes": shapes, "params": listed} | settings
        return cls(http, ok(http.post("/v1/sessions", json=settings), 201).json())

    @classmethod
    def restore(cls, http, file):
        return cls(
            http, ok(http.put(f"/v1/sessions/{new_id()}/checkpoint", content=file), 201).json()
        )

    def on(self, replica):
        return Session(replica, self.created)

    def request(self, method, route="", **arguments):
        return self.http.request(method, f"/v1/sessions/{self.id}{route}", **arguments)

    def show(self):
        return ok(self.request("GET")).json()

    def patch(self, **changes):
        return ok(self.request("PATCH", json=changes)).json()

    def fork(self, **changes):
        return Session(self.http, ok(self.request("POST", "/fork", json=changes), 201).json())

    def metric(self, value, **fields):
        return ok(self.request("POST", "/metric", json={"value": value, **fields})).json()

    def history(self):
        return ok(self.request("GET", "/history")).json()["points"]

    def checkpoint(self):
        return ok(self.request("GET", "/checkpoint")).content

    def state(self):
        """The bits of every tensor in the checkpoint."""
        return bits(open_file(self.checkpoint())[0])

    def send_checkpoint(self, file, **arguments):
        return self.request("PUT", "/checkpoint?replace=true", content=file, **arguments)

    def params(self, accept=SAFETENSORS, **query):
        response = self.request("GET", "/params", params=query, headers={"accept": accept})
        return self.read(response)["params"]

    def send_params(self, params, encoding=JSON, **query):
        body, headers = self.body("params", params, encoding), {"content-type": encoding}
        return self.request("PUT", "/params", content=body, params=_query(query), headers=headers)

    def send(self, grads, encoding=JSON, accept="*/*", **fields):
        headers = {"content-type": encoding, "accept": accept}
        if encoding == JSON:
            body = self.body("grads", grads, JSON, **fields)
            return self.request("POST", "/step", content=body, headers=headers)
        body = self.body("grads", grads, encoding)
        query = _query(fields | (self.skip(grads) if encoding == RAW else {}))
        return self.request("POST", "/step", content=body, params=query, headers=headers)

    def step(self, grads, encoding=JSON, accept="*/*", **fields):
        return self.read(self.send(grads, encoding, accept, **fields))

    def deltas(self, grads, encoding=JSON, **fields):
        return self.step(grads, encoding, **fields)["deltas"]

    @contextmanager
    def unchanged(self):
        before = self.checkpoint()
        yield
        assert self.checkpoint() == before

    def random(self, seed, scale=1.0):
        return random_tensors(self.shapes, self.dtype, seed, scale)

    def skip(self, grads):
        places = [str(place) for place, name in enumerate(self.shapes) if name not in grads]
        return {"skip": ",".join(places)} if places else {}

    def body(self, kind, tensors, encoding, **fields):
        if encoding == JSON:
            named = {name: _listed(tensor) for name, tensor in tensors.items()}
            return json.dumps({kind: named, **fields}).encode()
        if encoding == RAW:
            sent = [np.ravel(tensors[name]) for name in self.shapes if name in tensors]
            values = np.concatenate([np.empty(0), *sent]).astype(self.dtype)
            return (
                encode_wire(values, self.wire)
                if self.wire and kind == "grads"
                else values.tobytes()
            )
        arrays = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, Rows):
                arrays[INDICES + name], tensor = np.asarray(tensor.indices), tensor.values
            arrays[name] = np.asarray(tensor, getattr(tensor, "dtype", float), order="C")
        return safetensors.numpy.save(arrays)

    def read(self, response):
        """A reply's fields, with `deltas` or `params` as arrays. Skipped deltas become zeros."""
        encoding = ok(response).headers["content-type"]
        if encoding == JSON:
            fields = response.json()
            kind = "params" if "params" in fields else "deltas"
            return fields | {kind: {n: self._from_json(n, t) for n, t in fields[kind].items()}}
        fields = header_fields(response)
        if encoding == RAW:
            tensors = self._from_raw(response.content, fields.pop("skip", ""), fields.get("wire"))
        else:
            tensors = safetensors.numpy.load(response.content)
            for name in self.shapes:
                if INDICES + name in tensors:
                    tensors[name] = Rows(tensors.pop(INDICES + name), tensors[name])
        kind = fields.pop("body")
        zeros = {
            n: np.zeros(shape, self.dtype) for n, shape in self.shapes.items() if n not in tensors
        }
        return fields | {kind: zeros | tensors}

    def _from_json(self, name, given):
        shape = self.shapes[name]
        if isinstance(given, dict):
            indices = np.array(given["indices"], np.int64)
            values = np.array(given["values"], self.dtype).reshape(len(indices), *shape[1:])
            return Rows(indices, values)
        return np.array(given, self.dtype).reshape(shape)

    def _from_raw(self, data, skip, wire):
        spans = [[int(end) for end in span.split("-")] for span in skip.split(",") if span]
        values = (
            decode_wire(data, wire).astype(self.dtype) if wire else np.frombuffer(data, self.dtype)
        )
        tensors = {}
        for place, (name, shape) in enumerate(self.shapes.items()):
            if not any(span[0] <= place <= span[-1] for span in spans):
                size = int(np.prod(shape))
                tensors[name], values = values[:size].reshape(shape), values[size:]
        assert len(values) < 256 if wire == "int8" else len(values) == 0
        return tensors


class Parts:
    """One attempt at a step in parts."""

    def __init__(self, session, grads, part_size, **fields):
        self.session, self.upload = session, new_id()
        self.query = _query({"part_size": part_size, **session.skip(grads), **fields})
        body = session.body("grads", grads, RAW)
        widths = {None: np.dtype(session.dtype).itemsize, "bfloat16": 2, "int8": 260 / 256}
        length = int(part_size * widths[session.wire])
        self.bodies = [body[start : start + length] for start in range(0, len(body), length)]

    def put(self, index, session=None, body=None):
        route, content = f"/parts/{self.upload}/{index}", body or self.bodies[index]
        arguments = {"content": content, "params": self.query, "headers": {"content-type": RAW}}
        return (session or self.session).request("PUT", route, **arguments)

    def put_all(self):
        responses = [self.put(index) for index in range(len(self.bodies))]
        assert all(response.is_success for response in responses), responses
        return responses

    def commit(self, session=None, **fields):
        query = self.query | _query({"upload": self.upload, **fields})
        return (session or self.session).request("POST", "/step", params=query)


def follow(params, reply):
    """The caller's parameters after this reply."""
    if "params" in reply:
        return reply["params"]
    moved = {name: array.copy() for name, array in params.items()}
    for name, delta in reply["deltas"].items():
        if isinstance(delta, Rows):
            moved[name][delta.indices] += delta.values
        else:
            moved[name] += delta
    return moved
