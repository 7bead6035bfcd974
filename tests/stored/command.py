"""The `gradwire` command in this process, which saves starting another."""

import io
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest

from gradwire_service.cli import main


def command(*words):
    """Its exit code, and what it wrote to standard error."""
    with (
        patch("sys.argv", ["gradwire", *map(str, words)]),
        redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as exit,
    ):
        main()
    return exit.value.code, errors.getvalue()
