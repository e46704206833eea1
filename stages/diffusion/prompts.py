"""Finds a request's text, negative text and input images."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from PIL import Image

from orchestrator import InvalidRequest, Request

from ..chats import check_text


def read_prompt(request: Request, *, takes_image: bool = False) -> dict[str, Any]:
    """Those of `prompt`, `negative_prompt` and `image` that the request has.

    What an earlier stage made (text, images or a prompt dict) replaces that part of the prompt.
    """
    given, prompt = request.input, request.rendered_prompt or request.prompt
    own_text = prompt.get("prompt")
    is_first = isinstance(given, str) and isinstance(own_text, str) and given == own_text
    if not is_first and not takes_image:
        prompt = {**prompt, "multi_modal_data": None}  # It was meant for an earlier stage.
    if isinstance(given, Mapping):
        prompt = {**prompt, **given}
    elif _is_image(given):
        prompt = {**prompt, "multi_modal_data": {"image": given}}
        prompt["prompt"] = own_text if isinstance(own_text, str) else None
    else:
        prompt = {**prompt, "prompt": given}

    found = {name: prompt.get(name) for name in ("prompt", "negative_prompt")}
    for name, text in found.items():
        if not isinstance(text, str | None):
            raise InvalidRequest(f"{name} must be text, not {type(text).__name__}")
        check_text(text or "", name)
    if images := Request(prompt=prompt).media("image"):
        found["image"] = images if len(images) > 1 else images[0]
    return {name: value for name, value in found.items() if value is not None}


def _is_image(value: Any) -> bool:
    items = value if isinstance(value, list) and value else [value]
    return all(isinstance(item, Image.Image) for item in items)
