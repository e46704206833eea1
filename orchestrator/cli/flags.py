"""The flags of the command line, and how each one's text becomes a value."""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

Flag = tuple[str, str | None, str, dict[str, Any]]  # Its names, value's name, help and the rest.


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the caller has said of the prompt files. Each field is named after its flag."""

    prompt_column: str | None = None
    no_header: bool = False
    separator: str | None = None
    no_quoting: bool = False
    sheet: str | None = None
    encoding: str | None = None


def add_flags(parser: argparse.ArgumentParser, groups: dict[str, list[Flag]]) -> None:
    """Only the flags that are given set anything."""
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for names, metavar, text, more in flags:
            shape: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
            group.add_argument(*names.split(), help=text, default=argparse.SUPPRESS, **more | shape)


def spellings(groups: dict[str, list[Flag]]) -> dict[str, str]:
    """From each name that these flags set to its flag."""
    found = {}
    for names, _, _, more in chain.from_iterable(groups.values()):
        flag = next(name for name in names.split() if name.startswith("--"))
        found[more.get("dest", flag[2:].replace("-", "_"))] = flag
    return found


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _number(text: str) -> float:
    if not math.isfinite(number := _float(text)):
        raise argparse.ArgumentTypeError(f"expected a number, not {text!r}")
    return number


def _seconds(text: str, *, zero: bool = False) -> float:
    if not (0 < (seconds := _float(text)) < math.inf or (zero and seconds == 0)):
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return seconds


def whole(least: int, most: float = math.inf) -> dict[str, Any]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"expected a whole number, {span}, not {text!r}")
        return int(text)

    return {"type": convert}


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


def _separator(text: str) -> str:
    if text not in ("tab", "\\t", "none") and (len(text) != 1 or text in '"\r\n'):
        raise argparse.ArgumentTypeError(f"expected one character, tab or none, not {text!r}")
    return text


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"expected a name such as cp1251, not {text!r}") from None
    return text


_SEPARATOR: dict[str, Any] = {"type": _separator}
_ENCODING: dict[str, Any] = {"type": _encoding}
FILLED: dict[str, Any] = {"type": _filled}
_REPEATED: dict[str, Any] = {"action": "append"}
SECONDS: dict[str, Any] = {"type": _seconds}
_OBJECT: dict[str, Any] = {"type": _json_object}
_MODALITIES: dict[str, Any] = {"action": "extend", "type": _names}
_WAIT: dict[str, Any] = {"type": lambda text: _seconds(text, zero=True)}

_PROMPTS: list[Flag] = [
    ("-p --prompt", "TEXT", "a prompt; may be repeated", FILLED | _REPEATED | {"dest": "texts"}),
    ("--txt-prompts", "FILE", "a file with a prompt on each line, whatever its name", _REPEATED),
    ("--prompt-column", "NAME", "the column or key that holds the prompt, or its number", FILLED),
    ("--no-header", None, "a table's first row is a prompt, and not the columns' names", {}),
    ("--separator", "CHAR", "between a table's cells, such as ';', or tab, or none", _SEPARATOR),
    ("--no-quoting", None, "a table's quotation marks are all part of its text", {}),
    ("--sheet", "NAME", "the sheet of an .xlsx file", FILLED),
    ("--encoding", "NAME", "of the text files, such as cp1251, if it cannot be told", _ENCODING),
    ("--skip-invalid", None, "report the bad lines, and go on without them", {}),
    ("--limit", "N", "run only the first N prompts", whole(1)),
    ("--num-prompts", "N", "as --limit; a lone -p is repeated N times", whole(1, 10**7)),
]
_RESULTS: list[Flag] = [
    ("-o --output --output-dir", "DIR", "where results go; the same command resumes", FILLED),
    ("--overwrite", None, "replace the results that DIR holds", {}),
    ("--keep-results", None, "resume although a stage's code or files have changed", {}),
    ("--modalities", "TYPES", "run only what these outputs need, as text,audio", _MODALITIES),
    ("--timeout", "S", "fail a prompt that takes longer", SECONDS),
]
# Each of these sets the keyword of `Omni` that has its name.
PIPELINE: dict[str, list[Flag]] = {
    "the pipeline": [
        ("--set", "KEY=VALUE", "as writer.runtime.threads=2", _REPEATED | {"dest": "overrides"}),
        ("--model", "MODEL", "the model of the stages that name none", {}),
        ("--stage-configs-path", "YAML", "the pipeline file; PIPELINE is then a model", {}),
        ("--dtype", "DTYPE", "such as bfloat16", {}),
        ("--quantization-config", "CONFIG", "such as int8, or JSON", {"type": _name_or_object}),
        ("--cache-backend", "NAME", "for diffusion: cache_dit or tea_cache", {}),
        ("--cache-config", "JSON", "that cache's settings", _OBJECT),
        ("--lora-path", "DIR", "a LoRA adapter that applies from the start", FILLED),
        ("--lora-scale --static-lora-scale", "X", "its weight (1)", {"type": _number}),
        ("--init-timeout", "S", "for the whole start, downloads aside (300)", SECONDS),
        ("--stage-init-timeout", "S", "for one stage's loading", SECONDS),
        ("--batch-timeout", "S", "caps each stage's batch_wait_ms", _WAIT),
        ("--shm-threshold-bytes", "N", "share payloads from this size (65536)", {"type": int}),
    ],
    "where it runs": [
        ("--worker-backend", "NAME", "multi_process (the default), inline or ray", {}),
        ("--ray-address", "ADDRESS", "the Ray cluster to use", FILLED),
        ("--tensor-parallel-size", "N", "processes that share each model", whole(1)),
        ("--parallel-config", "JSON", 'such as {"cfg_parallel_size": 2}', _OBJECT),
        ("--stage-id", "N", "run only this stage here; may be repeated", whole(0) | _REPEATED),
        ("-oma --omni-master-address", "HOST", "where the master listens (loopback)", FILLED),
        ("-omp --omni-master-port", "PORT", "its port, for headless stages", whole(0, 65535)),
    ],
    "measuring": [
        ("--log-stats", None, "write each stage's figures for each request, in DIR/stats", {}),
        ("--trace", "FILE", "write a timeline of every request, for Perfetto", FILLED),
        ("--profile-dir", "DIR", "where torch profiler traces go", FILLED),
    ],
}
_OTHER: list[Flag] = [
    ("--headless", None, "take no prompts, and run the --stage-id stages for a master", {}),
    ("--devices", "LIST", "with --headless: this host's devices to use, as 0,1", FILLED),
    ("--mermaid", None, "with check: draw the graph for Mermaid", {}),
    ("-h --help", None, "show this text", {}),
    ("--version", None, "show the version", {}),
]
RUN = {"prompts": _PROMPTS, "results": _RESULTS, **PIPELINE, "other": _OTHER}
