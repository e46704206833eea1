import json

from support import scripted


def test_a_request_that_closing_cuts_off_is_counted_and_traced(start, tmp_path):
    trace = tmp_path / "trace.json"
    omni = start(scripted("Counter", tmp_path), keywords={"trace": trace})
    stream = omni.stream({"count": 10**6, "pause": 0.01})
    request_id = next(stream).request_id
    omni.close()
    assert omni.metrics()["requests"]["outcomes"] == {"ok": 0, "aborted": 1}
    assert request_id in json.dumps(json.loads(trace.read_text()))
