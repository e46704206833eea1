"""Files and values far past any real use are refused at once, and those within the limits load."""

import subprocess
import sys
import tracemalloc
from dataclasses import dataclass

import pytest

from orchestrator.batch.prompts import base
from orchestrator.config import limits
from orchestrator.server.payloads import json_limits
from orchestrator.wire import codec
from support import ROOT

HEAD = "stage_args:\n  - engine_args:\n"


def arguments(*lines):
    return HEAD + "".join(f"      {line}\n" for line in lines)


def laughs(first, template, use):
    """Each of 12 keys uses the one before nine times."""
    uses = ([use.replace("N", str(n))] * 9 for n in range(12))
    return arguments(first, *(template(n + 1, used) for n, used in enumerate(uses)))


def listed(item, count):
    return f"[{','.join([item] * count)}]"


TOO_MUCH = {
    "aliases": (
        laughs("k0: &k0 [x]", lambda n, used: f"k{n}: &k{n} [{','.join(used)}]", "*kN"),
        "over 20,000 values or 8 MiB, with aliases expanded",
    ),
    "aliases of a long text": (
        arguments(f"a: &a {'x' * 100_000}", f"b: {listed('*a', 1000)}"),
        "with aliases expanded",
    ),
    "merges": (
        arguments(
            f"a: &a {{{','.join(f'k{n}: 1' for n in range(1000))}}}",
            f"b: {{<<: {listed('*a', 1000)}}}",
        ),
        "with aliases expanded",
    ),
    "interpolated texts": (
        laughs("k0: xxxx", lambda n, used: f"k{n}: {''.join(used)}", "${.kN}"),
        "interpolations expand the file",
    ),
    "interpolations of a long text": (
        arguments(f"a: {'x' * 100_000}", f"b: {'${.a}' * 1000}"),
        "too many interpolations in one value",
    ),
    "interpolations": (arguments("a: x", f"b: {'${.a}' * 2001}"), "over 2,000 interpolations"),
    "a long interpolation": (
        arguments(f"a: ${{oc.env:X,{'a ' * 300_000}}}"),
        "over 100,000 characters in values with an interpolation",
    ),
    "a chain": (
        arguments(*(f"k{n}: ${{.k{n + 1}}}" for n in range(100)), "k100: x"),
        "over 16 interpolations in a chain",
    ),
    "a loop": (arguments("a: ${.b}", "b: x${.c}", "c: ${.a}"), "leads back to itself"),
    "a loop through mappings": (arguments("a: {x: '${..b}'}", "b: {y: '${..a}'}"), "lead back"),
    "a nested interpolation": (arguments(f"a: {'${' * 400}x{'}' * 400}"), "over 16 brackets"),
    "a long key": (arguments(f"? {'k' * 10_000}", ": 1"), "over 500 characters in a key"),
    "a long number": (arguments(f"a: 1{':59' * 1000}"), "a number of over 100 characters"),
    "a long name": (f"stage_args: [{{name: {'n' * 5000}}}]", "at most 4,096 characters"),
    "stages": (f"stage_args: {listed('{}', 257)}", "may have 256 stages, and this one has 257"),
    "workers": ("stage_args: [{runtime: {num_replicas: 1000000000}}]", "may have 4,096 workers"),
}


@pytest.mark.parametrize(("text", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_too_much_is_refused_briefly_and_in_little_memory(refusal, text, message):
    import omegaconf  # noqa: F401  Its import is not what is measured.

    tracemalloc.start()
    try:
        said = refusal(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert said.startswith("p.yaml:") and message in said and len(said) < 300
    assert peak < 50 * 2**20


def test_lists_that_interpolate_each_other_are_refused(refusal):
    text = laughs("k0: [1]", lambda n, used: f"k{n}: [{','.join(used)}]", "'${..kN}'")
    assert "Use fewer" in refusal(text)


def test_deep_nesting_does_not_crash_the_parser(tmp_path, refusal):
    """In a process of its own, as a C stack that overflows would take the tests with it."""
    (file := tmp_path / "deep.yaml").write_text("stage_args:\n" + "- " * 400_000 + "x")
    command = [sys.executable, "-m", "orchestrator", "check", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        f"omni-run: {file}:2: nested over 64 levels deep.\n",
    )
    for override in (f"0.engine_args.a={'[' * 5000}", f"0.engine_args{'.a' * 5000}=1"):
        assert refusal(HEAD, override).endswith("nested over 64 levels deep.")


def test_what_is_within_the_limits_loads(load):
    assert len(load(f"stage_args: {listed('{}', limits.STAGES)}").stages) == limits.STAGES
    text = arguments(
        f"deep: {'[' * 60}{']' * 60}",
        f"long: {listed('1', 15_000)}",
    )
    assert len(load(text).stages[0].engine_args["long"]) == 15_000
    chain = (f"k{n}: ${{.k{n + 1}}}" for n in range(limits.CHAIN))
    assert load(arguments(*chain, f"k{limits.CHAIN}: end")).stages[0].engine_args["k0"] == "end"


def test_every_form_of_interpolation_gives_what_omegaconf_gives(load):
    from omegaconf import OmegaConf

    text = arguments(
        "sizes: {small: 1, large: '${..count}', same: '${..alias.small}'}",
        "alias: ${.sizes}",
        "size: large",
        "count: ${oc.decode:'7'}",
        "picked: ${.alias.${.size}}",
        "selected: ${oc.select:.count,0} and ${oc.select:.absent,none}",
        "values: ${oc.dict.values:.sizes}",
        'made: "${oc.create:{a: ${.count}}}"',
        r"plain: \${kept}",
        "again: ${.plain}!",
    )
    expected = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    assert load(text).stages[0].engine_args == expected["stage_args"][0]["engine_args"]


@dataclass
class Pair:
    left: object
    right: object


@pytest.mark.parametrize("double", [lambda v: [v, v], lambda v: {1: v, 2: v}, lambda v: Pair(v, v)])
def test_a_small_value_that_stands_for_a_vast_one_is_refused(double):
    value = list(range(1000))
    for _ in range(40):
        value = double(value)
    with pytest.raises(codec.CodecError, match=r"^output has over 100,000,000 items"):
        codec.encode(value, "output")


def test_a_large_value_with_shared_parts_passes():
    value = {"rows": [list(range(1000))] * 500}
    assert codec.decode(*codec.encode(value)) == value


def test_a_message_nested_beyond_the_decoder_is_a_codec_error():
    with pytest.raises(codec.CodecError, match="nested too deeply"):
        codec.decode(b"\x91" * 200_000 + b"\x01", ())


def test_the_manual_states_each_limit():
    page = (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8")
    stated = [value for name, value in vars(limits).items() if name.isupper()]
    stated += [base.MAX_PROMPT, base.MAX_LINE - 1, base.MAX_DEPTH, base.MAX_VALUES]
    stated += [json_limits.MAX_VALUES, json_limits.MAX_CONTAINERS_AND_KEYS]
    for value in (*stated, codec.MAX_DEPTH, codec.MAX_ITEMS):
        assert f"| {value:,} " in page or f" {value / 2**20:g} MiB" in page, value
