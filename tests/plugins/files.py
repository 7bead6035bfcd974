"""Plug-ins as their authors would write them."""

import re
import textwrap
from contextlib import contextmanager
from pathlib import Path

from gradwire_service.optim import RULES, SCHEDULES, load_plugins
from gradwire_service.optim.aggregators import AGGREGATORS
from gradwire_service.optim.plugins.importing import IMPORTED

ROOT = Path(__file__).parents[2]
ADEMAMIX = ROOT / "examples/plugins/ademamix.py"
PAGE = (ROOT / "docs/plugins.md").read_text()
FROM_DOCS = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))

HEADER = """\
import math
from typing import Literal
import numpy as np
from gradwire_service.plugin import *
"""
HEAVY_BALL = """
    PULL = 0.5

    def pulled(m, g):
        return PULL * m + g

    class HeavyBall(KernelRule):
        name: Literal["heavy"] = "heavy"
        boost: float = 1.0
        slots = (Slot("m"),)

        def coefficients(self, at):
            return (at.lr * self.boost,)

        @staticmethod
        def update(coefficients, g, w, state):
            m = pulled(state[0], g)
            return -coefficients[0] * m, (m,)
"""


def write(path, *classes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + "".join(map(textwrap.dedent, classes)))
    return path


def line_of(path, text):
    return 1 + next(i for i, line in enumerate(path.read_text().splitlines()) if text in line)


@contextmanager
def loaded(*plugins):
    """In this process, and only for the block, since other tests go through every rule."""
    registries, imported = (RULES, SCHEDULES, AGGREGATORS), IMPORTED.copy()
    before = [registry.copy() for registry in registries]
    try:
        yield load_plugins(map(str, plugins))
    finally:
        IMPORTED[:] = imported
        for registry, members in zip(registries, before, strict=True):
            registry.clear()
            registry.update(members)
