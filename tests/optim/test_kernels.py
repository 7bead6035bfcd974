"""How kernels are compiled, kept and loaded."""

import decimal
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gradwire_service import optim
from gradwire_service.optim import RULES, sum_of_squares
from gradwire_service.optim.compile import all_variants
from gradwire_service.optim.kernels import cache, library, machine
from gradwire_service.optim.kernels.maths import power
from gradwire_service.optim.rule import StepInfo
from tests.optim.engine import DTYPES, rule
from tests.optim.settings import RULE_SETTINGS, UPDATE_RULES
from tests.optim.test_state import digest

USE_THE_SMALL_KERNELS = """
import sys
from gradwire_service.optim import kernels_loaded, load_kernels
assert not kernels_loaded([], "float32")
load_kernels([], "float32")
assert kernels_loaded([], "float32") and not kernels_loaded([], "float64")
assert "numba" not in sys.modules
"""


def use_kernels(folder, processes=1):
    environment = os.environ | {"GRADWIRE_KERNEL_CACHE": str(folder)}
    command = [sys.executable, "-c", USE_THE_SMALL_KERNELS]
    running = [subprocess.Popen(command, env=environment) for _ in range(processes)]
    assert [process.wait() for process in running] == [0] * processes


@pytest.mark.slow
def test_processes_share_a_cache_and_mend_a_damaged_file(tmp_path):
    use_kernels(tmp_path, processes=2)
    damaged, sound, *_ = sorted(tmp_path.glob("*/*"))
    size, inode = damaged.stat().st_size, sound.stat().st_ino
    damaged.write_bytes(damaged.read_bytes()[:100])
    use_kernels(tmp_path)
    assert damaged.stat().st_size == pytest.approx(size, rel=0.1)
    assert sound.stat().st_ino == inode


@pytest.mark.slow
def test_no_writable_folder_is_needed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADWIRE_KERNEL_CACHE", str(tmp_path / "file" / "kernels"))
    monkeypatch.setattr(library, "_loaded", {})
    assert sum_of_squares(np.array([3.0, 4.0]), 0, 2) == 25


@pytest.mark.parametrize(
    "edited", ["kernels/maths.py", "rules/adam.py", "rule.py", "matrix_rule.py"]
)
def test_the_cache_notices_a_change_in_any_source(tmp_path, edited):
    ignore = shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(Path(optim.__file__).parent, tmp_path / "optim", ignore=ignore)
    assert cache.fingerprint(copy) == cache.FINGERPRINT
    with (copy / edited).open("a") as source:
        source.write("\n")
    assert cache.fingerprint(copy) != cache.FINGERPRINT


def test_building_ahead_covers_every_setting():
    needed = library.variants_for(map(rule, [*RULE_SETTINGS, *RULES]), "float32")
    assert needed <= set(all_variants().values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lamb", "adafactor", "prodigy"])  # These also take sums.
def test_the_plainest_cpu_gives_the_bits_of_this_one(name, monkeypatch):
    settings = next(one for one in RULE_SETTINGS if one["name"] == name)
    ours = digest(settings, "float32")
    monkeypatch.setattr(machine, "runnable_cpus", lambda: [next(iter(machine.CPUS))])
    monkeypatch.setattr(library, "_loaded", {})
    assert digest(settings, "float32") == ours


@pytest.mark.slow
@pytest.mark.parametrize("name", UPDATE_RULES)
def test_no_rule_widens_float32(name):
    from numba import float32, njit, types

    from gradwire_service.optim.kernels import jit

    one = rule(name)
    count = len(one.coefficients(StepInfo(lr=0.1, step=1, sparse=False, scalars=(0.5, 0.5))))
    given, state = (types.Tuple([float32] * n) for n in (count, len(one.slots)))
    update = njit(**jit.FLAGS)(one.update)
    update.compile((given, float32, float32, state))
    assert tuple(update.nopython_signatures[0].return_type) == (float32, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "rprop"])
def test_the_sweep_is_vectorised_without_fused_operations(name):
    from gradwire_service.optim.kernels import abi, build

    settings = next(one for one in RULE_SETTINGS if one["name"] == name)
    source = build.translate(abi.Variant.of(rule(settings), np.dtype("float32")))
    code = str(build.optimize(source, list(machine.CPUS)[-1]))
    lines = code.splitlines()
    assert sum("store <" in line and "x float>" in line for line in lines) >= 3
    assert not any("fpext <" in line for line in lines)
    assert not any(word in code for word in ("fmuladd", "llvm.fma", " contract ", " fast "))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [0, 1, 31, 32, 2049, 300_001])
def test_sum_of_squares_is_accurate(size, dtype):
    values = np.random.default_rng(size).lognormal(0, 2, size + 5).astype(dtype)
    inside = values[3 : size + 3].astype(float)
    for clip in (None, 1.5):
        exact = math.fsum(np.minimum(inside, clip or np.inf) ** 2)
        assert sum_of_squares(-values, 3, size + 3, clip) == pytest.approx(exact, rel=1e-15, abs=0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 50, 99])
def test_sum_of_squares_shows_a_bad_value_through_a_clip(bad, place):
    values = np.ones(100, np.float32)
    values[place] = bad
    assert not math.isfinite(sum_of_squares(values, 0, 100, 1.0))
    assert not math.isfinite(sum_of_squares(values, 0, 100))


@pytest.mark.parametrize("base", [0.5, 0.96, 0.999, 1.0, 1.5])
@pytest.mark.parametrize("exponent", [0, 1, 1e-9, 0.004, 0.75, 7.3, 100])
def test_power_is_accurate(base, exponent):
    exact = decimal.Decimal(base) ** decimal.Decimal(exponent)
    assert power(base, exponent) == pytest.approx(float(exact), rel=1e-14, abs=0)


@pytest.mark.parametrize("exponent", [1e19, 1e300, math.inf])
def test_power_takes_an_exponent_beyond_the_integers(exponent):
    bases = [math.nextafter(1, 0), 1.0, math.nextafter(1, 2)]
    assert [power(base, exponent) for base in bases] == [0, 1, math.inf]
