"""Marks that change a test's store, device or locale.

Without them, a test gets Redis, a desktop with a mouse, and American English.
"""

import pytest

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {
    "viewport": {"width": 390, "height": 800},
    "device_scale_factor": 3,
    "has_touch": True,
    "is_mobile": True,
}

on_both_stores = pytest.mark.parametrize("store", ["redis", "sqlite"])
on_a_phone = pytest.mark.parametrize("device", [PHONE], ids=["phone"])
with_decimal_commas = pytest.mark.parametrize("locale", ["de-DE"])
