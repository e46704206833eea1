"""Makes control characters visible, so that users' text cannot command a terminal or hide text."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def escape_controls(text: str, *, keep: str = "") -> str:
    r"""Spells each as `\x1b`, but for tabs, line ends and the characters in `keep`."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(lambda m: m[0] if m[0] in keep else f"\\x{ord(m[0]):02x}", text)
