"""No client of the server is shown another's prompt, or a secret."""

import textwrap

from support.live import opened
from support.server import pipeline, serving, stage

CODE = """
    import os

    def work(text, api_key):
        print("working on", text, "with", api_key)
        if text == "fail":
            raise OSError(f"401: {api_key} was refused")
        os._exit(3)
"""


def test_a_death_and_an_error_tell_clients_nothing_private(tmp_path):
    (code := tmp_path / "leaky.py").write_text(textwrap.dedent(CODE))
    leaky = stage("work", file=code, engine_args={"api_key": "SEKRET_of_the_stage"})
    with serving(tmp_path, pipeline(tmp_path, "leaky", leaky)) as server:
        refused = server.generate("fail").text
        with opened(server, "leaky") as bystander:
            died = server.generate("my diary").text
            farewell = str(bystander.until("closed"))
        pages = [server.http.get(path).text for path in ("/health", "/status", "/metrics")]
        log = server.log()
    assert "401: <hidden> was refused" in refused
    assert "exited with code 3" in died and "exited with code 3" in farewell
    seen = " ".join([refused, died, farewell, *pages])
    assert "diary" not in seen and "SEKRET" not in seen
    assert "working on my diary with <hidden>" in log and "SEKRET" not in log
