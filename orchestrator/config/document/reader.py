"""YAML text to plain data, with the line of every key.

OmegaConf's own loader forgets lines and is slow to import, so the data is built here from PyYAML's
nodes. Scalars are read as OmegaConf reads them: `1e-4` is a number, and a date is text.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from orchestrator.config import limits
from orchestrator.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+")
_INDENT = re.compile(r"[\s\u200b]*")
_ODD_SPACE = re.compile(r"[:-]([^\S \t])")
_TOO_DEEP = f"nested over {limits.DEPTH} levels deep."
_LIBYAML_TOO_DEEP = "maximum nesting depth"  # Its later releases look ahead, and have a limit.
_TOO_MANY = (
    f"over {limits.VALUES:,} values or {limits.CHARACTERS >> 20} MiB, with aliases expanded. "
    "Keep large data in a file, and give the stage its path."
)
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def read_file(path: Path, label: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The file's mapping, and "label:line" for the path of each key."""
    text = _read_text(path, label)
    builder = _DataBuilder(label, numbered=True)
    try:
        document = builder.parse(text)
    except yaml.MarkedYAMLError as error:
        index, problem = _explain(error, re.split(r"\r\n?|\n", text))
        raise ConfigError(f"{label}:{index + 1}: {problem}") from None
    if not document or not isinstance(document, dict):
        problem = "not a pipeline file" if document else "empty"
        raise ConfigError(f"{label} is {problem}. A pipeline lists its stages under `stage_args:`.")
    return document, {**builder.origins, "": label}


def read_value(text: str, label: str) -> Any:
    """One value from a command line, where `: ` and ` #` in unquoted text are only text."""
    text, builder = text.strip(), _DataBuilder(label, numbered=False)
    is_template = text.startswith(("{{", "{%", "{#"))
    if is_template or not text.startswith(("[", "{", '"', "'")):
        resolver: Any = yaml.resolver.Resolver()
        tag = resolver.resolve(yaml.ScalarNode, text, (True, False))
        return builder.build(yaml.ScalarNode(tag, text), "")
    try:
        return builder.parse(text)
    except (yaml.YAMLError, UnicodeError) as error:
        problem = "not valid YAML. Close its brackets and quotes, or quote the value whole."
        if _LIBYAML_TOO_DEEP in str(error):
            problem = _TOO_DEEP
        raise ConfigError(f"{label}: {problem}") from None


def _read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {label}: {error.strerror}.") from None
    if len(data) > limits.FILE_BYTES:
        raise ConfigError(f"{label} is over 1 MiB, too large to be a pipeline file.")
    try:
        if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # PyYAML lacks only UTF-32.
            data = data.decode("utf-32").encode()
        return str(yaml.reader.Reader(data).buffer).strip("\ufeff\0")  # It appends a NUL.
    except UnicodeDecodeError:
        raise ConfigError(f"{label} is damaged UTF-32 text. Save the file as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        offset, problem = error.position, "not UTF-8 text. Save the file as UTF-8."
        if error.encoding == "unicode":  # It was decoded, and `position` counts characters.
            offset = data.find((character := chr(error.character)).encode())
            problem = f"holds the control character {character!r}. Remove it, or save as UTF-8."
        line = 1 + (data.count(b"\n", 0, offset) or data.count(b"\r", 0, offset))
        raise ConfigError(f"{label}:{line}: {problem}") from None


def _explain(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The index of the line at fault, and what is wrong there. Usual slips get their own words."""
    marks = [mark.line for mark in (error.context_mark, error.problem_mark) if mark is not None]
    start, end = (min(line, len(lines) - 1) for line in (marks[0], marks[-1]))
    for number in (end, start, max(end - 1, 0)):
        indent = _INDENT.match(lines[number])
        if indent and (odd := indent[0].strip(" ")):
            what = "a tab" if odd[0] == "\t" else f"the character {odd[0]!r}"
            return number, f"indented with {what}. Use plain spaces."
        if odd_space := _ODD_SPACE.search(lines[number]):
            return number, f"holds {odd_space[1]!r}, which is not a plain space. Retype it."
    if (mark := error.problem_mark) and lines[end][mark.column : mark.column + 1] == "\t":
        return end, "a tab where YAML takes none. Use plain spaces."
    if lines[end].startswith("```"):
        return end, "a Markdown fence is not YAML. Remove the ``` lines."
    if _LIBYAML_TOO_DEEP in (error.problem or ""):
        return end, _TOO_DEEP
    if "another document" in (error.problem or ""):
        return end, "a second document starts here. Remove the `---`."
    if "${" in lines[end] and "flow" in (error.context or ""):
        fix = 'Inside [] or {}, quote an interpolation: "${...}".'
    else:
        fix = "Check the indentation, brackets and quotes."
    context = f" ({error.context} from line {start + 1})" if error.context and start != end else ""
    return end, f"not valid YAML: {error.problem}{context}. {fix}"


class _DataBuilder:
    """Turns nodes into data. Each alias becomes a copy, so an override changes only one place."""

    def __init__(self, label: str, *, numbered: bool) -> None:
        self.origins: dict[str, str] = {}
        self._label = label
        self._numbered = numbered
        self._scalars = yaml.constructor.SafeConstructor()
        self._count = self._characters = 0

    def parse(self, text: str) -> Any:
        """Depth is checked before the nodes are made: libyaml's composer could crash on it."""
        depth = 0
        for count, event in enumerate(yaml.parse(text, _Loader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.DEPTH or count > 3 * limits.VALUES:  # A key, a start and an end.
                raise self._error(event, _TOO_DEEP if depth > limits.DEPTH else _TOO_MANY)
        node = yaml.compose(text, _Loader)
        return None if node is None else self.build(node, "")

    def build(self, node: yaml.Node, prefix: str, depth: int = 0) -> Any:
        self._count_against_limits(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        if node.tag == _TAG + "seq" and isinstance(node, yaml.SequenceNode):
            entries = {index: (item, item) for index, item in enumerate(node.value)}
            return list(self._children(entries, prefix, depth).values())
        if node.tag == _TAG + "map" and isinstance(node, yaml.MappingNode):
            return self._children(self._entries(node, depth), prefix, depth)
        raise self._error(node, f"the tag {node.tag!r} is not supported. Write a plain value.")

    def _children(
        self, entries: dict[Any, tuple[yaml.Node, yaml.Node]], prefix: str, depth: int
    ) -> dict[Any, Any]:
        built = {}
        for key, (key_node, value_node) in entries.items():
            if len(prefix) + len(str(key)) > limits.KEY_PATH:
                message = f"over {limits.KEY_PATH} characters in a key and those above it."
                raise self._error(key_node, message)
            self.origins[f"{prefix}{key}"] = self._where(key_node)
            built[key] = self.build(value_node, f"{prefix}{key}.", depth + 1)
        return built

    def _entries(self, node: yaml.Node, depth: int) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        self._count_against_limits(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "`<<` takes a mapping or a list of mappings.")
        merged: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for key_node, value in node.value:
            if key_node.tag == _TAG + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(source, depth + 1) | merged
                    self._count_against_limits(node, depth, len(merged))
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be a name. Quote text that starts with {.")
            key = self._scalar(key_node)
            if key in own:
                first = self._where(own[key][0])
                raise self._error(key_node, f"{key!r} is set twice, first at {first}. Keep one.")
            own[key] = key_node, value
        return merged | own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        kind = node.tag.removeprefix(_TAG)
        self._characters += len(node.value)
        if kind in ("int", "float") and len(node.value) > limits.NUMBER:
            message = f"a number of over {limits.NUMBER} characters. Quote it if it is text."
            raise self._error(node, message)
        if kind == "str" and not node.style and _EXPONENT.fullmatch(node.value):
            return float(node.value.replace("_", ""))
        if kind in ("str", "timestamp", "value", "merge", "yaml"):
            return node.value
        if kind not in ("null", "bool", "int", "float"):
            raise self._error(node, f"the tag {node.tag!r} is not supported. Write a plain value.")
        try:
            return self._scalars.yaml_constructors[node.tag](self._scalars, node)
        except (ValueError, LookupError):
            raise self._error(
                node, f"{node.value!r} is no {kind}. Quote it if it is text."
            ) from None

    def _count_against_limits(self, node: yaml.Node, depth: int, values: int = 1) -> None:
        self._count += values
        if depth > limits.DEPTH:  # `parse` checked the text, so aliases caused this.
            raise self._error(node, f"{_TOO_DEEP} Does an alias refer to itself?")
        if self._count > limits.VALUES or self._characters > limits.CHARACTERS:
            raise self._error(node, _TOO_MANY)

    def _where(self, node: yaml.Node | yaml.Event) -> str:
        mark = node.start_mark
        return f"{self._label}:{mark.line + 1}" if self._numbered and mark else self._label

    def _error(self, node: yaml.Node | yaml.Event, message: str) -> ConfigError:
        return ConfigError(f"{self._where(node)}: {message}")
