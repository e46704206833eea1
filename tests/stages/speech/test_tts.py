import json
import os
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from omni_run_stages.speech.tts import TTS, TTSParams
from orchestrator import ConfigError, InvalidRequest, Request
from support.speech import REPEATABLE, joined, say, speaker

pytestmark = pytest.mark.models

TEXT = "**Dr. Lee** has 3.5 cats. Why?\n1. Mice"


@pytest.fixture(scope="module")
def voice_file():
    return TTS.fetch_models({})["voice"]


@pytest.mark.parametrize("size", [1, 7])
def test_the_audio_is_the_same_however_the_text_is_cut(size):
    request = Request(params=TTSParams(**REPEATABLE))
    parts = [TEXT[at : at + size] for at in range(0, len(TEXT), size)]
    early = [chunk for part in parts for chunk in speaker().process_chunk(request, part)]
    last = list(speaker().finish(request))
    assert (len(early), len(last)) == (2, 1)
    audio = joined(early + last)
    assert audio.samples.dtype == np.float32 and np.abs(audio.samples).max() == 1
    np.testing.assert_array_equal(audio.samples, say(TEXT).samples)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_closes_the_model_and_it_wakes_as_it_was(level):
    before, session = say("Hello."), weakref.ref(speaker()._voice.session)
    speaker().sleep(level)
    speaker().wake_up(["kv_cache"])
    assert session() is speaker()._voice is None
    speaker().wake_up(["weights"])
    np.testing.assert_array_equal(say("Hello.").samples, before.samples)


def test_a_first_clause_is_spoken_before_its_sentence_ends():
    for early in (False, True):
        request = Request(params=TTSParams(first_clause=early))
        assert (
            len(list(speaker().process_chunk(request, "When the sun is low in May, it"))) == early
        )


def test_markdown_is_not_read_out():
    marked = say("## A *very* [good](https://a.example) `day`")
    np.testing.assert_array_equal(marked.samples, say("A very good day").samples)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("It costs $4.50 today.", "It costs four dollars and fifty cents today."),
        ("- ```sh\n  ls\n  ```\n\nThen close the lid.", "Then close the lid."),
        ("Pay ~$5 or ~$6.", "Pay about five dollars or about six dollars."),
        ("<think>Is it Rome?</think>Paris.", "Paris."),
        ("See [[[notes]]].", "See [notes]."),
    ],
)
def test_the_voice_says_what_a_reader_would(written, spoken):
    np.testing.assert_array_equal(say(written).samples, say(spoken).samples)


def voice_with(folder, voice_file, **changes):
    (voice := folder / "mine.onnx").symlink_to(voice_file)
    settings = json.loads(Path(f"{voice_file}.json").read_text())
    Path(f"{voice}.json").write_text(json.dumps(settings | changes))
    return TTS(str(voice))


def test_a_speaker_s_name_comes_before_an_index(tmp_path, voice_file):
    names = {"3922": 0, "2": 1, "ann": 2}
    stage = voice_with(tmp_path, voice_file, num_speakers=3, speaker_id_map=names)
    speakers = ["3922", "2", "ann", "1", 2, 3922]
    assert [stage._speaker_id(each) for each in speakers] == [0, 1, 2, 1, 2, 0]
    for unknown in ("3", 3, -1, "bob", True):
        with pytest.raises(InvalidRequest, match="has no speaker"):
            stage._speaker_id(unknown)


@pytest.mark.parametrize("language", [{"code": "de_DE"}, {}])
def test_amounts_are_said_in_the_voice_s_language(tmp_path, voice_file, language):
    stage = voice_with(tmp_path, voice_file, espeak={"voice": "de"}, language=language)
    written, spoken = (
        joined(list(stage.process(Request(text, params=TTSParams(**REPEATABLE))))).samples
        for text in ("4,50 €", "vier Euro fünfzig")
    )
    np.testing.assert_array_equal(written, spoken)


@pytest.mark.parametrize("text", ["", "...", "```\ncode\n```"])
def test_nothing_to_say_gives_empty_audio(text):
    audio = say(text)
    assert (audio.samples.shape, audio.sample_rate) == ((0,), 22050)


def test_parameters_reach_the_voice():
    plain = say("Good morning.").samples
    assert len(say("Good morning.", length_scale=2).samples) > 1.3 * len(plain)
    assert not np.array_equal(say("Good morning.", noise_scale=0.6).samples, plain)


@pytest.mark.parametrize(
    ("text", "params", "words"),
    [
        (b"Hello", {}, "tts speaks text, not bytes"),
        ("Hello", {"speaker": 3}, "has one speaker"),
        ("Hello", {"length_scale": 1000}, "length_scale must be a number from 0.1 to 5"),
        ("Hello", {"noise_scale": "low"}, "noise_scale must be a number"),
        ("Hello", {"first_clause": "no"}, "first_clause must be true or false"),
    ],
)
def test_a_bad_request_is_refused(text, params, words):
    with pytest.raises(InvalidRequest, match=words):
        say(text, **params)


@pytest.mark.parametrize(
    ("voice", "words"),
    [
        ("ljspeech", "voice must be a name such as"),
        ("absent.onnx", "There is no voice file"),
        ("en_US-nobody-medium", "has no en/en_US/nobody/medium"),
    ],
)
def test_an_unknown_voice_is_refused(voice, words):
    with pytest.raises(ConfigError, match=words):
        TTS.fetch_models({"voice": voice})


def test_a_broken_voice_is_refused(tmp_path, voice_file):
    voice = tmp_path / "mine.onnx"
    voice.write_text("half a download")
    with pytest.raises(ConfigError, match=r"mine\.onnx\.json' is missing"):
        TTS(str(voice))
    shutil.copy(f"{voice_file}.json", f"{voice}.json")
    with pytest.raises(ConfigError, match="is not an ONNX model"):
        TTS(str(voice))


def test_a_local_voice_speaks_within_its_thread_budget_and_without_torch(voice_file):
    script = """
import sys, psutil
from omni_run_stages.speech.tts import TTS
before = psutil.Process().num_threads()
stage = TTS(sys.argv[1])
stage.warmup()
print(psutil.Process().num_threads() - before, "torch" in sys.modules)
"""
    for budget in (1, 3):
        env = {**os.environ, "OMP_NUM_THREADS": str(budget)}
        printed = subprocess.check_output([sys.executable, "-c", script, voice_file], env=env)
        assert printed.decode() == f"{budget - 1} False\n"
