import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it.parser_block import ParserBlock
from markdown_it.parser_inline import ParserInline

from omni_run_stages.speech.sentences import MAX_SENTENCE, Sentences


def split(*parts, first_clause=False):
    sentences = Sentences(first_clause=first_clause)
    return [each for part in parts for each in sentences.feed(part)] + sentences.flush()


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("One. Two!  Three? Four", ["One.", "Two!", "Three?", "Four"]),
        ('She said "Go." He went.', ['She said "Go."', "He went."]),
        ("Pi is 3.14 or so. It is 42. Yes.", ["Pi is 3.14 or so.", "It is 42.", "Yes."]),
        ("Dr. J. Doe, Ph.D. in the U.S. (e.g. Ohio).", None),
        ("So do I. Then go.", ["So do I.", "Then go."]),
        ("4.", None),
        ("Steps:\n1. Mix it.\n2) Bake it", ["Steps:", "1, Mix it.", "2, Bake it"]),
        ("**1. Mix** it", ["1, Mix it"]),
        ("A line that was\nwrapped.", ["A line that was wrapped."]),
        ("# Title\nsome *light* and **`bold`** text", ["Title", "some light and bold text"]),
        ("- one\n* two\n> - [x] three\n\n---\n", ["one", "two", "three"]),
        ("See [the docs](https://a.example/b_c).", ["See the docs."]),
        ("Go to https://www.a.example/b?c=1.", ["Go to a.example."]),
        ("Run:\n```python\nx = 1. Or not.\n```\nthen stop.", ["Run:", "then stop."]),
        ("| a | b |\n|---|---|\n| 1 | 2 |", ["a, b", "1, 2"]),
        ("| a | b |\nthat is all", ["a, b", "that is all"]),
        ("The *n*th **price**(USD) of **2*3**", ["The nth price(USD) of 2*3"]),
        ("C♯ or B♭ \N{WHITE MEDIUM STAR}\N{ALARM CLOCK}", ["C♯ or B♭"]),
        ("If a < b and c > d.", None),
        ("2*3<br>is six \N{PARTY POPPER}", ["2*3 is six"]),
        ("\ufeff# a\0b\ud800", ["a b"]),
        ("你好。再见。", ["你好。", "再见。"]),
        ("", []),
        (" ... \n*** \N{PARTY POPPER}", []),
    ],
)
def test_text_becomes_sentences_to_speak(text, sentences):
    assert split(text) == ([text] if sentences is None else sentences)


@pytest.mark.parametrize(
    "code",
    [
        "- ```sh\n  ls\n  ```\n",
        "> ```\n> ls\n> ```\n",
        "> ```\n> never closed\n",
        "- ```\n  never closed\n",
        "````md\n```\nls\n```\n````\n",
        "~~~\n```\n~~~\n",
        "```py\nprint(1)```\n",
        "```\nOne. Two.```\n",
        "````\nprint(1)```\nls\n````\n",
        "```py\ndef f():\n    ```\n    An example.\n```\n",
        "```sh title. More\r\nls\r\n```\r\n",
        "```html\n<think> <!--\n```\n",
        f"```\n{'A long line. ' * 50}\n```\n",
    ],
)
def test_speech_goes_on_after_code(code):
    assert split(f"Run this.\n\n{code}\nThen go. Now.") == ["Run this.", "Then go.", "Now."]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("prose", "fence"),
    [
        ("Here is what to run in `sh`:", "```sh"),
        ("Here is what to run for it:", "```"),
        ("Run it.", "```sh"),
    ],
)
def test_a_fence_may_open_on_a_line_of_prose(prose, fence, early):
    text = f"{prose} {fence}\nls\n```\nThen type ```\nNow."
    assert split(text, first_clause=early) == [prose.replace("`", ""), "Then type ```", "Now."]


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 * 4 is 2*3*4, or a*b*c, or (a+b)*(c+d)*(e), and not 2**3 or 4**2",
        "snake_case_name and P(a|b) and x[0][1]",
        "a < b, and x<y and y>z, and i<b and c>d",
        "Put a List<int> in <name>",
        "#1 is C#, at ~5 or -5, in C:\\dir",
        "[Ann]: Hello",
        "A 5* hotel",
    ],
)
def test_what_is_not_markdown_stays(text):
    assert split(text) == split(f"      {text}") == [text]


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("**One. Two.** _Three. Four_ ~~a. b~~", ["One.", "Two.", "Three.", "Four a.", "b"]),
        ("**重点。**后面。**注意**内容", ["重点。", "后面。", "注意内容"]),
        ('[One. Two](/a "A title. More") ends.', ["[One.", "Two ends."]),
        ("```a. b``` is no fence", ["a. b is no fence"]),
        ("`a*b*c` and `<b>`, \\*this\\* &amp; that", ["a*b*c and <b>, *this* & that"]),
        ('<div class="a. b">Shown</div> <answer>too</answer>', ["Shown too"]),
        (f"![A cat](data:image/png;base64,{'A' * 900}) sits.", ["A cat sits."]),
        (f"Go to https://a.example/{'x' * 900} now.", ["Go to a.example now."]),
        ("访问https://a.example了解更多。", ["访问a.example了解更多。"]),
    ],
)
def test_markup_is_left_out_wherever_it_starts_and_ends(text, sentences):
    assert split(text) == sentences


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("<think>\nHm. Let me see.\n```\n</think>\n\nParis.", ["Paris."]),
        ("It is <thinking>Hm. Rome?</thinking>Paris <!-- a. b -->.", ["It is Paris ."]),
        ("<think>The answer was cut short. Here", []),
        ("Use the <think> tag. Then go.", ["Use the <think> tag.", "Then go."]),
        ("From `<think>` to `</think>`.", ["From <think> to </think>."]),
    ],
)
def test_reasoning_is_not_spoken(text, sentences):
    assert split(text) == sentences


@pytest.mark.parametrize("unit", ["A sentence. ", "- An item\n", "```\nls\n", "word ", "*a [b "])
def test_the_parser_reads_ten_times_as_much_of_ten_times_the_text(unit, monkeypatch):
    sizes = []
    for parser in (ParserBlock, ParserInline):

        def parse(self, source, *rest, parse=parser.parse):
            sizes.append(len(source))
            return parse(self, source, *rest)

        monkeypatch.setattr(parser, "parse", parse)
    split(unit * 200)
    short = sum(sizes)
    split(unit * 2000)
    assert 0 < sum(sizes) - short < 11 * short


def test_a_sentence_is_given_as_soon_as_it_is_known_to_have_ended():
    sentences = Sentences()
    assert sentences.feed("It is 3.") == []
    assert sentences.feed("5 m.") == []
    assert sentences.feed(" It") == ["It is 3.5 m."]


@pytest.mark.parametrize(
    "pieces",
    [
        ["In autumn, the days grow short;", "and so, leaves fall, one by one."],
        ["It weighs a little over 1,000 kg at 10:30,", "they say."],
        ["Yes.", "Only the first piece of all is cut, and no other."],
    ],
)
def test_the_first_clause_can_go_ahead_of_its_sentence(pieces):
    text = " ".join(pieces)
    assert split(text, first_clause=True) == pieces
    assert (
        split(f"```\nprint(code, that, is, not, spoken)\n```\n{text}", first_clause=True) == pieces
    )


@pytest.mark.parametrize(
    ("unit", "joint", "ending"), [("word ", " ", "word"), ("a b c, ", " ", ","), ("x", "", "x")]
)
def test_text_without_an_end_is_cut_at_the_best_place_and_none_is_lost(unit, joint, ending):
    pieces = split(unit * 1000)
    assert joint.join(pieces) == (unit * 1000).strip()
    assert all(len(piece) <= MAX_SENTENCE and piece.endswith(ending) for piece in pieces)


TOKENS = [*"a1.,! \n*#[)", "Dr", "It", "```", "](", "so " * 60, "<think>", "</think>", "\r"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.sampled_from(TOKENS)).map("".join)), st.booleans())
def test_the_sentences_do_not_depend_on_how_the_text_arrives(parts, early):
    assert split(*parts, first_clause=early) == split("".join(parts), first_clause=early)
