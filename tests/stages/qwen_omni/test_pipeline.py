"""Qwen2.5-Omni through `Omni`, with a process for each stage, against the whole model."""

from pathlib import Path

import numpy as np
import pytest

from orchestrator import Omni, SamplingParams
from support import assert_sound
from support.tiny_qwen import (
    AUDIO,
    CODE2WAV,
    CONTEXT,
    IMAGE,
    TALKER,
    THINKER,
    Reference,
    build_tiny_qwen,
    chat,
    one_thread,
    picture,
    tone,
)

pytestmark = pytest.mark.models

GREEDY = [THINKER, TALKER, CODE2WAV]
ROUNDING = 1e-4  # A worker may sum with another number of threads than this process does.

THEIR_FILE = """
stage_args:
  - stage_id: 0
    stage_type: llm
    runtime: {devices: "0", max_batch_size: 1}
    engine_args:
      <<: &shared
        model_arch: Qwen2_5OmniForConditionalGeneration
        gpu_memory_utilization: 0.3
        trust_remote_code: true
        max_model_len: 512
      model_stage: thinker
      engine_output_type: latent
    is_comprehension: true
    final_output: true
    final_output_type: text
    default_sampling_params: {temperature: 0, top_k: -1, max_tokens: 9, repetition_penalty: 1.3}
  - stage_id: 1
    runtime: {devices: "1"}
    engine_args: {<<: *shared, model_stage: talker}
    engine_input_source: [0]
    custom_process_input_func: vllm_omni.model_executor.stage_input_processors.qwen2_5_omni.thinker2talker
    final_output: true
    default_sampling_params:
      {temperature: 0, max_tokens: 24, repetition_penalty: 1.05, stop_token_ids: [8294]}
  - stage_id: 2
    runtime: {devices: "2"}
    engine_args: {<<: *shared, model_stage: code2wav, engine_output_type: audio}
    engine_input_source: [1]
    final_output: true
    final_output_type: audio
    default_sampling_params: {temperature: 0, max_tokens: 4, seed: 0, detokenize: true}
"""  # noqa: E501


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with one_thread():
        yield build_tiny_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(str(folder), overrides=["*.runtime.devices=cpu"]) as omni:
        yield omni
        assert_sound(omni)


def distance(samples, others):
    return np.abs(samples - others).max()


def ask(text, audio=None, image=None):
    """One question, as our prompt and as the arguments of `Reference.generate`."""
    marks = (AUDIO if audio is not None else "") + (IMAGE if image else "")
    media = {"audio": None if audio is None else (audio, 16000), "image": image}
    theirs = (chat(marks + text), None if audio is None else [audio], image and [image])
    return {"prompt": text, "multi_modal_data": media}, theirs


@pytest.mark.parametrize(
    "questions",
    [
        [ask("Why is the sky blue?"), ask("Name three big cats.")],
        [ask("What is this?", audio=tone(hertz, 3)) for hertz in (300, 2000)],
        [ask("What is this?", image=picture(seed, 280, 200)) for seed in (1, 2)],
    ],
    ids=["text", "audio", "image"],
)
def test_the_stages_equal_generate(omni, reference, questions):
    outputs = omni.generate([ours for ours, _ in questions], GREEDY, use_tqdm=False)
    expected = [reference.generate(*theirs) for _, theirs in questions]
    assert [out.final_output_type for out in outputs] == ["text", "audio"] * 2
    for text, speech, (tokens, _, waveform) in zip(
        outputs[::2], outputs[1::2], expected, strict=True
    ):
        assert text.outputs[0].token_ids == tokens
        assert text.value == reference.tokenizer.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        assert speech.value.sample_rate == 24000
        assert distance(speech.value.samples, waveform) < ROUNDING
    # The questions are alike but for what they say, so neither passes with the other's answer.
    assert expected[0][0] != expected[1][0]
    assert distance(expected[0][2], expected[1][2]) > 100 * ROUNDING


def test_each_stage_follows_its_seed_in_any_company(omni):
    def prompt(*seeds):
        params = [{"temperature": 1.0, "max_tokens": 8, "seed": seed} for seed in seeds[:2]]
        return {"prompt": "Hi", "sampling_params": [*params, {"seed": seeds[2]}]}

    text, speech = omni.generate(prompt(0, 0, 0), use_tqdm=False)
    seeds = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, None), (0, 0, 0)]
    outputs = omni.generate([prompt(*each) for each in seeds], use_tqdm=False)
    same_text = [out.meta["token_ids"] == text.meta["token_ids"] for out in outputs[::2]]
    same_speech = [np.array_equal(out.value.samples, speech.value.samples) for out in outputs[1::2]]
    assert same_text == [False, True, True, True, True]
    assert same_speech == [False, False, False, False, True]


def test_text_streams_and_the_hidden_states_stay_behind(omni):
    *chunks, text, speech = omni.stream("Hi", [{"max_tokens": 40}, TALKER, None])
    assert len(chunks) > 1
    assert "".join(chunk.delta for chunk in chunks) == text.value
    assert set(text.meta) == {"token_ids", "finish_reason", "prompt_tokens"}
    assert speech.value.samples.shape == (TALKER["max_tokens"] * 480,)


def test_the_talker_reads_the_hidden_states_from_shared_memory(omni):
    omni.generate("Hi", GREEDY, use_tqdm=False)
    thinker, talker = (
        {
            line.split()[4]  # The inode.
            for line in Path(f"/proc/{stage['workers'][0]['pid']}/maps").read_text().splitlines()
            if "memfd:" in line
        }
        for stage in omni.status()["stages"][:2]
    )
    assert thinker & talker


def test_asking_for_text_runs_the_thinker_alone(omni):
    # The talker would refuse these parameters.
    params = [THINKER, {"n": 2}, None]
    (text,) = omni.generate({"prompt": "Hi", "modalities": ["text"]}, params, use_tqdm=False)
    assert len(text.outputs[0].token_ids) == THINKER["max_tokens"]
    *_, refused = omni.generate("Hi", params, use_tqdm=False)
    assert (refused.error.code, refused.error.stage_id) == ("invalid_request", 1)


def test_an_answer_can_be_aborted(omni):
    stream = omni.stream("Hi", {"thinker": SamplingParams(max_tokens=CONTEXT, ignore_eos=True)})
    omni.abort(next(stream).request_id)
    *chunks, last = stream
    assert last.error.code == "aborted"
    assert all(chunk.final_output_type == "text" for chunk in chunks)
    assert [out.error for out in omni.generate("Hi", GREEDY, use_tqdm=False)] == [None, None]


def test_the_workers_sleep_and_wake_as_they_were(omni):
    text, speech = omni.generate("Hi", GREEDY, use_tqdm=False)
    omni.sleep(level=2)
    omni.wake_up()
    woken_text, woken_speech = omni.generate("Hi", GREEDY, use_tqdm=False)
    assert woken_text.meta == text.meta
    np.testing.assert_array_equal(woken_speech.value.samples, speech.value.samples)


def test_bad_prompts_fail_alone(omni):
    video = {"prompt": "?", "multi_modal_data": {"video": np.zeros((2, 8, 8, 3), np.uint8)}}
    outputs = omni.generate(["Hi", "x" * CONTEXT, video, "Bye"], GREEDY, use_tqdm=False)
    assert [(out.index, out.error and out.error.code) for out in outputs] == [
        (0, None),
        (0, None),
        (1, "invalid_request"),
        (2, "invalid_request"),
        (3, None),
        (3, None),
    ]


def test_a_file_written_for_vllm_omni_runs(folder, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (path := tmp_path / "theirs.yaml").write_text(THEIR_FILE)
    with Omni(
        model=str(folder),
        stage_configs_path=str(path),
        overrides=["*.runtime.devices=null"],
        speaker="Ethan",
        worker_backend="inline",  # The file is on trial here, and three more workers are slow.
    ) as omni:
        text, speech_codes, speech = omni.generate({"prompt": chat("Hi")}, use_tqdm=False)
    tokens, codes, waveform = reference.generate(
        chat("Hi"), speaker="Ethan", thinker_max_new_tokens=9, thinker_repetition_penalty=1.3
    )
    assert text.request_output[0].outputs[0].token_ids == tokens
    assert speech_codes.value == codes
    assert (
        distance(speech.request_output[0].multimodal_output["audio"].numpy(), waveform) < ROUNDING
    )
