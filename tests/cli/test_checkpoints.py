"""export and import."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gradwire.protocol import safetensors
from tests.cli.terminal import COMMAND
from tests.support.proxy import Proxy, relay
from tests.support.server import clean_environment


def test_an_imported_session_goes_on_as_the_original_does(gradwire, client, trained, new_id):
    file, copy = f"{trained.id}.safetensors", new_id()
    assert gradwire("export", trained.id).out == f"{file}\n"
    assert load_file(file)["params/b"].tolist() == trained.params()["b"].tolist()
    assert gradwire("import", file, copy).out == f"{copy}\n"

    still = {"b": np.zeros(3)}  # So that the deltas come from the momentum alone.
    restored = client.session(copy)
    restored.load({"w": np.zeros((40, 50)), "b": np.zeros(3)})
    expected = [0, -0.4921875, -0.65625]
    assert restored.step(still)["b"].tolist() == trained.step(still)["b"].tolist() == expected


def test_import_makes_an_id_of_a_browsers_file_name(gradwire, trained):
    trained.save(file := f"{trained.id} (1).safetensors")
    assert gradwire("import", file).out == f"{trained.id}-1\n"


def test_import_names_the_session_after_the_file(gradwire, trained, new_id):
    name = f"{new_id()}.v2"
    exported = json.loads(gradwire("export", trained.id, f"{name}.safetensors", "--json").out)
    assert exported["bytes"] == Path(exported["path"]).stat().st_size
    assert json.loads(gradwire("import", exported["path"], "--json").out)["id"] == name


def test_export_into_a_folder(gradwire, trained):
    Path("saved").mkdir()
    assert gradwire("export", trained.id, "saved").out == f"saved/{trained.id}.safetensors\n"


def test_export_overwrites_only_when_forced(gradwire, trained):
    file = Path("precious")
    file.write_text("mine")
    refused = gradwire("export", trained.id, file)
    assert refused.code == 4 and "--force" in refused.err
    assert file.read_text() == "mine"
    assert gradwire("export", trained.id, file, "--force").code == 0
    assert "params/w" in load_file(file)


def test_export_spares_a_file_that_appears_during_the_download(gradwire, service, trained):
    def choose(exchange):
        if exchange.path.endswith("/checkpoint"):
            Path("run").write_text("Another export")
        return relay

    with Proxy(service.port) as proxy:
        proxy.choose = choose
        refused = gradwire("export", trained.id, "run", "--url", proxy.url)
    assert refused.code == 4 and "--force" in refused.err
    assert [each.read_bytes() for each in Path().iterdir()] == [b"Another export"]


def test_export_never_replaces_what_is_not_a_file(gradwire, trained):
    os.mkfifo("pipe")
    assert gradwire("export", trained.id, "pipe", "--force").code == 1
    assert Path("pipe").is_fifo()


def test_import_replaces_only_when_told(gradwire, trained):
    saved = trained.params()["b"].tolist()
    file = gradwire("export", trained.id).out.strip()
    trained.step({"b": np.ones(3)})
    refused = gradwire("import", file)
    assert refused.code == 4 and "--replace" in refused.err
    assert trained.params()["b"].tolist() != saved
    assert gradwire("import", file, "--replace").code == 0
    assert trained.params()["b"].tolist() == saved


def test_import_does_not_blame_the_id_for_a_newer_format(gradwire, trained, new_id):
    arrays, metadata = safetensors.load(trained.checkpoint())
    newer = safetensors.dump(arrays, metadata | {"gradwire_format": "99"})
    Path("newer").write_bytes(b"".join(newer))
    refused = gradwire("import", "newer", new_id())
    assert refused.code == 4 and "format 99" in refused.err


def test_trouble_with_a_file_names_it(gradwire, trained):
    for command in (["export", trained.id], ["import"]):
        outcome = gradwire(*command, "nowhere/run")
        assert outcome.code == 1
        assert outcome.err == "gradwire: nowhere/run: No such file or directory.\n"


def test_import_refuses_what_is_no_checkpoint(gradwire, new_id):
    id = new_id()
    Path(id).write_text("not a checkpoint")
    outcome = gradwire("import", id)
    assert outcome.code == 1 and len(outcome.err.splitlines()) == 1
    assert gradwire("show", id).code == 3


@pytest.mark.slow
def test_export_pipes_into_import(service, client, trained, new_id):
    copy, environment = new_id(), clean_environment(GRADWIRE_URL=service.url)
    export = [*COMMAND, "export", trained.id, "-"]
    with subprocess.Popen(export, stdout=subprocess.PIPE, env=environment) as source:
        import_ = [*COMMAND, "import", "-", copy]
        subprocess.run(import_, stdin=source.stdout, env=environment, check=True)
    assert source.returncode == 0
    assert client.session(copy).params()["b"].tolist() == trained.params()["b"].tolist()


def test_shards_are_given_changed_and_shown_only_where_there_are_some(gradwire, client, new_id):
    def shown(id):
        lines = gradwire("show", id).out.splitlines()
        return [line.split(maxsplit=1)[1] for line in lines if line.startswith("shards")]

    weights = {"a": np.arange(3072.0).reshape(3, -1), "b": np.ones((2, 512))}
    save_file(weights, "m.safetensors")
    made, whole, forked, imported = ids = [new_id() for _ in range(4)]
    gradwire("create", made, "--from", "m.safetensors", "--shards", 4)
    gradwire("fork", made, whole, "--shards", 1)
    gradwire("fork", whole, forked, "--shards", 3, "--set", "optimizer=lamb")
    gradwire("import", gradwire("export", made).out.strip(), imported, "--shards", 2)
    assert list(map(shown, ids)) == [
        ["4, with up to 1,024 parameters each"],
        [],
        ["3 asked for, 2 made, with up to 3,072 parameters each"],
        ["2, with up to 2,048 parameters each"],
    ]
    assert [line.split()[0] for line in gradwire("list", made).out.splitlines()[1:]] == [made]
    for id in ids:
        np.testing.assert_equal(client.session(id).params(), weights)
    refused = gradwire("import", f"{made}.safetensors", "--replace", "--shards", 2)
    assert refused.code == 4 and "shards: 4" in refused.err
