"""A job's clients, on `LocalRounds`. The arguments are the job, the result's path and the URL."""

import sys
from functools import partial

from benchmarks.federated.job import Job, Trainer, run_clients
from gradwire import Client, LocalRounds

_SESSION = "federated"


def take_part(job: Job, url: str, trainer: Trainer) -> None:
    weights, workers = job.initial_weights(), {"mode": "sync", "count": job.clients}
    team = {"id": _SESSION, "worker": trainer.rank, "workers": workers, "reduce": job.reduce}
    with Client(url) as client, LocalRounds(client, weights, "fedavg", **team) as rounds:
        for _ in range(job.rounds):
            trainer.train(weights)
            rounds.sync(weight=trainer.examples)


def main() -> None:
    text, path, url = sys.argv[1:]
    job = Job.from_json(text)
    run_clients(job, partial(take_part, job, url), path)
    with Client(url) as client:
        client.session(_SESSION).delete()


if __name__ == "__main__":
    main()
