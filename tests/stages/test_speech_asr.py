import numpy as np
import pytest
import soxr
from speech_support import hear, listener, say, word_errors

from omni_run_stages.speech.asr import ASR, ASRParams
from orchestrator import Audio, ConfigError, InvalidRequest, Request

pytestmark = pytest.mark.models

QUESTION = "What is the capital of France?"
STORY = (
    "The old man walked down to the river every morning. He carried a basket of bread for the "
    "birds. In the winter, the water was covered with ice."
)


@pytest.fixture(scope="module")
def question():
    return say(QUESTION)


def test_every_form_of_input_is_heard_and_a_bad_one_fails_alone(question):
    native = soxr.resample(question.samples, 22050, 16000)
    studio = np.stack([soxr.resample(question.samples, 22050, 48000)] * 2, axis=1)
    plain, text, stereo, empty, several = hear(
        question,
        "Not a file",
        {"prompt": "A note", "multi_modal_data": {"audio": Audio(studio, 48000)}},
        {"multi_modal_data": {}},
        {"multi_modal_data": {"audio": [(native, 16000), question]}},
    )
    assert (plain, stereo, several) == (QUESTION, QUESTION, f"{QUESTION} {QUESTION}")
    assert isinstance(text, InvalidRequest) and "no audio file" in str(text)
    assert isinstance(empty, InvalidRequest) and "multi_modal_data" in str(empty)


def test_silence_and_noise_give_no_words():
    hiss = np.random.default_rng(0).normal(0, 0.01, 16000 * 25).astype(np.float32)
    puff = np.concatenate([hiss[:8000] * 0, hiss[:8000]])
    sounds = [hiss * 0, hiss[:0], hiss, puff]
    assert hear(*(Audio(sound, 16000) for sound in sounds)) == [""] * 4


def test_long_sound_is_heard_to_its_end_whole_or_streamed(question):
    story = say(STORY).samples
    wait = np.zeros(28 * 22050 - len(story), np.float32)  # The second telling spans the 30 s mark.
    sound = np.concatenate([story, wait, story, question.samples])
    (whole,) = hear(Audio(sound, 22050))
    assert word_errors(f"{STORY} {STORY} {QUESTION}", whole) < 0.1

    request = Request(params=ASRParams())
    parts = [Audio(part, 22050) for part in np.array_split(sound, 400)]
    early = [text for part in parts for text in listener().process_chunk(request, part)]
    assert early and "".join([*early, *listener().finish(request)]) == whole


def test_an_empty_stream_gives_empty_text():
    assert list(listener().finish(Request(params=ASRParams()))) == [""]


def test_the_language_reaches_whisper(question):
    assert hear(question, language="English") == [QUESTION]
    assert hear(question, language="de") != [QUESTION]
    assert "knows no language 'elvish'" in str(hear(question, language="elvish")[0])


def test_a_quantized_whisper_still_hears_after_a_sleep(question):
    stage = ASR("openai/whisper-tiny", quantization_config="int8")
    kinds = [type(each) for each in stage._model.parameters()]
    for level in (1, 2):
        stage.sleep(level)
        assert {each.is_meta for each in stage._model.parameters()} == {level == 2}
    stage.wake_up(["weights", "kv_cache"])
    assert [type(each) for each in stage._model.parameters()] == kinds
    assert stage.process_batch([Request(question, params=ASRParams())]) == [QUESTION]


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match="holds no Whisper model"):
        ASR(str(tmp_path))
