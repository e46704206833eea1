"""The command line of `omni-run serve`."""

import re
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

from orchestrator.cli import serve as command
from orchestrator.cli.main import main
from orchestrator.server.settings import Settings
from support import ROOT
from support.server import COMMAND, pipeline, stage


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        pipeline(tmp_path, name, stage("Tunable", name="only"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name a pipeline first"),
        ("a.yaml --api-ky k", "Did you mean '--api-key'"),
        ("a.yaml --max-body much", "a size such as 64MiB"),
        ("a.yaml --allowed-origins example.com", "https://example.com"),
        ("a.yaml --allowed-media-domains http://example.com/", "a name such as"),
        ("a.yaml --allowed-local-media-path nowhere", "no folder 'nowhere'"),
        ("a.yaml --api-key k --admin-key k", "different keys"),
        ("a.yaml --api-key é", "ASCII"),
        ("a.yaml prompts.txt", "serve runs no prompts"),
        ("a.yaml a=b.yaml", "Two pipelines are called 'a'"),
        ("a.yaml b.yaml --set only.runtime.threads=1", "--set NAME:KEY=VALUE"),
        ("a.yaml b.yaml --omni-master-port 0", "a server of one pipeline"),
    ],
)
def test_a_wrong_call_says_what_to_change(capsys, words, message):
    assert main(["serve", *words.split(), "--port", "0"]) == 2
    assert message in capsys.readouterr().err


def test_an_empty_key_does_not_open_the_server(capsys, monkeypatch):
    monkeypatch.setenv("OMNI_RUN_API_KEY", "")
    assert main(["serve", "a.yaml", "--port", "0"]) == 2
    assert "not empty" in capsys.readouterr().err


def test_a_missing_extra_gives_the_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "a.yaml", "--port", "0"]) == 2
    assert "needs uvicorn. Run: pip install 'omni-run[serve]'" in capsys.readouterr().err


def test_a_port_in_use_is_found_before_anything_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "a.yaml", "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --host or --port" in capsys.readouterr().err


def test_every_setting_has_a_flag_in_the_help_and_the_manual(capsys):
    assert main(["serve", "--help"]) == 0
    shown = capsys.readouterr().out
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    flags = {f"--{each.name.replace('_', '-')}" for each in fields(Settings)}
    declared = {flag[0] for group in command.FLAGS.values() for flag in group}
    assert declared - flags == {"--served-model-name", "-h --help"}
    for flag in flags:
        assert flag in shown and re.search(f"`{flag}[ `]", manual), flag


def test_one_stage_that_fails_to_load_ends_the_server():
    words = ["a.yaml", "b.yaml", "--set", "b:only.engine_args.greeting=fail", "--port", "0"]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:17]) == (1, "http://127.0.0.1:")
    assert "it will not load" in done.stderr and "orchestrator/server/" not in done.stderr


def test_a_pipeline_that_would_open_a_model_s_words_is_not_served(tmp_path):
    path = pipeline(tmp_path, "c", "Writer", "Listener")
    done = subprocess.run([*COMMAND, path, "--port", "0"], capture_output=True, text=True)
    assert done.returncode == 2 and "text of Writer for a file's path" in done.stderr


def test_a_model_may_have_several_names_and_a_timeout(serve):
    server = serve(
        "a.yaml",
        "--timeout",
        0.05,
        "--served-model-name",
        "org/one",
        "--served-model-name",
        "gpt-4o",
    )
    assert server.http.get("/v1/models/org/one").json()["id"] == "org/one"
    assert server.generate("WAIT:never", model="gpt-4o", timeout=1000).status_code == 504
    assert server.http.post("/v1/completions", json={"prompt": "WAIT:never"}).status_code == 504
    assert server.generate("x", model="a").status_code == 404
    assert server.generate("WAIT:never", model="").status_code == 504


@pytest.mark.parametrize(
    ("text", "size"),
    [("64MiB", 2**26), ("1.5 kb", 1500), ("1048576.0", 2**20), ("100.5B", 100), ("7", 7)],
)
def test_a_size_may_have_a_unit_or_a_fraction(text, size):
    assert command._parser().parse_args(["--max-body", text]).max_body == size
