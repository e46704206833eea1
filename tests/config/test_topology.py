import json

import pytest

HOOK = "mine.py:hook"


def graph(top=None, **stages):
    """One stage a line, from line 2 on."""
    lines = [f"  - {json.dumps({'name': name, **keys})}" for name, keys in stages.items()]
    return "\n".join(["stage_args:", *lines, top or ""])


def reads(*sources, **keys):
    return {"engine_input_source": list(sources), **keys}


def test_fan_out_and_join_keep_the_order_of_sources(load):
    pipeline = load(graph(a={}, b={}, c=reads("a"), d=reads("c", 1), e=reads()))
    assert [s.engine_input_source for s in pipeline.stages] == [(), (0,), (0,), (2, 1), ()]
    assert [s.name for s in pipeline.stages if s.final_output] == ["d", "e"]


def test_a_stage_may_read_one_that_is_written_after_it(load):
    pipeline = load(graph(a={"engine_input_source": "b"}, b=reads()))
    assert [(s.engine_input_source, s.final_output) for s in pipeline.stages] == [
        ((1,), True),
        ((), False),
    ]


def test_saying_false_leaves_the_default_for_the_others(load):
    pipeline = load(graph(a={"final_output": False}, b={}))
    assert [s.final_output for s in pipeline.stages] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            graph(a={}, b=reads("a", "d"), c={}, d={}),
            "3: the stages form a cycle: b -> c -> d -> b",
        ),
        (graph(a=reads(0)), "2: the stages form a cycle: a -> a"),
        (
            graph(writer={}, b=reads("writter")),
            "3: no stage is named 'writter'. Did you mean 'writer'?",
        ),
        (graph(a={}, b=reads(4)), "3: no stage has the id 4. The stages are 0 (a), 1 (b)."),
        (graph(a={}, b=reads(0, "a")), "3: engine_input_source lists stage 0 (a) twice"),
        (
            graph(a={"final_output": True}, b={}, c={}),
            "4: the output of stage 2 (c) reaches no final stage",
        ),
        (graph(a={"final_output": False}), "2: the output of stage 0 (a) reaches no final stage"),
        (
            graph(a={}, b={}, c=reads(0, 1, async_chunk=True)),
            "4: stage 2 (c) joins several sources, so it needs its input whole",
        ),
        (graph(a={}, b={"when": HOOK, "async_chunk": True}), "3: stage 1 (b) has `when`"),
        (graph(a={}, b={"for_each": True, "async_chunk": True}), "3: stage 1 (b) has `for_each`"),
        (
            graph(a={"prompt_expand_func": HOOK}, b={"async_chunk": True}),
            "3: stage 1 (b) reads companions",
        ),
        (
            graph(a={"prompt_expand_func": HOOK, "async_chunk": True}),
            "2: stage 0 (a) has a prompt_expand_func",
        ),
        (
            graph(a={}, b=reads(prompt_expand_func=HOOK)),
            "3: prompt_expand_func belongs on the first stage that reads the prompt, stage 0 (a)",
        ),
        (
            graph(a={"prompt_expand_func": HOOK, "for_each": True}),
            "2: stage 0 (a) cannot have both",
        ),
        (graph(a={}, b={"cfg_kv_collect_func": HOOK}), "3: stage 1 (b) gets no companions"),
        (
            graph(a={"prompt_expand_func": HOOK}, b={}, c={"cfg_kv_collect_func": HOOK}),
            "4: stage 2 (c) gets no companions",
        ),
    ],
)
def test_a_wrong_graph_is_refused_by_name(refusal, text, message):
    assert refusal(text).startswith(f"p.yaml:{message}")


STREAMING = {
    "prompt": {},
    "chain": {"custom_process_input_func": HOOK},
    "asks": {"async_chunk": True, "custom_process_input_func": HOOK},
    "declines": {"async_chunk": False},
    "gated": {"when": HOOK},
    "each": {"for_each": True},
    "gated_prompt": reads(when=HOOK),
    "join": reads("each", "gated_prompt"),
}


@pytest.mark.parametrize(("top", "chain"), [("", False), ("async_chunk: true", None)])
def test_streaming_is_left_open_only_where_it_is_allowed(load, top, chain):
    stages = load(graph(top, **STREAMING)).stages
    assert [s.async_chunk for s in stages] == [None, chain, True, False, False, False, False, False]


def test_companions_and_their_readers_never_stream(load):
    stages = {"a": {"prompt_expand_func": HOOK}, "b": {"cfg_kv_collect_func": HOOK}, "c": {}}
    pipeline = load(graph("async_chunk: true", **stages))
    assert [s.async_chunk for s in pipeline.stages] == [False, False, None]
