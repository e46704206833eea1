"""Tools: what the model reads, and how its calls are constrained and parsed, in each format."""

import json
from dataclasses import dataclass
from functools import cache

import jsonschema
import pytest

from omni_run_stages.llm.split import Decode, Prefill
from omni_run_stages.llm.stage import LLM
from orchestrator import InvalidRequest, Request
from support.llm import TEMPLATE, ask, handed, kv_bytes, make_tiny, run, run_one, writing

pytestmark = pytest.mark.models

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 14},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
OFFER = {"tools": TOOLS, "max_tokens": 200}
WEATHER = {"type": "function", "function": {"name": "weather"}}
ARGUMENTS = '{"city": "Köln", "days": 2}'
CALLS = [("weather", ARGUMENTS), ("now", "{}")]


@dataclass(frozen=True)
class Family:
    calls_template: str | None
    """Jinja for a message's calls. None for a template that knows no tools."""
    written: str
    """`CALLS`, or the first of them, as such a model writes them."""
    tags: tuple[str, ...]

    @property
    def template(self):
        if self.calls_template is None:
            return TEMPLATE
        return (
            "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}"
            "[{{ m.role }}]{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls or [] %}"
            "{% set name, arguments = c.function.name, c.function.arguments %}"
            f"{self.calls_template}{{% endfor %}}{{% endfor %}}[assistant]"
        )


HERMES_CALLS = (
    f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
HERMES_TAGS = ("<tool_call>", "</tool_call>")
FAMILIES = {
    "plain": Family(None, HERMES_CALLS, HERMES_TAGS),
    "hermes": Family(
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>", HERMES_CALLS, HERMES_TAGS
    ),
    "llama": Family(
        '{"name": "{{ name }}", "parameters": {{ arguments | tojson }}}',
        f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
        ("<|python_tag|>",),
    ),
    "mistral": Family(
        "{% if c.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
        "[TOOL_CALLS] [{{ c.function | tojson }}]{{ c.id }}",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}}}, '
        '{"name": "now", "arguments": {}}]',
        ("[TOOL_CALLS]",),
    ),
    "mistral_args": Family(
        "[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "qwen_xml": Family(
        "<tool_call>\n<function={{ name }}>{{ arguments | tojson }}",
        "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        HERMES_TAGS,
    ),
    "unknown": Family("<do>{{ name }}", f"<do>weather {ARGUMENTS}</do>", ("<do>", "</do>")),
}
KNOWN = [name for name in FAMILIES if name != "unknown"]
BOTH_WAYS = pytest.mark.parametrize("special", [False, True], ids=["spelled", "special"])


class Model:
    def __init__(self, folder, template, tags):
        self.tiny = make_tiny(folder, chat_template=template, tags=tags)
        self.stage = LLM(self.tiny.folder)

    def answer(self, written, prompt="Hi", session=None, **params):
        """The result if the model wants to write this text."""
        with writing(self.tiny.tokenizer.encode(written)):
            return run(self.stage, ask(prompt, session, **OFFER | params))[0]

    def read(self, prompt, session=None, **params):
        (result,) = run(self.stage, ask(prompt, session, **params, max_tokens=1))
        return self.tiny.tokenizer.decode(result.meta["prompt_token_ids"])


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(name, special=False):
        family = FAMILIES[name]
        return Model(tmp_path_factory.mktemp(name), family.template, family.tags if special else ())

    return make


def calls_in(meta):
    return [(c["function"]["name"], c["function"]["arguments"]) for c in meta.get("tool_calls", ())]


@BOTH_WAYS
@pytest.mark.parametrize("name", KNOWN)
def test_calls_are_parsed_and_their_markup_is_not_streamed(model_of, name, special):
    said, calls = ("", CALLS[:1]) if name == "llama" else ("Let me see.", CALLS)
    result = model_of(name, special).answer(f"{said}\n{FAMILIES[name].written}".lstrip())
    assert (result.text, calls_in(result.meta)) == (said, calls)
    assert result.meta["finish_reason"] == "tool_calls"
    assert len({call["id"] for call in result.meta["tool_calls"]}) == len(calls)


@pytest.mark.parametrize("name", KNOWN)
def test_an_answer_without_a_call_streams_as_text(model_of, name):
    result = model_of(name).answer(text := 'A <b> [T {"name": "x"} <tool')
    assert (result.text, result.chunks[0], result.meta["finish_reason"]) == (text, "A", "stop")
    assert "tool_calls" not in result.meta


def test_llama_may_begin_with_its_tag(model_of):
    result = model_of("llama", True).answer("<|python_tag|>" + FAMILIES["llama"].written)
    assert (result.text, calls_in(result.meta)) == ("", CALLS[:1])


@BOTH_WAYS
@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_of_a_random_model_is_valid(model_of, name, special):
    sampled = OFFER | {"temperature": 3, "seed": 0, "n": 2}
    named, required = run(
        model_of(name, special).stage,
        ask("Hi", **sampled, tool_choice=WEATHER),
        ask("Hi", **sampled, tool_choice="required", parallel_tool_calls=False),
    )
    assert {calls_in(each)[0][0] for each in named.meta["outputs"]} == {"weather"}
    for each in named.meta["outputs"] + required.meta["outputs"]:
        assert (each["text"], each["finish_reason"]) == ("", "tool_calls")
        ((function, arguments),) = calls_in(each)
        jsonschema.validate(
            json.loads(arguments), {"weather": PARAMETERS, "now": {"const": {}}}[function]
        )


@BOTH_WAYS
def test_a_call_that_the_model_began_by_itself_is_valid_too(model_of, special):
    result = model_of("hermes", special).answer("<tool_call>" + "?" * 99, parallel_tool_calls=False)
    assert len(calls_in(result.meta)) == 1 and result.text == ""


@pytest.mark.parametrize("name", ["hermes", "mistral", "qwen_xml"])
def test_without_parallel_calls_there_is_one(model_of, name):
    result = model_of(name).answer(FAMILIES[name].written, parallel_tool_calls=False)
    assert calls_in(result.meta) == CALLS[:1]


@pytest.mark.parametrize(("name", "count"), [("hermes", 2), ("plain", 1)])
def test_required_is_one_call_for_a_model_that_knows_no_tools(model_of, name, count):
    result = model_of(name).answer(HERMES_CALLS, tool_choice="required")
    assert calls_in(result.meta) == CALLS[:count]


@pytest.mark.parametrize("name", KNOWN)
def test_a_call_that_was_cut_short_is_neither_a_call_nor_text(model_of, name):
    written = FAMILIES[name].written
    for cut_at in ("ther", "days"):
        result = model_of(name).answer(written, max_tokens=written.index(cut_at))
        assert (result.text, result.meta["finish_reason"]) == ("", "length")
        assert "tool_calls" not in result.meta


def test_the_calls_before_a_cut_are_kept_and_a_stop_string_cuts_none(model_of):
    result = model_of("hermes").answer(HERMES_CALLS, max_tokens=len(HERMES_CALLS) - 16, stop="city")
    assert (calls_in(result.meta), result.meta["finish_reason"]) == (CALLS[:1], "length")


def test_an_argument_may_hold_the_closing_tag(model_of):
    result = model_of("hermes").answer(HERMES_CALLS.replace("Köln", "</tool_call>"))
    assert json.loads(calls_in(result.meta)[0][1])["city"] == "</tool_call>"


def test_each_step_of_a_call_has_an_event_so_that_it_is_not_taken_for_a_hang(model_of):
    stage = model_of("hermes").stage
    stage.add(request := ask("Hi", **OFFER, tool_choice=WEATHER))
    stage.step(), stage.step()  # The prompt.
    steps = [stage.step() for _ in range(20)]
    stage.abort(request)
    assert all(steps)


def test_a_stop_token_does_not_cut_a_call(model_of):
    model = model_of("hermes", True)
    stops = model.tiny.tokenizer.encode("</tool_call>")
    assert calls_in(model.answer(HERMES_CALLS, stop_token_ids=stops).meta) == CALLS


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "mistral_args"])
def test_json_that_quotes_a_call_is_no_call(model_of, name):
    quote = {"name": "Ada", "parameters": {"said": FAMILIES[name].written}}
    written = json.dumps(quote, ensure_ascii=False)
    result = model_of(name).answer(written, response_format={"type": "json_object"}, max_tokens=300)
    assert (result.text, result.meta["parsed"], calls_in(result.meta)) == (written, quote, [])


def test_a_call_that_no_grammar_led_must_name_a_tool_and_cannot_be_strict(model_of):
    model = model_of("qwen_xml")
    result = model.answer(FAMILIES["qwen_xml"].written.replace("now", "erase"))
    assert "'erase', which is not among the tools" in str(result.error)
    with pytest.raises(InvalidRequest, match="a strict tool"):
        model.answer("Hi", tools=[tool(strict=True)])


def test_invalid_arguments_that_the_grammar_admits_fail_the_request(model_of):
    tools = [tool(parameters={"minProperties": 2})]
    written = '<tool_call>\n{"name": "tag", "arguments": {"a": 1, "a": 2}}\n</tool_call>'
    assert "minProperties" in str(model_of("hermes").answer(written, tools=tools).error)


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral"])
def test_with_a_response_format_the_answer_is_json_or_a_call(model_of, name):
    model, params = model_of(name), {"response_format": {"type": "json_object"}}
    called = model.answer(FAMILIES[name].written, **params)
    assert calls_in(called.meta)[0] == CALLS[0] and "parsed" not in called.meta
    answered = model.answer('{"name": "Ada", "age": 36}', **params)
    assert (answered.meta["parsed"], calls_in(answered.meta)) == ({"name": "Ada", "age": 36}, [])


@pytest.mark.parametrize("tags", [(), ("<think>", "</think>")], ids=["spelled", "special"])
def test_a_call_in_the_reasoning_is_no_call(tmp_path, tags):
    model = Model(tmp_path, FAMILIES["hermes"].template + "{# </think> #}", tags)
    for choice in ("auto", "required"):
        result = model.answer(
            f"<think>A <tool_call>?</think>\n\n{HERMES_CALLS}", tool_choice=choice
        )
        assert (result.meta["reasoning"], calls_in(result.meta)) == ("A <tool_call>?", CALLS)


def test_an_unknown_format_needs_the_response_template_of_its_tokenizer(model_of, tmp_path):
    with pytest.raises(InvalidRequest, match="tool_choice auto needs to recognize"):
        model_of("unknown").answer("Hi")
    family = FAMILIES["unknown"]
    model = Model(tmp_path, family.template, family.tags)
    field = {
        "open_pattern": r"<do>(?P<name>\w+)",
        "close": "</do>",
        "content": "json",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    model.tiny.tokenizer.response_template = {"start_anchor": "]", "fields": {"tool_calls": field}}
    model.tiny.tokenizer.save_pretrained(tmp_path)
    model.stage = LLM(str(tmp_path))
    assert calls_in(model.answer(family.written).meta) == CALLS[:1]
    assert "can't be read" in str(model.answer("<do>weather {oops}</do>").error)


HISTORY = [
    {"role": "user", "content": "Hi"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": f"call_{name}",
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            for name, text in CALLS
        ],
    },
    {"role": "tool", "tool_call_id": "call_weather", "content": "Rain"},
    {"role": "tool", "tool_call_id": "call_now", "content": "Noon"},
]


def test_a_template_gets_the_tools_and_the_arguments_as_objects(model_of):
    read = model_of("hermes").read({"messages": HISTORY}, tools=TOOLS)
    assert read.startswith(f"[tools]{json.dumps(TOOLS)}[user]Hi[assistant]{HERMES_CALLS[:80]}")
    assert read.endswith("[tool]call_weatherRain[tool]call_nowNoon[assistant]")


def test_mistral_gets_ids_of_its_own_form_that_still_match(model_of):
    read = model_of("mistral").read({"messages": HISTORY}, tools=TOOLS)
    assert read.count(read.partition("Rain")[0][-9:]) == 2


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_template_that_knows_no_tools_gets_them_as_text(model_of, tools):
    read = model_of("plain").read({"messages": HISTORY}, tools=tools)
    assert (json.dumps(TOOLS[0]["function"]) in read) == bool(tools)
    assert read.endswith(
        f"Hi[assistant]{HERMES_CALLS}[user]<tool_response>\nRain\n</tool_response>\n"
        "<tool_response>\nNoon\n</tool_response>[assistant]"
    )


def test_tool_choice_none_offers_no_tools(model_of):
    assert model_of("hermes").read("Hi", tools=TOOLS, tool_choice="none") == "[user]Hi[assistant]"


def test_a_session_remembers_the_calls(model_of):
    model, session = model_of("plain"), {}
    model.answer(HERMES_CALLS, session=session)
    assert model.read("So?", session) == f"[user]Hi[assistant]{HERMES_CALLS}[user]So?[assistant]"


@pytest.mark.parametrize("split", [False, True])
def test_the_chat_comes_back_with_its_calls_and_can_be_sent_on_as_a_list(model_of, split):
    model = model_of("plain")
    stage, first = model.stage, ask("Hi", **OFFER)
    if split:
        stage, first = Decode(model.tiny.folder), handed(Prefill(model.tiny.folder), "Hi", **OFFER)
    with writing(model.tiny.tokenizer.encode("Wait." + HERMES_CALLS)):
        meta = run(stage, first)[0].meta
    answer = {"role": "assistant", "content": "Wait.", "tool_calls": meta["tool_calls"]}
    assert meta["messages"] == [HISTORY[0], answer]
    assert kv_bytes(stage) == 0 or not split  # Without a session, no cache is kept.

    chat = [*meta["messages"], *HISTORY[2:]]
    with writing(model.tiny.tokenizer.encode("Wet.")):
        (second,) = run(model.stage, Request(chat, prompt=first.prompt, params=first.params))
    assert second.meta["messages"] == [*chat, {"role": "assistant", "content": "Wet."}]
    assert "Rain" in model.tiny.tokenizer.decode(second.meta["prompt_token_ids"])


def test_prefill_and_decode_need_the_same_tools(model_of):
    folder = model_of("hermes").tiny.folder
    prefill, decode = Prefill(folder), Decode(folder)
    request = handed(prefill, "Hi", **OFFER, tool_choice=WEATHER)
    assert calls_in(run(decode, request)[0].meta)[0][0] == "weather"
    request = handed(prefill, "Hi")
    request.params.tools = TOOLS
    with pytest.raises(InvalidRequest, match="tools differs"):
        decode.add(request)


def tool(**function):
    return {"type": "function", "function": {"name": "tag", **function}}


UNIQUE = {"properties": {"tags": {"type": "array", "uniqueItems": True, "maxItems": 0}}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("Hi", {"tools": [*TOOLS, tool(parameters=UNIQUE)]}, "the tool tag.*uniqueItems"),
        ("Hi", {"tools": [tool(parameters={"type": "array"})]}, "tag must have the type object"),
        ("Hi", {"tools": [tool(name='a"b')]}, "Use only letters"),
        ("Hi", {"tools": [tool()], "tool_choice": WEATHER}, "'weather', which is not among"),
        ("Hi", {"tool_choice": "required"}, "there are no tools"),
        ("Hi", {"tools": TOOLS, "detokenize": False}, "tools need detokenize"),
        ({"prompt_token_ids": [1]}, {"tools": TOOLS}, "tools must go through the chat template"),
        ("[user]Hi[assistant]", {"tools": TOOLS}, "tools must go through the chat template"),
        ({"prompt_token_ids": [1]}, {"chat_template_kwargs": {"a": 1}}, "kwargs must go through"),
        ({"messages": [HISTORY[0], BAD_CALL]}, {}, r"messages\[1\].tool_calls must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model_of, prompt, params, message):
    with pytest.raises(InvalidRequest, match=message):
        model_of("hermes").stage.add(ask(prompt, **params))


def test_a_tool_that_says_it_is_not_strict_may_have_any_keyword(model_of):
    params = {"tools": [tool(parameters=UNIQUE, strict=False)], "parallel_tool_calls": False}
    result = run_one(model_of("hermes").stage, "Hi", **OFFER | params, tool_choice="required")
    assert calls_in(result.meta)[0] in [("tag", "{}"), ("tag", '{"tags": []}')]
