"""Turns a client's JSON into a prompt and sampling parameters that are safe to give a stage.

Built-in stages treat a string as a path wherever they expect media or an adapter. So everything
that a client sends passes through `PromptReader`, which leaves no string in such a place: it loads
what the string points at if the operator allows that, and refuses the request otherwise.
"""

from __future__ import annotations

import asyncio
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from orchestrator.api.params import LoRARequest
from orchestrator.media.admission import check_media, media_in
from orchestrator.media.decoding import KINDS
from orchestrator.media.prompts import MEDIA_KEYS, top_level_media, with_media
from orchestrator.server.errors import ApiError, invalid
from orchestrator.server.payloads.values import TYPE, ValueReader, child_path, is_cheap
from orchestrator.server.pipeline_info import PipelineInfo
from orchestrator.wire.chat import (
    MEDIA,
    is_chat,
    media_source,
    normalize_chat,
    part_text,
    with_source,
)
from orchestrator.wire.values import Audio

# Without these keys nothing is decoded, read or fetched. `type` is that of a message's part.
_COSTLY_KEYS = frozenset((TYPE, *MEDIA_KEYS, "type", "lora_request"))
_PROMPT_ARGUMENT = re.compile(r"(negative_)?prompt(_\d)?")
_LORA_SPELLINGS = {
    **dict.fromkeys(("name", "lora_name", "adapter"), "name"),
    **dict.fromkeys(("path", "lora_path", "local_path"), "path"),
    **dict.fromkeys(("scale", "lora_scale"), "scale"),
    **dict.fromkeys(("int_id", "lora_int_id"), "int_id"),
}


class _LoraChoice(msgspec.Struct, forbid_unknown_fields=True):
    name: str | None = None
    path: str | None = None
    scale: float | None = None
    int_id: int | None = None


class PromptReader(ValueReader):
    async def prompt(self, given: Any, info: PipelineInfo, where: str = "prompt") -> Any:
        """A prompt, as `generate` takes it, from its JSON form."""
        prompt = await _read(partial(self._prompt, info), given, where)
        normalized = normalize_chat(prompt) if isinstance(prompt, dict) else prompt
        check_media(media_in(normalized), info.input_media)
        if info.needs_sound and not _suits_listener(normalized, info):
            raise invalid("This model listens, so its prompt must hold audio.")
        return prompt

    async def params(self, given: Any, where: str = "sampling_params_list") -> Any:
        """Sampling parameters, in any form that `generate` takes, from their JSON form."""
        return await _read(lambda item, at: self._params(self.value(item, at), at), given, where)

    async def lora(self, given: Any) -> dict[str, Any]:
        """The sampling parameters that choose an adapter: a loaded one, or one at a path."""
        return await asyncio.to_thread(self._lora, given, "lora")

    def _prompt(self, info: PipelineInfo, given: Any, where: str) -> Any:
        prompt = self.value(given, where)
        self._load_nested_media(prompt, where)
        if not isinstance(prompt, dict):
            return prompt
        if (own := prompt.get("sampling_params")) is not None:
            prompt["sampling_params"] = self._params(own, f"{where}.sampling_params")
        media = top_level_media(prompt)
        for kind, items in media.items():
            try:
                media[kind] = self._load_media(kind, items, child_path(where, kind))
            except ApiError as error:
                if info.input_media is not None or error.status not in (400, 403):
                    raise
                # A user's stage may mean something else by this key. If it does ask for the
                # media, the request fails then, as for an empty file.
                media[kind] = b""
        return with_media(prompt, media)

    def _lora(self, given: Any, where: str) -> dict[str, Any]:
        given = {"name": given} if isinstance(given, str) else given
        if isinstance(given, dict):
            given = {_LORA_SPELLINGS.get(key, key): value for key, value in given.items()}
        try:
            lora = msgspec.convert(given, _LoraChoice)
        except msgspec.ValidationError as error:
            raise invalid(f"{where} takes name, path, scale and int_id: {error}", where) from None
        adapter: LoRARequest | str | int | None = lora.name or lora.int_id
        if lora.path is not None:
            path = self._sources.adapter_path(lora.path, f"{where}.path")
            number = adapter_id(path) if lora.int_id is None else lora.int_id
            adapter = LoRARequest(lora.name or lora.path, number, path)
        found = {"lora_request": adapter, "lora_scale": lora.scale}
        return {name: value for name, value in found.items() if value is not None}

    def _load_nested_media(self, value: Any, where: str) -> None:
        """Looks at every depth, since a stage may pass part of its prompt to the next stage."""
        if isinstance(value, list):
            for at, item in enumerate(value):
                if isinstance(item, list | dict):
                    self._load_nested_media(item, f"{where}[{at}]")
        elif isinstance(value, dict):
            if isinstance(media := value.get(MEDIA), dict):
                for kind, items in media.items():
                    media[kind] = self._load_media(
                        kind, items, child_path(child_path(where, MEDIA), kind)
                    )
            if isinstance(value.get("messages"), list):
                self._load_parts(value["messages"], child_path(where, "messages"))
            for key, item in value.items():
                self._load_nested_media(item, child_path(where, key))

    def _load_media(self, kind: Any, item: Any, where: str) -> Any:
        if isinstance(item, list):
            return [self._load_media(kind, each, f"{where}[{at}]") for at, each in enumerate(item)]
        if isinstance(item, str | bytes) and kind in KINDS:
            return self.media(kind, item, where)
        return item

    def _load_parts(self, messages: list[Any], where: str) -> None:
        """Put the decoded media in place of the sources that the messages' parts name."""
        for turn, message in enumerate(messages):
            parts = message.get("content") if isinstance(message, dict) else None
            if isinstance(parts, dict):
                raise invalid(f"{where}[{turn}].content must be text or a list of parts.", where)
            if isinstance(parts, list):
                for at, part in enumerate(parts):
                    parts[at] = self._part(part, f"{where}[{turn}].content[{at}]")

    def _part(self, part: Any, where: str) -> Any:
        """A part of an unknown type is refused, since it could name a file in a way of its own."""
        if part_text(part) is not None:
            return part
        if (media := media_source(part)) is not None:
            return with_source(part, self._load_media(*media, f"{where}.{part['type']}"))
        raise invalid(
            f"{where} must be a part of type text, image_url, input_audio, audio_url or "
            "video_url, with a child_path of that name.",
            where,
        )

    def _params(self, given: Any, where: str) -> Any:
        """Treats every dict as one stage's parameters, which covers the list and dict forms."""
        if isinstance(given, list):
            return [self._params(each, f"{where}[{at}]") for at, each in enumerate(given)]
        if not isinstance(given, dict):
            return given
        found = {key: self._params(item, child_path(where, key)) for key, item in given.items()}
        if isinstance(adapter := found.get("lora_request"), dict):
            del found["lora_request"]
            found |= self._lora(adapter, child_path(where, "lora_request"))
        if isinstance(bias := found.get("logit_bias"), dict):
            found["logit_bias"] = {_token_id(key): value for key, value in bias.items()}
        if isinstance(extras := found.get("extra_args"), dict):
            for key, item in extras.items():
                if not _PROMPT_ARGUMENT.fullmatch(str(key)):
                    _refuse_text(item, child_path(where, f"extra_args.{key}"))
        return found


async def _read(read: Callable[[Any, str], Any], given: Any, where: str) -> Any:
    if not isinstance(given, list | dict):
        return given
    if is_cheap(given, _COSTLY_KEYS):
        return read(given, where)
    return await asyncio.to_thread(read, given, where)


def _suits_listener(prompt: Any, info: PipelineInfo) -> bool:
    """Whether a stage that listens gets sound from this normalized prompt, or at least no text."""
    if not isinstance(prompt, dict):
        return isinstance(prompt, Audio)
    if info.takes_typed_chats and is_chat(prompt.get("messages")) and "prompt" not in prompt:
        return True
    media = prompt.get(MEDIA)
    attached = media.get("audio") if isinstance(media, dict) else None
    return attached is not None or isinstance(prompt.get("prompt"), Audio)


def adapter_id(path: str) -> int:
    """A stable id for an adapter that was given none, far above the ids that people choose."""
    return 2**32 + zlib.crc32(path.encode(errors="replace"))


def _token_id(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _refuse_text(value: Any, where: str) -> None:
    """Some of a model's `extra_args` open a string as a path or URL, and we can't know which."""
    if isinstance(value, str):
        raise invalid(
            f"{where} may not be text, which a model could take for a path. Send media in their "
            "JSON form, or set it in the pipeline file.",
            where,
        )
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_text(item, where)
