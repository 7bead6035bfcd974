"""A pytest plug-in: which tests the quick subset has, and how a run is spread over processes."""

import gc
import os
import re
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

QUICK_FOLDERS = "client", "machine", "optim", "protocol", "service", "store"

_TESTS = Path(__file__).parents[1]
_MOST_WORKERS = 4


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="One case of each core test that is not slow."
    )


@pytest.hookimpl(tryfirst=True)  # Or xdist would answer first.
def pytest_xdist_auto_num_workers(config):
    # Slow tests often wait, for a failover or an expiry. One more worker uses that time.
    return min((os.cpu_count() or 1) + (not config.option.quick), _MOST_WORKERS)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Collection imports millions of objects that stay. Each full pass over them takes a second.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    if config.option.quick and collection_path.is_dir() and collection_path.parent == _TESTS:
        return collection_path.name not in QUICK_FOLDERS or None
    if config.option.quick and collection_path.match("test_*.py"):  # Spare its imports.
        return bool(re.search(r"^pytestmark = .*slow", collection_path.read_text(), re.M)) or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        kept = _one_case_of_each(item for item in items if not _is_slow(item))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    elif hasattr(config, "workerinput"):
        # Workers take files in this order. With the light ones last, they finish together.
        heavy = {item.path for item in items if _is_slow(item)}
        items.sort(key=lambda item: item.path not in heavy)


def _is_slow(item):
    return item.get_closest_marker("slow") is not None


def _one_case_of_each(items):
    """The same on every run. Picking by a hash gives each test another rule, dtype or store."""
    cases = defaultdict(list)
    for item in items:
        is_kept = item.get_closest_marker("every_case")
        cases[item.nodeid if is_kept else item.nodeid.partition("[")[0]].append(item)
    return {min(each, key=lambda item: zlib.crc32(item.nodeid.encode())) for each in cases.values()}
