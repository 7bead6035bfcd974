"""Each record is stamped with the lowest format that it needs."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from gradwire.protocol import safetensors
from gradwire.protocol.errors import Conflict
from gradwire_service.optim import RULES, SCHEDULES
from gradwire_service.sessions import Checkpoint
from gradwire_service.sessions.machine import checkpoints, commands
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Section
from tests.machine.journal import LIMITS, Journal, created, gradient_step
from tests.stored.runs import FORMAT_1, TRIMMED

NEWER = [
    {"optimizer": "fedadam"},
    {"groups": [{"match": ["w"], "name": "FedYogi"}]},
    {"reduce": TRIMMED},
]


def stamps(journal):
    """Those of the last command's events, of a snapshot and of a checkpoint."""
    file = memoryview(b"".join(checkpoints.write(journal.live)))
    Checkpoint(file, LIMITS)
    headers = [formats.write(record) for record in (*journal.events, journal.live.image())]
    return [*(json.loads(h)[0] for h in headers), int(safetensors.load(file)[1]["gradwire_format"])]


@pytest.mark.parametrize("run", FORMAT_1)
def test_all_that_the_first_release_had_stays_in_format_1(run):
    assert stamps(Journal(created(shapes=[{"name": "bias", "shape": [1]}], **FORMAT_1[run]))) == [
        1,
        1,
    ]


@pytest.mark.parametrize("settings", NEWER, ids=str)
def test_a_session_needs_format_2_only_while_it_uses_something_new(settings):
    journal = Journal(created())
    journal.run(commands.Patch(settings, limits=LIMITS))
    assert stamps(journal) == [2, 2, 2]
    journal.run(gradient_step(journal.live, [1.0]))
    assert stamps(journal) == [2 if "reduce" in settings else 1, 2, 2]
    journal.run(commands.Patch(dict.fromkeys(settings), limits=LIMITS))
    assert stamps(journal) == [1, 1, 1]


@pytest.mark.parametrize(
    "wire", ["int4", "top_k", {"up": "int8"}, {"up": "int8", "down": "bfloat16"}]
)
def test_a_new_wire_needs_format_2(wire):
    assert stamps(Journal(created(wire=wire))) == [2, 2]


@pytest.mark.parametrize(
    "settings",
    [
        *({"optimizer": "lbfgs"}, {"bounds": {"w": [-9, 9]}}, {"stop": {"gtol": 0.1}}),
        *({"clip": {"each": 1}}, {"workers": {"mode": "population", "count": 2}}),
    ],
)
def test_a_new_setting_option_or_mode_needs_format_2(settings):
    assert stamps(Journal(created(**settings))) == [2, 2]


def test_exact_tensors_need_format_2_while_they_are_stored():
    journal = Journal(created(wire="int8"))
    step = gradient_step(journal.live, [0.0])
    vector = journal.live.setup.wiring.raw_form("", exact="0").blank()
    vector.raw()[:] = np.ones(1).tobytes()
    vector.decode(0, 1)
    journal.run(replace(step, gradient=replace(step.gradient, vector=vector)))
    image = journal.live.image()
    image.sections = [Section(name, 0, "", 0) for name in journal.live.tensors.stored_arrays()]
    assert stamps(journal)[0] == json.loads(formats.write(image))[0] == 2


def test_the_settings_at_creation_count_too():
    journal = Journal(created(optimizer="fedadam"))
    journal.run(commands.Patch({"optimizer": "sgd"}, limits=LIMITS))
    assert stamps(journal) == [1, 2, 2]


def test_a_new_setting_is_stored_only_once_it_is_set():
    known = created().setup.stored_settings
    assert formats.stored_settings(known | {"new": None}) == known
    assert formats.format_of(formats.stored_settings(known | {"new": 1})) == 2


@pytest.mark.parametrize(("optimizer", "stamp"), [("adam", b"2"), ("fedadam", b"3")])
def test_a_stamp_above_what_this_release_sees_is_refused(optimizer, stamp):
    header = formats.write(created(optimizer=optimizer).image())
    with pytest.raises(Conflict, match="newer release"):
        formats.read(b"[" + stamp + header[2:], formats.IMAGES)


def test_no_setting_of_format_1_has_gained_an_option():
    """Every option is stored, and release 0.1.0 refuses one that it does not know."""
    stored = json.loads((Path(__file__).parent / "format-1-options.json").read_text())
    options = {name: kind.model_fields for name, kind in (RULES | SCHEDULES).items()}
    plateau = created(schedule="plateau").setup.stored_settings["schedule"]
    options["plateau"] = ["factor_" if name == "factor" else name for name in plateau]
    options |= created(clip={"norm": 1}, workers={"mode": "async"}).setup.stored_settings
    assert {name: sorted(options[name]) for name in stored} == stored
