"""Each package that the source imports is declared, and an install pulls no others."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.install.tools import PROJECT
from tests.support.programs import ROOT

OWN = {"gradwire", "gradwire_service", "benchmarks", "examples", "scripts", "tests"}
OWN |= {path.stem for path in (ROOT / "examples").glob("*.py")}  # They import each other.


def declared(folder):
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    return {canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras}


def in_group(name):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    names = set()
    for entry in groups[name]:
        if isinstance(entry, dict):
            names |= in_group(entry["include-group"])
        else:
            names.add(canonicalize_name(Requirement(entry).name))
    return names


def imported(*folders):
    """The distributions whose modules the source in these folders imports."""
    modules = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                modules.add(node.module)
    packages = {module.partition(".")[0] for module in modules}
    foreign = packages - sys.stdlib_module_names - OWN
    owners = packages_distributions()
    return {canonicalize_name(owners.get(package, [package])[0]) for package in foreign}


@pytest.mark.parametrize(
    ("project", "sources", "carriers"),
    [
        (".", ["client/gradwire", "service"], {"fastapi-offline"}),
        ("client", ["client/gradwire"], set()),
    ],
)
def test_what_is_declared_is_what_is_imported(project, sources, carriers):
    assert declared(project) == imported(*sources) | carriers


@pytest.mark.parametrize(
    ("folder", "group", "others"),
    [
        ("tests", "test", {"atheris"}),  # Only the fuzzer imports it, and it has its own group.
        ("tests", "fuzz", set()),
        ("scripts", "test", set()),
        ("examples", "examples", set()),
        ("benchmarks", "bench", {"flwr"}),  # It has its own group and environment.
    ],
)
def test_each_group_has_what_its_programs_import(folder, group, others):
    required = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    assert imported(folder) - required - in_group(group) == others


def test_the_charts_need_no_package():
    assert "youplot" not in declared(".")
    assert "youplot" not in (ROOT / "constraints.txt").read_text()
