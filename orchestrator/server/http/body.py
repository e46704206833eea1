"""A request's fields, from JSON or a form. A route takes each out, and none is left unread."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from python_multipart import FormParser
from python_multipart.multipart import Field, File, parse_options_header
from starlette.requests import Request

from orchestrator.server.capacity import Reservation
from orchestrator.server.errors import invalid
from orchestrator.server.payloads.json_limits import parsed_size
from orchestrator.server.state import BODY, RESERVATION

_REQUIRED: Any = object()
_MOST_FORM_FIELDS = 200
_MEMBER = re.compile(r"(\w+)\[(\w*)\]")  # As in lora[name], and include[].
_JSON_CONTAINER = re.compile(rb"\s*[\[{]")
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_T = TypeVar("_T")


Count = Annotated[int, msgspec.Meta(ge=1)]
Filled = Annotated[str, msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Upload:
    data: bytes


class Fields:
    """A null is the same as a field left out. In a form, text is read as the type that is due."""

    def __init__(self, values: dict[str, Any], is_form: bool = False) -> None:
        self._values = values
        self._is_form = is_form

    def over(self, query: Fields) -> Fields:
        """These together with a query's."""
        return Fields(query._values | self._values, is_form=True) if query._values else self

    def has(self, name: str) -> bool:
        return self._values.get(name) is not None

    def take(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if (value := self._values.pop(name, None)) is None:
            if default is _REQUIRED:
                raise invalid(f"The request needs {name}.", name)
            return default
        if type(value) is kind:
            return value
        if kind is Upload:
            raise invalid(f"{name} must be a file, sent as multipart/form-data.", name)
        if kind is Any:
            return _typed(value) if self._is_form else value
        try:
            return msgspec.convert(value, kind, strict=not self._is_form)
        except msgspec.ValidationError as error:
            raise invalid(f"{name}: {error}".replace("`$", f"`{name}"), name) from None

    def choice(self, name: str, choices: tuple[str, ...] | Mapping[str, Any]) -> str:
        """One of these words. The first is the default."""
        word: str = self.take(name, str, next(iter(choices)))
        if word not in choices:
            raise invalid(f"{name} must be one of {', '.join(choices)}, not {word[:80]!r}.", name)
        return word

    def drop(self, *names: str) -> None:
        """For what describes the caller, and asks nothing of the answer."""
        for name in names:
            self._values.pop(name, None)

    def unsupported(self, **neutral: tuple[Any, ...]) -> None:
        """Refuse these fields, unless they have a value that asks for nothing."""
        for name, values in neutral.items():
            if (value := self.take(name, Any, None)) is not None and value not in values:
                raise invalid(f"{name} is not supported. Leave it out.", name)

    def rest(self) -> dict[str, Any]:
        found = {name: self.take(name, Any, None) for name in list(self._values)}
        for name, value in found.items():
            if isinstance(value, Upload) or name == "$type":
                raise invalid(f"This route takes no such {name[:80]!r}. Leave it out.", name)
        return {name: value for name, value in found.items() if value is not None}

    def finish(self) -> None:
        for name in self.rest():
            raise invalid(f"This route takes no {name[:80]!r}. Leave it out.", name)


def json_body(request: Request, decoder: msgspec.json.Decoder[_T]) -> _T:
    body: bytes = request.scope[BODY]
    if size := parsed_size(body):
        request.scope[RESERVATION].charge(size)
    try:
        return decoder.decode(body or b"{}")
    except msgspec.ValidationError as error:
        known = ", ".join(getattr(decoder.type, "__struct_fields__", ["a JSON object"]))
        raise invalid(f"The body does not suit this route: {error}. It takes {known}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(f"The body must be a JSON object: {error}") from None


def fields_of(request: Request) -> Fields:
    """A POST's fields. Whatever is not a multipart form is JSON, as `curl -d` mislabels it."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind == b"multipart/form-data":
        return _multipart(request.scope[BODY], options.get(b"boundary"), request.scope[RESERVATION])
    values = json_body(request, _OBJECT)
    if isinstance(values.get("extra_body"), dict):  # vLLM-Omni's examples send it as it stands.
        values |= values.pop("extra_body")
    return Fields(values)


def query_of(request: Request) -> Fields:
    query = request.query_params
    lists = {name: query.getlist(name) for name in query}
    return Fields({name: each if each[1:] else each[0] for name, each in lists.items()}, True)


def _multipart(body: bytes, boundary: bytes | None, reservation: Reservation) -> Fields:
    parts: list[Field | File] = []
    ended: list[bool] = []

    def add(part: Field | File) -> None:
        if len(parts) == _MOST_FORM_FIELDS:
            raise ValueError(f"it has over {_MOST_FORM_FIELDS} fields")
        parts.append(part)

    values: dict[str, Any] = {}
    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            "multipart/form-data", add, add, lambda: ended.append(True), boundary, config=in_memory
        )
        parser.write(body)
        parser.finalize()
        texts = (part.value or b"" for part in parts if isinstance(part, Field))
        reservation.charge(parsed_size(*filter(_JSON_CONTAINER.match, texts)))
        for part in parts:
            _add(values, (part.field_name or b"").decode(), _content(part))
    except ValueError as error:
        raise invalid(f"The form can't be read: {error}") from None
    if not ended:
        raise invalid("The form can't be read: it ends before its last boundary.")
    return Fields(values, is_form=True)


def _content(part: Field | File) -> str | Upload:
    if isinstance(part, Field):
        return (part.value or b"").decode()
    part.file_object.seek(0)
    return Upload(part.file_object.read())


def _add(values: dict[str, Any], name: str, value: str | Upload) -> None:
    member = _MEMBER.fullmatch(name)
    if member is None and "[" in name:
        raise ValueError(f"send {name.partition('[')[0][:80]} as one field of JSON text")
    if member is None and name not in values:
        values[name] = value
        return
    group = member and values.setdefault(member[1], {} if member[2] else [])
    if member and member[2] and isinstance(group, dict):
        group[member[2]] = value if member[2] == "name" else _typed(value)
    elif member and not member[2] and isinstance(group, list):
        group.append(_typed(value))
    else:
        raise ValueError(f"it has {name[:80]!r} twice")


def _typed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value
