"""What trains during a fault run. Each name is also the id of a session, or the start of one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.faults.storm import scripts
from tests.faults.storm.model import RANKS


@dataclass(frozen=True)
class Scenario:
    name: str
    settings: dict
    parts: bool | None = field(default=None, kw_only=True)
    has_one_url: bool = field(default=False, kw_only=True)
    """Whether it goes through nginx, and not to the replicas."""


@dataclass(frozen=True)
class Script(Scenario):
    """It is played again and again, and must be told just what it was told without faults."""

    calls: Callable = scripts.every_call
    ranks = (RANKS,)  # This crew is paused but never killed, which would leave nothing to compare.


@dataclass(frozen=True)
class Team(Scenario):
    """One session for the whole run, with a worker in each crew that is killed."""

    is_repeatable: bool = False
    """Whether its bits are those of a calm run. A kill costs a lossy worker its rounding error."""
    leaves: bool = False
    has_tokens: bool = False
    """Whether its workers call with tokens for this session alone."""

    @property
    def mode(self):
        return self.settings.get("workers", {}).get("mode")

    @property
    def ranks(self):
        return range(RANKS if self.mode else 1)


def _workers(mode, **options):
    count = {} if mode == "async" else {"count": RANKS}
    return {"workers": {"mode": mode, "timeout_seconds": 3, **count, **options}}


_QUORUM = _workers("sync", quorum=2, grace_seconds=0.2)
_POPULATION = _workers("population", count=2)
_SSP = _workers("ssp", max_lead=2)

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Script("caller", {}, has_one_url=True),
        Script("caller-parts", {"clip": {"norm": 50}}, parts=True),
        Script("caller-bfloat16", {"wire": "bfloat16"}, parts=True),
        Script("caller-int8", {"wire": "int8"}),
        Script("caller-int4", {"wire": "int4"}, parts=True),
        Script("caller-low_rank", {"wire": "low_rank"}),
        Script("caller-top_k", {"wire": "top_k"}, has_one_url=True),
        Script("caller-shards", {"shards": 3, "clip": {"norm": 50}}),
        Script("solver", {}, scripts.solver),
        Script("pair", {}, scripts.pair, parts=True),
        Script("pair-shards-int4", {"shards": 2, "wire": "int4"}, scripts.pair),
        Script("coordinator", {}, scripts.coordinator),
        Script("roll-call", {}, scripts.roll_call),
        Script("guests", {}, scripts.guests),
        Script("moving", {}, scripts.moving),
        Script("moving-shards", {"shards": 2}, scripts.moving),
        Team("alone", {}, is_repeatable=True, parts=True),
        Team("sync", _workers("sync"), is_repeatable=True, parts=True),
        Team("sync-shards", _workers("sync") | {"shards": 2}, is_repeatable=True, has_tokens=True),
        Team("sync-leaving-top_k", _QUORUM | {"wire": "top_k"}, leaves=True),
        Team("async-bfloat16", _workers("async") | {"wire": "bfloat16"}, has_one_url=True),
        Team("async-leaving-shards", _workers("async") | {"shards": 2}, leaves=True),
        Team("ssp-leaving-low_rank", _SSP | {"wire": "low_rank"}, leaves=True, has_tokens=True),
        Team("population-int8", _POPULATION | {"wire": "int8"}, has_tokens=True),
    )
}
