"""The `openai` stage's JSON and tool calls, against a scripted server."""

import pytest

from orchestrator import InvalidRequest
from support.openai_server import END, bench, event, fine, streams  # noqa: F401

# ruff: noqa: F811

JSON = {"type": "json_object"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "ab"]
CUT = event(finish_reason="length")


def piece(arguments, name=None, **keys):
    return event(tool_calls=[{"function": {"name": name, "arguments": arguments}, **keys}])


def calls_in(meta):
    return [tuple(each["function"].values()) for each in meta.get("tool_calls", ())]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("", "a", index=0, id="1"), piece("", "b", index=1), piece('{"x": 1}', index=0)],
        [
            piece('{"x"', "a", index=0, id="1"),
            piece(": 1}", index=0),
            piece("", "b", index=0, id="2"),
        ],
        [piece('{"x": 1}', "a", id="1"), piece("{}", "b", id="2")],
    ],
    ids=["interleaved", "one index", "no index"],
)
def test_calls_are_put_together_from_their_deltas(bench, pieces):
    text, ending = bench(streams(event("Wait."), *pieces, END)).run(tools=TOOLS)
    assert (text, ending.meta["finish_reason"]) == ("Wait.", "tool_calls")
    assert calls_in(ending.meta) == [("a", '{"x": 1}'), ("b", "{}")]
    assert len({each["id"] for each in ending.meta["tool_calls"]} - {None}) == 2


@pytest.mark.parametrize("rest", ["", '{"x'])
def test_a_call_that_was_cut_short_is_left_out(bench, rest):
    answer = streams(piece("{}", "a", index=0), piece(rest, "b", index=1), CUT)
    _, ending = bench(answer).run(tools=TOOLS)
    assert (calls_in(ending.meta), ending.meta["finish_reason"]) == ([("a", "{}")], "length")


@pytest.mark.parametrize(
    ("answer", "params", "words"),
    [
        (fine, {"response_format": JSON}, "did not act on response_format"),
        (streams(event("NaN"), END), {"response_format": JSON}, "is not JSON"),
        (fine, {"tools": TOOLS, "tool_choice": "required"}, "without the tool call"),
        (streams(piece("{", "a"), END), {"tools": TOOLS}, "can't be read"),
    ],
)
def test_an_answer_of_another_form_fails(bench, answer, params, words):
    assert words in bench(answer).run(**params)[1].message


def test_a_refusal_is_no_json_and_no_fault(bench):
    text, ending = bench(streams(event(refusal="No."), END)).run(response_format=JSON)
    assert (text, ending.meta) == ("No.", {"finish_reason": "content_filter"})


def test_each_completion_has_its_own_json(bench):
    answer = streams(event("null"), event("[1]", "stop", index=1), END)
    _, ending = bench(answer).run(response_format=JSON, n=2)
    assert [each["parsed"] for each in ending.meta["outputs"]] == [None, [1]]


def test_tools_are_sent_in_the_form_that_every_server_acts_on(bench):
    server = bench(streams(piece("{}", "b"), END))
    server.run(tools=TOOLS, tool_choice=TOOLS[1], chat_template_kwargs={"a": 1})
    server.run(tools=[], tool_choice="auto", parallel_tool_calls=False)
    named, without = server.bodies
    assert {name: named[name] for name in named.keys() - without.keys()} == {
        "tools": TOOLS[1:],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"a": 1},
    }
    with pytest.raises(InvalidRequest, match="not among the tools"):
        server.add(tools=TOOLS[:1], tool_choice=TOOLS[1])


def test_a_session_remembers_the_calls(bench):
    server, session = bench(streams(piece("{}", "a"), END), fine), {}
    _, ending = server.run(session=session, tools=TOOLS)
    server.run(session=session)
    assert server.bodies[1]["messages"][1]["tool_calls"] == ending.meta["tool_calls"]
    assert ending.meta["messages"] == server.bodies[1]["messages"][:2]
