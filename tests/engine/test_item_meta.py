"""What the readers of a `for_each` learn of its items: their meta, params and drops."""

import pytest

from orchestrator import Drop, Omni, Output, Request
from support import run, values


def tag(word):
    if word == "x":
        return Drop("unwanted")
    return word if word == "plain" else Output(word, {"parsed": word, "_own": 1}, {word: 1})


def seen(value, request: Request):
    return [value, request.meta, request.params]


def each(function, **keys):
    return {"stage_type": function, "for_each": True, **keys}


def outputs(stages, *prompts, backend="inline"):
    with Omni([str.split, *stages], worker_backend=backend) as omni:
        return run(omni, list(prompts))


def own(word):
    return [word, {"parsed": word, "_own": 1}, {word: 1}]


@pytest.mark.parametrize("backend", ["inline", "multi_process"])
def test_each_item_sees_its_own_meta_and_params_and_nothing_of_the_others(backend):
    found = outputs([each(tag), each(seen)], "aa x plain bb", backend=backend)
    assert values(found) == [[own("aa"), ["plain", {}, {}], own("bb")]]


@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        (lambda items, prompt: list(items), [own("aa"), own("bb")]),
        (lambda items, prompt: items.reverse() or items, [["bb", {}, {}], ["aa", {}, {}]]),
        (lambda items, prompt: items[:1], [["aa", {}, {}]]),
    ],
)
def test_after_a_hook_no_item_gets_the_meta_of_another(hook, expected):
    stages = [each(tag), each(seen, custom_process_input_func=hook)]
    assert values(outputs(stages, "aa bb")) == [expected]


def test_at_a_join_items_share_only_what_was_attached_to_a_whole_output():
    whole = {"stage_type": lambda _: Output(0, {"all": 1}, {"p": 2}), "engine_input_source": [0]}
    join = each(seen, engine_input_source=[1, 2], custom_process_input_func=lambda v, _: v[0])
    [found] = values(outputs([each(tag), whole, join], "aa bb"))
    assert found == [[word, {"all": 1}, {"p": 2}] for word in ("aa", "bb")]


def test_a_stage_always_has_the_list_of_meta_and_no_key_of_one_item():
    found = values(outputs([each(tag), seen], "aa plain", "plain", "x", " "))
    assert [meta["items"] for _, meta, _ in found] == [[own("aa")[1], {}], [{}], [], []]
    assert all(list(meta) == ["items"] for _, meta, _ in found)


def test_the_caller_has_the_list_only_if_an_item_has_meta():
    found = outputs([each(tag)], "aa bb", "plain", "x")
    assert [out.meta for out in found] == [{"items": [{"parsed": "aa"}, {"parsed": "bb"}]}, {}, {}]


def test_a_join_knows_which_items_each_source_has_dropped():
    def report(request: Request):
        dropped = [(gone["stage_id"], gone["item"]) for gone in request.dropped_items]
        return dropped, [meta["parsed"] for meta in request.meta["items"]]

    other = each(lambda word: Drop("no") if word == "bb" else word, engine_input_source=[0])
    join = {"stage_type": report, "engine_input_source": [0, 1, 2]}
    found = values(outputs([each(tag), other, join], "aa x bb x", "aa"))
    assert found == [([(1, 1), (1, 3), (2, 2)], ["aa", "bb"]), ([], ["aa"])]


def test_a_generator_before_a_for_each_is_told_to_return_a_list():
    def words(items):
        yield from items

    [out] = outputs([words, each(tag)], "aa bb")
    assert "not a str. A generator's chunks are joined" in out.error.message
