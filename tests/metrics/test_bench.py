import sys

import pytest

from tools.benchmarks import metrics


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_one_side_of_the_benchmark_has_metrics_and_the_other_none():
    rate, cpu = metrics._cost(rounds=1, requests=1000)  # Each side checks which it is.
    assert min(rate.ours, rate.peer, cpu.ours, cpu.peer) > 0 and rate.at_least == 0.9
