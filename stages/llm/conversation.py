"""A session's conversation: what has been said, and the turn that is being answered.

It is kept as messages, and each turn is read as if they had all been sent. The KV cache is only a
short cut: it serves for as many tokens as it has in common with that reading.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

from ..chats import Messages
from ..lora.layers import AdapterMix
from .prompts import PromptReader

_KEY = "omni_run.llm.conversation"


@dataclass(eq=False)
class Conversation:
    messages: Messages = field(default_factory=list)

    @staticmethod
    def of(session: dict[str, Any]) -> Conversation:
        conversation: Conversation = session.setdefault(_KEY, Conversation())
        return conversation

    def begin(
        self, reader: PromptReader, prompt: dict[str, Any], mix: AdapterMix, most: int
    ) -> Turn:
        """The next turn, read within `most` tokens if forgetting old turns can achieve that.

        Text continues the conversation, `messages` replace it, and token ids and raw text leave it.
        """
        new = reader.messages_in(prompt)
        if not new or reader.is_verbatim(prompt):
            return Turn(self, None, reader.read(prompt, mix))
        if prompt.get("messages") is not None:
            return Turn(self, new, reader.check(reader.tokenize(new, mix)))
        messages = whole = [*self.messages, *new]
        tokens = reader.tokenize(messages, mix)
        if len(tokens) > most:
            # Forgetting loses the cache, so enough goes at once for it to be rare.
            messages = _recent(whole, reader, mix, most // 2)
            tokens = reader.tokenize(messages, mix)
        return Turn(self, messages, reader.check(tokens), forgotten=len(whole) - len(messages))


@dataclass
class Turn:
    """The conversation stays as it was until the turn has an answer, or a part of one."""

    conversation: Conversation
    messages: Messages | None
    tokens: list[int]
    forgotten: int = 0
    said: str = ""
    is_chat: bool = False

    def commit(self) -> None:
        if self.messages is not None:
            answer = {"role": "assistant", "content": self.said}
            self.conversation.messages = [*self.messages, answer]


def _recent(messages: Messages, reader: PromptReader, mix: AdapterMix, most: int) -> Messages:
    """The system message and the latest turns that fit in `most` tokens; always the last one."""
    system = messages[:1] if messages[0]["role"] == "system" else []
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def fits(start: int) -> bool:
        return len(reader.tokenize(system + messages[start:], mix)) <= most

    return system + messages[starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :]
