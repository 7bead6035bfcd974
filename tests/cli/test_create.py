import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save, save_file

WEIGHTS = {"fc.weight": np.float16([[1, 2], [3, 4]]), "fc.bias": np.float32([5, 6])}


def test_makes_a_session_with_settings_and_says_what_it_left_out(gradwire, client, new_id):
    save_file(WEIGHTS | {"count": np.array(3), "h.mask": np.float32([-np.inf])}, "m.safetensors")
    command = ["create", id := new_id(), "--from", "m.safetensors", "--exclude", "*.mask"]
    command += ["--optimizer", '{"name":"sgd","momentum":0.5}', "--lr", "1e-5", "-s", "clip.norm=2"]
    command += ["--tag", "seed=1", "--tag", "note=a&b c"]
    made = gradwire(*command)
    assert (made.code, made.out, made.err) == (0, f"{id}\n", "Left out: count, h.mask\n")
    session = client.session(id)
    assert session.settings["optimizer"].items() >= {"momentum": 0.5, "lr": 1e-5}.items()
    assert session.settings["clip"]["norm"] == 2
    assert session.settings["tags"] == {"seed": 1, "note": "a&b c"}
    assert session.params()["fc.weight"].tolist() == [[1, 2], [3, 4]]
    again = gradwire(*command, "--json")
    assert json.loads(again.out)["id"] == id and "keeps its own weights" in again.err
    assert gradwire(*command, "--dtype", "float64").code == 4


def test_reads_standard_input(gradwire, client, new_id, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(save(WEIGHTS))))
    id = new_id()
    assert gradwire("create", id, "--from", "-").code == 0
    assert client.session(id).params()["fc.bias"].tolist() == [5, 6]


def test_each_of_create_and_import_points_to_the_other(gradwire, trained, new_id):
    trained.save("run.safetensors")
    save_file(WEIGHTS, "m.safetensors")
    assert "gradwire import" in gradwire("create", new_id(), "--from", "run.safetensors").err
    assert "gradwire create" in gradwire("import", "m.safetensors", new_id()).err


@pytest.mark.parametrize(
    ("source", "words"),
    [("pointer", "git lfs pull"), ("absent", "No such file"), (".", "has no model.safetensors")],
)
def test_a_source_that_holds_no_weights_is_named(gradwire, new_id, source, words):
    Path("pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    failed = gradwire("create", new_id(), "--from", source)
    assert failed.code == 1 and words in failed.err


@pytest.mark.slow
def test_takes_what_transformers_saves(gradwire, client, new_id):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, n_positions=8)
    model = GPT2LMHeadModel(config).bfloat16()
    model.save_pretrained("whole")
    model.save_pretrained("sharded", max_shard_size="1KB")
    torch.save(model.state_dict(), "pytorch_model.bin")

    id = new_id()
    assert gradwire("create", id, "--from", "whole", "-o", "adamw").code == 0
    held = {name: array.tolist() for name, array in client.session(id).params().items()}
    assert held == {name: param.float().tolist() for name, param in model.named_parameters()}
    assert "sharded model" in gradwire("create", new_id(), "--from", "sharded").err
    assert "torch's .bin" in gradwire("create", new_id(), "--from", "pytorch_model.bin").err
    shard = min(Path("sharded").glob("*.safetensors"))
    assert "only part of the model" in gradwire("create", new_id(), "--from", shard).err
