"""Whether a team's session holds each gradient as often as its workers were told."""

import asyncio

import numpy as np

from gradwire import AsyncClient, Client
from tests.faults.storm import model, teams


def audit(url, token, team, logbooks):
    """Raises `AssertionError` if not. Returns how many gradients the session has used."""
    with Client(url, token) as client:
        session = client.session(team.name)
        if team.mode == "population":
            session.close_round(session.next_step)
        info, params, history = session.info(), session.params(), session.history()
    tally = model.tally(params)
    answers = [answer for logbook in logbooks for answer in logbook.read("answered")]
    digests = {info["step"]: model.digest(params)}
    if team.is_repeatable:
        calm = asyncio.run(_calm_digests(url, token, team, info["step"]))
        assert calm[info["step"]] == digests[info["step"]], "It ended on other bits than a calm run"
        assert all(answer["counts"] for answer in answers), "A gradient was declined"
        digests = calm
    else:
        for rank, logbook in enumerate(logbooks):
            _check_cells(rank, tally[rank], logbook)
    for answer in answers:
        if "digest" in answer:
            expected = digests.setdefault(answer["step"], answer["digest"])
            assert answer["digest"] == expected, f"A worker was left on other bits: {answer}"
    # In a full store, old points are folded into stretches.
    points = sum(point.get("stretch", {"count": 1})["count"] for point in history)
    assert points == info["updates"], f"The history has {points} of {info['updates']} updates"
    assert len({point["step"] for point in history}) == len(history), "The history has a step twice"
    if team.mode not in (None, "population"):  # A population forgets its clients.
        counted = sum(member["gradients"] for member in info["roster"]["members"])
        assert counted == tally.sum(), f"The roster has {counted} gradients, not {tally.sum()}"
    return int(tally.sum())


def _check_cells(rank, cells, logbook):
    """A gradient counted as its reply said; or at most once, if its worker died before that."""
    counts = {answer["number"]: answer["counts"] for answer in logbook.read("answered")}
    fewest, most = np.zeros((2, model.CELLS), int)
    for number in (line["number"] for line in logbook.read("sent")):
        fewest[number % model.CELLS] += counts.get(number) is True
        most[number % model.CELLS] += counts.get(number) is not False
    lost, doubled = np.flatnonzero(cells < fewest), np.flatnonzero(cells > most)
    assert not (lost.size or doubled.size), f"Worker {rank} lost {lost}, and doubled {doubled}"


async def _calm_digests(url, token, team, rounds):
    """Of the parameters at each step of the same run without faults."""
    id = f"{team.name}.calm"
    with Client(url, token) as client:
        _, params = teams.create(client, id, team, 0)
    digests = {0: model.digest(params)}
    async with AsyncClient(url, token, parts=False) as client:
        sessions = [await client.session(id, worker=r if team.mode else None) for r in team.ranks]
        for number in range(rounds):
            grads = [model.gradient(params, rank, number) for rank in team.ranks]
            deltas, *_ = await asyncio.gather(*map(lambda s, g: s.step(g), sessions, grads))
            params = {name: array + deltas[name] for name, array in params.items()}
            digests[number + 1] = model.digest(params)
    return digests
