"""A job's clients and their server, on Flower. The arguments are the job and the result's path.

`start_server` and `start_client` hold a gRPC stream open for each client. Flower now prefers
SuperLink and SuperNodes, but those poll for their messages, and its simulation engine starts Ray.
"""

import logging
import multiprocessing
import os
import sys

from benchmarks.federated.job import Arrays, Job, Trainer, run_clients
from benchmarks.two_hosts import Network, require_no_way_out

_PORT = 9092
_ADDRESS = f"127.0.0.1:{_PORT}"

# Flower reads these when it is imported, and would otherwise report to its makers.
require_no_way_out()
os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

from flwr.client import NumPyClient, start_client  # noqa: E402
from flwr.common import ndarrays_to_parameters  # noqa: E402
from flwr.server import ServerConfig, start_server  # noqa: E402
from flwr.server.strategy import FedAvg, FedMedian  # noqa: E402


class TrainingClient(NumPyClient):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def fit(self, parameters: Arrays, config: object) -> tuple[Arrays, int, dict]:
        self._trainer.train(parameters)
        return parameters, self._trainer.examples, {}


def serve(job: Job) -> None:
    strategy = {"mean": FedAvg, "median": FedMedian}[job.reduce](
        fraction_evaluate=0.0,
        min_fit_clients=job.clients,
        min_available_clients=job.clients,
        initial_parameters=ndarrays_to_parameters(job.initial_weights()),
        inplace=True,
    )
    start_server(server_address=_ADDRESS, config=ServerConfig(job.rounds), strategy=strategy)


def take_part(trainer: Trainer) -> None:
    start_client(server_address=_ADDRESS, client=TrainingClient(trainer).to_client())


def main() -> None:
    text, path = sys.argv[1:]
    job = Job.from_json(text)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    server = multiprocessing.get_context("fork").Process(target=serve, args=[job], daemon=True)
    server.start()
    Network.current().connect(_PORT).close()
    run_clients(job, take_part, path)
    server.join()


if __name__ == "__main__":
    main()
