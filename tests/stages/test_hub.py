"""Fetching, with each hub's real client against a server on loopback.

The clients read their settings when they are imported, so each fetch is a new process.
"""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from omni_run_stages.hub import HubStage, fetch_model
from omni_run_stages.hub.files import LocalRepository, MissingFiles, model_files
from orchestrator import ConfigError
from support.loopback_http import serving

COMMIT = "c0" * 20
FILES = {
    "config.json": b"{}",
    "model.safetensors": bytes(range(256)) * 4096,
    "pytorch_model.bin": b"the same weights again",
    "onnx/model.onnx": b"and again",
}
WANTED = {name: FILES[name] for name in ("config.json", "model.safetensors")}
# The ways in which a mirror that serves every file lists them badly.
BAD_LISTINGS = ["names-unserved-files", "no-tree", "empty", "partial", "not-found"]
UNSERVED = ["chat_template.jinja", "model.safetensors.index.json", "model-1-of-1.safetensors"]
FETCH = """
import sys
from omni_run_stages.hub import fetch_model
from orchestrator import ConfigError
try:
    print(fetch_model(sys.argv[1], source=sys.argv[2] or None, revision=sys.argv[3] or None))
except ConfigError as error:
    sys.exit(f"ConfigError: {error}")
assert "torch" not in sys.modules
"""


class Hubs:
    """Serves `acme/small` by both hubs' APIs, and runs fetches against them."""

    def __init__(self, home, files=FILES):
        self.home = home
        self.url = None
        self.asked = []
        self.stall = False
        self.outage = None  # The status of every answer.
        self.files = dict(files)
        self.listing = "right"
        self.downloaded = []
        self.commits = []  # Where the branch is for each file, until a push moves it to COMMIT.
        self.forgotten = None  # A commit that is not served.
        self.stalled = threading.Event()

    def answer(self, exchange):
        url = urlsplit(exchange.path)
        path = unquote(url.path)
        self.asked.append(path)
        if path.startswith("/api/v1/"):
            self.modelscope(exchange, path, parse_qs(url.query))
        else:
            self.hugging_face(exchange, path)

    def listed(self):
        names = list(self.files)
        odd = {"names-unserved-files": names + UNSERVED, "empty": [], "partial": ["config.json"]}
        return odd.get(self.listing, names)

    def hugging_face(self, exchange, path):
        if self.outage:
            exchange.reply(self.outage)
        elif "/v9" in path:
            exchange.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        elif "acme/small" not in path and "acme/gated" not in path:
            exchange.reply(401, {}, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            self.list_files(exchange, path)
        elif "acme/gated" in path:
            exchange.reply(401, {}, {"X-Error-Code": "GatedRepo"})
        else:
            revision, name = path.replace("refs/pr/", "").split("/", 5)[4:]
            if name in self.files and revision != self.forgotten:
                if len(revision) != 40:
                    revision = self.commits.pop(0) if self.commits else COMMIT
                self.send_file(exchange, name, revision)
            elif self.listing == "right" and revision != self.forgotten:
                commit = revision if len(revision) == 40 else COMMIT
                exchange.reply(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            else:
                exchange.reply(404)

    def list_files(self, exchange, path):
        tree = "/tree/" in path
        if self.listing == "failing":
            exchange.reply(500)
        elif self.listing == "not-found" or (tree and self.listing == "no-tree"):
            exchange.reply(404)
        elif tree:
            files = {} if "chat_templates" in path else self.files
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)[:40]}
                for name, data in files.items()
                if name in self.listed()
            ]
            exchange.reply(200, entries)
        else:
            siblings = [{"rfilename": name} for name in self.listed()]
            exchange.reply(200, {"id": "acme/small", "sha": COMMIT, "siblings": siblings})

    def modelscope(self, exchange, path, query):
        if "acme/gated" in path:
            exchange.reply(403, {"Message": "not approved"})
        elif path == "/api/v1/models/acme/small/repo/files" and query["Revision"] == ["master"]:
            files = [
                {"Type": "blob", "Path": name, "Size": len(data), "Sha256": digest(data)}
                for name, data in self.files.items()
            ]
            exchange.reply(200, {"Code": 200, "Success": True, "Data": {"Files": files}})
        elif path == "/api/v1/models/acme/small/repo":
            self.send_file(exchange, query["FilePath"][0])
        else:
            exchange.reply(404, {"Message": "not found"})

    def send_file(self, exchange, name, commit=COMMIT):
        data = self.files[name]
        if exchange.command == "GET":
            self.downloaded.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(data)}"'}
        if self.stall and name == "model.safetensors" and exchange.command == "GET":
            exchange.start(200, {**headers, "Content-Length": len(data)})
            exchange.wfile.write(data[: len(data) // 2])
            self.stalled.set()
            exchange.rfile.read()
        else:
            exchange.reply(200, data, headers)

    def start(self, model="acme/small", source="", revision="", script=FETCH, **variables):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "HF_ENDPOINT": self.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OMP_NUM_THREADS": "1",
            "MODELSCOPE_ENDPOINT": self.url,
            "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
            "MODELSCOPE_API_MAX_RETRIES": "1",
            "MODELSCOPE_REPO_TREE_PAGE_RETRY_MAX_DELAY_SECONDS": "1",
            **variables,
        }
        command = [sys.executable, "-c", script, model, source, revision]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, env=env, cwd=self.home, text=True, **pipes)

    def run(self, **options):
        """A script's standard output and standard error."""
        with self.start(**options) as process:
            output, printed = process.communicate()
        assert process.returncode == 0, printed
        return output.strip(), printed

    def fetch(self, **options):
        """The fetched folder's files, and what was printed."""
        folder, printed = self.run(**options)
        root = Path(folder)
        paths = [path for path in root.rglob("[!.]*") if path.is_file()]
        return {str(path.relative_to(root)): path.read_bytes() for path in paths}, printed

    def refusal(self, **options):
        with self.start(**options) as process:
            printed = process.communicate()[1]
        assert "Traceback" not in printed
        message = printed.splitlines()[-1]
        assert message.startswith("ConfigError: ") and len(message) < 330
        return message

    def interrupt(self, source):
        self.stall = True
        with self.start(source=source) as process:
            reached = self.stalled.wait(60)
            process.kill()
        assert reached
        self.stall = False


def digest(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def hubs(tmp_path):
    hubs = Hubs(tmp_path)
    with serving(hubs.answer) as hubs.url:
        yield hubs


@pytest.fixture
def unreachable():
    """Settings that point both clients at a port of ours where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        yield {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url}


each_hub = pytest.mark.parametrize("source", ["huggingface", "modelscope"])


@each_hub
def test_a_download_shows_progress_in_a_pipe_and_a_cached_start_is_silent(hubs, source):
    files, printed = hubs.fetch(source=source)
    assert files == WANTED
    assert "100%" in printed
    hubs.asked.clear()
    assert hubs.fetch(source=source) == (WANTED, "")
    assert hubs.asked == []
    assert sorted(hubs.downloaded) == sorted(WANTED)


@each_hub
def test_an_interrupted_download_is_never_used_and_is_completed(hubs, unreachable, source):
    hubs.interrupt(source)
    assert "could not be reached" in hubs.refusal(source=source, **unreachable)
    assert hubs.fetch(source=source)[0] == WANTED
    assert hubs.fetch(source=source, **unreachable)[0] == WANTED


def test_offline_mode_takes_a_cached_model_and_explains_a_missing_one(hubs):
    assert "HF_HUB_OFFLINE is set" in hubs.refusal(HF_HUB_OFFLINE="1")
    assert hubs.asked == []
    hubs.fetch()
    assert hubs.fetch(HF_HUB_OFFLINE="1") == (WANTED, "")


@pytest.mark.parametrize("revision", ["", "refs/pr/1"])
def test_a_branch_that_moves_during_the_download_gives_one_commit(hubs, unreachable, revision):
    hubs.commits = ["b4" * 20]
    assert hubs.fetch(revision=revision)[0] == WANTED
    assert hubs.commits == []
    assert hubs.fetch(revision=revision, **unreachable) == (WANTED, "")


def cache_as_another_program(hubs, commit, *names):
    repository = hubs.home / ".cache/huggingface/hub/models--acme--small"
    files = {f"snapshots/{commit}/{name}": FILES[name] for name in names}
    for name, data in {"refs/main": commit.encode(), **files}.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_bytes(data)


def test_a_cached_model_stays_at_its_commit(hubs):
    cache_as_another_program(hubs, earlier := "b4" * 20, *WANTED)
    assert Path(hubs.run()[0]).name == earlier
    assert hubs.downloaded == []


def test_part_of_a_commit_that_the_mirror_has_dropped_gives_way_to_the_branch(hubs):
    hubs.forgotten = "b4" * 20
    cache_as_another_program(hubs, hubs.forgotten, "config.json")
    assert hubs.fetch()[0] == WANTED


@pytest.mark.parametrize("listing", ["not-found", "failing"])
def test_a_cache_of_the_weights_alone_gains_the_tokenizer(hubs, listing):
    hubs.listing, hubs.files["tokenizer.json"] = listing, b"{}"
    cache_as_another_program(hubs, COMMIT, *WANTED)
    assert hubs.fetch()[0] == {**WANTED, "tokenizer.json": b"{}"}
    assert hubs.downloaded == ["tokenizer.json"]
    hubs.asked.clear()
    hubs.fetch()
    assert hubs.asked == []


@pytest.mark.parametrize("status", [429, 503])
def test_another_programs_cache_starts_with_no_retries_while_the_hub_is_down(hubs, status):
    cache_as_another_program(hubs, COMMIT, *WANTED)
    hubs.outage = status
    assert hubs.fetch() == (WANTED, "")
    assert len(hubs.asked) == 2
    hubs.outage, hubs.files["tokenizer.json"] = None, b"{}"
    assert "tokenizer.json" in hubs.fetch()[0]


def test_a_file_that_was_deleted_or_listed_but_not_served_is_fetched_at_the_next_start(hubs):
    hubs.listing, hubs.files["words.txt"] = "names-unserved-files", b"a"
    hubs.fetch()
    hubs.files |= dict.fromkeys(UNSERVED, b"{}")
    folder = Path(hubs.run()[0])
    assert (folder / "chat_template.jinja").exists()
    (folder / "words.txt").unlink()
    assert "words.txt" in hubs.fetch()[0]


def test_weights_that_are_listed_but_not_served_are_named(hubs):
    hubs.listing, hubs.files = "names-unserved-files", {"config.json": b"{}"}
    assert "has no weights on Hugging Face" in hubs.refusal()


def test_a_voice_and_a_bare_models_kind_need_no_listing(hubs, unreachable):
    script = """
from omni_run_stages.defaults import pipeline_for
from omni_run_stages.hub import fetch_model
from omni_run_stages.hub.files import named_files
fetch_model("acme/small", select=named_files("onnx/model.onnx"))
print(pipeline_for("acme/small", {})["stage_args"][0]["stage_type"])
"""
    hubs.listing, hubs.files["config.json"] = "not-found", b'{"model_type": "whisper"}'
    assert hubs.run(script=script)[0] == hubs.run(script=script, **unreachable)[0] == "asr"
    assert hubs.downloaded == ["onnx/model.onnx", "config.json"]


FROM_PRETRAINED = """
import tokenizers, torch, transformers as t
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(50)}, "w0"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
t.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("served")
config = t.LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
    num_attention_heads=2, eos_token_id=None, initializer_range=1.0,
)
torch.manual_seed(0)
t.LlamaForCausalLM(config).save_pretrained("served")
print("saved", flush=True)
input()
tokenizer = t.AutoTokenizer.from_pretrained("acme/small")
model = t.AutoModelForCausalLM.from_pretrained("acme/small")
tokens = model.generate(torch.tensor([[3, 4]]), max_new_tokens=5, do_sample=False)
print(tokenizer.decode(tokens[0, 2:]))
"""
GENERATE = """
from orchestrator import Omni, SamplingParams
with Omni("acme/small") as omni:
    print(omni.generate("w3 w4", SamplingParams(temperature=0, max_tokens=5))[0].value)
"""


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A real model's files, the cache that transformers filled from a mirror, and its answer."""
    hubs = Hubs(tmp_path_factory.mktemp("transformers"))
    hubs.listing = "no-tree"
    with serving(hubs.answer) as hubs.url, hubs.start(script=FROM_PRETRAINED) as process:
        assert process.stdout.readline() == "saved\n", process.stderr.read()
        files = {path.name: path.read_bytes() for path in (hubs.home / "served").iterdir()}
        hubs.files = {**FILES, **files, "notes.txt": b"transformers does not take this"}
        answer, printed = process.communicate("\n")
    assert process.returncode == 0, printed
    assert set(hubs.downloaded) == set(files)
    return SimpleNamespace(
        served=hubs.files, needed=files, cache=hubs.home / ".cache", answer=answer.strip()
    )


@pytest.mark.models
@pytest.mark.parametrize("listing", BAD_LISTINGS)
@pytest.mark.parametrize("filled", [False, True], ids=["empty-cache", "filled-by-transformers"])
def test_a_mirror_that_lists_files_badly(hubs, unreachable, pretrained, listing, filled):
    hubs.listing, hubs.files = listing, pretrained.served
    if filled:
        shutil.copytree(pretrained.cache, hubs.home / ".cache", symlinks=True)
        assert hubs.fetch(**unreachable) == (pretrained.needed, "")
    files = hubs.fetch()[0]
    assert hubs.fetch(HF_HUB_OFFLINE="1") == (files, "")
    files.pop("notes.txt", None)
    assert files == pretrained.needed
    assert set(hubs.downloaded) - {"notes.txt"} == (set() if filled else set(pretrained.needed))


@pytest.mark.models
def test_a_model_from_a_mirror_that_lists_nothing_answers_as_in_transformers(hubs, pretrained):
    hubs.listing, hubs.files = "not-found", pretrained.served
    assert hubs.run(script=GENERATE)[0] == pretrained.answer
    assert sorted(hubs.downloaded) == sorted(pretrained.needed)


def test_vllms_variable_chooses_modelscope(hubs):
    assert hubs.fetch(VLLM_USE_MODELSCOPE="True")[0] == WANTED
    assert all(path.startswith("/api/v1/") for path in hubs.asked)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": "acme/absent"}, "Hugging Face does not have it"),
        ({"model": "acme/gated"}, "is gated. Accept its terms"),
        ({"revision": "v9"}, "no revision 'v9'"),
        ({"HF_HOME": "/dev/null/cache"}, "could not be saved"),
        ({"model": "acme/absent", "source": "modelscope"}, "ModelScope does not have it"),
        ({"model": "acme/gated", "source": "modelscope"}, "MODELSCOPE_API_TOKEN"),
    ],
)
def test_a_model_that_cannot_be_had_is_one_short_error(hubs, options, words):
    assert words in hubs.refusal(**options)


def test_modelscope_without_its_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope_hub", None)
    with pytest.raises(ConfigError, match=r"omni-run\[modelscope\]"):
        fetch_model("acme/small", source="modelscope")


def test_a_folder_is_used_where_it_lies(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    fetched = HubStage.fetch_models({"model": "mine", "dtype": "auto"})
    assert fetched == {"model": str(tmp_path / "mine"), "dtype": "auto"}


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("./absent", {}, "is not a folder"),
        ("/absent/model", {}, "is not a folder"),
        ("models/a/b", {}, "is not a folder"),
        (__file__, {}, "is a file"),
        (None, {}, "model must be a name"),
        (".", {"source": "hub"}, "model_source must be"),
        (".", {"revision": 1.1}, "in quotes"),
    ],
    ids=["relative", "absolute", "deep", "file", "none", "source", "revision"],
)
def test_wrong_arguments_are_refused(model, options, words):
    with pytest.raises(ConfigError, match=words):
        fetch_model(model, **options)


def take(folder, files, listing=None):
    """The names that `model_files` takes from a repository with these files."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    local, taken = LocalRepository(folder), set()

    def get(names):
        taken.update(found := local.get(names))
        return found

    list_files = local.list_files if listing is None else listing.copy
    model_files(SimpleNamespace(get=get, list_files=list_files))
    return taken


PIPELINE = {"unet": ["diffusers", "A"], "vae": ["diffusers", "B"], "tokenizer": ["a", "C"]}
SHARDED = {
    "config.json": {},
    "model.safetensors.index.json": {"weight_map": {n: f"m-{n}-of-2.safetensors" for n in "12"}},
    "m-1-of-2.safetensors": "",
    "m-2-of-2.safetensors": "",
}


@pytest.mark.parametrize(
    ("kept", "skipped"),
    [
        (
            "config.json tokenizer.model model.safetensors spk_dict.pt modeling_x.py",
            "README.md .gitattributes pytorch_model.bin tf_model.h5 flax_model.msgpack a.gguf "
            "onnx/model.onnx onnx/config.json consolidated.safetensors original/model.safetensors",
        ),
        ("config.json pytorch_model.bin", "training_args.bin optimizer.pt"),
        ("config.json model.fp16.safetensors", "pytorch_model.fp16.bin"),
        (
            "model_index.json unet/config.json unet/w.safetensors vae/config.json vae/w.bin "
            "tokenizer/merges.txt",
            "vae_1_0/config.json vae_1_0/w.safetensors "
            "v1-5.safetensors v1-5.ckpt unet/w.bin unet/w.fp16.safetensors unet/model.onnx "
            "unet/w.non_ema.safetensors unet/w.fp16-00001-of-00002.safetensors vae/w.fp16.bin",
        ),
        ("model_index.json config.json w.safetensors", "w.bin images/sample.png"),
    ],
    ids=["transformers", "bin-only", "variant-only", "diffusers", "flat-diffusers"],
)
def test_one_format_of_weights_is_chosen(tmp_path, kept, skipped):
    names = f"{skipped} {kept}".split()
    files = {name: PIPELINE if name == "model_index.json" else {} for name in names}
    assert take(tmp_path, files) == set(kept.split())


@pytest.mark.parametrize(
    "files",
    [
        SHARDED,
        {"config.json": {}, "pytorch_model.bin": ""},
        {"adapter_config.json": {}, "adapter_model.safetensors": ""},
        {"pytorch_lora_weights.safetensors": ""},
        {"config.json": {}, "model.safetensors": "", "spk_dict.pt": "", "chat_template.json": ""},
        {
            "config.json": {"auto_map": {"AutoModelForCausalLM": "modeling_x.X"}},
            "modeling_x.py": "from .layers import Layer",
            "layers.py": "from .modeling_x import X",
            "model.safetensors": "",
        },
        {
            "model_index.json": PIPELINE,
            "unet/config.json": {},
            "unet/diffusion_pytorch_model.safetensors": "",
            "tokenizer/vocab.json": {},
        },
        {
            "model_index.json": PIPELINE,
            "unet/config.json": {},
            "unet/diffusion_pytorch_model.safetensors.index.fp16.json": {
                "weight_map": {"a": "w.fp16-1-of-1.safetensors"}
            },
            "unet/w.fp16-1-of-1.safetensors": "",
            "vae/config.json": {},
            "vae/diffusion_pytorch_model.fp16.safetensors": "",
        },
    ],
    ids=["sharded", "pickle", "peft", "lora", "qwen-omni", "remote-code", "diffusers", "fp16"],
)
@pytest.mark.parametrize("listing", [[], ["unet/config.json"]], ids=["empty", "partial"])
def test_files_are_found_without_a_listing(tmp_path, files, listing):
    assert take(tmp_path, files, listing) == set(files)


@pytest.mark.parametrize(
    ("files", "absent", "named"),
    [
        (SHARDED, "m-2-of-2.safetensors", "m-2-of-2.safetensors"),
        (SHARDED, "model.safetensors.index.json", "weights"),
        (
            {"model_index.json": PIPELINE, "unet/config.json": {}, "vae/config.json": {}}
            | {"unet/w.bin": "", "vae/w.bin": ""},
            "vae/w.bin",
            "weights in vae/",
        ),
    ],
    ids=["shard", "index", "component"],
)
def test_part_of_the_weights_is_not_a_model(tmp_path, files, absent, named):
    with pytest.raises(MissingFiles, match=f"^{named}$"):
        take(tmp_path, {name: files[name] for name in files.keys() - {absent}})
