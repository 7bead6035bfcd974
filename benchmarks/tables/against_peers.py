"""Gradwire beside what a user would pick instead."""

from collections.abc import Sequence

from benchmarks import peers, steps
from benchmarks.deployment import STORES, deployed
from benchmarks.layouts import LAYOUTS
from benchmarks.tables import Cell, Rows, shown
from gradwire_service.optim import RULES, MatrixRule

MODELS = ["linear", "mlp", "char-gpt", "resnet18", "gpt2"]
_WORKERS = [2, 8, 32]


def across_a_link() -> Rows:
    layouts = MODELS[:-1]
    socket, rpc, ray = (_peer(peer, layouts) for peer in ("socket", "torch-rpc", "ray"))
    best = list(map(min, rpc, ray))
    rows: Rows = [["ms a step", *layouts]]
    rows += [["bare socket, up then down", *socket], ["torch RPC", *rpc], ["Ray actor", *ray]]
    rows.append(["**Gradwire**", *_beside(best, _ours("memory", layouts))])
    for wire in ("bfloat16", "int8"):
        rows.append([f"Gradwire, `{wire}`", *_beside(best, _ours("memory", layouts, wire=wire))])
    return rows + _other_stores(best, layouts)


def on_loopback() -> Rows:
    tcp = _peer("torch-rpc-tcp", MODELS)
    return [
        ["ms a step", *MODELS],
        ["torch's fused AdamW, in process", *_peer("torch-fused", MODELS)],
        ["bare socket, up then down", *_peer("socket", MODELS)],
        ["torch RPC, shared memory", *_peer("torch-rpc", MODELS)],
        ["Ray actor, shared memory", *_peer("ray", MODELS)],
        ["torch RPC over TCP", *tcp],
        ["**Gradwire**", *_beside(tcp, _ours("memory", MODELS))],
        *([*row, None] for row in _other_stores(tcp, MODELS[:-1])),
    ]


def many_callers() -> Rows:
    (ray,) = _peer("ray-callers", ["linear"], count=16)
    rows: Rows = [["16 callers, `linear`", "steps a second"], ["Ray, an actor each", ray]]
    for store, name in STORES.items():
        with deployed(store) as url:
            rate = steps.steps_per_second(url, "linear", 16)
        rows.append([f"Gradwire, {name}", _with_ratio(rate, rate / ray)])
    return rows


def rounds() -> Rows:
    rows: Rows = [["rounds a second", *(f"{count} workers" for count in _WORKERS)]]
    layouts = MODELS[:2]
    ray = [peers.measure("ray-workers", layouts, count=count) for count in _WORKERS]
    gloo = peers.measure("gloo", layouts)
    with deployed() as url:
        for layout in layouts:
            theirs = [rates[layout] for rates in ray]
            rows.append([f"`{layout}`, gloo all-reduce", gloo[layout], None, None])
            rows.append([f"`{layout}`, Ray parameter server", *theirs])
            for mode in ("sync", "ssp", "async"):
                ours = [steps.rounds_per_second(url, layout, count, mode) for count in _WORKERS]
                ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
                cells = map(_with_ratio, ours, ratios) if mode == "sync" else ours
                rows.append([f"`{layout}`, Gradwire {mode}", *cells])
    return rows


def kernels() -> Rows:
    from benchmarks.kernels import kernel_times

    rows: Rows = [["ms, one thread", "one pass", "preview + apply", "torch", "torch fused"]]
    timed = [("char-gpt", times) for times in kernel_times(LAYOUTS["char-gpt"])]
    for layout in ("linear", "mlp", "resnet18"):
        timed += [(layout, times) for times in kernel_times(LAYOUTS[layout], ["adamw"])]
    timed += [("linear", times) for times in kernel_times(LAYOUTS["linear"], ["newton"])]
    for layout, (rule, preview, apply, one_pass, *torch) in timed:
        solves = issubclass(kind := RULES[rule], MatrixRule) and kind.solves()
        own = None if solves else one_pass  # Their one pass only replays a solution.
        theirs = [time and _with_ratio(time, time / (own or preview + apply)) for time in torch]
        rows.append([f"`{rule}`, {layout}", own, preview + apply, *theirs])
    return rows


def _peer(name: str, layouts: Sequence[str], **options: int) -> list[float]:
    return list(peers.measure(name, layouts, **options).values())


def _ours(store: str, layouts: Sequence[str], **settings: str) -> list[float]:
    with deployed(store) as url:
        return [steps.step_ms(url, layout, **settings) for layout in layouts]


def _other_stores(peer: Sequence[float], layouts: Sequence[str]) -> Rows:
    stores = [store for store in STORES if store != "memory"]
    return [
        [f"Gradwire, {STORES[store]}", *_beside(peer, _ours(store, layouts))] for store in stores
    ]


def _beside(theirs: Sequence[float], ours: Sequence[float]) -> list[Cell]:
    return [_with_ratio(our, their / our) for their, our in zip(theirs, ours, strict=False)]


def _with_ratio(figure: float, ratio: float) -> str:
    return f"{shown(figure)} ({ratio:.2f}x)"
