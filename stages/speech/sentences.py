"""Cuts text into sentences that are fit to be spoken.

Every decision is made on one character at a time, from what came before it, so the sentences are
the same however the text was divided on its way here.
"""

from __future__ import annotations

import re

from .markdown import FENCE_LINE, MarkdownReader

MAX_SENTENCE = 300
"""Longer text is cut at a clause or a word: Piper's memory grows with the square of the length."""

_END = re.compile(r"""(\S*?)([.!?…।؟]+)["'”’»)\]*_`~]*$""")  # noqa: RUF001
_UNSPACED_ENDS = tuple("。！？")  # noqa: RUF001
_CLAUSE = re.compile(r"[,;:—]\s|[，、；]")  # noqa: RUF001
_SHORTEST_CLAUSE = 20  # A shorter one would be over long before the rest is ready.
_ABBREVIATION = re.compile(
    r"\W*(Mr|Mrs|Ms|Dr|Prof|Sr|Jr|St|Mt|Gen|Gov|Sen|Rev|Capt|Lt|Sgt|Inc|Ltd|Fig|Vol|vs|cf|approx"
    r"|Jan|Feb|Aug|Sept?|Oct|Nov|Dec|[A-HJ-Z]|(\w\w?\.)+[^\W\d])"
)
_LIST_NUMBER = re.compile(r"[\s>#*_]*\d{1,3}\.[*_]*")
_SPOKEN_LIST_NUMBER = re.compile(r"^(\d{1,3})[.)] ")
_LAST_SPACE = re.compile(r".*[^\d\s$€£¥]\s", re.DOTALL)  # Not the one in "$5 million".
# A code fence that opens at the end of a line of prose: it names a language, or follows a colon.
_FENCE_AFTER_PROSE = re.compile(r"([^`]*(?:`[^`]+`[^`]*)*?(?=```\w)|(?:[^`]*:)? *)```[\w+#-]* *")

# Spans that are not for the listener: a model's reasoning, and HTML's comments.
_HIDDEN = {"<think>": "</think>", "<thinking>": "</thinking>", "<!--": "-->"}
_OPENERS = tuple(_HIDDEN)
# The end of a text that is in an address, well past its host, or in a link's title or a tag.
_IN_LONG_ADDRESS = re.compile(r"(https?://|\]\(|=\")[!#-'*-;=?-~]{64}$")
_ADDRESS_CHAR = re.compile(r"[!#-'*-;=?-~]")
_IN_MARKUP = re.compile(r"\]\([^\s)]+ \"[^\"\n]*$|<\w+ [^<>\n]*=\"[^\"\n]*$")
_ADDRESS = re.compile(r"<?https?://(?:www\.)?([\w-]+(?:\.[\w-]+)*)(?:[!-~]*[\w/>])?", re.ASCII)
# Control characters, halves of characters, and bullets and emoji, whose names would be read out.
_UNSPOKEN = re.compile(
    "(?![♭♮♯])[\0-\x1f\x7f\ud800-\udfff\ufffd\ufe0f\u2022\u231a\u231b\u23e9-\u23fa\u25a0-\u27bf"
    "\u2b00-\u2b55\U0001f000-\U0001faff]"
)


class Sentences:
    """Takes Markdown or plain text in parts, and gives each sentence as soon as it is whole.

    With `first_clause`, the first piece may end at a clause, so that speech starts sooner.
    """

    def __init__(self, *, first_clause: bool = False) -> None:
        self._in_a_hurry = first_clause
        self._markdown = MarkdownReader()
        self._pending = ""
        self._starts_line = True  # Whether `_pending` does.
        self._after_return = False
        self._in_long_address = False
        self._hidden: _HiddenSpan | None = None
        self._openers = _OPENERS

    def feed(self, text: str) -> list[str]:
        pieces = []
        for char in text:
            after_return, self._after_return = self._after_return, char == "\r"
            if char == "\ufeff" or (after_return and char == "\n"):
                continue
            if piece := self._add("\n" if char == "\r" else char):
                pieces.append(piece)
                self._in_a_hurry = False
        return pieces

    def flush(self) -> list[str]:
        """What is left at the end of the text."""
        pieces = []
        # Reasoning that was cut short starts a line. Within a line, the tag was only mentioned.
        while (span := self._hidden) and not span.starts_line:
            self._hidden = None
            self._openers = tuple(each for each in self._openers if each != span.opener)
            pieces += self.feed(span.opener + "".join(span.chars))
        rest = self._take(len(self._pending))
        return [*pieces, rest] if rest else pieces

    def _add(self, char: str) -> str:
        """Take in one character, and return the sentence that it shows to be whole, if any."""
        if self._hidden:
            self._hidden = None if self._hidden.ends_with(char) else self._hidden
            return ""
        # Only an address's host is spoken. Left whole, a long one would be cut like a sentence.
        if self._in_long_address and _ADDRESS_CHAR.match(char):
            return ""
        if char == "\n" and (prose := self._prose_before_fence()):
            # Taken for prose, it would leave its closing fence to open one that never ends.
            piece, self._starts_line = self._take(prose.end(1)), True
        else:
            piece = self._take(length) if (length := self._whole_before(char)) else ""
        self._pending += char
        self._in_long_address = self._is_in_long_address()
        if self._pending.endswith(self._openers) and not self._is_in_code():
            start = self._pending.rindex("<")
            opener, self._pending = self._pending[start:], self._pending[:start]
            starts_line = self._starts_line and not self._pending.strip()
            self._hidden = _HiddenSpan(opener, starts_line)
        return piece

    def _prose_before_fence(self) -> re.Match[str] | None:
        if self._markdown.in_code or self._may_be_fence():
            return None
        return _FENCE_AFTER_PROSE.fullmatch(self._pending)

    def _is_in_long_address(self) -> bool:
        return " " not in self._pending[-64:] and bool(_IN_LONG_ADDRESS.search(self._pending))

    def _is_in_code(self) -> bool:
        return self._markdown.in_code or self._pending.count("`") % 2 == 1

    def _whole_before(self, char: str) -> int:
        """How much of the pending text is complete, given that `char` comes next."""
        pending = self._pending
        if pending.endswith("\n"):
            markup = self._markdown.in_code or self._may_be_fence() or pending[0] in "#|"
            if markup or not char.islower() or pending.isspace():
                return len(pending)  # Otherwise a paragraph was wrapped here.
        elif self._ends_piece(char) and not self._may_be_fence() and not _IN_MARKUP.search(pending):
            return len(pending)
        return _best_cut(pending) if len(pending) >= MAX_SENTENCE else 0

    def _may_be_fence(self) -> bool:
        """If so, only the whole line will tell."""
        return self._starts_line and bool(FENCE_LINE.match(self._pending))

    def _ends_piece(self, next_char: str) -> bool:
        if self._in_a_hurry and _ends_clause(self._pending, next_char):
            return True
        return self._pending.endswith(_UNSPACED_ENDS) or (
            next_char.isspace() and self._ends_sentence()
        )

    def _ends_sentence(self) -> bool:
        end = _END.match(self._pending.rpartition(" ")[2].rpartition("\n")[2])
        if not end or (self._starts_line and _LIST_NUMBER.fullmatch(self._pending)):
            return False
        return end[2] != "." or not _ABBREVIATION.fullmatch(end[1])

    def _take(self, length: int) -> str:
        piece, self._pending = self._pending[:length], self._pending[length:]
        starts_line, self._starts_line = self._starts_line, piece.endswith("\n")
        text = _ADDRESS.sub(r"\1", self._markdown.read(piece, starts_line))
        text = " ".join(_UNSPOKEN.sub(" ", text).split())
        if starts_line:
            text = _SPOKEN_LIST_NUMBER.sub(r"\1, ", text)
        return text if any(char.isalnum() for char in text) else ""


class _HiddenSpan:
    """The text after one of `_HIDDEN`'s openers, which is kept in case it is never closed."""

    def __init__(self, opener: str, starts_line: bool) -> None:
        self.opener = opener
        self.starts_line = starts_line
        self.chars: list[str] = []
        self._closer = list(_HIDDEN[opener])

    def ends_with(self, char: str) -> bool:
        """Add a character, and tell whether it closes the span."""
        self.chars.append(char)
        return self.chars[-len(self._closer) :] == self._closer


def _ends_clause(text: str, next_char: str) -> bool:
    return len(text) >= _SHORTEST_CLAUSE and bool(_CLAUSE.match(text[-1] + next_char))


def _best_cut(text: str) -> int:
    """Where to cut overlong text: in its second half, after a clause, or else after a word."""
    half = len(text) // 2
    clauses = [match.end() for match in _CLAUSE.finditer(text, half)]
    if clauses:
        return clauses[-1]
    word = _LAST_SPACE.match(text, half)
    return word.end() if word else text.rfind(" ", half) + 1 or len(text)
