"""The `openai` stage in a worker process, against llama.cpp's real server."""

import httpx
import pytest
import yaml

from orchestrator import Omni, SamplingParams
from tools.benchmarks import llama_cpp

PROGRAM = llama_cpp.find_program()
KEY = "sk-secret-123"
FRANCE = "What is the capital of France?"

pytestmark = [
    pytest.mark.models,
    pytest.mark.skipif(not PROGRAM, reason="llama.cpp's llama-server is not installed"),
]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    model_file = tmp_path_factory.mktemp("llama") / "model.gguf"
    llama_cpp.write_gguf(model_file, "float16")
    options = ["--api-key", KEY, "--parallel", "4", "--ctx-size", "8192", "--threads", "1"]
    with llama_cpp.running(PROGRAM, model_file, *options) as address:
        yield address
    model_file.unlink()


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory, address):
    stage = {
        "stage_type": "openai",
        "engine_args": {"base_url": f"{address}/v1", "model": "small", "api_key": KEY},
        "default_sampling_params": {"temperature": 0, "max_tokens": 16},
    }
    path = tmp_path_factory.mktemp("openai") / "remote.yaml"
    path.write_text(yaml.safe_dump({"stage_args": [stage]}))
    return str(path)


@pytest.fixture(scope="module")
def omni(pipeline):
    with Omni(pipeline) as omni:
        yield omni


def test_text_streams_and_ends_with_its_notes(omni):
    *chunks, last = omni.stream(FRANCE)
    assert len(chunks) > 1 and "".join(chunk.delta for chunk in chunks) == last.value
    assert last.value == "The capital of France is Paris."
    assert last.outputs[0].finish_reason == "stop"
    assert last.meta["usage"]["completion_tokens"] == 8


def test_each_prompt_gets_its_own_answer_and_an_overlong_one_fails_alone(omni):
    japan = {"messages": [{"role": "user", "content": "What is the capital of Japan?"}]}
    paris, overlong, tokyo, rome = omni.generate(
        [FRANCE, "word " * 3000, japan, "What is the capital of Italy?"]
    )
    assert "Paris" in paris.value and "Tokyo" in tokyo.value and "Rome" in rome.value
    assert overlong.error.code == "invalid_request" and "context" in overlong.error.message


def test_parameters_reach_the_server(omni):
    (stopped,) = omni.generate(FRANCE, SamplingParams(stop=[" is"]))
    assert stopped.value == "The capital of France"
    (short,) = omni.generate(FRANCE, SamplingParams(max_tokens=2, logprobs=3, n=2))
    ends = [(each.text, each.finish_reason) for each in short.outputs]
    assert ends == [("The capital", "length")] * 2
    assert [len(token["top_logprobs"]) for token in short.meta["logprobs"]] == [3, 3]


def test_aborts_free_the_servers_slots(omni, address):
    def busy_slots():
        slots = httpx.get(
            f"{address}/slots", headers={"Authorization": f"Bearer {KEY}"}, timeout=60
        )
        return sum(slot["is_processing"] for slot in slots.json())

    endless = SamplingParams(max_tokens=1900, ignore_eos=True)
    streams = [omni.stream("Count.", endless) for _ in range(2)]
    request_ids = [next(stream).request_id for stream in streams]
    assert busy_slots() == 2
    for request_id in request_ids:
        omni.abort(request_id)
    assert [list(stream)[-1].error.code for stream in streams] == ["aborted"] * 2
    assert "Paris" in omni.generate(FRANCE)[0].value
    assert busy_slots() == 0


def test_a_wrong_key_is_explained_and_not_shown(pipeline):
    with Omni(pipeline, overrides=["openai.engine_args.api_key=sk-wrong"]) as omni:
        error = omni.generate(FRANCE)[0].error
    assert error.code == "stage_error" and "Check api_key" in error.message
    assert "sk-wrong" not in error.message + error.traceback
