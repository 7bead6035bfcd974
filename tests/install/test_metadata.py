"""The files that describe one set of dependencies agree with each other."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.install.tools import PROJECT, PYTHONS
from tests.support.programs import ROOT

CLIENT = tomllib.loads((ROOT / "client" / "pyproject.toml").read_text())["project"]


def test_the_client_asks_for_the_same_versions_alone_as_with_the_service():
    assert set(CLIENT["dependencies"]) < set(PROJECT["dependencies"])
    of_the_command = {"tensorboard": PROJECT["optional-dependencies"]["tensorboard"]}
    assert CLIENT["optional-dependencies"] | of_the_command == PROJECT["optional-dependencies"]
    assert CLIENT["requires-python"] == PROJECT["requires-python"] == f">={PYTHONS[0]}"


def test_every_dependency_has_a_lower_bound_and_a_pin_that_meets_it():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = [line.split("==") for line in lines if not line.startswith("#")]
    pins = {canonicalize_name(name): version for name, version in pairs}
    extras = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]

    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        assert {each.operator for each in requirement.specifier} & {">=", "=="}, requirement
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
