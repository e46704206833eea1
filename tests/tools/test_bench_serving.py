import sys

import pytest

from tools.benchmarks import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.mark.slow
def test_quick_form_measures_both_servers_and_an_overload():
    rows = list(serving.run(quick=True))
    assert [(row.unit, row.peer_name) for row in rows] == [
        *((unit, "mosec") for unit in ("requests/s", "µs", "µs")),
        ("MiB", "at capacity"),
    ]
    assert all(row.ours > 0 and row.peer > 0 for row in rows)


def test_another_request_s_answer_is_not_counted():
    answer = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n17"
    assert (serving._status(answer[:-1], b"17"), serving._status(answer, b"17")) == (None, 200)
    with pytest.raises(RuntimeError, match="expected"):
        serving._status(answer, b"18")
