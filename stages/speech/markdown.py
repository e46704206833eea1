"""Turns Markdown into the plain text that a reader would say, a piece at a time.

Speech starts before the document has ended, so the parser sees one sentence or line at a time.
Only what can stay open from one piece to the next is remembered: a code fence, emphasis, and a
link's text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

FENCE_LINE = re.compile(r"[ \t>\d.)*+-]*(?=```|~~~)")
"""Matches any line that may open or close a code fence, up to the fence."""

_INLINE_TAGS = (
    "a abbr b br cite code del em font i img ins kbd mark pre q s small span strong sub sup u"
)
_HTML_TAGS = {*block_names, *_INLINE_TAGS.split()}
_TAG = re.compile(r"<([\w-]+)(.*?)/?>", re.DOTALL)
_PRODUCT = re.compile(r"(?<=[A-Za-z0-9)])\*(?=[A-Za-z0-9(])|(?<=[a-z0-9)])\*\*(?=[0-9(])")
_TASK_BOX = re.compile(r"^\[[ xX]\]\s")
_CODE_INDENT = 4
_FENCE_AFTER_CODE = re.compile(r"[^`]*[^\s`]```\s*")


def _product(state: StateInline, silent: bool) -> bool:
    """A parser rule that keeps the stars of `2*3*4`, which CommonMark takes for emphasis."""
    if not (stars := _PRODUCT.match(state.src, state.pos, state.posMax)):
        return False
    last = state.delimiters[-1] if state.delimiters else None
    if last and (last.marker, last.length, last.close) == (ord("*"), len(stars[0]), False):
        return False  # They close emphasis, as in `*n*th`.
    if not silent:
        state.pending += stars[0]
    state.pos = stars.end()
    return True


def _emphasis_across_pieces(state: StateInline) -> None:
    """A parser rule that removes emphasis marks whose other half is in another piece."""
    still_open: Counter[int] = state.env["open_emphasis"]
    paired = {mark.end for mark in state.delimiters}
    unpaired = [m for at, m in enumerate(state.delimiters) if m.end < 0 and at not in paired]
    closable = still_open.copy()
    for mark in unpaired:
        if mark.close and still_open[mark.marker]:
            still_open[mark.marker] -= 1
        elif mark.open and closable[mark.marker]:  # As after 。, where a sentence needs no space.
            closable[mark.marker] -= 1
            still_open[mark.marker] = closable[mark.marker]
        elif mark.open and (not mark.close or mark.length == 2):
            still_open[mark.marker] += 1
        else:
            continue
        state.tokens[mark.token].content = ""


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": True})
        # These would hide words: an indented paragraph, the text in a <div>, "[Ann]: Hello", and
        # the cells of a row that has too many.
        self.disable(["code", "html_block", "reference", "table"])
        self.inline.ruler.before("emphasis", "product", _product)
        self.inline.ruler2.after("balance_pairs", "across_pieces", _emphasis_across_pieces)

    def validateLink(self, url: str) -> bool:
        return True  # No address is ever opened.


_PARSER = _Parser()


class MarkdownReader:
    """Reads one document. Each piece is a line or a part of one, or a wrapped paragraph's lines."""

    def __init__(self) -> None:
        self._fence = ""  # The line that opened the code fence which is still open.
        self._open_emphasis: Counter[int] = Counter()
        self._in_brackets = False
        self._in_table_row = False

    @property
    def in_code(self) -> bool:
        return bool(self._fence)

    def read(self, piece: str, starts_line: bool) -> str:
        """The piece's text without its markup. Fenced code has none."""
        if self._fence.count("`") == 3 and _FENCE_AFTER_CODE.fullmatch(piece):
            # CommonMark wants a closing fence on a line of its own, or takes all the rest for code.
            self._fence = ""
            return ""
        if not starts_line:
            return "" if self._fence else self._read_inline(piece)
        fence, inner = FENCE_LINE.match(self._fence), FENCE_LINE.match(piece)
        if fence and inner and inner.end() >= fence.end() + _CODE_INDENT:
            return ""  # Too deep to close the fence, as in a docstring's own example.
        if not piece.strip():
            self._open_emphasis.clear()
            self._in_brackets = False
        return " ".join(self._read_blocks(piece))

    def _read_blocks(self, piece: str) -> Iterator[str]:
        lines = (self._fence + piece).removesuffix("\n").split("\n")
        first_new_line = 1 if self._fence else 0
        blocks: list[Token] = []
        _PARSER.block.parse("\n".join([*lines, ""]), _PARSER, {}, blocks)
        self._fence = ""
        for block in blocks:
            first, end = block.map or (0, 0)
            if block.type == "fence":
                closed = end - first == block.content.count("\n") + 2
                self._fence = "" if closed or end < len(lines) else f"{lines[first]}\n"
            elif block.type == "list_item_open" and block.info and first >= first_new_line:
                yield f"{block.info}."
            elif block.type == "inline":
                self._in_table_row = block.content.startswith("|")
                yield self._read_inline(_TASK_BOX.sub("", block.content))

    def _read_inline(self, source: str) -> str:
        if self._in_brackets:
            source = f"[{source}"
        (inline,) = _PARSER.parseInline(source, {"open_emphasis": self._open_emphasis})
        text = "".join(_words(inline, source))
        continued, self._in_brackets = self._in_brackets, text.rfind("[") > text.rfind("]")
        text = text.removeprefix("[") if continued else text
        if self._in_table_row:
            text = ", ".join(filter(None, map(str.strip, text.split("|"))))
        return text


def _words(token: Token, source: str) -> Iterator[str]:
    if token.type in ("text", "text_special", "code_inline"):
        yield token.content
    elif token.type == "html_inline":
        yield " " if _is_markup(token.content, source) else token.content
    elif token.type in ("softbreak", "hardbreak"):
        yield " "
    for child in token.children or ():
        yield from _words(child, source)


def _is_markup(html: str, source: str) -> bool:
    """Whether this is a tag, and not the words in `List<int>`, `<name>` or `a<b and c>d`."""
    if not (tag := _TAG.fullmatch(html)):
        return True  # A closing tag, or a declaration.
    name, attributes = tag.groups()
    if attributes.strip():
        return "=" in attributes
    return name.lower() in _HTML_TAGS or f"</{name}>" in source
