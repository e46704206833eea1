"""A function or hook with the wrong parameters is refused at start-up, with the way to mend it."""

from functools import wraps

import pytest

from orchestrator import ConfigError, Omni
from support import run, values


def same(value):
    return value


def test_a_request_parameter_is_told_of_its_annotation():
    with pytest.raises(ConfigError, match="annotate it: `request: Request`"):
        Omni([lambda value, request: value], worker_backend="inline")


@pytest.mark.parametrize(
    ("keys", "called"),
    [
        ({"when": same}, "value, prompt"),
        ({"custom_process_input_func": same}, "value, prompt"),
        ({"repeat": {"until": same, "max_rounds": 2}}, "value, prompt"),
        ({"prompt_expand_func": same}, "prompt, params"),
    ],
)
def test_a_hook_that_cannot_take_its_arguments_is_refused(keys, called):
    with pytest.raises(ConfigError, match=rf"called with \({called}\), but takes \(value\)"):
        Omni([{"stage_type": same, **keys}], worker_backend="inline")


def test_a_decorator_may_change_what_a_hook_takes():
    hook = wraps(same)(lambda value, prompt: same(value))
    with Omni([{"stage_type": same, "when": hook}], worker_backend="inline") as omni:
        assert values(run(omni, ["a"])) == ["a"]
