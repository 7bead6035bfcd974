import numpy as np
import pytest

from gradwire.protocol import buffers

SIZE = 100_003


@pytest.fixture(autouse=True)
def empty_pool():
    buffers.release()


def test_memory_is_lent_again_once_dropped():
    buffers.empty(SIZE, np.float32)[:] = 7
    assert (buffers.empty(SIZE, np.float32) == 7).all()


@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:9].reshape(2, 2).T,
        lambda array: array.data,
        lambda array: np.frombuffer(buffers.as_bytes(array)[8:], np.float32),
    ],
)
def test_memory_is_not_lent_while_any_view_is_left(keep):
    kept = keep(buffers.empty(SIZE, np.float32))
    assert not np.shares_memory(np.asarray(kept), buffers.empty(SIZE, np.float32))


def test_bytes_of_a_scalar_and_of_nothing():
    assert bytes(buffers.as_bytes(np.array(1, np.float32))) == b"\0\0\x80\x3f"
    assert len(buffers.as_bytes(np.empty((0, 3)))) == 0
