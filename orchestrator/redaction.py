"""Keeps secrets out of everything that leaves the process: people share folders and paste logs.

Each process remembers the secrets in its environment and in the settings that it has been given.
Every way out then goes through one of three functions:

- `redact` for messages. `OmniError`, the `omni_run` logger, the relay of workers' output, the
  console and the server's errors call it, so code that raises or logs need not.
- `redact_result` for a stage's output that is printed or saved.
- `redact_settings` for a pipeline's settings.

A secret is recognized by its setting's name (`secrecy`), or by where it stands in a text, as in
`https://user:password@host` or `api_key=...` (`_secret_spans`).
"""

from __future__ import annotations

import json
import logging
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

HIDDEN = "<hidden>"
PLACEHOLDER = "YOUR_SECRET"  # In a command that someone is to run.

# A "possible" secret, such as `acme_key`, is hidden, but may also decide what a stage answers.
# An "unnamed" one only looks random. It may be a commit or an id, so it stays in results.
Secrecy = Literal["credential", "possible", "unnamed", "public"]

# These match a name in lower case, with an underscore before each of its words.
_ISSUERS = (
    "api|access|auth|admin|secret|private|subscription|license|signing|account|bearer|refresh|oauth"
    "|hf|hub|huggingface|modelscope|openai|azure|anthropic|gemini|aws|wandb|github|slack|omni_run"
)
_CREDENTIAL = (
    rf".*(password|passwd|passphrase|secret|_authorization|_credential|_cookie|_({_ISSUERS})_?"
    r"(key|key_id|token))s?|(.+_pwd|.*_pass_?word|.*_(db|smtp|user|proxy)_pass)"
)
_POSSIBLE = r".*_(\w*token|keys?|pass|pwd|auth|sig|signature|pat)"
_ORDINARY = (
    r".*_(bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|audio|video|trigger|placeholder|first"
    r"|per|sort|text|input|output|prompt|cache|id|label|primary|second|single|two|multi)"
    r"_(token|keys?|pass)|_keys?"
)
_REFERENCE = r"(Bearer )?\$\{[^,{}]*\}"  # With no default, an interpolation gives nothing away.

_URL_LOGIN = r"(?<=://)[^/?#\s]+(?=@)"
_NAME = r"(?<![\w-])(?P<name>[\w-]{1,64})"
_QUOTED = r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')"""
# In a URL's query, a connection string or a call; in JSON or a dict's repr; in an HTTP header.
# Each pattern's key is a sign that it needs, which is much quicker to look for.
_ASSIGNMENTS = {
    "=": rf"""{_NAME}=["']?(?P<value>{_QUOTED}|[^\s&;,"'()=]{{1,4096}}=*)""",
    ":": rf"""{_NAME}["']: ?["'](?P<value>{_QUOTED})""",
    ": B": rf"{_NAME}: (?:Bearer|Basic) (?P<value>[\w.~+/=-]+)",
}
_YAML_ENTRY = rf"""{_NAME}["']?:\s+(?P<value>"[^"]*"|'[^']*'|\[[^]]*]|\{{[^}}]*}}|[^,}}]+)"""
# Three bare words in a row, or a run of Chinese, Japanese or Korean.
_PROSE = r"(?<!\S)([^\W\d]+[,.]?\s+){3}|[\u3040-\u9fff\uac00-\ud7af]{4}"
_SHORTEST = 6  # A shorter secret could be part of anything.
_SHORTEST_PART = 8  # Of a secret that has been cut short.


# From each spelling of each known secret, longest first, to whether results hide it too. The dict
# is replaced and never changed, so readers take no lock.
_known: dict[str, bool] = {}
_searched_environment: dict[Any, Any] = {}
# The undecoded variables. Comparing `os.environ` itself would cost each message 100 times as much.
_raw_environment: dict[Any, Any] = vars(os.environ)["_data"]
_lock = threading.RLock()  # Reentrant, since a signal handler may print.


class _Span(NamedTuple):
    """Where a secret stands in a text."""

    start: int
    stop: int
    level: Secrecy = "credential"


def remember_secrets(*settings: Any) -> None:
    """From here on, hide the secrets in these nested settings and in the environment."""
    global _known, _searched_environment
    raw, environment, found = dict(_raw_environment), dict(os.environ), []
    for secret, level in _secrets_in([*settings, environment], "public"):
        is_credential = level == "credential" and _is_distinctive(secret)
        in_results = is_credential or (level != "unnamed" and _looks_random(secret))
        found += [(each, in_results) for each in _spellings(secret) if len(each) >= _SHORTEST]
    with _lock:  # Of two entries for one spelling, True sorts last, and so wins.
        _known = dict(sorted([*_known.items(), *found], key=lambda e: (-len(e[0]), e[1])))
    _searched_environment = raw


def redact(text: str) -> str:
    """A message without the known secrets, and without anything else written like a credential."""
    text = _hide_known(text)
    return _replace(text, _secret_spans(text))


def redact_standard_streams() -> None:
    """Redact what this worker prints: the orchestrator doesn't know the secrets its stage sets."""

    def write_redacted(write: Callable[[str], int], text: str) -> int:
        write(_hide_known(text))
        return len(text)

    for stream in (sys.stdout, sys.stderr):
        vars(stream)["write"] = partial(write_redacted, stream.write)


def redact_result(text: str) -> str:
    """A stage's output without secrets. A password such as `postgres` must not change an answer."""
    for secret, in_results in _known.items():
        text = text.replace(secret, HIDDEN) if in_results else text
    return text


def redact_settings(value: Any) -> Any:
    """Nested settings as JSON can hold them, with no secret and no value of an `env` mapping."""
    if isinstance(value, Mapping):
        return {str(key): _redact_entry(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_settings(item) for item in value]
    if value is None or isinstance(value, int):
        return value
    return value if isinstance(value, float) and math.isfinite(value) else redact(str(value))


def redact_override(override: str) -> str:
    """A `--set PATH=VALUE` with a placeholder for each secret, so that it can still be run."""
    path, equals, value = override.partition("=")
    if value and "${" not in value and any(secrecy(key) != "public" for key in path.split(".")[1:]):
        return f"{path}={PLACEHOLDER}"

    spans = list(_secret_spans(value))
    for found in _overlapping(_YAML_ENTRY, value):
        if secrecy(found["name"]) != "public" and "${" not in found["value"]:
            spans.append(_Span(*found.span("value")))
    return path + equals + _replace(value, spans, PLACEHOLDER)


def without_credentials(value: Any) -> Any:
    """Nested settings with credentials removed, so that a new password changes no digest."""
    if isinstance(value, Mapping):
        kept = (key for key in value if not _is_credential(str(key), value[key]))
        return {key: without_credentials(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [without_credentials(item) for item in value]
    if not isinstance(value, str):
        return value
    return _replace(value, [s for s in _secret_spans_in_setting(value) if s.level == "credential"])


@lru_cache(maxsize=1024)
def secrecy(name: str) -> Secrecy:
    """What a setting's name says of its value. `tokenizer` and `max_tokens` are no secrets."""
    words = "_" + re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name[-100:]).lower()
    if re.fullmatch(_CREDENTIAL, words):
        return "credential"
    is_possible = re.fullmatch(_POSSIBLE, words) and not re.fullmatch(_ORDINARY, words)
    return "possible" if is_possible else "public"


def _redact_entry(key: str, value: Any) -> Any:
    if key == "env" and isinstance(value, Mapping):
        return dict.fromkeys(map(str, value), HIDDEN)
    if secrecy(key) == "public" or _is_flag(value) or re.fullmatch(_REFERENCE, str(value)):
        return redact_settings(value)
    return HIDDEN


def _is_credential(key: str, value: Any) -> bool:
    if secrecy(key) == "possible" and isinstance(value, str):
        # A lower-case name such as `user_key` may well be a record's key, and no secret.
        return _looks_random(value) and (key.isupper() or key.lower().endswith("token"))
    return secrecy(key) == "credential" and not _is_flag(value)


def _is_flag(value: Any) -> bool:
    return value is None or isinstance(value, bool)


def _hide_known(text: str) -> str:
    with suppress(KeyError):  # Another thread is removing a variable.
        if _raw_environment != _searched_environment:  # As after a stage's `load_dotenv()`.
            remember_secrets()
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    certain = (secret for secret, in_results in _known.items() if in_results)
    return _replace(text, [span for secret in certain for span in _truncated_spans(text, secret)])


def _truncated_spans(text: str, secret: str) -> Iterator[_Span]:
    """Where the text has only the start or the end of the secret, as a shortened message may."""
    for step in (1, -1):  # An end is found as a start, in the reversed texts.
        if secret[::step][:_SHORTEST_PART][::step] not in text:
            continue
        if "://" in secret or os.path.isdir(os.path.dirname(secret)):
            return  # It is a URL or a path, and harmless ones start or end in the same way.
        within, key = text[::step], secret[::step]
        for found in re.finditer(re.escape(key[:_SHORTEST_PART]), within):
            start = found.start()
            rest = within[start : start + len(key)]
            part = os.path.commonprefix([key, rest])[::step]  # noqa: RUF071 (they are no paths)
            if _is_distinctive(part):
                start = start if step == 1 else len(text) - start - len(part)
                yield _Span(start, start + len(part))


def _replace(text: str, spans: Iterable[_Span], replacement: str = HIDDEN) -> str:
    pieces, end = [], 0
    for start, stop, _ in sorted(spans):
        if start >= end:
            pieces += [text[end:start], replacement]
        end = max(end, stop)
    return "".join([*pieces, text[end:]])


def _secret_spans_in_setting(text: str) -> Iterator[_Span]:
    """As `_secret_spans`, without what is only an example or a user name.

    A system prompt may show `api_key=os.environ["KEY"]`, and answers must be free to repeat that.
    """
    for span in _secret_spans(text):
        value = text[span.start : span.stop]
        if text.endswith("://", 0, span.start):
            is_sure = ":" in value
        else:
            is_sure = not value.endswith("[") and not re.search(_PROSE, text)
        if is_sure or _looks_random(value):
            yield span


def _secret_spans(text: str) -> Iterator[_Span]:
    """Where the text has a URL's login, or a value under a secret's name."""
    if "://" in text:
        yield from (_Span(*found.span()) for found in re.finditer(_URL_LOGIN, text))
    for sign, pattern in _ASSIGNMENTS.items():
        for found in _overlapping(pattern, text) if sign in text else ():
            name, value = found["name"], found["value"]
            in_query = text.endswith(("?", "&"), 0, found.start())
            level = "credential" if in_query and name in ("key", "token") else secrecy(name)
            is_secret = level == "credential" or (level == "possible" and _is_distinctive(value))
            if is_secret and not value.startswith(("VALUE", PLACEHOLDER, "None", "${", "{")):
                yield _Span(*found.span("value"), level)


def _overlapping(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """As `re.finditer`, but it also finds a match inside another, as in `url=https://host?key=`."""
    return re.finditer(f"(?={pattern})", text)


def _secrets_in(value: Any, level: Secrecy) -> Iterator[tuple[str, Secrecy]]:
    """The secrets in nested settings. `level` is what the names above `value` say of it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            unnamed = item.values() if key == "env" and isinstance(item, Mapping) else ()
            for each in (item,) if key == "key" else unnamed:
                if isinstance(each, str) and _looks_random(each):
                    yield each, "unnamed"
            yield from _secrets_in(item, _nested_secrecy(level, secrecy(str(key))))
    elif isinstance(value, list | tuple):
        for before, item in pairwise([None, *value]):
            is_flag = isinstance(before, str) and before.startswith("--")  # As in a command.
            yield from _secrets_in({before: item} if is_flag else item, level)
    elif isinstance(value, str) or (type(value) is int and level != "public"):
        text = re.sub("^(Bearer|Basic) ", "", str(value).strip())
        if "${" in text:
            return
        if level == "credential" or (level == "possible" and _is_distinctive(text)):
            yield text, level
        for start, stop, inner in _secret_spans_in_setting(text):
            yield text[start:stop].rpartition(":")[2], inner


def _nested_secrecy(outer: Secrecy, own: Secrecy) -> Secrecy:
    """Among `credentials`, `pass` is surely one, and `user` and `region` may be everyday words."""
    if outer == "public":
        return own
    return "possible" if own == "public" else "credential" if outer == "credential" else own


def _spellings(secret: str) -> Iterator[str]:
    """The secret as it is, as escaped in JSON, a repr or a URL, and each of its lines."""
    from urllib.parse import quote, quote_plus, unquote

    yield from (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], unquote(secret))
    yield json.dumps(secret)[1:-1].replace("/", "\\/")
    for quoted, safe in ((quote, ""), (quote, "/"), (quote_plus, "")):
        yield quoted(secret, safe=safe, errors="replace")
    yield from filter(_is_distinctive, map(str.strip, secret.splitlines()))


def _is_distinctive(text: str) -> bool:
    """Whether the text is unlike a word, a few joined words, a short number or a path."""
    ordinary = r"[A-Z]?[a-z]{1,15}([ _.-][a-z]{1,15})*|[A-Z]{1,15}([_-][A-Z]{1,15})*|\d{1,15}|<.*>"
    return len(text) >= 8 and not re.fullmatch(ordinary, text) and not os.path.exists(text)


def _looks_random(text: str) -> bool:
    run = r"(?=[A-Za-z]{0,15}\d)[A-Za-z\d]{16}|[A-Za-z]{30}"
    return "/" not in text and " " not in text and bool(re.search(run, text))


def _redact_record(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str):
        try:
            message = record.getMessage()
        except (TypeError, ValueError, KeyError):  # A handler reports the wrong format.
            return True
        if (redacted := redact(message)) != message:
            record.msg, record.args = redacted, ()
    if record.exc_info:
        record.exc_text = redact(logging.Formatter().formatException(record.exc_info))
    return True


logging.getLogger("omni_run").addFilter(_redact_record)
