"""Which stage gets a chat's `response_format` and tools, and how its calls are sent. Toy stages."""

import json

import openai
import pytest

from support.server import pipeline, refusal, serving, stage

USER = [{"role": "user", "content": "hi"}]
JSON = {"type": "json_object"}
# Outside a schema, the server would act on each of these names.
SCHEMA = {"properties": {"$type": {}, "lora_request": {}, "extra_args": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "ab"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("structured")
    two = pipeline(folder, "two", stage("Caller", name="first"), stage("Caller", name="last"))
    tidied = pipeline(folder, "tidied", stage("Caller", name="llm"), "same")
    deaf = pipeline(folder, "deaf", "Writer")
    split = pipeline(folder, "split", "Prefiller", "Caller")
    with serving(folder, two, tidied, deaf, split, "--worker-backend", "inline") as server:
        yield server
        server.until_idle()


def post(server, model, **fields):
    body = {"model": model, "messages": USER, **fields}
    return server.http.post("/v1/chat/completions", json=body)


def test_only_the_stage_that_answers_gets_the_format(server):
    [choice] = post(server, "two", response_format=JSON).json()["choices"]
    assert json.loads(choice["message"]["content"]) == {"text": "hi!!"}


def test_a_prefill_stage_gets_the_tools_too(server):
    [choice] = post(server, "split", tools=TOOLS).json()["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"text": 2}'


def test_calls_come_alike_whole_or_streamed(server):
    fields = {"model": "two", "messages": USER, "tools": TOOLS, "n": 2}
    whole = server.openai().chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai().chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    for choice in [*whole.choices, *state.get_final_completion().choices]:
        calls = [(each.id, each.function.arguments) for each in choice.message.tool_calls]
        assert calls == [("a", '{"text": "hi!"}'), ("b", '{"text": "hi!"}')]
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


def test_a_malformed_call_is_the_stage_s_fault(server):
    response = post(server, "two", tools=TOOLS, messages=[{"role": "user", "content": "BROKEN"}])
    assert "function.arguments" in refusal(response, 500)["message"]


@pytest.mark.parametrize(
    "field", [{"response_format": JSON}, {"tools": TOOLS}, {"tool_choice": "required"}]
)
def test_a_field_is_refused_if_the_stage_that_answers_does_not_declare_it(server, field):
    assert [refusal(post(server, "tidied", **field))["param"]] == list(field)


def test_another_stage_can_be_given_the_field(server):
    response = post(server, "tidied", sampling_params_list={"llm": {"response_format": JSON}})
    assert response.json()["choices"][0]["message"]["content"] == '{"text": "hi!"}'


def test_values_that_ask_for_nothing_need_no_stage(server):
    nothing = {"response_format": {"type": "text"}, "parallel_tool_calls": False}
    for more in ({"tools": [], "tool_choice": "auto"}, {"tools": TOOLS, "tool_choice": "none"}):
        [choice] = post(server, "tidied", **nothing, **more).json()["choices"]
        assert choice["message"] == {"role": "assistant", "content": "hi!", "refusal": None}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stage_that_ignores_a_field_is_found_out(server, stream):
    create = server.openai().chat.completions.create
    for name, value in (("response_format", JSON), ("tool_choice", "required")):
        with pytest.raises(openai.APIError, match=f"did not act on {name}"):
            list(create(model="deaf", messages=USER, tools=TOOLS, stream=stream, **{name: value}))
