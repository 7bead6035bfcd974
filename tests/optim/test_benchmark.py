import pytest

from tests.optim.settings import UPDATE_RULES


@pytest.mark.slow
def test_the_benchmark_times_every_rule_and_each_of_torchs():
    from benchmarks.kernels import kernel_times

    rows = kernel_times({"weight": (4, 3), "bias": (4,)}, seconds=0)
    assert [row.rule for row in rows] == [
        r for r in UPDATE_RULES if r != "soap"
    ]  # It has no kernel.
    assert all(row.preview and row.apply and row.one_pass for row in rows)
    assert sum(row.torch_default is not None for row in rows) == 13
    assert kernel_times({"weight": (100, 100)}, ["newton"]) == []
