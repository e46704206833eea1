import numpy as np
import pytest
import soxr
import torch

from omni_run_stages.speech.asr import ASR, ASRParams
from orchestrator import Audio, ConfigError, InvalidRequest, Request
from support.speech import hear, listener, say, word_errors
from tools.benchmarks import clips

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
    assert isinstance(text, InvalidRequest) and "there is no file" in str(text)
    assert isinstance(empty, InvalidRequest) and "multi_modal_data" in str(empty)


def test_each_recording_has_a_transcript_of_its_own(question):
    recordings = [say("Good morning."), Audio(np.zeros(8000, np.float32), 16000), question]
    request = Request(prompt={"multi_modal_data": {"audio": recordings}}, params=ASRParams())
    (output,) = listener().process_batch([request])
    assert output.value == f"Good morning. {QUESTION}"
    assert output.meta["transcripts"] == ["Good morning.", "", QUESTION]


def test_silence_and_noise_give_no_words():
    hiss = np.random.default_rng(0).normal(0, 0.01, 16000 * 25).astype(np.float32)
    puff = np.concatenate([hiss[:8000] * 0, hiss[:8000]])
    sounds = [hiss * 0, hiss[:0], hiss, puff]
    sounds += clips.noises().values()
    assert hear(*(Audio(sound, 16000) for sound in sounds)) == [""] * len(sounds)


def apart(sentences, pause_s):
    pause = np.zeros(round(pause_s * 22050), np.float32)
    return np.concatenate([part for each in sentences for part in (say(each).samples, pause)])


def test_every_sentence_is_written_down():
    sentences = [
        "Good morning.",
        "Yesterday I fixed the door.",
        "Today I will paint it.",
        "Thanks.",
    ]
    for heard in hear(*(Audio(apart(sentences, pause), 22050) for pause in (0, 0.6, 5))):
        assert word_errors(" ".join(sentences), heard) < 0.1


def test_quiet_speech_is_heard_alone_and_after_loud_speech(question):
    word, pause = say("Stop!").samples, np.zeros(3 * 22050, np.float32)
    after = np.concatenate([question.samples, pause, say("Please call a doctor.").samples / 100])
    *alone, both = hear(*(Audio(each, 22050) for each in (word / 30, word / 1000, after)))
    assert [word_errors("Stop", each) for each in alone] == [0, 0]
    assert word_errors(f"{QUESTION} Please call a doctor.", both) == 0


def test_a_quiet_cry_gives_the_word_that_a_loud_one_does():
    # Which word that is, is up to the model: whisper-tiny takes this voice's for "health".
    cry = say("Help!").samples
    loud, quiet = hear(Audio(cry, 22050), Audio(cry / 1000, 22050))
    assert loud and quiet == loud


def test_speech_after_whisper_s_last_timestamp_is_decoded_again(monkeypatch):
    # A limit on tokens makes Whisper stop in the second sentence, as fast speech in a language
    # with many tokens to a word does.
    monkeypatch.setattr(listener()._model.generation_config, "max_new_tokens", 19)
    (heard,) = hear(Audio(apart(STORY.split(". "), 0.8), 22050), language="en")
    assert word_errors(STORY, heard) < 0.1


def test_a_prompt_guides_the_spelling_and_is_not_part_of_the_text(monkeypatch):
    # The long prompt sends beam search into a loop. This limit only ends that sooner.
    monkeypatch.setattr(listener()._model.generation_config, "max_new_tokens", 20)
    sound = say("My name is Catherine.")
    assert hear(sound)[0] in ("My name is Catherine.", "My name is Katherine.")
    for prompt in ("I met Kathryn.", "<|endoftext|> " + "We talked. " * 300 + "I met Kathryn."):
        assert hear(sound, prompt=prompt) == ["My name is Kathryn."]


def test_the_temperature_reaches_whisper(question):
    torch.manual_seed(0)
    noisy = question.samples + np.random.default_rng(0).normal(0, 0.1, len(question.samples))
    copies = [Audio(noisy.astype(np.float32), 22050)] * 4
    assert len(set(hear(*copies))) == 1 < len(set(hear(*copies, decoding_temperature=1)))
    with pytest.raises(InvalidRequest, match="from 0 to 1"):
        ASRParams(decoding_temperature=2)


def test_greedy_decoding_can_be_chosen(question):
    assert hear(question, num_beams=1) == [QUESTION]
    with pytest.raises(InvalidRequest, match="num_beams must be from 1 to 10"):
        ASRParams(num_beams=0)


def test_long_sound_is_heard_to_its_end_whole_or_streamed(question):
    story = say(STORY).samples
    wait = np.zeros(28 * 22050 - len(story), np.float32)  # The second telling spans the 30 s mark.
    sound = np.concatenate([story, wait, story, question.samples])
    (whole,) = hear(Audio(sound, 22050))
    assert word_errors(f"{STORY} {STORY} {QUESTION}", whole) < 0.1

    request = Request(params=ASRParams())
    parts = [Audio(part, 22050) for part in np.array_split(sound, 400)]
    early = [text for part in parts for text in listener().process_chunk(request, part)]
    *late, end = listener().finish(request)
    assert early and "".join([*early, *late]) == whole
    assert (end.value, end.meta["transcripts"]) == (None, [whole])


def test_an_empty_stream_gives_empty_text():
    assert [each.value for each in listener().finish(Request(params=ASRParams()))] == [""]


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
    assert stage.process_batch([Request(question, params=ASRParams())])[0].value == QUESTION


def test_another_kind_of_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match="holds no Whisper model"):
        ASR(str(tmp_path))
