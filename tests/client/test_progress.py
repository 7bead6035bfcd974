import io
import time

import pytest

from gradwire.transport import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_transfer_draws_a_bar_only_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    with progress.transfer("Uploading", 100_000_000) as advance:
        time.sleep(0.6 * is_terminal)
        advance(50_000_000)
    assert "Uploading:  50%" in stream.getvalue() if is_terminal else not stream.getvalue()
