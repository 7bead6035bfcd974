"""One short run of a plug-in's class, made in four ways that must all give the same bits."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradwire import Client, Invalid, Refused, Session
from gradwire.protocol.errors import quoted, suggestion
from gradwire.protocol.layout import Array
from gradwire_service.cli.temporary_service import service_in
from gradwire_service.optim import Rule, Schedule, load_plugins
from gradwire_service.optim.registry import name_of

Tensors = dict[str, Array]

_SHAPES = {"scalar": (), "vector": (5,), "matrix": (6, 4), "wide": (3, 7), "kernel": (4, 3, 2, 2)}
_KINDS = ("optimizer", "schedule", "reduce")
_WINDOW = 7  # The gradients that an aggregator gets. By default, the kill comes inside a window.
_ADVICE = "Keep nothing between calls but a rule's declared state, and seed any randomness."


class Trial:
    """Descends a noisy bowl. `fault` says what went wrong first."""

    def __init__(self, kind: str, settings: Mapping[str, Any], dtype: str, steps: int) -> None:
        self.title = f"{kind} {settings[kind]['name']}, {dtype}"
        self.fault: str | None = None
        self.progress = ""
        self._settings, self._dtype, self._steps = settings, dtype, steps

    def before_kill(self, client: Client) -> None:
        whole = self._create(client)
        self._end = self._train(whole, 0, self._steps)
        self.progress = f"the loss went from {_loss(self._draw(0)):.4g} to {_loss(self._end):.4g}"
        if whole.info()["updates"] < 2:
            raise Invalid("The run made fewer than two updates. Raise --steps.")
        half = self._create(client)
        self._train(half, 0, self._steps // 2)
        self._half_id, self._checkpoint = half.id, half.checkpoint()

    def after_kill(self, client: Client) -> None:
        runs = {
            "A second run": (self._create(client), 0),
            "Going on after a kill": (client.session(self._half_id), self._steps // 2),
            "Resuming from a checkpoint": (client.restore(self._checkpoint), self._steps // 2),
        }
        for run, (session, start) in runs.items():
            for name, values in self._train(session, start, self._steps).items():
                if values.tobytes() != self._end[name].tobytes():
                    raise Invalid(f"{run} gave other bits for {quoted(name)}. {_ADVICE}")

    def _create(self, client: Client) -> Session:
        return client.create(self._draw(0), **self._settings)

    def _train(self, session: Session, start: int, stop: int) -> Tensors:
        session.load(params := self._draw(0))
        for step in range(start, stop):
            noise = self._draw(step + 1)
            grads = {name: values + 0.1 * noise[name] for name, values in params.items()}
            reply = session.update(params, grads, loss=_loss(params), weight=1 + step % 3)
            if not reply.applied:
                raise Invalid(f"Step {step} was not applied. {reply.reason}")
        return params

    def _draw(self, seed: int) -> Tensors:
        rng = np.random.default_rng(seed)
        return {name: np.array(rng.normal(size=s), self._dtype) for name, s in _SHAPES.items()}


def trials_of(
    plugin: str, names: Sequence[str], settings: Mapping[str, Any], steps: int
) -> list[Trial]:
    members = [(name_of(member), member) for member in load_plugins([plugin])]
    for name in set(names) - dict(members).keys():
        raise Invalid(f"{plugin} has no {quoted(name)}; {suggestion(name, dict(members))}")
    shared = {key: value for key, value in settings.items() if key not in _KINDS}
    trials = []
    for name, member in members:
        kind = _KINDS[0 if issubclass(member, Rule) else 1 if issubclass(member, Schedule) else 2]
        if not isinstance(options := settings.get(kind, {}), dict):
            raise Invalid(f"Set the options of {name} one by one, as in --set {kind}.OPTION=1.")
        own: dict[str, Any] = {"optimizer": {"name": "sgd", "lr": 0.1}}
        own |= {"accumulate": _WINDOW} if kind == "reduce" else {}
        own |= {**shared, kind: {**options, "name": name}}
        if name in names or not names:
            trials += [Trial(kind, own, dtype, steps) for dtype in ("float32", "float64")]
    return trials


def run_trials(plugin: str, trials: Sequence[Trial]) -> None:
    with tempfile.TemporaryDirectory(prefix="gradwire-check-") as folder:
        for phase in (Trial.before_kill, Trial.after_kill):
            with service_in(Path(folder), "--plugin", plugin) as (url, process):
                _run_phase(url, phase, trials)
                process.kill()


def _run_phase(url: str, phase: Callable[[Trial, Client], None], trials: Sequence[Trial]) -> None:
    with Client(url) as client:
        for trial in trials:
            try:
                if not trial.fault:
                    phase(trial, client)
            except Refused as error:
                is_option = error.detail.endswith("Field required.")
                trial.fault = error.detail + " Give it with --set KEY=VALUE." * is_option


def _loss(params: Tensors) -> float:
    return sum(float(np.square(values, dtype=float).sum()) for values in params.values()) / 2
