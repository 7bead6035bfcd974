"""Reading and showing the `wire` setting."""

import json

import numpy as np
import pytest

from gradwire.protocol.codecs import CODECS, codec_of
from gradwire.protocol.errors import Invalid
from gradwire.protocol.wire import Wire

RANK_8 = {"name": "low_rank", "rank": 8}


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (None, None),
        ({}, None),
        ({"up": None, "down": None}, None),
        ("int8", "int8"),
        (["INT4"], "int4"),
        ({"name": "bfloat16"}, "bfloat16"),
        ({"up": "int8", "down": {"name": "Int8"}}, "int8"),
        ("low_rank", {"name": "low_rank", "rank": 16}),
        ("Low_Rank; Rank = 8", RANK_8),
        ({"Name": ["low_rank"], "RANK": ["8"]}, RANK_8),
        ({"name": "low_rank", "rank": 8.0}, RANK_8),
        ({"name": "low_rank", "rank": np.int64(8)}, RANK_8),
        ({"name": "top_k", "fraction": 1}, {"name": "top_k", "fraction": 1.0}),
        ({"name": "top_k", "fraction": "1e-5"}, {"name": "top_k", "fraction": 1e-5}),
        ({"UP": "int4"}, {"up": "int4", "down": None}),
        ({"up": {}, "down": [RANK_8]}, {"up": None, "down": RANK_8}),
        ({"up": RANK_8, "down": "low_rank"}, {"up": RANK_8, "down": RANK_8 | {"rank": 16}}),
    ],
)
def test_each_way_to_write_it_has_one_form(given, shown):
    wire = Wire.read(given)
    assert json.dumps(wire.setting) == json.dumps(shown)
    assert Wire.read(wire.setting) == Wire.read(wire) == wire
    assert all(codec_of(codec.label) == codec for codec in wire if codec)


def test_a_label_is_the_name_and_every_option():
    labels = {codec.label for codec in CODECS.values()}
    assert labels >= {"bfloat16", "int4", "int8", "low_rank;rank=16", "top_k;fraction=0.02"}


def test_codecs_are_equal_by_kind_and_options():
    codecs = ["int4", "int8", "low_rank", "low_rank;rank=16", "low_rank;rank=8"]
    assert len({codec_of(codec) for codec in codecs}) == 4


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("lowrank", "did you mean 'low_rank'"),
        ("", "use one of 'bfloat16'"),
        (4, "4 is not a codec"),
        (["int4", "int8"], "is not a codec"),
        ({"rank": 4}, "'rank' without a name"),
        ({"up": "int4", "dwon": "int4"}, "did you mean 'down'"),
        ({"up": {"rank": 4}}, 'needs a "name"'),
        ({"up": {"up": "int4"}}, 'needs a "name"'),
        ({"up": "int4", "UP": "int8"}, "'up' is given twice"),
        ({"name": "int4", "down": "int8"}, "no option 'down'; it takes none"),
        ({"name": "low_rank", "rnak": 4}, "did you mean 'rank'"),
        ("low_rank;rank", "must be a whole number, not ''"),
        ({"name": "low_rank", "rank": 2.5}, "whole number, not 2.5"),
        ({"name": "low_rank", "rank": True}, "whole number, not True"),
        ({"name": "low_rank", "rank": 10**400}, "whole number"),
        ({"name": "low_rank", "rank": 0}, "from 1 to 1024, not 0"),
        ({"name": "low_rank", "rank": 1025}, "from 1 to 1024"),
        ({"name": "top_k", "fraction": "nan"}, "finite number"),
        ({"name": "top_k", "fraction": None}, "finite number, not None"),
        ({"name": "top_k", "fraction": 0}, "above 0"),
        ({"name": "top_k", "fraction": 2}, "0.02 keeps 2%"),
    ],
)
def test_a_refusal_names_the_cause(given, words):
    with pytest.raises(Invalid) as refusal:
        Wire.read(given)
    assert words in refusal.value.detail
