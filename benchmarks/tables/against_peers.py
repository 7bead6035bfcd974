"""Gradwire beside what a user would pick instead."""

from collections.abc import Sequence
from statistics import fmean, median

from benchmarks import peers, steps
from benchmarks.deployment import STORES, deployed
from benchmarks.layouts import LAYOUTS
from benchmarks.tables import Cell, Rows, with_ratio
from gradwire_service.optim import RULES, MatrixRule

MODELS = ["linear", "mlp", "char-gpt", "resnet18", "gpt2"]
_WORKERS = [2, 8, 32]
_LAYOUTS_WITH_PAUSES = {
    "memory": ["resnet18", "gpt2"],
    "durable": ["resnet18"],
    "sqlite": ["resnet18"],
}

_timed: dict[tuple[str, str, str | None], list[float]] = {}
"""The steps of each store, layout and wire, which tables that are measured together share."""


def across_a_link() -> Rows:
    layouts = MODELS[:-1]
    socket, rpc, ray = (_peer(peer, layouts) for peer in ("socket", "torch-rpc", "ray"))
    best = list(map(min, rpc, ray))
    rows: Rows = [["ms a step", *layouts]]
    rows += [["bare socket, up then down", *socket], ["torch RPC", *rpc], ["Ray actor", *ray]]
    rows.append(["**Gradwire**", *_beside(best, _ours("memory", layouts))])
    for wire in ("bfloat16", "int8", "int4"):
        rows.append([f"Gradwire, `{wire}`", *_beside(best, _ours("memory", layouts, wire))])
    return rows + _other_stores(best, layouts)


def draw_link(rows: list[list[str]]) -> None:
    from benchmarks import chart

    chart.draw_bars(rows, "speed.png")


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


def pauses() -> Rows:
    rows: Rows = [["ms a step", "median", "mean", "worst", "mean / median"]]
    for store, layouts in _LAYOUTS_WITH_PAUSES.items():
        for layout, times in zip(layouts, _our_steps(store, layouts), strict=True):
            figures = median(times), fmean(times), max(times), f"{fmean(times) / median(times):.2f}"
            rows.append([f"`{layout}`, {STORES[store]}", *figures])
    return rows


def many_callers() -> Rows:
    (ray,) = _peer("ray-callers", ["linear"], count=16)
    rows: Rows = [["16 callers, `linear`", "steps a second"], ["Ray, an actor each", ray]]
    for store, name in STORES.items():
        with deployed(store) as url:
            rate = steps.steps_per_second(url, "linear", 16)
        rows.append([f"Gradwire, {name}", with_ratio(rate, rate / ray)])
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
                cells = map(with_ratio, ours, ratios) if mode == "sync" else ours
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
        theirs = [time and with_ratio(time, time / (own or preview + apply)) for time in torch]
        rows.append([f"`{rule}`, {layout}", own, preview + apply, *theirs])
    return rows


def _peer(name: str, layouts: Sequence[str], **options: int) -> list[float]:
    return list(peers.measure(name, layouts, **options).values())


def _our_steps(store: str, layouts: Sequence[str], wire: str | None = None) -> list[list[float]]:
    if missing := [layout for layout in layouts if (store, layout, wire) not in _timed]:
        with deployed(store) as url:
            for layout in missing:
                _timed[store, layout, wire] = steps.steps_ms(url, layout, wire=wire)
    return [_timed[store, layout, wire] for layout in layouts]


def _ours(store: str, layouts: Sequence[str], wire: str | None = None) -> list[float]:
    return [fmean(times) for times in _our_steps(store, layouts, wire)]


def _other_stores(peer: Sequence[float], layouts: Sequence[str]) -> Rows:
    stores = [store for store in STORES if store != "memory"]
    return [
        [f"Gradwire, {STORES[store]}", *_beside(peer, _ours(store, layouts))] for store in stores
    ]


def _beside(theirs: Sequence[float], ours: Sequence[float]) -> list[Cell]:
    return [with_ratio(our, their / our) for their, our in zip(theirs, ours, strict=False)]
