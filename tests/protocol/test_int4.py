"""The bits of `int4`'s kernels, and how they are compiled and cached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradwire
from gradwire.protocol.codecs import CODECS
from tests.protocol.codings import send_tensor

FLOAT32 = np.finfo(np.float32)

# Prints a hash of all that the kernels write, and how many of them came from the disk cache.
SCRIPT = """
import hashlib
import numpy as np
from gradwire.protocol.codecs import CODECS, int4

codec, random = CODECS["int4"], np.random.default_rng(0)
values, error = np.ldexp(random.random((2, 9999), np.float32) - 0.5, np.arange(9999) // 40 - 140)
coded, (new_error, rounded, decoded) = np.empty(codec.nbytes(9999), "u1"), np.empty((3, 9999), "f4")
codec.encode_with_feedback(values, coded, error=error, new_error=new_error, rounded=rounded)
codec.decode(coded, decoded)
print(hashlib.sha256(b"".join([coded, new_error, rounded, decoded])).hexdigest())
print(sum(len(kernel.stats.cache_hits) for kernel in int4._loaded[values.dtype]))
"""


def start(script=SCRIPT, cwd=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", script]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.split()


@pytest.fixture(scope="module")
def digest():
    return output(start())[0]


def test_literal_bytes_round_ties_to_even():
    values = np.zeros(34)
    values[[0, 1, 2, 3, 32, 33]] = 14, -2, 5, 7, -14, 2.1
    coded = send_tensor("int4", values).coded
    assert coded.tobytes() == bytes.fromhex("0040 97 1f 02 04") + bytes(28)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [1, 63, 64, 65, 511, 512, 513, 20_001])
def test_the_kernel_has_the_bits_of_plain_numpy(dtype, size):
    random = np.random.default_rng(size)
    exponents = random.integers(-150, 125, -(-size // 64)).repeat(64)[:size]
    values = np.ldexp(random.normal(size=size), exponents).astype(dtype)
    grid = np.pad(values.astype(np.float32), (0, -size % 64)).reshape(-1, 64)
    sevenths = np.maximum(abs(grid).max(axis=1, keepdims=True) / 7, FLOAT32.smallest_normal)
    scales = ((sevenths.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)
    levels = np.rint(grid * (1 / scales))
    assert abs(levels).max() <= 7
    sent = send_tensor("int4", values, dtype)
    assert np.array_equal(sent.rounded, (levels * scales).ravel()[:size])
    assert np.array_equal(sent.error, values - sent.rounded)


def test_the_largest_floats_stay_finite():
    peaks = FLOAT32.max * np.linspace(0.98, 1, 100, dtype=np.float32)
    sent = send_tensor("int4", np.outer(peaks, np.resize([1, -1], 64)))
    assert abs(sent.error).max() < FLOAT32.max / 200


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_block_that_is_not_finite_has_one_form(bad):
    assert send_tensor("int4", [1, bad, 3]).coded.tobytes() == b"\xc0\x7f" + bytes(32)


def test_arrays_of_the_wrong_length_never_reach_a_kernel():
    codec, values, coded = CODECS["int4"], np.zeros(65, np.float32), np.zeros(68, np.uint8)
    with pytest.raises(ValueError, match="65 values"):
        codec.decode(coded[:34], values)
    with pytest.raises(ValueError, match="65 values"):
        codec.encode_with_feedback(values, coded, error=None, new_error=values[1:], rounded=values)


def test_numba_is_imported_only_by_load():
    script = """
import sys
from gradwire.protocol.codecs import CODECS
codec = CODECS["int4"]
print(codec.nbytes(64), codec.is_loaded, "numba" in sys.modules)
codec.load()
print(codec.is_loaded)
"""
    assert output(start(script)) == ["34", "False", "False", "True"]


def test_without_numba_the_error_names_the_extra():
    script = """
import sys
sys.modules["numba"] = None
from gradwire.protocol.codecs import CODECS
try:
    CODECS["int4"].load()
except ImportError as error:
    print(error)
"""
    assert "'gradwire-client[int4]'." in output(start(script))


@pytest.mark.slow
def test_processes_that_start_together_fill_the_cache_and_damage_to_it_is_survived(
    tmp_path, digest
):
    together = [start(NUMBA_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [output(process)[0] for process in together] == [digest] * 2
    assert output(start(NUMBA_CACHE_DIR=tmp_path)) == [digest, "2"]
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert output(start(NUMBA_CACHE_DIR=tmp_path)) == [digest, "0"]


@pytest.mark.slow
def test_a_cpu_without_wide_vectors_or_a_writable_folder_gives_the_same_bits(tmp_path, digest):
    no_caches = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(
        Path(gradwire.__file__).parent, tmp_path / "gradwire", ignore=no_caches
    )
    # Not even root can make a folder where a file is.
    (blocked := package / "protocol/codecs/__pycache__").touch()
    process = start(cwd=tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_CPU_NAME="generic")
    assert output(process) == [digest, "0"]
    assert not list(tmp_path.rglob("*.nbi"))
