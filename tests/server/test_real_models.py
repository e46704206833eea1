"""Every OpenAI route and the page, on one server that offers real models."""

import base64
import io
import json
import os
import re
import wave
from typing import Literal

import numpy as np
import openai
import pytest
from pydantic import BaseModel, Field

from support.browser import browser, expect, page  # noqa: F401
from support.live import decode, opened
from support.page import ask, attach, play_to_the_end, press, saved, tune, until_length, visit
from support.server import b64, film, picture, pipeline, refusal, serving, sound

# ruff: noqa: F811

pytestmark = [
    pytest.mark.models,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:(The Sora API|deprecated):DeprecationWarning"),
]
QUESTION = "What is the capital of France?"
SMOL_SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    from support import tiny_diffusion as tiny

    folder = tmp_path_factory.mktemp("real")
    wan = {"stage_type": "diffusion", "engine_args": {"model": tiny.wan(folder / "model")}}
    words = ["assistant", "voice", "image", pipeline(folder, "tts", {"stage_type": "tts"})]
    words.append(pipeline(folder, "wan", {**wan, "default_sampling_params": tiny.WAN_CLIP}))
    # In the server's own process, the stages share one import of their libraries.
    with serving(folder, *words, "--worker-backend", "inline", "--init-timeout", 800) as server:
        yield server
        server.until_idle()


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(scope="module")
def spoken(client):
    steady = {"noise_scale": 0, "noise_w_scale": 0}
    speech = client.audio.speech.create(
        model="tts", input=QUESTION, voice="alloy", extra_body=steady
    )
    return speech.content


def words(text):
    return re.findall(r"\w+", text.lower())


def test_chat_remembers_and_streams_the_same_answer(client):
    messages = [
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": "Hello, Ada."},
        {"role": "user", "content": "What is my name?"},
    ]
    fields = {"model": "voice", "messages": messages, "max_tokens": 8}
    answer = client.chat.completions.create(**fields, logprobs=True, top_logprobs=2)
    text, entries = answer.choices[0].message.content, answer.choices[0].logprobs.content
    assert "Ada" in text and "".join(each.token for each in entries).startswith(text)
    assert all(each.token == each.top_logprobs[0].token and each.logprob < 0 for each in entries)
    assert answer.usage.completion_tokens == len(entries) < answer.usage.prompt_tokens
    chunks = list(client.chat.completions.create(**fields, stream=True))
    assert (
        len(chunks) > 4 and "".join(each.choices[0].delta.content or "" for each in chunks) == text
    )


class Weather(BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Rome"]
    days: int = Field(ge=1, le=9)


ROME = [{"role": "user", "content": "What is the weather in Rome?"}]
FORCED = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}


def test_json_is_parsed_by_the_client_whole_or_streamed(client):
    fields = {"model": "voice", "messages": ROME, "response_format": Weather}
    [choice] = client.chat.completions.parse(**fields).choices
    assert isinstance(choice.message.parsed, Weather) and choice.finish_reason == "stop"
    with client.chat.completions.stream(**fields) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 4
        assert stream.get_final_completion().choices[0].message.parsed == choice.message.parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**fields, max_tokens=2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_compiled_is_refused_by_its_keyword(client, stream):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    for fields in (
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        },
        {"tools": [{"type": "function", "function": {"name": "a", "parameters": schema}}]},
    ):
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            client.chat.completions.create(model="voice", messages=ROME, stream=stream, **fields)


def test_a_tool_is_called_and_its_result_is_read(client):
    with client.chat.completions.stream(model="voice", messages=ROME, **FORCED) as stream:
        [done] = [each for each in stream if each.type == "tool_calls.function.arguments.done"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert isinstance(done.parsed_arguments, Weather) and not choice.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 37 degrees in Rome."}
    chat = [*ROME, choice.message, result]
    # Here speech recognition comes first, and must pass on the chat as it is.
    [choice] = client.chat.completions.create(
        model="assistant", messages=chat, max_tokens=20
    ).choices
    assert "37" in choice.message.content and choice.message.tool_calls is None


def test_a_tool_call_is_not_spoken(client):
    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    [choice] = client.chat.completions.create(
        model="voice", messages=ROME, **FORCED, **speech
    ).choices
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments).keys() == {"city", "days"}
    with wave.open(io.BytesIO(base64.b64decode(choice.message.audio.data))) as file:
        assert (choice.message.content, file.getnframes()) == (None, 0)


def test_template_variables_and_penalties_reach_the_model(client):
    def answer(**fields):
        found = client.chat.completions.create(model="voice", messages=ROME, max_tokens=8, **fields)
        return found.choices[0].message.content

    plain = answer()
    assert answer(frequency_penalty=-2, presence_penalty=-2) != plain  # It then repeats itself.
    with pytest.raises(openai.BadRequestError, match="can't set 'chat_template'"):
        answer(extra_body={"chat_template_kwargs": {"chat_template": "{{ 1 }}"}})


@pytest.fixture
def langchain(server):
    from langchain_openai import ChatOpenAI
    from langsmith import tracing_context

    # It would download a tokenizer only to count tokens, which nothing here asks for.
    with tracing_context(enabled=False), openai.DefaultHttpxClient(trust_env=False) as http:
        yield ChatOpenAI(model="voice", base_url=f"{server.url}/v1", api_key="no", http_client=http)


@pytest.mark.parametrize("method", [{}, {"method": "function_calling"}], ids=["default", "calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert isinstance(langchain.with_structured_output(Weather, **method).invoke(ROME), Weather)


def test_langchain_binds_tools(langchain):
    first, *rest = langchain.bind_tools([Weather], tool_choice="any").stream(ROME)
    message = sum(rest, first)
    [call] = message.tool_calls
    assert call["name"] == "Weather" and Weather(**call["args"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "It is 37 degrees in Rome."}
    free = langchain.bind_tools([Weather]).invoke([*ROME, message, result], max_tokens=20)
    assert "37" in free.content


def test_a_completion_continues_its_text(client):
    fields = {"model": "voice", "max_tokens": 2, "logprobs": 1}
    [choice] = client.completions.create(prompt="one, two, three, four,", **fields).choices
    assert (choice.text, choice.logprobs.tokens) == (" five,", [" five", ","])


def test_the_bytes_in_logprobs_join_up_to_the_answer(client):
    messages = [
        {"role": "system", "content": SMOL_SYSTEM_PROMPT},
        {"role": "user", "content": "Repeat exactly: 🎉🎉🎉"},
    ]
    fields = {"max_tokens": 3, "logprobs": True, "top_logprobs": 1, "frequency_penalty": 0.1}
    [choice] = client.chat.completions.create(model="voice", messages=messages, **fields).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes) == "🎉".encode()
    assert [each.top_logprobs[0].bytes for each in entries] == [each.bytes for each in entries]


def test_a_completion_scores_its_prompt(server):
    def complete(prompt, **fields):
        body = {"model": "voice", "prompt": prompt, "logprobs": 1, **fields}
        return server.http.post("/v1/completions", json=body).json()["choices"][0]

    written = complete("🎉 one, two, three,", max_tokens=1)
    scored = complete("🎉 one, two, three, four", max_tokens=0, echo=True)
    logprobs = scored["logprobs"]
    assert (scored["text"], written["text"]) == ("🎉 one, two, three, four", " four")
    assert logprobs["tokens"][0].startswith("bytes:\\xf0") and logprobs["token_logprobs"][0] is None
    assert logprobs["token_logprobs"][-1:] == pytest.approx(
        written["logprobs"]["token_logprobs"], abs=1e-3
    )
    assert logprobs["text_offset"][-1] == scored["text"].index(" four")
    from_ids = complete([504, 2644, 2643], max_tokens=1, echo=True)
    assert from_ids["text"] == "".join(from_ids["logprobs"]["tokens"])
    assert len(from_ids["logprobs"]["tokens"]) == 4


def test_best_of_gives_the_likeliest_completions(client):
    fields = {"model": "voice", "prompt": "I", "max_tokens": 2, "temperature": 1, "seed": 0}
    every = client.completions.create(**fields, n=4, logprobs=0)
    ranked = sorted(every.choices, key=lambda each: -np.mean(each.logprobs.token_logprobs))
    best = client.completions.create(**fields, n=2, best_of=4)
    assert [each.text for each in best.choices] == [each.text for each in ranked[:2]]
    assert (best.usage, best.choices[0].logprobs) == (every.usage, None)


def test_speech_is_transcribed_as_it_was_written(client, spoken):
    heard = client.audio.transcriptions.create(model="assistant", file=("a.mp3", spoken))
    assert words(heard.text) == words(QUESTION)
    assert "france" in words(client.audio.translations.create(model="assistant", file=spoken).text)


def test_openai_s_fields_guide_a_transcription(client):
    steady = {"noise_scale": 0, "noise_w_scale": 0}
    fields = {"model": "tts", "voice": "alloy", "response_format": "wav", "extra_body": steady}
    file = client.audio.speech.create(input="My name is Catherine.", **fields).content

    def hear(**fields):
        return client.audio.transcriptions.create(model="assistant", file=file, **fields).text

    assert hear(prompt="I met Kathryn.", temperature=0.01) == "My name is Kathryn."
    assert hear(keywords=["Kathryn"], languages=["en"]) == "My name is Kathryn."
    hints = {"chunking_strategy": {"type": "server_vad"}, "known_speaker_names": ["agent"]}
    assert hear(languages=["en", "de"], **hints).endswith("atherine.")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        hear(temperature=1.5)


def test_a_spoken_question_gets_a_spoken_answer(client, spoken):
    part = {"type": "input_audio", "input_audio": {"data": b64(spoken), "format": "mp3"}}
    answer = client.chat.completions.create(
        model="assistant",
        messages=[{"role": "user", "content": [part]}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        max_tokens=7,
    )
    audio = answer.choices[0].message.audio
    samples, rate = sound(base64.b64decode(audio.data))
    assert "paris" in words(audio.transcript)
    assert 1 < len(samples) / rate < 5 and samples.std() > 0.02


def test_the_assistant_reads_the_whole_chat_spoken_or_typed(client, spoken):
    def recorded(data):
        clip = {"data": b64(data), "format": "mp3"}
        return {"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}

    def typed(text, role="user"):
        return {"role": role, "content": text}

    def transcript(data):
        return typed(client.audio.transcriptions.create(model="assistant", file=data).text)

    def answer(model, *messages, **fields):
        chat = [typed("You teach geography.", "system"), *messages]
        return client.chat.completions.create(model=model, messages=chat, max_tokens=8, **fields)

    def reading(model, *messages):
        """`voice` has the same language model, so the same chat gives it the same two."""
        found = answer(model, *messages)
        return found.choices[0].message.content, found.usage.prompt_tokens

    speech = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    audio = answer("assistant", recorded(spoken), **speech).choices[0].message.audio
    by_ear = [recorded(spoken), {"role": "assistant", "audio": {"id": audio.id}}]
    by_hand = [transcript(spoken), typed(audio.transcript, "assistant")]
    question = "And what is the capital of Italy?"
    second = client.audio.speech.create(model="tts", input=question, voice="alloy").content

    heard = reading("assistant", *by_ear, recorded(second))
    assert heard == reading("voice", *by_hand, transcript(second))
    expected = reading("voice", *by_hand, typed(question))
    assert "rome" in words(expected[0])
    assert reading("assistant", *by_ear, typed(question)) == expected
    assert reading("assistant", *by_hand, typed(question)) == expected


def test_a_microphone_continues_the_chat_that_comes_with_it(server, spoken):
    samples, rate = sound(spoken)

    def tokens_read(*messages):
        with opened(server, "assistant") as live:
            live.send(
                "step",
                prompt={"messages": messages} if messages else {},
                microphone={"sample_rate": rate},
                modalities=["text"],
                sampling_params_list={"max_tokens": 1},
            )
            live.socket.send((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
            live.send("end_input")
            metas = [each["meta"] for each in live.until("done") if each.get("meta")]
            return metas[-1]["prompt_tokens"]

    history = [{"role": role, "content": "la " * 20} for role in ("user", "assistant")]
    assert tokens_read(*history) > tokens_read() + 40


def test_a_model_that_listens_opens_no_path(server, client, spoken, tmp_path):
    (path := tmp_path / "private.mp3").write_bytes(spoken)
    for prompt in (str(path), {"prompt": str(path)}, {"prompt": str(path), "multi_modal_data": {}}):
        assert "must hold audio" in refusal(server.generate(prompt, model="assistant"))["message"]
    with pytest.raises(openai.BadRequestError, match="must hold audio"):
        client.completions.create(model="assistant", prompt=str(path))
    chat = {"messages": [{"role": "user", "content": str(path)}]}
    outputs = server.generate(
        chat, model="assistant", modalities=["text"], sampling_params_list={"max_tokens": 1}
    )
    assert outputs.json()["outputs"][0]["meta"]["transcripts"] == []
    with pytest.raises(openai.BadRequestError, match="takes no speech"):
        client.audio.transcriptions.create(model="voice", file=spoken)


def test_images_differ_and_a_seed_repeats_them(client):
    def paint(n, seed):
        extra = {"num_inference_steps": 2, "seed": seed}
        answer = client.images.generate(model="image", prompt="a", n=n, extra_body=extra)
        return [np.asarray(picture(each.b64_json), int) for each in answer.data]

    (first, second), [again] = paint(2, 0), paint(1, 1)
    assert first.shape == (32, 32, 3)
    assert abs(second - again).max() <= 1 and abs(first - second).mean() > 5
    with pytest.raises(openai.BadRequestError, match="cannot use"):
        client.images.generate(model="image", prompt="a", size="64x64")


def test_a_video_job_and_the_same_video_in_one_call(server):
    videos = server.openai(_strict_response_validation=False).videos  # Its type has four sizes.
    extra = {"seed": 3, "guidance_scale": 2, "negative_prompt": "blur", "fps": 8}
    fields = {"model": "wan", "prompt": "a cat", "seconds": "1", "size": "32x16"}
    job = videos.poll(videos.create(**fields, extra_body=extra).id, poll_interval_ms=50)
    assert (job.status, job.error) == ("completed", None)
    data = videos.download_content(job.id).content
    frames, fps = film(data)
    assert (len(frames), fps, frames[0].shape) == (9, 8, (16, 32, 3))
    assert server.http.post("/v1/videos/sync", json=fields | extra).content == data
    assert videos.delete(job.id).deleted


def test_three_steps_of_wan_play_as_one_video(page, server):
    visit(page, server, "wan")
    for prompt in ("a fox", "it runs", "it sleeps"):
        assert ask(page, prompt).locator(".error").count() == 0
    frames = 9 + 4 + 4
    until_length(page, frames / 16)
    video = page.locator("video")
    assert play_to_the_end(video) == pytest.approx(frames / 16, abs=0.001)
    assert video.evaluate("video => [video.videoWidth, video.buffered.length]") == [16, 1]
    address = page.get_by_role("link", name="Download").get_attribute("href")
    assert len(decode(saved(page, address))[0]) == frames


def test_typed_turns_continue_the_assistants_spoken_conversation(page, server, spoken):
    def follow_up():
        return ask(page, "How large is that city?").locator(".text").inner_text()

    visit(page, server, "assistant")
    tune(page, '{"max_tokens": 12}')
    attach(page, "question.mp3", "audio/mpeg", spoken)
    expect(ask(page, "").locator(".text").last).to_contain_text("Paris")
    assert "Paris" in follow_up()
    press(page, "Start over")
    expect(page.locator(".turn")).to_have_count(0)
    assert "Paris" not in follow_up()


def test_a_typed_question_gets_a_written_and_a_spoken_answer(page, server):
    """With SCREENSHOT=docs/page.png, it also takes the README's picture."""
    page.set_viewport_size({"width": 1100, "height": 780})
    visit(page, server, "voice")
    turn = ask(page, "What is the capital of France?")
    expect(turn.locator(".text")).to_contain_text("Paris")
    expect(page.locator(":is(#speak, #attach):visible")).to_have_count(0)
    seconds = play_to_the_end(turn.locator("audio"), speed=4)
    with wave.open(io.BytesIO(saved(page, turn.locator("audio").get_attribute("src")))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        assert len(samples) / file.getframerate() == pytest.approx(seconds, abs=0.01)
    assert seconds > 1 and samples.std() > 0.02
    if path := os.environ.get("SCREENSHOT"):
        ask(page, "What is a comet?")
        expect(page.locator("#in-flight")).to_have_text("0")
        page.screenshot(path=path)
