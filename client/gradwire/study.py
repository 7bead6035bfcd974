"""`Study`: a federated run with many clients, all on one machine and one thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from gradwire.client import Client
from gradwire.local_rounds import LocalRounds
from gradwire.protocol.errors import Invalid
from gradwire.session import Document

_OWN_SETTINGS = ("workers", "worker", "resume", "local_steps")


class Turn(NamedTuple):
    """One client's part in one round."""

    round: int
    client: int
    place: int
    """Among those that report in this round, which are in random order."""
    seed: int
    """For all that is random in this turn's training."""


Train = Callable[[Turn], Mapping[str, SupportsFloat | None] | None]
Evaluate = Callable[[], SupportsFloat | Mapping[str, SupportsFloat]]
Score = float | dict[str, float]


class Study:
    """Samples clients, lets each train the model in turn, and evaluates it between rounds.

    A round's turns follow from the seed and its number, and all other state is in the session. So
    a study with an `id` that is killed at any point, and started again, ends with the same bits.
    """

    def __init__(
        self,
        client: Client,
        params: Any,
        method: str = "fedavg",
        *,
        clients: int,
        per_round: int,
        dropout: float = 0.0,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        """Create the session, or go on with the one that has this `id`.

        Args:
            params: The one model that all clients train in turn, as for `LocalRounds`.
            clients: How many there are. They are numbered from 0.
            per_round: How many are drawn for each round, without replacement.
            dropout: The chance that a client that was drawn never reports. One always does.
            settings: As for `LocalRounds`: `id`, `optimizer`, `reduce`, `clip` and so on.
        """
        if not 1 <= per_round <= clients:
            raise Invalid(f"per_round must be from 1 to clients, {clients}, and is {per_round}.")
        if not 0 <= dropout < 1:
            raise Invalid(f"dropout must be at least 0 and below 1, and is {dropout}.")
        if seed < 0:
            raise Invalid(f"seed must not be negative, and is {seed}.")
        if given := [name for name in _OWN_SETTINGS if name in settings]:
            raise Invalid(f"A study runs its own rounds, so it takes no {given[0]}.")
        self._clients, self._per_round = clients, per_round
        self._dropout, self._seed = dropout, seed
        workers = {"mode": "population", "count": per_round}
        self._rounds = LocalRounds(client, params, method, workers=workers, **settings)
        self.session = self._rounds.session

    def turns(self, round: int) -> list[Turn]:
        """The clients that report in this round, which counts from 0."""
        random = np.random.default_rng([self._seed, round])
        drawn = random.choice(self._clients, self._per_round, replace=False)
        seeds = random.integers(2**32, size=self._per_round)
        luck = random.random(self._per_round)
        reporting = np.flatnonzero(luck >= min(self._dropout, luck.max()))
        return [
            Turn(round, int(drawn[index]), place, int(seeds[index]))
            for place, index in enumerate(reporting)
        ]

    def run(
        self,
        rounds: int,
        train: Train,
        evaluate: Evaluate | None = None,
        *,
        every: int = 1,
    ) -> dict[int, Score]:
        """Go on until the study has had `rounds` rounds, and leave its weights in the model.

        `train` finds the session's weights in the model, and changes them in place. It may return
        its `weight` and `loss` in a dict. `evaluate` scores the model at the start, after `every`
        so many rounds, and at the end, with one number or a dict of named ones. Returns its scores
        by the number of rounds that were done, including those from before a restart.
        """
        if every < 1:
            raise Invalid(f"every must be at least 1, and is {every}.")
        scores: dict[int, Score] = {}
        earlier = self.session.history()
        while True:
            done = self.session.info()["history_step"]
            self._rounds.pull()
            if evaluate and (done % every == 0 or done >= rounds):
                scores[done] = self._record(evaluate(), done)
                self._rounds.pull()  # Evaluating in training mode moves BatchNorm's statistics.
            if done >= rounds:
                return _scores_in(earlier, like=scores.get(done)) | scores
            self._play(done, train)

    def _record(self, score: SupportsFloat | Mapping[str, SupportsFloat], done: int) -> Score:
        if not isinstance(score, Mapping):
            self.session.metric(score, report=done)
            return float(score)
        for name, value in score.items():
            self.session.metric(value, name, report=done)
        return {name: float(value) for name, value in score.items()}

    def _play(self, round: int, train: Train) -> None:
        """After a restart, the turns that were sent already are sent again, and count once."""
        step = self.session.next_step
        for turn in self.turns(round):
            if self._rounds.send(worker=turn.client, **_report_of(train(turn))).step != step:
                return  # The round is full, or someone else has ended it.
        self.session.close_round(step)


def _scores_in(points: Sequence[Document], like: Score | None) -> dict[int, Score]:
    """The history's scores of the same kind as `like`. Other metrics are not `evaluate`'s."""
    unnamed: dict[int, Score] = {}
    named: dict[int, dict[str, float]] = {}
    for point in points:
        not_finite = point.get("not_finite", {})
        if (value := not_finite.get("metric", point["metric"])) is not None:
            unnamed[point["step"]] = float(value)
        for name, value in point.get("metrics", {}).items():
            value = not_finite.get(f"metrics.{name}", value)
            named.setdefault(point["step"], {})[name] = float(value)
    is_named = not unnamed if like is None else isinstance(like, dict)
    return dict(named) if is_named else unnamed


def _report_of(returned: Any) -> Mapping[str, Any]:
    if returned is None:
        return {}
    if not (isinstance(returned, Mapping) and returned.keys() <= {"weight", "loss"}):
        raise Invalid(
            "train must change the model in place, and return None or a dict with only "
            f"weight and loss. It returned a {type(returned).__name__}."
        )
    return returned
