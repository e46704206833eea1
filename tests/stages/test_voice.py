"""The bundled `voice` and `assistant` pipelines, with real models in real processes."""

import json
import subprocess
import sys
import wave
from contextlib import closing
from importlib import resources

import numpy as np
import psutil
import pytest

from orchestrator import Audio, Omni, SamplingParams
from support.speech import REPEATABLE, hear, say, word_errors

pytestmark = pytest.mark.models

PROMPTS = resources.files("omni_run_stage_configs") / "voice_prompts.txt"
QUESTIONS = PROMPTS.read_text().splitlines()
STEADY = [f"tts.default_sampling_params.{name}={value}" for name, value in REPEATABLE.items()]
FRANCE = "What is the capital of France?"


class TestVoice:
    @pytest.fixture(scope="class")
    @staticmethod
    def omni():
        with Omni("voice", overrides=STEADY) as omni:
            yield omni

    def test_whisper_hears_what_the_model_wrote(self, omni):
        outputs = omni.generate(QUESTIONS, SamplingParams(max_tokens=32))
        assert [out.final_output_type for out in outputs] == ["text", "audio"] * len(QUESTIONS)
        written = " ".join(out.value for out in outputs[::2])
        heard = " ".join(hear(*(out.value for out in outputs[1::2])))
        errors = word_errors(written, heard)
        print(f"Word errors: {errors:.1%} of {len(written.split())} words")
        assert len(written.split()) > 50 and errors < 0.15

    def test_the_first_audio_comes_before_the_text_is_finished(self, omni):
        with closing(omni.stream("Why do we sleep?")) as stream:
            events = ((out.final_output_type, out.finished) for out in stream)
            assert next(each for each in events if each != ("text", False)) == ("audio", False)


def microphone(text):
    return (Audio(part, 22050) for part in np.array_split(say(text).samples, 20))


class TestAssistant:
    @pytest.fixture(scope="class")
    @staticmethod
    def omni():
        # `voice` has tried the writer in a worker, which spends seconds on its imports.
        with Omni("assistant", overrides=[*STEADY, "writer.runtime.process=false"]) as omni:
            yield omni

    def test_a_spoken_question_gets_a_spoken_answer(self, omni):
        question, answer, speech = omni.generate({"multi_modal_data": {"audio": say(FRANCE)}})
        assert question.value == FRANCE
        assert "Paris" in answer.value and "Paris" in hear(speech.value)[0]

    def test_the_question_may_come_from_a_microphone(self, omni):
        question, answer, _ = omni.generate({"prompt": microphone(FRANCE)})
        assert question.value == FRANCE and "Paris" in answer.value

    def test_a_session_remembers_what_was_said_across_a_sleep(self, omni):
        with omni.session() as session:
            _, first, _ = session.generate({"prompt": say(FRANCE)})
            omni.sleep(level=2)
            omni.wake_up()
            heard, second, speech = session.generate({"prompt": microphone("And of Spain?")})
        assert "Spain" in heard.value and "Madrid" in second.value
        assert second.meta["prompt_tokens"] > first.meta["prompt_tokens"] + 10
        assert len(speech.value.samples) > 22050

    def test_silence_gets_no_answer(self, omni):
        silence = Audio(np.zeros(16000, np.float32), 16000)
        assert [out.value for out in omni.generate({"prompt": silence})] == [""]


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def test_killing_tts_in_the_middle_of_a_batch_loses_no_word_and_repeats_none(tmp_path):
    # The first answer is the shortest. When it is out, the others are partly spoken.
    questions = ["Why do cats purr?", "Why is the sky blue?", "Why do leaves change color?"]
    prompts = [
        {"prompt": question, "sampling_params": {"writer": {"max_tokens": length}}}
        for question, length in zip(questions, (22, 48, 48), strict=True)
    ]
    (file := tmp_path / "prompts.json").write_text(json.dumps(prompts))
    command = [sys.executable, "-m", "orchestrator", "voice", file, "-o", tmp_path / "out"]
    command += [f"--set={each}" for each in STEADY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline()
            workers = psutil.Process(run.pid).children()
            (tts,) = [each for each in workers if "stage 1 (tts)" in each.cmdline()]
            tts.kill()
            run.communicate()
        finally:
            run.kill()
    assert run.returncode == 0

    writer, tts = json.loads((tmp_path / "out/run.json").read_text())["summary"]["stages"]
    assert (writer["restarts"], tts["restarts"]) == (0, 1)
    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    results = [json.loads(line) for line in lines]
    assert [result["prompt"] for result in results] == questions
    for result in results:
        text, audio = result["outputs"]
        spoken = read_wav(tmp_path / "out" / audio["path"])
        assert len(spoken) > 5 * 22050
        expected = say(text["value"], first_clause=True)
        np.testing.assert_allclose(spoken, expected.samples, atol=1e-3)
