import os
import secrets
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from gradwire_service.cli import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def gradwire(service, monkeypatch, capsysbinary, tmp_path):
    """Runs the command in this process, in an empty folder, against the shared service."""
    for name in [name for name in os.environ if name.startswith("GRADWIRE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GRADWIRE_URL", service.url)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gradwire", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capsysbinary.readouterr()
        return Outcome(exit.value.code, out.decode(errors="surrogateescape"), err.decode())

    return run


@pytest.fixture
def new_id():
    return lambda: f"cli-{secrets.token_hex(4)}"


@pytest.fixture
def trained(client, new_id):
    """Three steps of momentum with losses 9, 4 and 1, then a metric."""
    params = {"w": np.zeros((40, 50)), "b": np.zeros(3)}
    optimizer = {"name": "sgd", "lr": 0.5, "momentum": 0.25}
    session = client.create(params, id=new_id(), optimizer=optimizer)
    for loss in (9, 4, 1):
        session.update(params, {"w": np.zeros((40, 50)), "b": [0, 3, 4]}, loss=loss)
    session.metric(0.75)
    return session
