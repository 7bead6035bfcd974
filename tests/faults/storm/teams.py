"""One worker of a team. It steps until it is killed, and writes down what it was told."""

import itertools
import random

from tests.faults.storm.model import SETTINGS, digest, first_params, gradient

_LEAVING_CHANCE = 0.15


def create(client, id, team, rank):
    params, worker = first_params(), rank if team.mode else None
    return client.create(params, id=id, worker=worker, **SETTINGS, **team.settings), params


def work(client, team, rank, logbook, think):
    session, params = create(client, team.name, team, rank)
    is_population = team.mode == "population"
    if team.has_tokens:
        token = session.create_token("worker", worker=None if is_population else rank)
        session, params = create(client := client.under(token["token"]), team.name, team, rank)
    for count in itertools.count(len(logbook.read("sent"))):
        think()
        if team.leaves and random.random() < _LEAVING_CHANCE:
            session.leave()
            think()
            session = client.session(team.name, worker=rank)
            session.load(params)
        elif is_population:  # Every other client is one that has never called.
            session = session.as_worker(f"{rank}-{count}" if count % 2 else rank)
            session.load(params)
        step = session.next_step
        number = step if team.is_repeatable else count
        logbook.write("sent", number=number)
        grads = gradient(params, rank, number)
        if is_population and rank:
            reply = session.send(grads)
            told = {"counts": reply.applied or reply.pending}
        else:
            reply = session.update(params, grads)
            told = {"counts": reply.applied, "digest": digest(params)}
        if is_population and not told["counts"] and reply.step > step + 1:
            told["counts"] = None  # By now, a resend is called late even if it was used.
        logbook.write("answered", number=number, step=reply.step, **told)
