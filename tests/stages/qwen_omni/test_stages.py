"""Qwen2.5-Omni's stages, called directly: prompts, parameters and checkpoints."""

import io
import json
import logging
import os
import shutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_run_stages.qwen_omni.code2wav import Code2Wav
from omni_run_stages.qwen_omni.talker import Talker
from omni_run_stages.qwen_omni.thinker import Thinker
from orchestrator import Audio, ConfigError, InvalidRequest, Request, SamplingParams, Video
from support.llm import writing
from support.tiny_qwen import (
    AUDIO,
    CODE2WAV,
    CONTEXT,
    IDS,
    IMAGE,
    SHARDS,
    TALKER,
    THINKER,
    WIDTH,
    Reference,
    build_tiny_qwen,
    chat,
    one_thread,
    picture,
    tone,
)

pytestmark = pytest.mark.models

END = IDS["<|im_end|>"]
CODEC_END = 8294
PARTS = {"thinker.": Thinker, "talker.": Talker, "token2wav.": Code2Wav}


@dataclass
class Stages:
    thinker: Thinker
    talker: Talker
    code2wav: Code2Wav

    def think(self, prompt, **params):
        """The chunks of text, and the meta that ends them."""
        prompt = prompt if isinstance(prompt, dict) else {"prompt": prompt}
        params = SamplingParams(**THINKER | params)
        stream = self.thinker.process(
            Request(prompt.get("prompt", prompt), prompt=prompt, params=params)
        )
        chunks = []
        while True:
            try:
                chunks.append(next(stream))
            except StopIteration as end:
                return chunks, end.value.meta

    def talk(self, meta, **params):
        return self.talker.process(Request("", meta=meta, params=SamplingParams(**TALKER | params)))

    def voice(self, codes, meta=None, **params):
        params = SamplingParams(**CODE2WAV | params)
        return self.code2wav.process(Request(codes, meta=meta, params=params))

    def generate(self, prompt, thinker=(), talker=(), code2wav=()):
        _, meta = self.think(prompt, **dict(thinker))
        speech = self.talk(meta, **dict(talker))
        audio = self.voice(speech.value, speech.meta, **dict(code2wav))
        return meta["token_ids"], speech.value, audio.samples


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with one_thread():
        yield build_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def stages(folder):
    with mock.patch("torch.cuda.is_available", return_value=False):
        return Stages(Thinker(folder), Talker(folder), Code2Wav(folder))


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """The reference is there, and a GPU would draw other noise."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def assert_same(ours, theirs):
    assert ours[:2] == theirs[:2]
    np.testing.assert_array_equal(ours[2], theirs[2])


def with_media(text, **media):
    return {"prompt": text, "multi_modal_data": media}


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_mixed_media_in_any_order_equal_generate(stages, reference):
    clips, images = [tone(300, 2.51), tone(900, 0.333)], [picture(1), picture(2, 60, 200)]
    text = chat(f"{IMAGE}Compare {AUDIO}{IMAGE} with {AUDIO}")
    prompt = with_media(text, audio=[(clip, 16000) for clip in clips], image=images)
    assert_same(stages.generate(prompt), reference.generate(text, clips, images))


def test_end_tokens_and_penalties_equal_generate(stages, reference):
    ours = stages.generate(
        "Hi",
        thinker={"min_tokens": 5, "logit_bias": {END: 99}, "repetition_penalty": 1.5},
        talker={"min_tokens": 9, "logit_bias": {CODEC_END: 99}},
        code2wav={"guidance_scale": 2},
    )
    theirs = reference.generate(
        chat("Hi"),
        thinker_min_new_tokens=5,
        thinker_sequence_bias={(END,): 99.0},
        thinker_repetition_penalty=1.5,
        talker_min_new_tokens=9,
        talker_sequence_bias={(CODEC_END,): 99.0},
        token2wav_guidance_scale=2,
    )
    assert_same(ours, theirs)
    assert (len(ours[0]), ours[0][-1], len(ours[1])) == (6, END, 9)


def test_the_speaker_reaches_talker_and_code2wav(folder, stages, reference):
    ethan = Stages(stages.thinker, Talker(folder, speaker="Ethan"), stages.code2wav).generate("Hi")
    assert_same(ethan, reference.generate(chat("Hi"), speaker="Ethan"))
    assert ethan[1] != stages.generate("Hi")[1]


def test_every_form_of_a_prompt_reads_the_same(stages, reference, tmp_path):
    clip, image = (tone(440), 16000), picture(1)
    image.save(path := tmp_path / "a.png")
    text = chat(f"{AUDIO}{IMAGE}What?")
    media = {"multi_modal_data": {"audio": clip, "image": image}}
    question = {"type": "text", "text": "What?"}
    forms = [
        with_media("What?", audio=clip, image=image),
        with_media("What?", audio=[Audio(*clip)], image=[str(path)]),
        with_media("What?", audio=(np.stack([clip[0]] * 2, 1), 16000), image=np.asarray(image)),
        with_media(f"{AUDIO}{IMAGE}What?", audio=clip, image=path.read_bytes()),
        {"prompt_token_ids": reference.tokenizer.encode(text), **media},
        {"messages": [{"role": "user", "content": "What?"}], **media},
        user({"type": "audio"}, {"type": "image"}, question) | media,
        user({"type": "audio"}, {"type": "image"}, question) | media | {"prompt": "What?"},
        user({"type": "audio", "audio": clip}, {"type": "image", "image": path}, question),
    ]
    _, expected = stages.think({"prompt": text, **media}, output_hidden_states=True)
    assert expected["hidden_states"].shape == (expected["prompt_tokens"] + 11, WIDTH)
    for form in forms:
        _, meta = stages.think(form, output_hidden_states=True)
        assert torch.equal(meta["hidden_states"], expected["hidden_states"]), form


def test_sound_alone_is_a_prompt(stages, reference):
    prompt = with_media(Audio(tone(440), 16000), image=picture(1))
    theirs = reference.generate(chat(AUDIO + IMAGE), [tone(440)], [picture(1)])
    assert_same(stages.generate(prompt), theirs)


def test_a_system_message_replaces_qwens(stages, reference):
    prompt = {"messages": [{"role": "system", "content": "Be brief."}], "prompt": "Hi"}
    assert_same(stages.generate(prompt), reference.generate(chat("Hi", system="Be brief.")))


def test_raw_text_is_read_as_it_is(stages):
    assert stages.think({"prompt": "Hi", "chat_template": False})[1]["prompt_tokens"] == 2


def test_audio_is_resampled(stages):
    lengths = {
        stages.think(with_media("", audio=(tone(440, 2, rate), rate)))[1]["prompt_tokens"]
        for rate in (8000, 16000, 44100)
    }
    assert lengths == {stages.think(chat("xx"))[1]["prompt_tokens"] + 2 * 25}


def test_a_photo_is_turned_upright(stages):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(1).transpose(Image.Transpose.ROTATE_90).save(file := io.BytesIO(), "PNG", exif=exif)
    turned, upright = (with_media("?", image=image) for image in (file.getvalue(), picture(1)))
    assert stages.generate(turned)[:2] == stages.generate(upright)[:2]


def test_chunks_hold_whole_characters(stages, reference):
    # The penalty makes the thinker take the character's three bytes in turn.
    tokens = reference.tokenizer.encode("語")
    bias = dict(zip(tokens, (900, 800, 700), strict=True))
    chunks, meta = stages.think("Hi", logit_bias=bias, repetition_penalty=1e4, max_tokens=3)
    assert (meta["token_ids"], chunks) == (tokens, ["語"])


def test_a_stop_string_is_neither_written_nor_spoken(stages, reference):
    tokens = reference.tokenizer.encode("#$%&*")
    bias = {token: 9000 - 1000 * index for index, token in enumerate(tokens)}
    params = {"logit_bias": bias, "repetition_penalty": 1e4}
    chunks, meta = stages.think("Hi", stop=["%&*"], **params)
    assert (chunks, meta["finish_reason"]) == (["#", "$"], "stop")
    _, ended = stages.think("Hi", stop_token_ids=[tokens[2]], **params)
    assert stages.talk(meta).value == stages.talk(ended).value


def test_reasoning_is_neither_written_nor_spoken(stages, reference):
    thought, answer = map(reference.tokenizer.encode, ("<think>Hm</think>\n", "語."))
    with writing([*thought, *answer, END]):
        chunks, meta = stages.think("Hi", max_tokens=40)
        raw, raw_meta = stages.think({"prompt": "Hi", "chat_template": False}, max_tokens=40)
    first, last = [each for each in chunks if isinstance(each, str) or each.value]
    assert (first.value, last, meta["reasoning"]) == ("語", ".", "Hm")
    assert len(meta["_thoughts"]["reply"]) == len(answer)
    assert "".join(raw) == "<think>Hm</think>\n語." and "reasoning" not in raw_meta


def test_the_thinker_follows_its_generation_config(copy, stages):
    config = {"eos_token_id": 5, "max_new_tokens": 3}
    (copy / "generation_config.json").write_text(json.dumps(config))
    thinker = Thinker(copy)
    stream = thinker.process(Request("Hi", params=SamplingParams(ignore_eos=True, logprobs=0)))
    with pytest.raises(StopIteration) as end:
        while True:
            next(stream)
    assert len(end.value.value.meta["token_ids"]) == 3
    assert "token_bytes" in end.value.value.meta
    assert Stages(thinker, None, None).think("Hi", logit_bias={END: 99})[1]["token_ids"] == [END]


def test_an_empty_answer_is_silence(stages):
    tokens, codes, samples = stages.generate("Hi", thinker={"logit_bias": {END: 99}})
    assert (tokens, codes, samples.shape) == ([END], [], (0,))


def test_the_talker_picks_only_codes_that_have_a_sound(stages):
    _, meta = stages.think("Hi")
    bias = {8194: 99, 8293: 99, 8447: 99, CODEC_END: 99}
    assert stages.talk(meta, logit_bias=bias, ignore_eos=True).value == stages.talk(meta).value


def test_logprobs_are_reported(stages):
    _, meta = stages.think("Hi", logprobs=2)
    assert set(meta["token_texts"]) == {token for step in meta["logprobs"] for token in step}
    for each in (meta, stages.talk(meta, logprobs=2, repetition_penalty=1).meta):
        assert [max(step, key=step.get) for step in each["logprobs"]] == each["token_ids"]


def test_the_answer_ends_where_the_context_does(folder, stages):
    length = stages.think("Hi")[1]["prompt_tokens"]
    short = Stages(Thinker(folder, max_model_len=length + 3), stages.talker, stages.code2wav)
    _, meta = short.think("Hi")
    assert (len(meta["token_ids"]), meta["finish_reason"]) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (" ", "empty"),
        ({"prompt": 7}, "must be text, not int"),
        ({"prompt": "\ud83d"}, "half of a character"),
        ("x" * CONTEXT, f"must fit in {CONTEXT}"),
        (with_media("?", audio=(tone(440, 60), 16000)), f"must fit in {CONTEXT}"),
        (with_media("?", audio=(np.zeros(301_000), 1000)), "to 300 seconds, not 301"),
        (with_media("?", audio=(np.zeros(100), 16000)), "from 0.03"),
        (with_media("?", audio="absent.wav"), "no file 'absent.wav'"),
        (with_media("?", image="absent.png"), "no file 'absent.png'"),
        (with_media("?", image=b"text"), "cannot be read as an image"),
        (with_media("?", image=3), "must be a PIL image"),
        (with_media("?", image=picture(1, 900, 2)), "aspect ratio"),
        (with_media("?", video=np.zeros((2, 8, 8, 3), np.uint8)), "Video input is not supported"),
        ({"prompt": Video(np.zeros((2, 8, 8, 3), np.uint8), 2)}, "Video input is not supported"),
        (chat("<|vision_bos|><|VIDEO|><|vision_eos|>"), "Video input is not supported"),
        (user({"type": "video", "video": "a.mp4"}), "Video input is not supported"),
        (with_media("?", images=[picture(1)]), "has 'images'"),
        (with_media(chat("?"), image=picture(1)), "1 image item.* 0 place"),
        (with_media(chat("<|IMAGE|>"), image=picture(1)), "1 image item.* 0 place"),
        (with_media("<|audio_bos|>", image=picture(1)), "nowhere else"),
        (chat(AUDIO), "0 audio item.* 1 place"),
        ({"prompt_token_ids": [1, 10**6]}, "prompt_token_ids has 1000000"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [{"content": "Hi"}]}, r"messages\[0\] must be"),
        (user({"type": "image", "file": "a.png"}), r"messages\[0\].content\[0\] must be"),
        ({"prompt": "?", "mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_prompts_are_refused(stages, prompt, message):
    with pytest.raises(InvalidRequest, match=message):
        stages.think(prompt)


def test_parameters_that_cannot_act_are_refused_by_name(stages):
    _, meta = stages.think("Hi")
    neither = {
        "n": 2,
        "guidance_scale": 3.0,
        "response_format": {"type": "json_object"},
        "tools": [{"type": "function", "function": {"name": "now"}}],
        "tool_choice": "required",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    for name, value in neither.items():
        with pytest.raises(InvalidRequest, match=f"thinker cannot act on {name}"):
            stages.think("Hi", **{name: value})
    for name, value in (neither | {"stop": ".", "output_hidden_states": True}).items():
        with pytest.raises(InvalidRequest, match=f"talker cannot act on {name}"):
            stages.talk(meta, **{name: value})
    for name, value in {"lora_request": "mine", "lora_scale": 0.5}.items():
        for call, given in ((stages.think, "Hi"), (stages.talk, meta), (stages.voice, [1])):
            with pytest.raises(InvalidRequest, match=f"no LoRA adapters. Leave out {name}"):
                call(given, **{name: value})


def test_code2wav_says_once_what_it_does_not_use(folder, stages, caplog):
    fresh = Stages(stages.thinker, stages.talker, Code2Wav(folder))
    with caplog.at_level(logging.WARNING, "omni_run"):
        for _ in range(2):
            fresh.voice([], top_k=5)
    assert [message.split(": ")[-1] for message in caplog.messages] == ["top_k"]


def test_wrong_inputs_to_later_stages_are_refused(stages):
    with pytest.raises(InvalidRequest, match="engine_input_source"):
        stages.talk({})
    for codes, message in [("Hi", "not str"), ([8194], "has 8194"), ([0] * 20_000, "at most")]:
        with pytest.raises(InvalidRequest, match=message):
            stages.voice(codes)


@pytest.mark.parametrize(
    ("stage", "layer"),
    [("thinker", "lm_head"), ("talker", "codec_head"), ("code2wav", "code2wav_dit_model")],
)
def test_a_cancelled_request_stops_at_the_next_step(stages, stage, layer):
    params = SamplingParams(max_tokens=50, ignore_eos=True, detokenize=False)
    request = Request([1, 2] if stage == "code2wav" else "Hi", params=params)
    request.meta = stages.think("Hi")[1]
    steps = []

    def cancel(*_):
        steps.append(request.cancelled)
        request.cancelled = True

    running = vars(stages)[stage]
    with running._model.get_submodule(layer).register_forward_hook(cancel):
        assert not list(running.process(request) or ())
    assert steps == [False]


@pytest.mark.parametrize("prefix", PARTS)
def test_a_stage_loads_its_part_and_needs_no_other(copy, reference, prefix):
    for owner, shard in SHARDS.items():
        if not owner.startswith(prefix):
            (copy / shard).unlink()
    loaded = PARTS[prefix](copy)._model.state_dict()
    expected = reference.model.get_submodule(prefix[:-1]).state_dict()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


@pytest.mark.parametrize("prefix", PARTS)
def test_a_missing_weight_is_named(copy, prefix):
    weights = load_file(copy / SHARDS[prefix])
    lost = max(name for name in weights if name.endswith(".weight"))
    del weights[lost]
    save_file(weights, copy / "new")
    os.replace(copy / "new", copy / SHARDS[prefix])
    with pytest.raises(ConfigError, match=f"lacks 1 of .*{lost.removeprefix(prefix)}"):
        PARTS[prefix](copy)


def test_a_fine_tuned_thinker_needs_no_other_part(copy, stages):
    weights = load_file(copy / SHARDS["thinker."]) | load_file(copy / SHARDS["thinker.model."])
    template = json.loads((copy / "chat_template.json").read_text())["chat_template"]
    for path in [*copy.glob("model*"), copy / "spk_dict.pt", copy / "chat_template.json"]:
        path.unlink()
    save_file(weights, copy / "model.safetensors")
    (copy / "chat_template.jinja").write_text(template)
    tokens = stages.think("Hi")[1]["token_ids"]
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, tokens[2]]}))
    assert Stages(Thinker(copy), None, None).think("Hi")[1]["token_ids"] == tokens[:3]


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        (Thinker, "config.json"),
        (Thinker, "preprocessor_config.json"),
        (Thinker, "chat_template.json"),
        (Talker, SHARDS["talker."]),
        (Talker, "model.safetensors.index.json"),
        (Code2Wav, "spk_dict.pt"),
    ],
)
def test_a_missing_file_is_named(copy, stage, name):
    (copy / name).unlink()
    with pytest.raises(ConfigError, match=name):
        stage(copy)


def test_speakers_are_read_as_data_only(copy):
    torch.save({"Chelsie": shutil.which}, copy / "spk_dict.pt")
    with pytest.raises(ConfigError, match=r"spk_dict\.pt cannot be read"):
        Code2Wav(copy)


def test_wrong_arguments_are_refused(copy):
    with pytest.raises(ConfigError, match="one of Ethan, Chelsie, not 'Bob'"):
        Talker(copy, speaker="Bob")
    with pytest.raises(ConfigError, match=f"max_model_len .* to {CONTEXT}"):
        Thinker(copy, max_model_len=CONTEXT + 1)
    with pytest.raises(ConfigError, match="trust_remote_code must be true or false, not 'false'"):
        Code2Wav(copy, trust_remote_code="false")
    (copy / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ConfigError, match=r"not a Qwen2\.5-Omni model"):
        Thinker(copy)


@pytest.mark.parametrize("arguments", [{"dtype": "bfloat16"}, {"quantization_config": "int8"}])
def test_lower_precision_stays_close(folder, stages, arguments):
    low = Stages(Thinker(folder, **arguments), Talker(folder, **arguments), stages.code2wav)
    prompt = with_media("?", audio=(tone(440), 16000), image=picture(1))
    exact, rough = (
        each.think(prompt, max_tokens=2, output_hidden_states=True)[1] for each in (stages, low)
    )
    error = (rough["hidden_states"] - exact["hidden_states"])[:-1].abs().mean()
    assert 0 < error < 0.1
    first = [each.talk(exact, max_tokens=1, logprobs=0).meta["logprobs"] for each in (stages, low)]
    assert first[0] != first[1]
    assert low.generate(prompt)[2].shape == (TALKER["max_tokens"] * 480,)


@pytest.mark.parametrize("level", [1, 2])
def test_the_stages_wake_as_they_were(stages, level):
    prompt = with_media("?", audio=(tone(440), 16000), image=picture(1))
    before = stages.generate(prompt)
    for stage in vars(stages).values():
        stage.sleep(level)
        stage.wake_up(["kv_cache"])
        assert {each.is_meta for each in stage._model.parameters()} == {level == 2}
        stage.wake_up(["weights"])
    assert_same(stages.generate(prompt), before)


@pytest.mark.gpu
def test_the_stages_run_on_a_gpu(folder):
    stages = Stages(Thinker(folder), Talker(folder), Code2Wav(folder))
    assert all(stage._model.device.type == "cuda" for stage in vars(stages).values())
    prompt = with_media("?", audio=(tone(440), 16000), image=picture(1))
    assert np.isfinite(stages.generate(prompt)[2]).all()
