"""Each way of installing, into a clean environment and used outside the checkout."""

import json
import re
import sys

import pytest

from tests.install.tools import ADAM_DELTAS, PYTHONS, create_session, make_venv, run, take_step
from tests.support.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

OLDEST, NEWEST = PYTHONS[0], PYTHONS[-1]


def pip_install(programs, checkout, *arguments):
    run(programs / "pip", "install", "--no-compile", *arguments, cwd=checkout)
    return programs


def from_the_folder(checkout, folder):
    return pip_install(make_venv(OLDEST, folder), checkout, "-c", "constraints.txt", ".")


def from_a_wheel_with_the_newest_of_everything(checkout, folder):
    # This builds the wheel from a source distribution, so that is tested too.
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", checkout)
    (wheel,) = folder.glob("dist/*.whl")
    return pip_install(make_venv(NEWEST, folder), checkout, wheel)


@pytest.fixture(
    scope="module",
    params=[from_the_folder, from_a_wheel_with_the_newest_of_everything],
)
def programs(request, checkout, tmp_path_factory):
    return request.param(checkout, tmp_path_factory.mktemp("venv"))


def assert_every_file_is_in(site, checkout):
    for package in (checkout / "client/gradwire", checkout / "service/gradwire_service"):
        names = [path.relative_to(package.parent) for path in package.rglob("*")]
        assert names
        assert [name for name in names if not (site / name).exists()] == []


def test_every_file_of_both_packages_is_installed(programs, checkout):
    (site,) = programs.parent.glob("lib/python3.*/site-packages")
    assert_every_file_is_in(site, checkout)


def test_a_git_url_installs_the_same_files(checkout, tmp_path):
    options = ("--no-compile", "--no-deps", "--target", tmp_path)
    run(sys.executable, "-m", "pip", "install", *options, f"git+{checkout.as_uri()}")
    assert_every_file_is_in(tmp_path, checkout)
    assert (tmp_path / "bin" / "gradwire").exists()


def test_gradwire_serve_takes_a_step(programs):
    with Service(launcher=[str(programs / "gradwire")]) as service:
        assert create_session(service.url, "demo").status_code == 201
        assert take_step(service.url, "demo", 0)["deltas"] == ADAM_DELTAS
        assert service.status_of("/openapi.json") == 200
        assert service.status_of("/") == 200


def test_gradwire_demo_trains_a_model(programs, tmp_path):
    home = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
    printed = run(programs / "gradwire", "demo", "--steps", "50", cwd=tmp_path, env=home)
    assert "loss" in printed.lower()


def test_the_client_installs_alone_and_its_readme_works(checkout, service, tmp_path):
    programs = make_venv(OLDEST, tmp_path / "venv")
    pip_install(programs, checkout, "-c", "constraints.txt", "./client")

    names = {each["name"] for each in json.loads(run(programs / "pip", "list", "--format=json"))}
    assert "gradwire-client" in names
    assert not names & {"gradwire", "fastapi", "numba", "pydantic", "redis", "uvicorn"}
    assert not list(tmp_path.glob("venv/lib/*/site-packages/gradwire_service"))
    assert not (programs / "gradwire").exists()

    (example,) = re.findall(
        r"```python\n(.*?)```", (checkout / "client/README.md").read_text(), re.S
    )
    example += "assert 0 < abs(params['w']).max() < 1e-3"
    run(programs / "python", "-c", example, cwd=tmp_path, env={"GRADWIRE_URL": service.url})
