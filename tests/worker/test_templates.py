"""`input_template`: what it sees, what it prints, and where in a pipeline it applies."""

import json

import numpy as np
import pytest
from PIL import Image

from omni_run_stages.chats import prompt_of
from omni_run_stages.diffusion.prompts import read_prompt
from orchestrator import Audio, InvalidRequest, Omni, Request
from orchestrator.worker.runners.template import InputTemplate
from support import STAGE_FOLDER, ref, run, stage, values

STAGES = STAGE_FOLDER / "template_stages.py"


def rendered(source, value="hi", **columns):
    request = Request(value, prompt={"prompt": "asked", **columns})
    InputTemplate(source, reads_prompt=False).apply(request)
    return request.input


def as_first_stage(source, prompt):
    request = Request(prompt.get("prompt", prompt), prompt=prompt)
    InputTemplate(source, reads_prompt=True).apply(request)
    return request


@pytest.mark.parametrize(
    ("source", "value", "columns", "text"),
    [
        ("{{ prompt }}, {{ input }}, {{ round }}", "hi", {}, "asked, hi, 0"),
        ("{{ input }} {{ a }}", "{{ 6*7 }}", {"a": "${oc.env:HOME}"}, "{{ 6*7 }} ${oc.env:HOME}"),
        ("{{ input }}", "<a & 'b'>\r\n", {}, "<a & 'b'>\r\n"),
        ("{{ input | tojson }}", {"z": "<é'>", "a": 1}, {}, '{"z": "<é\'>", "a": 1}'),
        ("a\n{{ input }}\n", "b", {}, "a\nb"),
        ("{{ input }}\n\n", "b", {}, "b\n"),
        ("{{ input[0] }}{{ input[1] }}", ["a", None], {}, "a"),
        ("{{ price_usd }} {{ row['Price (USD)'] }}", "", {"Price (USD)": "3"}, "3 3"),
        ("{{ Topic }} {{ topic }}", "", {"Topic": "a"}, "a a"),
        ("{{ Topic }} {{ topic }}", "", {"topic": "b", "Topic": "a"}, "a b"),
        ("{{ meta }}{{ round }}{{ range }}", "", {"meta": "a", "Round": "b", "range": "c"}, "abc"),
        ("{{ input }} {{ row.input }}", "stage", {"input": "column"}, "stage column"),
        ("{{ input.items }}", {"items": "key"}, {}, "key"),
        (
            "{{ tone | default('calm') }}{% for n in range(2) %}{{ n }}{% endfor %}",
            "",
            {},
            "calm01",
        ),
        ("{{ input | map('upper') | join('-') ~ n }}", ["a", "b"], {"n": None}, "A-B"),
        ("{{ a | default('x') }}{{ b | d('y') }}", "", {"a": "", "b": None}, "xy"),
        ("{{ a | default(1) }}{{ b | default(1) }}", "", {"a": 0, "b": False}, "0False"),
        ("{{ a | default(1, true) }}{{ input.b | default(2) }}", {}, {"a": 0}, "12"),
        ("{{ input.tolist() }}", np.arange(3), {}, "[0, 1, 2]"),
        ("{{ '%.1f%s' % (input, n % 2) }} {{ '{:03}'.format(n) }}", 0.25, {"n": 7}, "0.21 007"),
        ("{{ input | join(',', attribute='a') }}", [{"a": 1, "b": b""}, {"a": None}], {}, "1,"),
        (
            "{{ input | truncate(5, leeway=0) | e | indent(first=true) }}",
            "<bcdef",
            {},
            "    &lt;b...",
        ),
        ("{{ input.__class__ }}", {"__class__": "data"}, {"self": 1}, "data"),
    ],
)
def test_what_a_template_prints(source, value, columns, text):
    assert rendered(source, value, **columns) == text


@pytest.mark.parametrize(
    ("source", "value", "message"),
    [
        ("a\n{{ audiense }}", "", "line 2: the prompt has no 'audiense'. Did you mean 'audience'?"),
        ("{% if zzz %}{% endif %}", "", "no 'zzz'. The template can use: .*audience"),
        ("{{ [zzz] }}", "", "no 'zzz'"),
        ("{{ zzz | tojson }}", "", "no 'zzz'"),
        ("{{ input.score }}", {}, "no attribute 'score'"),
        ("{{ input.chunck }}", {"chunk": 1, 2: 3}, "'chunck'. Did you mean 'chunk'"),
        ("{{ input['chunck'] }}", {"chunk": 1}, "'chunck'. Did you mean 'chunk'"),
        ("{{ input }}", np.arange(9999), "ndarray is not text. Use .tolist"),
        ("{{ input }}", {"a": [Audio([0.0], 8000)]}, "Audio is not text"),
        ("{{ input | join }}", [Audio([0.0], 8000)], "Audio is not text"),
        ("{{ 'a' ~ input }}", np.arange(9999), "ndarray is not text"),
        ("{{ input | trim }}", b"raw", "bytes is not text"),
        ("{{ '%s' % input }}", np.arange(9999), "ndarray is not text"),
        ("{{ '%s' | format(input) }}", b"raw", "bytes is not text"),
        ("{{ '{}'.format(input) }}", b"raw", "bytes is not text"),
        ("{{ '{a}'.format_map(input) }}", {"a": b"raw"}, "bytes is not text"),
        ("{{ 'a' | replace('a', input) }}", b"raw", "bytes is not text"),
        ("{{ input | map('string') | join }}", [b"raw"], "bytes is not text"),
        ("{{ input | join(attribute='a') }}", [{"a": b"raw"}], "bytes is not text"),
        ("{{ input.values() }}", {"a": b"raw"}, "bytes is not text"),
        ("{{ input.format(row) }}", "{0.__class__.__mro__}", "unsafe"),
        ("{{ row[input] }}", "__class__", "unsafe"),
        ("{% for n in range(input) %}{% endfor %}", 10**12, "Range too big"),
        ("{{ input.title }}", "text", "Call it"),
        ("{{ input | map('upper') }}", ["a"], "join"),
        ("{{ input.__class__.__mro__ }}", "", "unsafe"),
        ("{{ input.append(1) }}", [], "unsafe"),
    ],
)
def test_what_fails_a_request(source, value, message):
    with pytest.raises(InvalidRequest, match=f"^input_template.*{message}"):
        rendered(source, value, Audience="kids")


def test_a_name_that_fits_two_columns_is_not_guessed():
    with pytest.raises(InvalidRequest, match=r"'price' could be 'Price .' or 'Price €'"):
        rendered("{{ price }}", **{"Price $": 1, "Price €": 2})


def test_a_chat_keeps_its_other_turns_and_its_media():
    earlier = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One"}]
    asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Two"}]}
    media = {"multi_modal_data": {"image": "a.png"}}
    prompt = {"prompt": "Two", "messages": [*earlier, asked], **media}
    request = as_first_stage("Q: {{ input }}", prompt)
    new = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q: Two"}]}
    assert prompt_of(request) == {"messages": [*earlier, new], **media}
    assert request.prompt["prompt"] == asked["content"][1]["text"] == "Two"


def test_a_tools_result_stays_the_last_message():
    result = {"role": "tool", "content": "4", "tool_call_id": "a"}
    chat = {"messages": [{"role": "user", "content": "2+2"}, result]}
    read = prompt_of(as_first_stage("Q: {{ input }}", chat))
    assert read == {"messages": [{"role": "user", "content": "Q: 2+2"}, result]}


def test_a_prompt_without_text():
    image = Image.new("RGB", (1, 1))
    for prompt in ({"prompt": image}, {"multi_modal_data": {"image": image}}):
        read = prompt_of(as_first_stage("Describe it.", prompt))
        assert read == {"prompt": "Describe it.", "multi_modal_data": {"image": image}}
    assert as_first_stage("{{ a }} {{ input }}", {"a": 1, "input": 2}).input == "1 2"
    with pytest.raises(InvalidRequest, match="no 'input'"):
        as_first_stage("{{ input }}", {"prompt_token_ids": [1]})


@pytest.mark.parametrize("reads_prompt", [True, False])
def test_an_input_that_is_media_reaches_the_model_beside_the_text(reads_prompt):
    """It is an item of a `for_each`, or the output of an earlier stage or round."""
    images = [Image.new("RGB", (1, 1), color) for color in ("red", "blue")]
    request = Request(images[1], prompt={"prompt": images, "style": "oil", "negative_prompt": "no"})
    InputTemplate("In {{ style }}", reads_prompt).apply(request)
    read = prompt_of(request)
    assert (read["prompt"], read["multi_modal_data"]) == ("In oil", {"image": images[1]})
    wanted = {"prompt": "In oil", "negative_prompt": "no", "image": images[1]}
    assert read_prompt(request, takes_image=True) == wanted


@pytest.fixture
def start(tmp_path):
    def start(*stages, backend="inline", **top_level):
        (tmp_path / "p.yaml").write_text(json.dumps({"stage_args": stages, **top_level}))
        return Omni(str(tmp_path / "p.yaml"), worker_backend=backend)

    return start


def test_items_joins_and_hooks_in_worker_processes(start):
    each = stage(
        "same",
        STAGES,
        for_each=True,
        custom_process_input_func=ref("upper", STAGES),
        input_template="{{ input }}/{{ topic }}/{{ meta.source }}",
    )
    optional = stage(
        "same", STAGES, engine_input_source=[], when=ref("wanted", STAGES), input_template="{{ x }}"
    )
    joined = "{{ input[0] | join(' ') }} +{{ input[1] }}"
    join = stage("same", STAGES, engine_input_source=[1, 2], input_template=joined)
    prompts = [{"prompt": "a b", "topic": "t", "x": 1}, {"prompt": "skip", "topic": "u"}]
    with start(stage("split", STAGES), each, optional, join, backend="multi_process") as omni:
        *good, bad = run(omni, [*prompts, {"prompt": "a", "topics": "t", "x": 1}])
    assert values(good) == ["A/t/split B/t/split +1", "SKIP/u/split +"]
    assert (bad.error.code, bad.error.stage_id) == ("invalid_request", 1)
    assert "no 'topic'. Did you mean 'topics'?" in bad.error.message


def test_on_error_drop_does_not_hide_a_missing_name(start):
    template = "{{ 6 // input.n }} {{ audience }}"
    prompts = [{"prompt": {"n": n}, "audience": "kids"} for n in (2, 0)]
    with start(stage("same", STAGES, input_template=template, on_error="drop")) as omni:
        good, bad, *missing = run(omni, [*prompts, {"prompt": {"n": 2}}, {"prompt": {"m": 2}}])
    assert (good.value, "by zero" in bad.dropped) == ("3 kids", True)
    assert values(missing) == ["invalid_request"] * 2


def test_a_stream_is_rendered_once_and_whole(start):
    reader = stage("Chunks", STAGES, input_template="Say {{ input }}")
    with start(stage("words", STAGES), reader, async_chunk=True) as omni:
        assert values(run(omni, ["a b"])) == ["<Say a b >"]


def test_each_round_of_a_loop_is_rendered(start):
    template = "{% if round %}{{ input }} r{{ round }}{% else %}{{ topic }}{% endif %}"
    loop = {"until": ref("long_enough", STAGES), "max_rounds": 5}
    with start(stage("same", STAGES, input_template=template, repeat=loop)) as omni:
        assert values(run(omni, [{"topic": "birds"}])) == ["birds r1 r2 r3"]


def test_a_companion_is_not_rendered(start):
    expand = ref("negative", STAGES)
    first = stage(
        "same", STAGES, input_template="{{ input }}, {{ style }}", prompt_expand_func=expand
    )
    with start(first, stage("WithCompanion", STAGES)) as omni:
        assert values(run(omni, [{"prompt": "a cat", "style": "oil"}])) == [
            ["a cat, oil", "blurry"]
        ]
