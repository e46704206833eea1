import pytest

from tools.benchmarks import hosts
from tools.benchmarks.namespaces import obstacle


@pytest.mark.parametrize("where", ["veth", "loopback"])
def test_the_quick_form_measures_everything_and_says_where(monkeypatch, where):
    if where == "loopback":
        monkeypatch.setattr(hosts, "obstacle", lambda: "as for a user who is not root")
    elif reason := obstacle():
        pytest.skip(reason)
    rows = list(hosts.run(quick=True))
    assert [row.unit for row in rows] == ["µs"] * 2 + ["MiB/s"] * 3
    assert all(f"({where})" in row.name and row.ratio > 0 for row in rows)
    assert [row.at_least for row in rows if row.at_least] == [0.8]
