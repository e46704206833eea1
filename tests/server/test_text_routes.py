"""Chat and completions through the official client, on toy stages."""

import base64
import io
import json
import wave

import openai
import pytest

from orchestrator.server.openai.texts import finish_reason, usage
from support.server import b64, events, picture, pipeline, png, refusal, serving, stage, wav

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
ARRAY = {"$type": "array", "dtype": "int8", "values": [1, 2]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    voice = pipeline(
        folder, "voice", stage("Writer", final_output=True), stage("Speaker", final_output=True)
    )
    art = pipeline(
        folder, "art", stage("Writer", final_output=True), stage("Painter", final_output=True)
    )
    own = f"own={pipeline(folder, 'p', 'same')}"
    late = pipeline(folder, "late", stage("Backwards", runtime={"process": False}))
    with serving(folder, voice, art, own, late, key="secret") as server:
        yield server
        server.until_idle()


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def chat(client, content, model="voice", **fields):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model=model, messages=messages, **fields)


def test_models_are_listed_and_chosen_by_name(client):
    assert [model.id for model in client.models.list()] == ["voice", "art", "own", "late"]
    assert client.models.retrieve("voice").output_modalities == ["text", "audio"]
    with pytest.raises(openai.NotFoundError, match="Did you mean 'voice'") as caught:
        chat(client, "a", model="voise")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_chat_answers_with_usage_and_runs_only_what_text_needs(server, client):
    def spoken():
        return server.status("voice")["stages"][1]["metrics"]["completed"]

    before, answer = spoken(), chat(client, "one two three", max_completion_tokens=2)
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == ("one two ", "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (3, 5)
    assert (answer.model, choice.message.audio, spoken()) == ("voice", None, before)


def test_the_items_of_a_for_each_add_up():
    first = {"prompt_token_ids": [1, 2], "token_ids": [3], "finish_reason": "length"}
    meta = {"items": [first, {"token_ids": [4, 5], "finish_reason": "stop"}]}
    assert usage([meta], 1) == {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5}
    assert finish_reason(meta) == "length"


def test_counts_that_are_not_counts_leave_usage_at_zero():
    metas = [{"token_ids": None, "prompt_tokens": "many"}, {"usage": {"completion_tokens": 2}}]
    assert usage(metas, 1) == {"prompt_tokens": 0, "completion_tokens": 2, "total_tokens": 2}


def test_an_answer_that_its_stage_gave_up_is_not_reported_as_whole():
    reasons = [finish_reason({"finish_reason": each}) for each in ("abort", "error", "eos", None)]
    assert reasons == ["abort", "error", "stop", "stop"]


def test_a_chunk_arrives_before_the_next_is_made(client, tmp_path):
    options = {"include_usage": True}
    with chat(client, f"one WAIT:{tmp_path}/go", stream=True, stream_options=options) as stream:
        first = next(stream).choices[0].delta
        assert (first.role, first.content) == ("assistant", "one ")
        (tmp_path / "go").touch()
        second, end, last = stream
    assert second.choices[0].delta.role is second.choices[0].finish_reason is None
    assert end.choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], 2)


def test_the_prompt_is_the_last_user_message_and_the_conversation(client):
    parts = [{"type": "text", "text": "TELL"}, {"type": "text", "text": "me"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "hi"},
        chat(client, "hello").choices[0].message,
        {"role": "user", "content": parts},
    ]
    answer = client.chat.completions.create(model="voice", messages=messages)
    told = json.loads(answer.choices[0].message.content)
    assert told["prompt"] == "TELL\nme"
    assert [each["role"] for each in told["messages"]] == ["system", "user", "assistant", "user"]
    assert told["messages"][2] == {"role": "assistant", "content": "hello "}


def test_the_user_s_last_words_are_the_prompt_unless_a_language_model_would_reread_them(client):
    def answer(model):
        turns = [("user", "first"), ("user", "TELL"), ("assistant", "Well,")]
        messages = [{"role": role, "content": text} for role, text in turns]
        return client.chat.completions.create(model=model, messages=messages).choices[0].message

    assert answer("own").content == "TELL"
    assert json.loads(answer("voice").content).keys() == {"messages"}


def test_fields_become_sampling_parameters(client):
    extra = {"top_k": 5, "lora": {"name": "a", "scale": 0.5}, "negative_prompt": "no"}
    extra["sampling_params_list"] = [{"temperature": 0.25, "min_p": 0.1}, None]
    fields = {"temperature": 1, "stop": "x", "logit_bias": {"7": 2}, "seed": 0, "user": "me"}
    answer = chat(client, "TELL", frequency_penalty=0, extra_body=extra, **fields)
    told = json.loads(answer.choices[0].message.content)
    del told["messages"], told["prompt"]
    assert told == {
        "temperature": 0.25,
        "frequency_penalty": 0,
        "min_p": 0.1,
        "top_k": 5,
        "stop": "x",
        "logit_bias": {"7": 2},
        "seed": 0,
        "lora_request": "a",
        "lora_scale": 0.5,
        "negative_prompt": "no",
    }


def test_openai_s_other_fields_are_taken(server, client):
    fields = {"presence_penalty": 0.5, "reasoning_effort": "low", "verbosity": "low"}
    for _ in range(2):
        answer = chat(client, "TELL", **fields, extra_body={"best_of": 1})
    assert json.loads(answer.choices[0].message.content)["presence_penalty"] == 0.5
    assert server.log().count("no use for reasoning_effort") == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"best_of": 2, "n": 3}, "at least n"),
        ({"best_of": 2, "stream": True}, "does not work with stream"),
        ({"best_of": 2}, "needs a model that reports logprobs"),
        ({"echo": True, "logprobs": 1}, "does not report its prompt's tokens"),
        ({"echo": True, "prompt": [1], "stream": True}, "does not work with stream"),
        ({"max_tokens": 0}, "max_tokens must be"),
    ],
)
def test_a_completion_that_cannot_be_given_is_refused(server, fields, words):
    body = {"model": "voice", "prompt": "a", **fields}
    assert words in refusal(server.http.post("/v1/completions", json=body))["message"]


def test_pictures_and_sound_go_in_as_values(client):
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(png())}"}},
        {"type": "input_audio", "input_audio": {"data": b64(wav(rate=8000)), "format": "wav"}},
        {"type": "text", "text": "TELL"},
    ]
    told = json.loads(chat(client, content).choices[0].message.content)
    assert told["messages"][0]["content"][:2] == [{"type": "image"}, {"type": "audio"}]
    assert "size=4x3" in told["multi_modal_data"]["image"]
    assert "sample_rate=8000" in told["multi_modal_data"]["audio"]


def test_audio_comes_out_whole(client):
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    audio = chat(client, "one two", **speech).choices[0].message.audio
    with wave.open(io.BytesIO(base64.b64decode(audio.data))) as file:
        assert (file.getnframes(), file.getframerate()) == (16000, 16000)
    assert audio.transcript == "one two "


def test_audio_streams_as_pcm_at_openai_s_rate(client):
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "ann", "format": "pcm16"}}
    deltas = [each.choices[0].delta for each in chat(client, "one two", stream=True, **speech)]
    pieces = [delta.audio for delta in deltas if delta.audio]
    assert len(b"".join(base64.b64decode(each.data or "") for each in pieces)) == 2 * 24000
    assert "".join(each.transcript or "" for each in pieces) == "one two "
    assert pieces[-1].expires_at


def test_a_picture_is_a_part_of_the_content(server):
    body = {"model": "art", "messages": [{"role": "user", "content": "a"}], "modalities": ["image"]}
    body["extra_body"] = {"width": 5, "seed": 9}
    [choice] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    image = picture(choice["message"]["content"][0]["image_url"]["url"])
    assert (image.size, image.getpixel((0, 0))[0]) == ((5, 8), 9)


def test_n_choices_have_their_own_seeds(client):
    answer = chat(client, "SEED a", n=3, seed=5)
    assert [each.message.content for each in answer.choices] == ["5 a ", "6 a ", "7 a "]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (2, 6)
    with client.chat.completions.stream(
        model="voice", messages=[{"role": "user", "content": "SEED a"}], n=2, seed=5
    ) as stream:
        choices = stream.get_final_completion().choices
    assert [each.message.content for each in choices] == ["5 a ", "6 a "]


def test_choices_open_in_order_whichever_speaks_first(client):
    messages = [{"role": "user", "content": "a"}]
    with client.chat.completions.stream(model="late", messages=messages, n=3, seed=0) as stream:
        choices = stream.get_final_completion().choices
    assert [each.message.content for each in choices] == ["0", "1", "2"]


def test_a_plain_function_is_a_chat_model(client):
    assert chat(client, "<b>é</b>", "own", temperature=0).choices[0].message.content == "<b>é</b>"
    with pytest.raises(openai.BadRequestError, match="it gave text, not audio"):
        chat(client, "a", "own", modalities=["text", "audio"])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "Did you mean 'temperature'"),
        ({"presence_penalty": 3}, None, "from -2 to 2"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"temperature": -1}, "temperature", "temperature must be"),
        ({"model": "own", "temperature": "hot"}, "temperature", "temperature must be"),
        ({"model": "own", "max_tokens": 0}, "max_tokens", "max_tokens must be"),
        ({"model": "own", "num_inference_steps": -1}, "num_inference_steps", "must be"),
        ({"model": "own", "messages": [{"role": "system", "content": "a"}]}, "messages", "user"),
        ({"n": 0}, "n", ">= 1"),
        ({"n": 65}, "n", "64 results"),
        ({"stream": "yes"}, "stream", "Expected `bool`"),
        ({"tools": [{"type": "function"}]}, "tools", "tools[0] must be"),
        ({"response_format": {"type": "xml"}}, "response_format", "must be"),
        ({"tool_choice": "any"}, "tool_choice", "must be"),
        ({"functions": [{"name": "f"}]}, "functions", "not supported"),
        ({"audio": {"format": "wav"}}, "audio", "modalities"),
        ({"modalities": ["image"]}, "model", "gives text and audio, not image"),
        ({"sampling_params_list": [{}]}, None, "has 2 stages"),
        ({"messages": []}, "messages", "length >= 1"),
        ({"messages": None}, "messages", "needs messages"),
        ({"messages": [{"role": [], "content": "a"}]}, "messages[0].role", "one of"),
        ({"messages": [{"role": "user", "content": [5]}]}, "messages[0].content", "parts"),
        (
            {"messages": [{"role": "user", "content": [{"type": ARRAY}]}]},
            "messages[0].content[0]",
            "part",
        ),
        ({"model": "own", "sampling_params_list": [{"seed": ARRAY}], "n": 2}, "seed", "may not be"),
        ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0]", "image_url"),
    ],
)
def test_a_wrong_field_is_refused_by_name(server, fields, param, words):
    body = {"model": "voice", "messages": [{"role": "user", "content": "a"}], **fields}
    error = refusal(server.http.post("/v1/chat/completions", json=body))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_status_says_whose_fault_it_is(server, client, stream):
    with pytest.raises(openai.BadRequestError, match="no such word"):
        chat(client, "REFUSE", stream=stream)
    with pytest.raises(openai.InternalServerError) as caught:
        chat(client, "RAISE", stream=stream)
    assert refusal(caught.value.response, 500)["code"] == "stage_error"
    assert "server_stages.py" not in caught.value.response.text
    assert "server_stages.py" in server.log()


def test_a_failure_midway_is_the_stream_s_last_event(client):
    with chat(client, "one RAISE", stream=True) as stream:
        assert next(stream).choices[0].delta.content == "one "
        with pytest.raises(openai.APIError, match="KeyError"):
            next(stream)


def test_completions_of_several_prompts(client):
    fields = {"model": "voice", "prompt": ["a SEED c", "d"], "max_tokens": 2, "n": 2, "seed": 1}
    answer = client.completions.create(**fields)
    assert [each.text for each in answer.choices] == ["a 1 ", "a 2 ", "d ", "d "]
    assert [each.finish_reason for each in answer.choices] == ["length", "length", "stop", "stop"]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 6)


def test_completions_stream_and_echo(server):
    fields = {"model": "voice", "prompt": "a b", "echo": True, "stream": True}
    lenient = server.openai(_strict_response_validation=False)  # Its type wants a finish_reason.
    chunks = [each.choices[0] for each in lenient.completions.create(**fields)]
    assert [(each.text, each.finish_reason) for each in chunks] == [
        ("a ba ", None),
        ("b ", None),
        ("", "stop"),
    ]
    assert events(server.http.post("/v1/completions", json=fields))[-1] == "[DONE]"
