"""From the command line to a `Call`."""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from orchestrator.errors import ConfigError, suggest

_USAGE = """\
omni-run PIPELINE [FILE ...] [-p TEXT]... [-o DIR] [--set KEY=VALUE]...
       omni-run check PIPELINE    validate, and print the graph; loads no model
       omni-run list              bundled pipelines and stage types"""
_PROMPT_SUFFIXES = (".txt", ".jsonl", ".csv", ".tsv", ".xlsx", ".wav", ".mp3", ".png", ".jpg")
_NOT_YET = (
    *("--headless", "--stage-id", "--omni-master-address", "--omni-master-port", "--ray-address"),
    *("--log-stats", "--lora-path", "--lora-scale", "--parallel-config"),
)


@dataclass(frozen=True, kw_only=True)
class Call:
    command: str
    model: str | None = None  # These two are `Omni`'s arguments.
    keywords: dict[str, Any] = field(default_factory=dict)
    files: Sequence[str] = ()
    texts: Sequence[str] = ()
    prompt_column: str | None = None
    output: str | None = None
    overwrite: bool = False
    timeout: float | None = None
    modalities: list[str] | None = None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See omni-run --help.")


def parse(argv: Sequence[str]) -> Call | str:
    """The call, or the text that answers it."""
    command = argv[0] if argv and argv[0] in ("check", "list", "serve") else "run"
    if command == "serve":
        raise ConfigError("serve is not supported yet. Run prompts with: omni-run PIPELINE FILE")
    words = list(argv if command == "run" else argv[1:])
    parser, flags = _parser()
    namespace, unknown = parser.parse_known_intermixed_args(words)
    given = vars(namespace)
    if "help" in given:
        return parser.format_help().rstrip()
    if "version" in given:
        from importlib.metadata import version

        return f"omni-run {version('omni-run')}"
    if unknown:
        _refuse_flag(unknown[0].partition("=")[0], flags)
    if command == "list":
        if words:
            raise ConfigError(f"list takes no arguments, and got {words[0]!r}.")
        return Call(command=command)
    return _call(command, given, flags)


def _call(command: str, given: dict[str, Any], flags: dict[str, str]) -> Call:
    files = list(given.pop("words", ()))
    model = _take_pipeline(files, given)
    own = {name: given.pop(name) for name in Call.__dataclass_fields__ if name in given}
    if command == "check":
        if extra := [*files, *(flags[name] for name in own)]:
            raise ConfigError(f"check runs no prompts, so it takes no {extra[0]!r}.")
    elif not files and "texts" not in own:
        raise ConfigError("There are no prompts. Give a FILE, -p TEXT, or - for standard input.")
    if "overwrite" in own and "output" not in own:
        raise ConfigError("--overwrite needs a folder. Name one with -o DIR.")
    return Call(command=command, model=model, keywords=given, files=files, **own)


def _take_pipeline(words: list[str], given: dict[str, Any]) -> str | None:
    """`Omni`'s first argument. The first word is the pipeline, unless flags have named it."""
    model: str | None = given.pop("model", None)
    has_file = "stage_configs_path" in given
    if model is not None and has_file:
        return model
    if not words or _holds_prompts(words[0]):
        if model is None and not has_file:
            raise ConfigError(
                "Name a pipeline first, as in: omni-run voice -p 'Why is the sky blue?'\n"
                "See omni-run list, and omni-run --help."
            )
        return model
    if model is not None:
        given["stage_configs_path"] = words.pop(0)
        return model
    return words.pop(0)


def _holds_prompts(word: str) -> bool:
    return word == "-" or (word.lower().endswith(_PROMPT_SUFFIXES) and not os.path.isdir(word))


def _refuse_flag(flag: str, flags: dict[str, str]) -> NoReturn:
    if flag in _NOT_YET:
        raise ConfigError(f"{flag} is not supported yet.")
    longer = [known for known in flags.values() if known.startswith(flag)]
    raise ConfigError(f"There is no flag {flag}. {suggest(flag, longer or flags.values())}")


def _parser() -> tuple[_Parser, dict[str, str]]:
    """The parser, and the flag of each name that it sets. It sets only those that were given."""
    parser = _Parser(
        prog="omni-run",
        usage=_USAGE,
        description="Run prompts through a graph of models.",
        epilog="Exit status: 0 all succeeded; 1 some failed, or the pipeline did not start; "
        "2 a wrong call, pipeline file or prompt file; 130 interrupted.",
        allow_abbrev=False,
        add_help=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PIPELINE [FILE ...]",
        help="a bundled name, a YAML file or a model; then .txt or .jsonl files, "
        "audio or image files, folders of these, or - for standard input",
    )
    flags = {}
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title)
        for names, metavar, text, more in options:
            shape: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            action = group.add_argument(*names.split(), help=text, **(more | shape))
            flags[action.dest] = action.option_strings[-1]
    return parser, flags


def _seconds(text: str, *, zero: bool = False) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not (0 < seconds < math.inf or (zero and seconds == 0)):
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return seconds


def _json_object(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise argparse.ArgumentTypeError(f"expected JSON such as '{{\"key\": 1}}', not {text!r}")
    return found


def _name_or_object(text: str) -> str | dict[str, Any]:
    return _json_object(text) if text.lstrip().startswith("{") else text


def _filled(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _names(text: str) -> list[str]:
    return _filled(text.replace(",", " ")).split()


_TEXTS: dict[str, Any] = {"dest": "texts", "action": "append", "type": _filled}
_MODALITIES: dict[str, Any] = {"action": "extend", "type": _names}
_OVERRIDES: dict[str, Any] = {"dest": "overrides", "action": "append"}
_WAIT: dict[str, Any] = {"type": lambda text: _seconds(text, zero=True)}
_OPTIONS: dict[str, list[tuple[str, str | None, str, dict[str, Any]]]] = {
    "prompts and results": [
        ("-p --prompt", "TEXT", "a prompt; may be repeated", _TEXTS),
        ("--prompt-column", "NAME", "the key that holds the prompt in .jsonl files", {}),
        ("-o --output", "DIR", "where results go; the same command resumes", {"type": _filled}),
        ("--overwrite", None, "replace the results that DIR holds", {}),
        ("--modalities", "TYPES", "run only what these outputs need, as text,audio", _MODALITIES),
        ("--timeout", "S", "fail a prompt that takes longer", {"type": _seconds}),
    ],
    "the pipeline": [
        ("--set", "KEY=VALUE", "change a key, as writer.runtime.num_replicas=2", _OVERRIDES),
        ("--model", "MODEL", "the model of the stages that name none", {}),
        ("--stage-configs-path", "YAML", "the pipeline file; PIPELINE is then a model", {}),
        ("--dtype", "DTYPE", "such as bfloat16", {}),
        ("--quantization-config", "CONFIG", "such as int8, or JSON", {"type": _name_or_object}),
        ("--cache-backend", "NAME", "for diffusion: cache_dit or tea_cache", {}),
        ("--cache-config", "JSON", "that cache's settings", {"type": _json_object}),
        ("--worker-backend", "NAME", "multi_process (the default) or inline", {}),
        ("--init-timeout", "S", "for the whole start, downloads aside (300)", {"type": _seconds}),
        ("--stage-init-timeout", "S", "for one stage's loading", {"type": _seconds}),
        ("--batch-timeout", "S", "caps each stage's batch_wait_ms", _WAIT),
        ("--shm-threshold-bytes", "N", "share payloads from this size (65536)", {"type": int}),
    ],
    "other": [
        ("-h --help", None, "show this text", {}),
        ("--version", None, "show the version", {}),
    ],
}
