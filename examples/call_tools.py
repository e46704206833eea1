"""Let a model multiply with a tool: python call_tools.py QUESTION..."""

import json
import sys

from orchestrator import Omni, Output, Request


def integers(*names):
    """The JSON schema of an object with these whole numbers."""
    fields = {name: {"type": "integer"} for name in names}
    return {
        "type": "object",
        "properties": fields,
        "required": list(names),
        "additionalProperties": False,
    }


TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": integers("a", "b")}}]
ANSWER = {"type": "json_schema", "json_schema": {"name": "answer", "schema": integers("answer")}}


def multiply(a, b):
    return f"{a} times {b} is {a * b}."


def run_tools(answer, request: Request):
    """Pass a final answer on. After tool calls, return the chat with their results added."""
    if "tool_calls" not in request.meta:
        return answer
    chat = request.meta["messages"]
    for call in request.meta["tool_calls"]:
        result = multiply(**json.loads(call["function"]["arguments"]))
        chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return Output(chat, params={"tool_choice": "none", "response_format": ANSWER})


def answered(value, prompt):
    return isinstance(value, str)


# A model this small does not know when to call a tool, so the first round forces a call and
# `run_tools` forbids a second. With a model that was trained to use tools, set no `tool_choice`.
params = {"tools": TOOLS, "tool_choice": "required", "temperature": 0, "max_tokens": 48}
stages = [
    {
        "name": "model",
        "engine_args": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "default_sampling_params": params,
    },
    {"stage_type": run_tools, "repeat": {"from": "model", "until": answered, "max_rounds": 4}},
]
with Omni(stages) as omni:
    for out in omni.generate(sys.argv[1:]):
        print(out.error or out.value)
