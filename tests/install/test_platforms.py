"""The README says where pip can install the service, which is where numba has wheels."""

import subprocess
import sys

import pytest

from tests.install.tools import PROJECT
from tests.support.programs import ROOT

pytestmark = pytest.mark.slow

(NUMBA,) = (line for line in PROJECT["dependencies"] if line.startswith("numba"))


@pytest.mark.parametrize(
    ("platform", "name"), [("macosx_14_0_x86_64", "Intel Mac"), ("musllinux_1_2_x86_64", "Alpine")]
)
def test_the_readme_names_a_platform_for_as_long_as_numba_has_no_wheel(platform, name, tmp_path):
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", tmp_path]
    tried = subprocess.run([*command, "--platform", platform, "--only-binary=:all:", NUMBA])
    assert (name in (ROOT / "README.md").read_text()) == (tried.returncode != 0)
