"""The table of our own plumbing runs, and each library in it does the work that ours does."""

import numpy as np
import pytest

from benchmarks import timing


def test_contenders_take_turns_and_the_warm_up_is_not_counted(monkeypatch):
    calls, costs = [], {"a": 1, "b": 3}
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(costs[name] for name in calls))
    contenders = [lambda: calls.append("a"), lambda: calls.append("b")]
    assert timing.interleaved_means_ms(contenders, calls=2, turns=2) == [1000, 3000]
    assert "".join(calls) == "aabbbbaa" * 2


@pytest.mark.slow
def test_numbas_loop_makes_the_same_updates_as_our_kernel():
    from benchmarks.plumbing import loaders

    gradient = loaders.random_gradient("linear")
    (ours, our_params), (theirs, their_params) = loaders.ours(gradient), loaders.jit(gradient)
    for _ in range(20):
        ours()
        theirs()
        gradient[:] = np.roll(gradient, 1)
    np.testing.assert_allclose(their_params, our_params, rtol=1e-6)


@pytest.mark.slow
def test_the_table_has_figures_for_all_five_pieces(monkeypatch):
    from benchmarks.tables.plumbing import Effort, plumbing

    for name in ("MALLOC_CONF", "JE_MALLOC_CONF"):  # The table sets these, so have them restored.
        monkeypatch.setenv(name, "")
    once = {"char-gpt": 1}
    effort = Effort(turns=1, steps=once, chunks={2: 1}, updates=once, files=once, cold_starts=1)
    _, *rows = plumbing(effort)
    pieces = {"HTTP protocol", "Redis socket", "Client's socket", "Kernel loader", "safetensors"}
    assert {label.partition(":")[0] for label, *_ in rows} == pieces
    assert all(ours > 0 and theirs > 0 for _, ours, theirs, _ in rows)
