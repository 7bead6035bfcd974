"""What each release stored opens whole, and goes on to the bits that the release reached."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from gradwire import Client, Conflict
from gradwire.protocol import safetensors
from gradwire_service.optim import RULES as KNOWN_RULES
from tests.stored.runs import (
    LATER_STEPS,
    LONG_LOSSES,
    NEW_RULES,
    PLUGIN,
    RULES,
    RUNS_IN,
    STORED_STEPS,
    SYNC_RUNS,
    USES_BLAS,
    advance,
    send,
)
from tests.stored.write import params_of
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

pytestmark = pytest.mark.slow
RELEASES = [Path(__file__).parent / name for name in RUNS_IN]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def assert_goes_on(url, release):
    expected = load_file(release / "params.safetensors")
    found = params_of(url, RUNS_IN[release.name], "stored")
    for run in RUNS_IN[release.name]:
        advance(url, run, range(STORED_STEPS, STORED_STEPS + LATER_STEPS))
    found |= params_of(url, RUNS_IN[release.name], "later")
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        moment, run, _ = name.split("/")
        # A new update may be on another CPU. Each store's private run drew its own faint noise.
        if run == "private" or (moment == "later" and run.startswith(USES_BLAS)):
            np.testing.assert_allclose(found[name], array, atol=1e-4, err_msg=name)
        else:
            assert found[name].tobytes() == array.tobytes(), name
    with Client(url) as client:
        assert_histories_are_whole(client, RUNS_IN[release.name])
    if "private" in RUNS_IN[release.name]:
        with Client(url) as client:
            spent = client.session("private").info()["privacy_spent"]["epsilon"]
        assert spent == pytest.approx((STORED_STEPS + LATER_STEPS) / 2 * 1e12, rel=1e-4)


def assert_histories_are_whole(client, runs):
    losses = [1 / (step + 1) for step in range(STORED_STEPS + LATER_STEPS)]
    for run in runs.keys() & {"adam-float64", "groups", "sync", "fedadam", "int4", "labelled"}:
        points = client.session(run).history()
        assert [each["loss"] for each in points if each["lr"] is not None] == losses, run
        assert [each["metric"] for each in points if each["metric"]] == [0.5] * (
            run in ("groups", "sync")
        )
    if "labelled" in runs:
        _, second, third, *_ = (session := client.session("labelled")).history()
        assert second["not_finite"] == {"metrics.error": "Infinity"}
        assert (third["metrics"], session.settings["tags"]) == ({"error": 0.5}, {"seed": 1})
        stretches = [
            each["stretch"] for each in client.session("long").history() if "stretch" in each
        ]
        spreads = [each["values"]["loss"] for each in stretches]
        total = sum(each["count"] * each["mean"] for each in spreads)
        assert total == pytest.approx(LONG_LOSSES[:-10].sum())


def redis_from(release):
    redis = RedisServer()
    (redis.dir / "dump.rdb").write_bytes(gzip.decompress((release / "dump.rdb.gz").read_bytes()))
    return redis


def test_the_fixtures_hold_every_rule():
    assert RELEASES
    assert {*RULES, *NEW_RULES} == set(KNOWN_RULES)


@each_release
def test_a_redis_dump_goes_on(release):
    with redis_from(release) as redis, Service(*PLUGIN, redis=redis.url) as service:
        for run in RUNS_IN[release.name].keys() & SYNC_RUNS:
            with Client(service.url) as client:
                assert client.session(run).info()["roster"]["waiting_for"] == ["b"]
        assert_goes_on(service.url, release)


@each_release
def test_a_sqlite_store_goes_on(release, tmp_path):
    zipfile.ZipFile(release / "sqlite.zip").extractall(tmp_path)
    with Service(*PLUGIN, data=tmp_path) as service:
        assert_goes_on(service.url, release)


@each_release
def test_checkpoints_go_on(release):
    archive = zipfile.ZipFile(release / "checkpoints.zip")
    with Service(*PLUGIN) as service, Client(service.url) as client:
        for run in RUNS_IN[release.name]:
            client.restore(archive.read(f"{run}.safetensors"), id=run)
        assert_goes_on(service.url, release)


def test_a_newer_checkpoint_is_refused(client):
    session = client.create([1.0, 2.0])
    arrays, metadata = safetensors.load(before := session.checkpoint())
    newer = b"".join(safetensors.dump(arrays, metadata | {"gradwire_format": "2"}))
    with pytest.raises(Conflict, match="format 2"):
        session.restore(newer)
    assert session.checkpoint() == before


def test_a_newer_event_is_refused_and_left_as_it_is():
    with redis_from(RELEASES[0]) as redis, Service(redis=redis.url) as service:
        store = redis.client()
        (key,) = [key for key in store.scan_iter("*:rows}*") if store.type(key) == b"hash"]
        record, marker = store.hget(key, "record:1"), b'[1,{"kind":'
        assert record.count(marker) == 1
        store.hset(key, "record:1", record.replace(marker, marker.replace(b"1", b"2")))
        before = store.hgetall(key)
        with Client(service.url) as client, pytest.raises(Conflict, match="format 2"):
            send(client, "rows", STORED_STEPS)
        assert store.hgetall(key) == before
