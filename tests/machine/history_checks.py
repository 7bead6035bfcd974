"""Compares a walk's history with what its model saw."""

import numpy as np

from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.history import UPDATES, series_of

_STANDS_FOR = np.array([np.nan, np.nan, np.inf, -np.inf])


def check_history(history, ledger, model):
    updates = history[UPDATES].exact
    steps, has_rate = updates[tracks.STEP], ~np.isnan(updates[tracks.VALUES + 1])
    assert (np.diff(steps) > 0).all() and len(steps) == ledger.history.seen
    assert steps[has_rate].tolist() == list(model.losses)
    assert np.allclose(_values(updates)[has_rate], list(model.losses.values()), equal_nan=True)
    assert history.tracks.keys() - {UPDATES} == set(map(series_of, model.metrics))
    for name, values in model.metrics.items():
        assert np.array_equal(_values(history[series_of(name)].exact), values, equal_nan=True)


def _values(points):
    kinds = points[tracks.KIND].astype(int)
    return np.where(kinds, _STANDS_FOR[kinds], points[tracks.VALUES])
