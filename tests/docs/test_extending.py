"""The aggregator in the docs works as one new file, with nothing else changed."""

import shutil
import sys

import numpy as np
import pytest

from gradwire import Client
from tests.docs.test_pages import ROOT, snippets
from tests.support.service import Service

pytestmark = pytest.mark.slow


def test_an_aggregator_is_one_new_file(tmp_path):
    package = shutil.copytree(ROOT / "service/gradwire_service", tmp_path / "gradwire_service")
    example = snippets(ROOT / "docs/extending.md", "python")
    (package / "optim/aggregators/sign_vote.py").write_text(example)
    launch = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    launch += "from gradwire_service.cli import main; main()"
    with Service(launcher=(sys.executable, "-c", launch)) as service, Client(service.url) as client:
        settings = {"optimizer": {"name": "sgd", "lr": 1}, "accumulate": 3}
        session = client.create(np.zeros(2), reduce={"name": "sign_vote", "size": 0.5}, **settings)
        session.step([9.0, -1.0])
        session.step([-1.0, -2.0])
        service.kill()
        service.start()
        assert session.step([-1.0, 7.0]).tolist() == [0.5, 0.5]
        assert session.info()["reduce"] == {"name": "sign_vote", "size": 0.5}
