"""One session and its callers. A walk has two, which differ only in their shards."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np

import gradwire
from gradwire import AsyncClient, Client, GradwireError
from tests.service import calls
from tests.service.calls import JSON, RAW, SAFETENSORS, bits, open_file

CLIENTS = ["several", "one", "parts", "one in parts", "whole", "async"]
_OF_ONE_SESSION = ("stamp", "basis")
_IN_LEDGER = ("step", "updates", "progress", "window", "replaced_at", "has_params")


def outcome(action, *arguments):
    """What an action returns, or how it is refused."""
    try:
        return action(*arguments)
    except gradwire.Refused as error:
        return "refused", error.code, error.detail


def contents(file):
    """A checkpoint, less its names, times and shards."""
    arrays, metadata = open_file(file)
    settings, ledger = json.loads(metadata["settings"]), json.loads(metadata["ledger"])
    settings.pop("shards", None)
    return bits(arrays) | {"settings": settings} | {key: ledger.get(key) for key in _IN_LEDGER}


def checked(response):
    if not response.is_success:
        raise GradwireError.from_problem(response.json())
    return response


class Side:
    def __init__(self, urls, seed):
        self._urls, self._random, self._open = urls, random.Random(seed), ExitStack()
        self._https = [
            self._open.enter_context(
                httpx.Client(base_url=url, trust_env=False, verify=False, timeout=120)
            )
            for url in urls
        ]
        self.callers, self.session = {}, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._open:
            if self.session:
                self.session.delete()

    def client(self, kind="several"):
        """It resends nothing, so that no fault is hidden."""
        urls = [self._random.choice(self._urls)] if kind.startswith("one") else self._urls
        parts = True if kind.endswith("parts") else False if kind == "whole" else None
        if kind != "async":
            return self._open.enter_context(Client(urls, parts=parts, patience=0))
        return AsyncClient(urls, parts=self._random.choice([None, True]), patience=0)

    def plain(self):
        """The session at a random replica."""
        return calls.Session(self._random.choice(self._https), self.session.settings)

    def move_to(self, session, kinds):
        """Go on with this session. `kinds` has each worker's kind of caller."""
        if self.session and self.session.id != session.id:
            self.session.delete()
        self.session, self.callers = session, {}
        for worker, kind in kinds.items():
            if kind == "plain":
                self.callers[worker] = PlainCaller(self, worker)
            else:
                runner = self._open.enter_context(asyncio.Runner()) if kind == "async" else None
                self.callers[worker] = ClientCaller(self.client(kind), session, worker, runner)
                self._open.callback(self.callers[worker].close)

    def at_once(self, steps):
        """`steps` has the arguments of each worker's step."""
        with ThreadPoolExecutor(len(steps)) as pool:
            running = [pool.submit(outcome, self.callers[w].step, *each) for w, each in steps]
            return [each.result() for each in running]


class ClientCaller:
    def __init__(self, client, session, worker, runner):
        self._client, self._runner = client, runner
        self._session = self._run(client.session(session.id, worker=worker))
        shapes, dtype = session.layout.shapes_by_name, session.layout.dtype
        self._params = {name: np.zeros(shape, dtype) for name, shape in shapes.items()}
        self.load()

    def close(self):
        self._run(self._client.close())

    def load(self):
        self._run(self._session.load(self._params))
        self._run(self._session.info())
        return bits(self._params)

    def step(self, grads, fields, _):
        grads = {n: gradwire.Rows(*g) if isinstance(g, calls.Rows) else g for n, g in grads.items()}
        if not fields.get("wait", True):
            fields = {key: value for key, value in fields.items() if key != "wait"}
            return self._run(self._session.send(grads, **fields)), self.load()
        return self._run(self._session.update(self._params, grads, **fields)), bits(self._params)

    def _run(self, result):
        return self._runner.run(result) if self._runner else result


class PlainCaller:
    """It knows nothing of shards, and each of its requests goes to any replica."""

    def __init__(self, side, worker):
        self._side, self._worker = side, {} if worker is None else {"worker": worker}
        self.load()

    def load(self):
        session = self._side.plain()
        reply = session.read(session.request("GET", "/params", headers={"accept": RAW}))
        self._position = {"step": reply["step"], "stamp": reply["stamp"]}
        return bits(reply["params"])

    def step(self, grads, fields, seed):
        choose, fields = random.Random(seed).choice, fields | self._position | self._worker
        wire, has_rows = self._side.plain().wire, any(map(_is_sparse, grads.values()))
        size = sum(np.size(each[1] if _is_sparse(each) else each) for each in grads.values())
        ways = [SAFETENSORS, *[JSON] * (size < 5000)]
        if wire in (None, "int8", "bfloat16") and not has_rows:
            ways += [RAW, *["parts"] * bool(size)]
        way, accept = choose(ways), choose([RAW, SAFETENSORS, *ways[1:2] * (size < 5000)])
        if way == "parts":
            parts = calls.Parts(self._side.plain(), grads, 256 * (size // 900 + 1), **fields)
            for index in range(len(parts.bodies)):
                checked(parts.put(index, self._side.plain()))
        replies = []
        for _ in range(choose([1, 1, 2])):
            session = self._side.plain()
            sent = parts.commit(session) if way == "parts" else None
            replies.append(checked(sent or session.send(grads, way, accept, **fields)))
        told = [_fields_of(reply) for reply in replies]
        if fields.get("wait", True):
            self._position = {key: told[-1][key] for key in self._position}
        else:
            self.load()
        for each in told:
            # A commit that is resent may have lost its parts, and then has zeros for every tensor.
            is_zeros = way == "parts" and not any(each.get("values", [1]))
            for key in _OF_ONE_SESSION + ("skip", "wire", "values") * is_zeros:
                each.pop(key, None)
        return way, told


def _is_sparse(tensor):
    return isinstance(tensor, calls.Rows)


def _fields_of(response):
    if (kind := response.headers["content-type"]) == JSON:
        return json.loads(response.content, parse_float=str)
    body = bits(open_file(response.content)[0]) if kind == SAFETENSORS else response.content
    headers = {name: text for name, text in response.headers.items() if "settings" not in name}
    fields = {name[9:]: text for name, text in headers.items() if name.startswith("gradwire-")}
    return fields | {"step": int(fields["step"]), "values": body}
