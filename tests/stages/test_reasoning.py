"""A model's reasoning goes to `meta`, and not into the text: the parser, and the `llm` stage."""

import pytest

from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from omni_run_stages.reasoning import ReasoningParser
from orchestrator import Omni, SamplingParams
from support.llm import SIZES, TEMPLATE, Driver, ask, handed, make_tiny, run, run_one, writing

pytestmark = pytest.mark.models

WRITTEN = "<think>\nHm.\n</think>\n\nYes."


@pytest.mark.parametrize(
    ("opened", "written", "reasoning", "answer"),
    [
        (None, WRITTEN, "Hm.", "Yes."),
        (None, "\n<think>a < b</think> Yes, </think> ends it.", "a < b", "Yes, </think> ends it."),
        (None, "<think>\n\n</think>\n\nYes.", "", "Yes."),
        (None, "<think>a\n</think>\n<think>b</think>Yes.", "a\nb", "Yes."),
        (None, "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        (None, "<think>Cut sh", "Cut sh", ""),
        (None, "<think>Cut</thi", "Cut</thi", ""),
        (None, "Write <think>so</think>.", "", "Write <think>so</think>."),
        (None, " <thin", "", " <thin"),
        (None, "\n<b>Yes</b>", "", "\n<b>Yes</b>"),
        ("<think>", "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("<think>", WRITTEN, "Hm.", "Yes."),
        ("<think>", "Cut sh", "Cut sh", ""),
    ],
)
def test_the_result_is_the_same_however_the_text_is_split(opened, written, reasoning, answer):
    for pieces in [written, *([written[:at], written[at:]] for at in range(len(written)))]:
        parser = ReasoningParser(opened)
        assert "".join(map(parser.push, pieces)) + parser.finish() == answer
        assert parser.reasoning == reasoning


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny.folder)


@pytest.fixture
def thinking(tiny):
    with writing(tiny.tokenizer.encode(WRITTEN)):
        yield


def test_the_answer_streams_and_its_first_chunk_has_the_reasoning(llm, thinking):
    driver = Driver(llm)
    result = driver.add(ask("Hi", max_tokens=99, n=2))
    while not result.chunks:
        driver.step()
    assert (result.chunks, result.meta) == (["Y"], {"reasoning": "Hm."})
    driver.finish()
    outputs = [(each["reasoning"], each["text"]) for each in result.meta["outputs"]]
    assert (result.text, outputs) == ("Yes.", [("Hm.", "Yes.")] * 2)


def test_a_step_of_reasoning_has_an_event_so_that_it_is_not_taken_for_a_hang(llm, thinking):
    llm.add(request := ask("Hi", max_tokens=99))
    steps = [llm.step() for _ in WRITTEN]
    llm.abort(request)
    assert all(steps[len("<think>") :])


@pytest.mark.parametrize(("stop", "answer"), [("\n", "Yes."), (".", "Yes"), ("Hm", "Yes.")])
def test_a_stop_string_counts_only_in_the_answer(llm, thinking, stop, answer):
    result = run_one(llm, "Hi", max_tokens=99, stop=stop)
    assert (result.text, result.meta["reasoning"]) == (answer, "Hm.")


def test_reasoning_that_max_tokens_cut_short_is_no_answer(llm, thinking):
    result = run_one(llm, "Hi", max_tokens=len("<think>\nHm"))
    assert result.chunks == [""]
    assert (result.meta["reasoning"], result.meta["finish_reason"]) == ("Hm", "length")


@pytest.mark.parametrize(
    "prompt", [{"prompt": "Hi", "chat_template": False}, {"prompt_token_ids": [1]}]
)
def test_a_raw_completion_stays_raw(llm, thinking, prompt):
    result = run_one(llm, prompt, max_tokens=99)
    assert result.text == WRITTEN and "reasoning" not in result.meta


@pytest.mark.parametrize(
    ("ending", "written", "reasoning"),
    [("<think>\n", "Hm.</think>Yes.", "Hm."), ("<think>\n\n</think>\n\n", "Yes.", None)],
)
def test_the_template_may_open_or_close_the_tag(tmp_path, ending, written, reasoning):
    model = make_tiny(tmp_path, chat_template=f"{TEMPLATE}{ending}{{{{ '' }}}}")
    with writing(model.tokenizer.encode(written)):
        result = run_one(LLM(model.folder), "Hi", max_tokens=99)
    assert (result.text, result.meta.get("reasoning")) == ("Yes.", reasoning)


def test_the_tags_may_be_special_tokens(tmp_path):
    model = make_tiny(tmp_path, chat_template=TEMPLATE)
    model.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    model.network.resize_token_embeddings(len(model.tokenizer), mean_resizing=False)
    for part in (model.network, model.tokenizer):
        part.save_pretrained(tmp_path)
    with writing(model.tokenizer.encode(WRITTEN)):
        result = run_one(LLM(model.folder), "Hi", max_tokens=99)
    assert (result.text, result.meta["reasoning"]) == ("Yes.", "Hm.")


@pytest.mark.parametrize("detokenize", [True, False])
def test_a_session_remembers_the_answer_alone(llm, tiny, thinking, detokenize):
    session = {}
    run(llm, ask("Hi", session, max_tokens=99, detokenize=detokenize))
    (second,) = run(llm, ask("So?", session, max_tokens=1))
    read = tiny.tokenizer.decode(second.meta["prompt_token_ids"])
    assert read == "[user]Hi[assistant]Yes.[user]So?[assistant]"


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 8}], ids=["batched", "generate"])
def test_a_decode_stage_knows_a_chat_from_raw_text(tmp_path, thinking, settings):
    model = make_tiny(tmp_path, "mistral", chat_template=TEMPLATE, **SIZES, **settings)
    prefill, prompts = Prefill(model.folder), ["Hi", {"prompt": "Hi", "chat_template": False}]
    results = run(Decode(model.folder), *(handed(prefill, p, max_tokens=99) for p in prompts))
    assert [each.text for each in results] == ["Yes.", WRITTEN]


def test_the_next_stage_gets_no_reasoning(tiny, tmp_path, thinking):
    (tmp_path / "speak.py").write_text("def speak(text):\n    return f'[{text}]'\n")
    (tmp_path / "voice.yaml").write_text(f"""
stage_args:
  - {{stage_type: llm, engine_args: {{model: {tiny.folder}}}, final_output: true}}
  - {{stage_type: "speak.py:speak", final_output: true}}
""")
    with Omni(str(tmp_path / "voice.yaml"), worker_backend="inline") as omni:
        written, spoken = omni.generate("Hi", SamplingParams(temperature=0, max_tokens=99))
    assert (written.value, written.meta["reasoning"], spoken.value) == ("Yes.", "Hm.", "[Yes.]")
