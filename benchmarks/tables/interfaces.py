"""One float32 AdamW step through each way of calling."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import httpx
import orjson

from benchmarks.deployment import deployed
from benchmarks.layouts import LAYOUTS, parameter_count
from benchmarks.peers.caller import random_arrays
from benchmarks.steps import settled_mean_ms, stepping
from benchmarks.tables import Rows
from benchmarks.timing import samples_ms
from gradwire import AsyncClient, Client
from gradwire.protocol import media, safetensors

Steps = Iterator[Callable[[], object]]

_LAYOUTS = ["linear", "mlp", "char-gpt", "resnet18", "2000-small"]
_MOST_IN_JSON = 1_000_000


def _update(url: str, layout: str) -> Steps:
    with Client(url) as client, stepping(client, layout) as step:
        yield step


def _step(url: str, layout: str) -> Steps:
    with Client(url) as client:
        session = client.create(random_arrays(layout), optimizer="adamw")
        yield partial(session.step, random_arrays(layout))


def _asyncio(url: str, layout: str) -> Steps:
    params, grads, client = random_arrays(layout), random_arrays(layout), AsyncClient(url)
    with asyncio.Runner() as runner:
        session = runner.run(client.create(params, optimizer="adamw"))
        yield lambda: runner.get_loop().run_until_complete(session.update(params, grads))
        runner.run(client.close())


def _torch(url: str, layout: str) -> Steps:
    import torch

    from gradwire.torch import RemoteOptimizer

    torch.set_num_threads(1)
    params = [torch.nn.Parameter(torch.from_numpy(array)) for array in random_arrays(layout)]
    for param, grad in zip(params, random_arrays(layout), strict=True):
        param.grad = torch.from_numpy(grad)
    optimizer = RemoteOptimizer(params, "adamw", url=url)
    yield optimizer.step
    optimizer.close()


def _jax(url: str, layout: str) -> Steps:
    from gradwire.jax import remote

    return _jitted(remote("adamw", url=url), layout)


def _in_optax(name: str, _: str, layout: str, **options: float) -> Steps:
    import optax

    return _jitted(getattr(optax, name)(**options), layout)


def _jitted(optimizer: Any, layout: str) -> Steps:
    import jax
    import optax

    params, grads = jax.device_put((random_arrays(layout), random_arrays(layout)))
    carried = [params, optimizer.init(params)]

    @jax.jit
    def update(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step() -> None:
        carried[:] = jax.block_until_ready(update(*carried, grads))

    yield step


def _by_hand(encoding: str, url: str, layout: str, codes: bool = True) -> Steps:
    """As a client in another language would: encode, POST with a stock library, and decode.

    Unless it `codes`, it sends one body again and again, and leaves each reply unread.
    """
    params, grads = (dict(zip(LAYOUTS[layout], random_arrays(layout), strict=True)) for _ in "pg")
    with Client(url) as client, httpx.Client(trust_env=False, timeout=60) as http:
        path = f"{url}/v1/sessions/{client.create(params, optimizer='adamw').id}/step"

        def post(body: bytes) -> bytes:
            slices = (body[start : start + 2**20] for start in range(0, len(body), 2**20))
            headers = {"Content-Type": encoding, "Content-Length": str(len(body))}
            return http.post(path, content=slices, headers=headers).raise_for_status().content

        def encode() -> bytes:
            if encoding == media.JSON:
                return orjson.dumps({"grads": grads}, option=orjson.OPT_SERIALIZE_NUMPY)
            return b"".join(safetensors.dump(grads))

        decode = orjson.loads if encoding == media.JSON else safetensors.load
        yield (lambda: decode(post(encode()))) if codes else partial(post, encode())


_INTERFACES = {
    "`session.update`": _update,
    "`session.step`": _step,
    "`AsyncClient`": _asyncio,
    "`RemoteOptimizer`": _torch,
    "`gradwire.jax.remote`, under `jit`": _jax,
    "`optax.adamw` in its place, with no service": partial(_in_optax, "adamw", learning_rate=1e-3),
    "`optax.identity`, which is `jit`'s own cost": partial(_in_optax, "identity"),
    "safetensors over httpx": partial(_by_hand, media.SAFETENSORS),
    "safetensors, the POST alone": partial(_by_hand, media.SAFETENSORS, codes=False),
    "JSON over httpx": partial(_by_hand, media.JSON),
    "JSON, the POST alone": partial(_by_hand, media.JSON, codes=False),
}


def by_interface() -> Rows:
    rows: Rows = [["ms a step", *_LAYOUTS], *([name] for name in _INTERFACES)]
    for layout in _LAYOUTS:
        with deployed() as url:
            for row, (name, steps) in zip(rows[1:], _INTERFACES.items(), strict=True):
                if "JSON" in name and parameter_count(layout) > _MOST_IN_JSON:
                    row.append(None)
                    continue
                with contextmanager(steps)(url, layout) as step:
                    is_local = "optax" in name  # Then no snapshot ever comes.
                    row.append(
                        fmean(samples_ms(step)) if is_local else settled_mean_ms(step, url, layout)
                    )
    return rows
