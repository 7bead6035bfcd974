"""The codec in the docs works as one new file, with nothing else changed."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.docs.test_pages import ROOT
from tests.support.service import Service

pytestmark = pytest.mark.slow

(CODEC,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)

CALLER = """
import sys
import numpy as np
from gradwire import Client

settings = {"optimizer": {"name": "sgd", "lr": 1}, "wire": {"name": "signs", "gain": 0.5}}
with Client(sys.argv[1]) as client:
    session = client.create(np.zeros(4), **settings)
    print(*session.step([9.0, -1.0, 4.0, -2.0]), *session.params())
"""


def launcher_from(folder):
    launch = f"import sys; sys.path.insert(0, {str(folder)!r})\n"
    return sys.executable, "-c", launch + "from gradwire_service.cli import main; main()"


def test_a_codec_is_one_new_file(tmp_path):
    package = shutil.copytree(ROOT / "client/gradwire", tmp_path / "gradwire")
    (package / "protocol/codecs/signs.py").write_text(CODEC)
    with Service(launcher=launcher_from(tmp_path)) as service:
        command = [sys.executable, "-c", CALLER, service.url]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    # The mean magnitude is 4, and each direction halves it.
    assert printed.split() == ["-1.0", "1.0"] * 4
