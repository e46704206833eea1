"""`response_format`. A random model never writes JSON by itself, so all of it is the grammar's."""

import json
import select
import socket

import jsonschema
import pytest

from omni_run_stages.llm.answer_plan import AnswerPlan
from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from omni_run_stages.llm.structured.schema import parse_valid
from orchestrator import InvalidRequest, SamplingParams
from support.llm import (
    SIZES,
    TEMPLATE,
    TOKEN_BYTES,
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
    # The longest valid answer, with every character escaped, has fewer bytes than `max_tokens`.
    sampled = {"temperature": 1, "seed": 0, "n": 40, "max_tokens": 128}
    requests = [ask("Answer in JSON.", response_format=by(each), **sampled) for each in schemas]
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
    meta = run_one(llm, "Hi", **JSON | {"max_tokens": len(whole.tokens) - 1}).meta
    assert meta["finish_reason"] == "length" and "parsed" not in meta


def test_no_stop_string_or_stop_token_cuts_json(llm, tiny):
    result = run_one(
        llm, "Hi", **JSON, stop=["age", "}"], stop_token_ids=tiny.tokenizer.encode(":}")
    )
    check(result.text, result.meta)


def test_preempted_json_is_as_it_is_alone(llm, tiny):
    small = LLM(tiny.folder, kv_cache_memory_bytes=128 * TOKEN_BYTES)
    requests = [ask("Hi", **JSON, temperature=1, seed=seed) for seed in range(6)]
    assert [each.meta["parsed"] for each in run(small, *requests)] == [
        each.meta["parsed"] for each in run(llm, *requests)
    ]


def doubling(levels):
    """A short schema that a validator visits 2 ** `levels` times."""
    defs = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{levels}": {}}}


@pytest.mark.parametrize(
    ("schema", "written", "message"),
    [
        ({"type": "number", "exclusiveMinimum": 2, "maximum": 2.5}, "2", "exclusiveMinimum"),
        ({"minimum": 2, "exclusiveMinimum": True, "maximum": 2.5}, "2", "exclusiveMinimum"),
        ({"exclusiveMaximum": 1}, "0.99999999999999999999", "exclusiveMaximum"),
        ({"properties": {"é": DIGIT}}, r'{"\u00e9": "x"}', "breaks type"),
        ({"minProperties": 2}, '{"a": 1, "a": 2}', "minProperties"),
        ({"const": 9007199254740993}, "9007199254740992", "const"),
        ({"format": "date"}, '"2023-02-29"', "format"),
        ({"type": "number"}, "1e999", "Out of range"),
        (doubling(40), "1", "too long"),
    ],
)
def test_invalid_json_that_the_grammar_admits_fails_alone(llm, tiny, schema, written, message):
    with writing(tiny.tokenizer.encode(written)):
        bad, free = run(
            llm, ask("Hi", response_format=by(schema), max_tokens=99), ask("Hi", max_tokens=99)
        )
    assert message in str(bad.error) and free.text == written


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"$schema": "http://json-schema.org/schema#", "items": [DIGIT]}, '[1, "a"]'),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": False}, "1"),
        ({"multipleOf": 0.1}, "0.3"),
        ({"patternProperties": {"^a": DIGIT}, "additionalProperties": False}, '{"ab": 1}'),
        ({"anyOf": [{"pattern": "^(a+)+$"}, {"type": "string"}]}, f'"{"a" * 60}!"'),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]"),
        ({"$ref": "#/definitions/a", "definitions": {"a": DIGIT}}, "1"),
    ],
)
def test_valid_json_passes_the_validation(llm, tiny, schema, written):
    with writing(tiny.tokenizer.encode(written)):
        result = run_one(llm, "Hi", response_format=by(schema), max_tokens=99)
    assert (result.error, result.meta.get("parsed")) == (None, json.loads(written))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (doubling(3000), "hold a .ref"),
        ({"properties": {str(n): {} for n in range(8000)}}, "8000 properties"),
        ({"enum": list(range(100_000))}, "characters"),
    ],
)
def test_a_schema_that_would_crash_or_stall_the_worker_is_refused(llm, schema, message):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(InvalidRequest, match=f"response_format has .*{message}"):
        llm.add(ask("Hi", response_format=by(schema)))
    with pytest.raises(InvalidRequest, match=f"the tool f has .*{message}"):
        AnswerPlan(llm._model, SamplingParams(tools=tools), [1], is_chat=True)


def test_a_reference_to_a_url_is_never_fetched(llm, tiny):
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(InvalidRequest, match=r"\$ref"):
            llm.add(ask("Hi", response_format=by(schema)))
        with pytest.raises(ValueError, match="can't be checked"):
            parse_valid("1", schema, "response_format")
        assert select.select([server], [], [], 0)[0] == []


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
