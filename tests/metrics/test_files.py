"""The files of `log_stats` and `trace` on disks that refuse, fill up or stall; and the log."""

import asyncio
import json
import logging
import os

import pytest

from orchestrator import ConfigError
from orchestrator.metrics import files
from support import run, until, values
from support.metrics import stage

INLINE = {"worker_backend": "inline"}


@pytest.mark.parametrize("keyword", ["log_stats", "trace"])
def test_a_path_that_cannot_be_written_is_refused_before_any_stage_loads(start, tmp_path, keyword):
    (tmp_path / "file").touch()
    marker = stage("Marker", engine_args={"path": str(tmp_path / "loaded")})
    with pytest.raises(ConfigError, match=f"{keyword}: .*file/below.* cannot be written"):
        start(marker, keywords={keyword: str(tmp_path / "file/below/it")})
    assert not (tmp_path / "loaded").exists()


def test_a_second_run_adds_to_the_stats_even_after_a_torn_line(start, tmp_path):
    path = tmp_path / "stage-0-a_b.jsonl"
    path.write_text('{"time": 1')
    omni = start(stage("same", name="a/b"), keywords={"log_stats": str(tmp_path), **INLINE})
    (out,) = run(omni, "x")
    until(lambda: path.read_text().count("\n") == 2, "the line, while the engine is open")
    assert json.loads(path.read_text().splitlines()[1])["request_id"] == out.request_id


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_told_once_and_harms_no_request(start, caplog):
    omni = start(stage("same"), keywords={"trace": "/dev/full", **INLINE})
    until(lambda: caplog.messages)
    assert values(run(omni, ["a", "b"])) == ["a", "b"]
    omni.close()
    assert caplog.messages == ["/dev/full ends here: No space left on device. The run goes on."]


def test_a_stalled_disk_holds_up_nothing_and_leaves_a_valid_file(
    start, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(files, "BACKLOG_BYTES", 100_000)
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        omni = start(stage("same"), keywords={"trace": str(path), **INLINE})
        assert values(run(omni, ["x"] * 2000)) == ["x"] * 2000
        assert caplog.messages == [f"{path} will have gaps: its disk is too slow."]
        os.set_blocking(pipe.fileno(), True)

        async def both():
            return await asyncio.gather(*map(asyncio.to_thread, (pipe.read, omni.close)))

        events = json.loads(asyncio.run(both())[0])["traceEvents"]
    assert 0 < sum(each.get("cat") == "request" for each in events) < 1000


def test_every_log_record_of_a_worker_names_the_stage_and_the_request(start, capfd):
    omni = start(stage("chatty", name="50%"))
    (out,) = run(omni, "hello")
    omni.collective_rpc(lambda _: logging.getLogger("omni_run").warning("between requests"))
    omni.close()
    assert capfd.readouterr().err.splitlines() == [
        f"stage 0 (50%), request {out.request_id}: ours: hello",
        f"stage 0 (50%), request {out.request_id}: theirs: 100%",
        "stage 0 (50%): between requests",
    ]


def test_an_inline_stage_marks_our_records_alone(start, caplog):
    (out,) = run(start(stage("chatty"), keywords=INLINE), "hello")
    logging.getLogger("omni_run").warning("the caller's")
    marked = f"stage 0 (chatty), request {out.request_id}: ours: hello"
    assert caplog.messages == [marked, "theirs: 100%", "the caller's"]
    assert caplog.records[0].omni_request_ids == [out.request_id]
