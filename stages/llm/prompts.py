"""Turns a request's text, messages or token ids into the tokens that the model reads."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError

from orchestrator import Companion, ConfigError, InvalidRequest, Request

from ..adapters import Mix, with_triggers
from ..chats import check_text, is_raw, repeats_last_turn
from ..checks import check_flag
from .model import LanguageModel
from .sampler import check_tokens

NEGATIVE = "negative"
IS_NEGATIVE = "is_negative_prompt"
Messages = list[dict[str, Any]]
_LONGEST_TOKEN = 256  # In characters.


def expand_negative(prompt: dict[str, Any], stage0_params: Any) -> list[Companion]:
    """A `prompt_expand_func` that has stage 0 read the `negative_prompt` too, if there is one."""
    negative = negative_of(prompt)
    return [] if negative is None else [Companion({**negative, IS_NEGATIVE: True}, NEGATIVE)]


def negative_of(prompt: dict[str, Any]) -> dict[str, Any] | None:
    """The negative prompt, as a prompt of its own."""
    negative = prompt.get("negative_prompt")
    if not isinstance(negative, str | dict | None):
        raise InvalidRequest(
            "negative_prompt must be text, or a dict with messages or prompt_token_ids, "
            f"not {type(negative).__name__}"
        )
    if isinstance(negative, str):
        form = {"chat_template": False} if is_raw(prompt) else {}
        return {"prompt": negative, **form} if negative.strip() else None
    return negative


def prompt_of(request: Request) -> dict[str, Any]:
    """What the stage is to read, as a dict."""
    value = request.input
    # Only a stage that reads the prompt is handed the prompt's own object. After another
    # stage, the prompt's messages and token ids have had their turn.
    if "prompt" in request.prompt and value is request.prompt["prompt"]:
        return _innermost(request.prompt)
    return _innermost({"prompt": value})


def _innermost(prompt: dict[str, Any]) -> dict[str, Any]:
    is_wrapper = prompt.get("messages") is None and prompt.get("prompt_token_ids") is None
    inner = prompt.get("prompt")
    return _innermost(inner) if is_wrapper and isinstance(inner, dict) else prompt


class PromptReader:
    def __init__(
        self, model: LanguageModel, *, system_prompt: str | None, chat_template: bool
    ) -> None:
        check_flag("chat_template", chat_template)
        if not isinstance(system_prompt, str | None):
            raise ConfigError(f"system_prompt must be text, not {system_prompt!r}")
        self._model = model
        self._system_prompt = system_prompt
        self._chats = chat_template and bool(model.tokenizer.chat_template)

    def read(self, prompt: dict[str, Any], mix: Mix = ()) -> list[int]:
        """The prompt's tokens, with the trigger words of `mix` if it is text."""
        prompt = _innermost(prompt)
        messages = self.messages_in(prompt)
        if messages is None:
            return self.check(_listed(prompt["prompt_token_ids"]))
        if is_raw(prompt) and messages:
            text = with_triggers(prompt["prompt"], mix)
            return self.check(self._encode(text, add_special_tokens=True))
        return self.check(self.tokenize(messages, mix))

    def is_chat(self, prompt: dict[str, Any]) -> bool:
        """Whether the model reads the prompt as a chat, and not as raw text or token ids."""
        prompt = _innermost(prompt)
        return self._chats and not is_raw(prompt) and prompt.get("prompt_token_ids") is None

    def check(self, tokens: list[Any]) -> list[int]:
        if not tokens:
            raise InvalidRequest("The prompt is empty")
        check_fits(self._model, tokens)
        return check_tokens("The prompt", tokens, self._model.vocab_size)

    def messages_in(self, prompt: dict[str, Any]) -> Messages | None:
        """The prompt's messages, and its text as one more. None if it has token ids."""
        text, messages, ids = (prompt.get(k) for k in ("prompt", "messages", "prompt_token_ids"))
        if ids is not None:
            if messages is not None:
                raise InvalidRequest("Give messages or prompt_token_ids, not both")
            return None
        if not isinstance(text, str) and (text is not None or messages is None):
            got = "none of them" if text is None else type(text).__name__
            raise InvalidRequest(
                f"A language model needs text, messages or prompt_token_ids, and got {got}"
            )
        read = [] if messages is None else _read_messages(messages)
        if messages is not None and not self._chats:
            raise InvalidRequest(
                "messages need a chat template, and this model has none or chat_template is "
                "false. Give text instead."
            )
        in_chat = not is_raw(prompt) and self._chats
        if not text or (in_chat and not text.strip()) or repeats_last_turn(text, read):
            return read
        return [*read, {"role": "user", "content": text}]

    def tokenize(self, messages: Messages, mix: Mix) -> list[int]:
        if not messages:
            return []
        messages = _triggered(messages, mix)
        if self._chats:
            return self._chat(messages)
        text = "".join(message["content"] for message in messages)
        if self._system_prompt:
            text = f"{self._system_prompt}\n\n{text}"
        return self._encode(text, add_special_tokens=True)

    def _chat(self, messages: Messages) -> list[int]:
        if self._system_prompt and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        try:
            text = self._model.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequest(f"The chat template refuses these messages: {error}") from None
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Tokenizing megabytes only to refuse them would stall the running requests.
        if len(text) > _LONGEST_TOKEN * self._model.context:
            raise _too_long(f"{len(text)} characters", self._model)
        text, tokenizer = check_text(text), self._model.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def check_fits(model: LanguageModel, tokens: list[Any]) -> None:
    if len(tokens) >= model.context:
        raise _too_long(f"{len(tokens)} tokens", model)


def _too_long(size: str, model: LanguageModel) -> InvalidRequest:
    return InvalidRequest(
        f"The prompt has {size}, and must be shorter than the model's context of "
        f"{model.context} tokens (max_model_len). Shorten it."
    )


def _listed(ids: Any) -> list[Any]:
    if isinstance(ids, np.ndarray | torch.Tensor):
        ids = ids.tolist()
    if not isinstance(ids, list | tuple):
        raise InvalidRequest(f"prompt_token_ids must be a list, not {type(ids).__name__}")
    return list(ids)


def _triggered(messages: Messages, mix: Mix) -> Messages:
    """With the trigger words in the user's last message, or else in the last of all."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    at = users[-1] if users else len(messages) - 1
    changed = {**messages[at], "content": with_triggers(messages[at]["content"], mix)}
    return [*messages[:at], changed, *messages[at + 1 :]]


def _read_messages(messages: Any) -> Messages:
    if not isinstance(messages, list | tuple):
        raise InvalidRequest(f"messages must be a list, not {type(messages).__name__}")
    read = []
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidRequest(f"messages[{index}] must be a dict with a role and content")
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise InvalidRequest(f"messages[{index}].content must be text, or parts of type text")
        read.append({**message, "content": content})
    return read


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )
