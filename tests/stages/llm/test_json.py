"""`response_format`. A random model never writes JSON by itself, so all of it is the grammar's."""

import json

import jsonschema
import pytest

from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from orchestrator import InvalidRequest, SamplingParams
from support.llm import (
    SIZES,
    TEMPLATE,
    ask,
    counting_passes,
    handed,
    make_adapter,
    make_tiny,
    run,
    run_one,
    writing,
)

pytestmark = pytest.mark.models


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def by(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
PERSON = record(name={"type": "string", "maxLength": 6}, age=DIGIT)
JSON = {"response_format": by(PERSON), "max_tokens": 99}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("llama"), chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny.folder)


def check(text, meta, schema=PERSON):
    assert (meta["finish_reason"], meta["parsed"]) == ("stop", json.loads(text))
    jsonschema.validate(meta["parsed"], schema)


def test_200_sampled_answers_of_a_real_model_are_valid():
    schemas = [
        record(name={"type": "string", "minLength": 1, "maxLength": 8}, age=DIGIT),
        record(mood={"enum": ["glad", "sad", "très las"]}, sure={"type": "boolean"}),
        {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
        record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
        record(at={"anyOf": [{"$ref": "#/$defs/at"}, {"type": "null"}]})
        | {"$defs": {"at": record(x=DIGIT)}},
    ]
    requests = [
        ask("Answer in JSON.", response_format=by(each), temperature=1, seed=0, n=40, max_tokens=64)
        for each in schemas
    ]
    results = run(LLM("HuggingFaceTB/SmolLM2-135M-Instruct"), *requests)
    for schema, result in zip(schemas, results, strict=True):
        outputs = result.meta["outputs"]
        assert len(outputs) == 40 and len({each["text"] for each in outputs}) > 3
        for each in outputs:
            check(each["text"], each, schema)


def test_json_and_free_text_share_each_step_and_are_as_they_are_alone(llm, tiny, tmp_path):
    sampled = {"temperature": 1, "seed": 3}
    kinds = [
        JSON,
        JSON | sampled | {"logprobs": 2},
        JSON | {"lora_request": make_adapter(tiny, tmp_path / "style")},
        JSON | {"guidance_scale": 2, "frequency_penalty": 1},
        {"ignore_eos": True},
        sampled | {"ignore_eos": True, "response_format": {"type": "text"}},
    ]
    alone = [run_one(llm, "Hi", **params) for params in kinds]
    with counting_passes() as sizes:
        together = run(llm, *(ask("Hi", **params) for params in kinds))
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    assert len(kinds) + 1 in sizes  # Guidance has two sequences.
    for result in together[:4]:
        check(result.text, result.meta)
    assert len(together[1].meta["logprobs"]) == len(together[1].tokens)
    assert not any("parsed" in each.meta for each in together[4:])


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 8}], ids=["batched", "generate"])
def test_each_completion_of_a_decode_stage_is_valid(tmp_path, settings):
    model = make_tiny(tmp_path, "mistral", chat_template=TEMPLATE, **SIZES, **settings)
    request = handed(Prefill(model.folder), "Hi", **JSON, n=3, temperature=1, seed=0)
    outputs = run(Decode(model.folder), request)[0].meta["outputs"]
    assert len({each["text"] for each in outputs}) == 3
    for each in outputs:
        check(each["text"], each)


def test_a_session_remembers_its_json(llm, tiny):
    session = {}
    (first,) = run(llm, ask("Hi", session, **JSON))
    (second,) = run(llm, ask("So?", session, **JSON))
    assert first.text in tiny.tokenizer.decode(second.meta["prompt_token_ids"])
    check(second.text, second.meta)


def test_json_object_takes_any_object_and_nothing_else(llm, tiny):
    params = {"response_format": {"type": "json_object"}, "max_tokens": 99}
    with writing(tiny.tokenizer.encode('{"é": [1.5, null], "b": {}} and more')):
        assert run_one(llm, "Hi", **params).meta["parsed"] == {"é": [1.5, None], "b": {}}
    with writing(tiny.tokenizer.encode("[1]")):
        assert run_one(llm, "Hi", **params | {"max_tokens": 1}).text == "{"


def test_a_model_that_loves_whitespace_gets_one_space_after_a_separator(llm, tiny):
    bias = dict.fromkeys(tiny.tokenizer.encode(" \n\t\r"), 100)
    schema = record(a={"const": 1}, b={"type": "array", "items": False})
    result = run_one(llm, "Hi", response_format=by(schema), logit_bias=bias, max_tokens=99)
    assert result.text == '{"a": 1, "b": []}'


def test_json_that_was_cut_short_is_not_parsed(llm, tiny):
    whole = run_one(llm, "Hi", **JSON)
    exact = run_one(llm, "Hi", **JSON | {"max_tokens": len(whole.tokens)})
    check(exact.text, exact.meta)
    for cut, reason in [
        ({"max_tokens": len(whole.tokens) - 1}, "length"),
        ({"stop": "age"}, "stop"),
        ({"stop": "}"}, "stop"),
        ({"stop_token_ids": tiny.tokenizer.encode(":")}, "stop"),
    ]:
        meta = run_one(llm, "Hi", **JSON | cut).meta
        assert meta["finish_reason"] == reason and "parsed" not in meta


def test_a_number_is_parsed_only_when_the_model_has_ended_it(llm, tiny):
    params = {"response_format": by({"type": "integer"})}
    with writing(tiny.tokenizer.encode("123")):
        assert run_one(llm, "Hi", **params).meta["parsed"] == 123
        assert "parsed" not in run_one(llm, "Hi", **params, max_tokens=2).meta


@pytest.mark.parametrize("params", [{"min_tokens": 99}, {"ignore_eos": True}])
def test_nothing_can_follow_complete_json(llm, params):
    result = run_one(llm, "Hi", **JSON, **params)
    check(result.text, result.meta)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("uniqueItems", True),
        ("not", {"type": "null"}),
        ("if", {"type": "null"}),
        ("contains", {"type": "null"}),
        ("propertyNames", {"maxLength": 1}),
        ("dependentRequired", {"a": ["b"]}),
        ("unevaluatedProperties", False),
        ("oneOf", [{"type": "string"}, {"maxLength": 3}]),
        ("format", "colour"),
        ("pattern", "(?=a)b"),
        ("$ref", "#/nowhere"),
        ("$ref", "other.json"),
        ("multipleOf", 0),
        ("maxLength", "three"),
        ("type", "text"),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name(llm, keyword, value):
    schema = record(a={keyword: value}) | {"x-guidance": {"lenient": True}}
    with pytest.raises(InvalidRequest, match="response_format") as refusal:
        llm.add(ask("Hi", response_format=by(schema)))
    assert keyword in str(refusal.value) and "%json" not in str(refusal.value)
    assert llm.step() == []


@pytest.mark.parametrize("tags", [(), ("<think>", "</think>")], ids=["spelled", "special"])
@pytest.mark.parametrize(
    ("ending", "written", "reasoning"),
    [
        ("", "<think>\n{Hm}\n</think>\n\n[7]", "{Hm}"),
        ("", "[7]", None),
        ("<think>\n", "Hm.</think>[7]", "Hm."),
    ],
)
def test_a_model_may_reason_before_its_json(tmp_path, tags, ending, written, reasoning):
    template = f"{TEMPLATE}{ending}{{# </think> #}}"
    model = make_tiny(tmp_path, chat_template=template, tags=tags)
    with writing(model.tokenizer.encode(written + " and more")):
        result = run_one(
            LLM(model.folder), "Hi", response_format=by({"type": "array"}), max_tokens=99
        )
    assert (result.text, result.meta["parsed"]) == ("[7]", [7])
    assert result.meta.get("reasoning") == reasoning


def test_a_template_variable_turns_reasoning_off(tmp_path):
    template = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
    model = make_tiny(tmp_path, chat_template=template)
    stage, params = LLM(model.folder), JSON | {"max_tokens": 1}
    with writing(model.tokenizer.encode("<think>")):
        assert run_one(stage, "Hi", **params).text == "<"
        off = run_one(stage, "Hi", **params, chat_template_kwargs={"enable_thinking": False})
    assert off.text == "{"
    assert model.tokenizer.decode(off.meta["prompt_token_ids"]).endswith("</think>")


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools"])
def test_template_variables_cannot_be_the_options_of_transformers(llm, name):
    with pytest.raises(InvalidRequest, match=f"chat_template_kwargs can't set '{name}'"):
        llm.add(ask("Hi", chat_template_kwargs={name: "x"}))


def test_a_variable_that_the_template_does_not_use_is_mentioned_once(llm, caplog):
    run(llm, *(ask("Hi", chat_template_kwargs={"enable_thinkng": False}) for _ in range(2)))
    assert caplog.text.count("enable_thinkng") == 1


@pytest.mark.parametrize(
    "params",
    [
        {"response_format": "json"},
        {"response_format": {"type": "json_schema", "schema": {}}},
        {"response_format": {"type": "json_object", "schema": {}}},
        {"tools": [{"name": "now"}]},
        {"tools": [{"type": "function", "function": {"name": "now", "parameters": []}}]},
        {"tools": [{"type": "function", "function": {"name": "now"}}] * 2},
        {"tool_choice": "now"},
        {"parallel_tool_calls": 1},
        {"chat_template_kwargs": []},
    ],
)
def test_a_parameter_in_another_form_is_refused_by_name(params):
    with pytest.raises(InvalidRequest, match=next(iter(params))):
        SamplingParams(**params)
