"""The real command, in a process of its own, with real workers."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
import wave
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

STAGES = Path(__file__).parents[1] / "cli_stages.py"
COMMAND = [sys.executable, "-m", "orchestrator"]
ALWAYS = ["report.html", "results.jsonl", "run.json"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pipeline(*names, **keys):
    """Writes a chain of `cli_stages`, all of them final."""
    stages = [{"stage_type": f"{STAGES}:{name}", "final_output": True} | keys for name in names]
    Path("my.yaml").write_text(json.dumps({"stage_args": stages}))
    return "my.yaml"


def prompts(*lines, name="prompts.txt"):
    Path(name).write_text("\n".join(lines))
    return name


def omni_run(*words, status=0, **options):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stderr
    assert "orchestrator/cli/" not in done.stderr, "a traceback of ours"
    return done


@contextmanager
def started(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*COMMAND, *words], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def results(folder="out"):
    return [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]


def files(folder="out"):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def calls():
    """What `shout` has been asked since the last look."""
    log = Path("calls.log")
    asked = log.read_text().replace("'", "").split() if log.exists() else []
    log.unlink(missing_ok=True)
    return asked


def test_a_run_fills_the_folder_and_prints_its_results(monkeypatch):
    monkeypatch.setenv("CLI_TEST_SUFFIX", "!")
    row = {"id": "../q1", "prompt": "hi ${x}", "topic": "science"}
    done = omni_run(
        *(pipeline("shout", "speak"), prompts(json.dumps(row), name="a.jsonl"), "-p", "yo"),
        *("-o", "out", "--set", "shout.engine_args.suffix=${oc.env:CLI_TEST_SUFFIX}"),
    )
    assert done.stdout == "HI ${X}!\nout/audio/000000.wav\nYO!\nout/audio/000001.wav\n"
    assert files() == ["audio/000000.wav", "audio/000001.wav", *ALWAYS]
    first, second = results()
    assert first.pop("metrics")["latency_ms"] > 0
    assert first == {
        "index": 0,
        "id": "../q1",
        "prompt": "hi ${x}",
        "status": "ok",
        "error": None,
        "outputs": [
            {"stage_id": 0, "type": "text", "value": "HI ${X}!"},
            {"stage_id": 1, "type": "audio", "path": "audio/000000.wav"},
        ],
        "extra": {"topic": "science"},
    }
    assert second["id"] == "1"
    with wave.open("out/audio/000001.wav") as sound:
        assert sound.getnframes() == len("YO!")
    run = json.loads(Path("out/run.json").read_text())
    assert (run["format_version"], run["summary"]["ok"]) == (1, 2)
    assert run["pipeline"]["stage_args"][0]["engine_args"]["suffix"] == "${oc.env:CLI_TEST_SUFFIX}"
    assert "2/2" in done.stderr and "failed=0" in done.stderr
    assert ["1", "speak", "1", "2", "0"] in [line.split()[:5] for line in done.stderr.splitlines()]


def test_without_a_folder_one_is_made_only_for_media():
    assert omni_run(pipeline("shout"), "-", input="a\nb\n").stdout == "A\nB\n"
    assert not list(Path().glob("omni-run-*"))
    rows = ['{"prompt": "a", "modalities": ["text"]}', '{"prompt": "b"}']
    made = pipeline("shout", "speak")
    types = ("--set", "0.final_output_type=text", "--set", "1.final_output_type=audio")
    printed = omni_run(made, "-", *types, input="\n".join(rows)).stdout
    (folder,) = Path().glob("omni-run-*")
    assert printed == f"A\nB\n{folder}/audio/000001.wav\n"
    assert [len(row["outputs"]) for row in results(folder)] == [1, 2]
    assert omni_run(made, "-p", "c", *types, "--modalities", "text").stdout == "C\n"


def test_a_rows_keys_reach_the_stage():
    row = {"prompt": "a\ud83d\u2028", "topic": "x", "sampling_params": {"seed": 3}}
    omni_run(pipeline("Mirror"), prompts(json.dumps(row), name="a.jsonl"), "-o", "out")
    seen = results()[0]["outputs"][0]["value"]
    assert (seen["prompt"]["prompt"], seen["prompt"]["topic"]) == (row["prompt"], "x")
    assert seen["params"] == {"seed": 3}


def test_each_kind_of_value_is_saved_and_an_unsavable_one_fails_alone():
    omni_run(
        pipeline("make"), prompts("images", "unsavable", "tensor", "nested"), "-o", "out", status=1
    )
    images, unsavable, tensor, nested = results()
    assert [(out["type"], out["item"], out["path"]) for out in images["outputs"]] == [
        ("image", 0, "image/000000.png"),
        ("image", 1, "image/000000-1.png"),
    ]
    assert "cannot be saved" in unsavable["error"]["message"]
    assert tensor["outputs"][0]["path"] == "tensor/000002.safetensors"
    assert nested["outputs"][0]["value"] == {
        "scene": {"picture": "image/000003.png", "score": 0.5},
        "1": ["data/000003.bin", None],
    }
    assert len(files()) == 5 + len(ALWAYS)


def test_like_prompts_long_ones_and_like_stages_get_files_of_their_own():
    made = pipeline("speak", "speak", engine_input_source=[])
    omni_run(made, prompts("same", "same", "../x" * 100), "-o", "out")
    paths = [out["path"] for row in results() for out in row["outputs"]]
    assert len(set(paths)) == 6 and sorted(paths) == files()[: -len(ALWAYS)]


def test_results_end_up_in_prompt_order():
    os.mkfifo("gate")
    made = pipeline("overtaken", runtime={"num_replicas": 2})
    texts = ["wait", "go", *map(str, range(50))]
    assert omni_run(made, prompts(*texts), "-o", "out").stdout.split() == texts
    assert [row["prompt"] for row in results()] == texts


def test_the_same_command_reruns_only_what_failed_or_is_missing():
    words = (pipeline("shout", "speak"), prompts("a", "fail", "b", "c"), "-o", "out")
    first = omni_run(*words, status=1)
    assert "Prompt 1 failed (stage_error)" in first.stderr and "failed=1" in first.stderr
    error = results()[1]["error"]
    assert (error["code"], error["stage_id"]) == ("stage_error", 0)
    assert "cannot say fail" in error["message"]

    Path("mended").touch()
    Path("out/audio/000002.wav").unlink()
    Path("out/results.jsonl").write_bytes(Path("out/results.jsonl").read_bytes()[:-9])
    prompts("a", "fail", "b", "c", "added")
    calls()
    second = omni_run(*words, "--set", "speak.runtime.num_replicas=2")
    assert calls() == ["fail", "b", "c", "added"]
    assert [(row["index"], row["status"]) for row in results()] == [(n, "ok") for n in range(5)]
    assert omni_run(*words).stdout == second.stdout and calls() == []


def test_another_runs_results_are_refused_until_overwritten():
    made = pipeline("shout", "speak")
    omni_run(made, "-p", "a", "-p", "b", "-o", "out")
    Path("out/audio/mine.wav").touch()
    before = results()
    for other in (["-p", "c"], ["-p", "a", "-p", "b", "--set", "shout.engine_args.suffix=?"]):
        assert "--overwrite" in omni_run(made, *other, "-o", "out", status=2).stderr
    assert "the input" in omni_run(made, "out/audio", "-o", "out", "--overwrite", status=2).stderr
    omni_run(pipeline("Broken"), "-p", "c", "-o", "out", "--overwrite", status=1)
    assert results() == before
    omni_run(pipeline("shout"), "-p", "c", "-o", "out", "--overwrite")
    assert files() == ["audio/mine.wav", *ALWAYS]
    assert [row["prompt"] for row in results()] == ["c"]


def test_files_that_we_did_not_write_are_not_replaced():
    Path("out/audio").mkdir(parents=True)
    Path("out/audio/000000.wav").write_text("a data set")
    assert "000000.wav" in omni_run(pipeline("speak"), "-p", "a", "-o", "out", status=2).stderr
    assert files() == ["audio/000000.wav"]


def test_a_secret_stays_out_of_the_folder():
    secret = "Mirror.default_sampling_params.api_key=hunter2"
    omni_run(pipeline("Mirror"), "-p", "a", "-o", "out", "--set", secret)
    text = Path("out/run.json").read_text()
    assert "api_key" in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_keeps_what_is_done_and_resumes(number, status):
    words = (pipeline("shout"), prompts("a", "hang", "b"), "-o", "out")
    with started(*words) as process:
        assert process.stdout.readline() == "A\n"
        assert "Another omni-run" in omni_run(*words, status=2).stderr
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        _, complaints = process.communicate()
    assert process.returncode == status and "Traceback" not in complaints
    assert workers and all_gone(workers)
    assert [row["prompt"] for row in results()] == ["a"]
    Path("mended").touch()
    calls()
    assert omni_run(*words).stdout == "A\nHANG\nB\n"
    assert calls() == ["hang", "b"]


def all_gone(processes):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    deadline = time.monotonic() + 30
    while processes and time.monotonic() < deadline:
        _, alive = psutil.wait_procs(processes, timeout=0.1)
        processes = []
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                processes += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return not processes


def test_a_timeout_fails_one_prompt():
    omni_run(pipeline("shout"), "-p", "hang", "--timeout", "0.2", "-o", "out", status=1)
    assert results()[0]["error"]["code"] == "timeout"


def test_a_full_disk_stops_the_run_and_loses_nothing_finished():
    os.mkfifo("gate")
    texts = ["first", "wait", *map(str, range(300))]
    words = (pipeline("overtaken"), prompts(*texts), "-o", "out")
    with started(*words) as process:
        assert process.stdout.readline() == "first\n"
        psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
        Path("gate").write_text("open")
        _, complaints = process.communicate()
    assert process.returncode == 1 and "Results cannot be written to out" in complaints
    assert 50 < len(results()) < 300
    assert omni_run(*words).stdout.split() == texts


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_what_stages_print_goes_to_standard_error(backend):
    done = omni_run(pipeline("noisy"), "-p", "a", "--worker-backend", backend)
    assert done.stdout == "a\n"
    assert "from print" in done.stderr and "from the descriptor" in done.stderr


def test_a_terminal_is_shown_escapes_as_text_and_a_pipe_gets_them_unchanged():
    text = "\x1b]0;title\x07red"
    assert omni_run(pipeline("noisy"), "-p", text).stdout == text + "\n"
    ours, theirs = pty.openpty()
    shown = b""
    with started("my.yaml", "-p", text, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # How Linux says that the other side has closed.
            while block := os.read(ours, 4096):
                shown += block
        os.close(ours)
        assert process.wait() == 0
    assert rb"\x1b]0;title\x07red" in shown and b"\x07" not in shown


@pytest.mark.parametrize("folder", [(), ("-o", "out")])
def test_a_closed_pipe_is_quiet(folder):
    with started(pipeline("overtaken"), prompts(*["x" * 1000] * 500), *folder) as process:
        process.stdout.readline()
        process.stdout.close()
        complaints = process.stderr.read()
        assert process.wait() == 0
    assert "pipe" not in complaints.lower()
    assert ("500/500" in complaints) == bool(folder)


def test_results_that_standard_output_refuses_are_not_lost_quietly():
    with open("/dev/full", "w") as full, started(pipeline("shout"), "-p", "a", stdout=full) as run:
        _, complaints = run.communicate()
    assert run.returncode == 1 and "Standard output cannot be written" in complaints


def test_a_stage_that_does_not_start_is_status_1_and_leaves_no_folder():
    done = omni_run(pipeline("Broken"), "-p", "a", "-o", "out", status=1)
    assert "no weights" in done.stderr and "cli_stages.py" in done.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gone.yaml -p a", "gone.yaml"),
        ("my.yaml gone.txt", "gone.txt"),
        ("my.yaml hello", "put -p before it"),
        ("my.yaml bad.jsonl", "bad.jsonl:2"),
        ("my.yaml -p a --set Broken.runtime.num_replica=2", "num_replicas"),
        ("my.yaml -p a --set Broken.engine_args.sise=2", "sise"),
        ("my.yaml -p a --worker-backend threads", "threads"),
        ("my.yaml -p a --modalities sound", "sound"),
        ("my.yaml -p a -o bad.jsonl", "is a file"),
        ("check my.yaml --set Broken.engine_args.sise=2", "sise"),
    ],
)
def test_a_mistake_is_status_2_before_any_stage_loads(words, message):
    pipeline("Broken")
    prompts('{"prompt": "a"}', "{", name="bad.jsonl")
    done = omni_run(*words.split(), status=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 + ("bad.jsonl:" in message)
    assert done.stdout == ""


def test_check_prints_the_graph_and_loads_nothing():
    made = pipeline("shout", "Broken", runtime={"num_replicas": 2, "devices": "cpu"})
    rows = [line.split() for line in omni_run("check", made).stdout.splitlines()]
    assert ["1", "Broken", f"{STAGES}:Broken", "-", "shout", "by", "its", "value"] in rows
    assert [row[:3] for row in rows if row[-1:] == ["cpu"]][-1] == ["1", "Broken", "1"]


def test_list_help_and_version():
    assert {"voice", "assistant", "llm", "tts"} <= set(omni_run("list").stdout.split())
    assert "--prompt-column" in omni_run("--help").stdout
    assert omni_run("--version").stdout.startswith("omni-run 0.")


def test_a_text_run_imports_no_heavy_library():
    script = (
        "import sys; from orchestrator.cli.main import main; main(sys.argv[1:]);"
        "print([name for name in ('torch', 'numpy', 'PIL', 'av') if name in sys.modules])"
    )
    command = [sys.executable, "-c", script, pipeline("shout"), "-p", "a", "-o", "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "A\n[]\n"
