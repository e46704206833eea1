"""CSV, TSV and Excel files."""

import csv
import datetime
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from orchestrator import ConfigError
from support.prompt import read, shown

TWO = ["one, two", 'say "hi"']


def table(text, name="a.csv"):
    Path(name).write_bytes(text.encode())
    return name


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return book


def repack(change):
    with zipfile.ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, change(data) if name.endswith("sheet1.xml") else data)


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"one, two"\n2,"say ""hi"""',
        'id;prompt;\n1;one, two;\n;;\n\n2;"say ""hi""";\n;;\n',
        'id|prompt\n1|one, two\n2|say "hi"',
        'id\tprompt\n1\tone, two\n2\tsay "hi"',
        'id, prompt\n1, "one, two"\n2, say "hi"',
        '"ID"," Prompt: "\n"1","one, two"\n"2","say ""hi"""',
        'sep=:\nid:prompt\n1:one, two\n2:say "hi"',
        'Prompt\n\nBy;me\nid;prompt\n1;one, two\n2;say "hi"',
        'Prompts;\nid;Question\n1;one, two\n2;say "hi"',
        'Query;all of them\nid;prompt\n1;one, two\nid;prompt\n2;say "hi"',
        ';prompt\n0;one, two\n1;say "hi"',
        'prompt\none, two\nsay "hi"',
        'My prompts\nprompt\n"one, two"\n"say ""hi"""',
        'prompt;note\none, two\nsay "hi";x;;',
        'Prompts, spring, draft\n\nid,text\n1,"one, two"\n2,say "hi"',
        'Prompts, spring\nkind,prompt\na,"one, two"\nb,say "hi"',
        'Prompts;2024\n\nid;text\n1;one, two\n2;say "hi"',
        'Prompt:;my test\n;\nid;prompt\n1;one, two\n2;say "hi"',
        'Author;Ann\nDate;today\nkind;prompt\na;one, two\nb;say "hi"',
        '| id | Prompt   |\n|----|:---------|\n| 1  | one, two |\n| 2  | say "hi" |',
    ],
)
def test_ways_to_save_the_same_table(text):
    assert shown(table(text)) == TWO


def test_a_table_is_told_from_text_with_no_suffix_to_go_by():
    assert shown(table('Title\nid;question\n1;one, two\n2;say "hi"', "piped")) == TWO
    assert shown(table('prompt\none, two\nsay "hi"', "piped")) == TWO
    lines = ["Give me another word for quick, prompt, fast", "prompt"]
    assert shown(table("\n".join(lines), "piped")) == lines
    assert shown(table("prompt,id", "a.txt")) == ["prompt,id"]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("prompt\na cat, text, image\nprompt\ntext", ["a cat, text, image", "prompt", "text"]),
        ("question,kind\nNA,text\nnull,prompt\n007,audio", ["NA", "null", "007"]),
        ('prompt,n\n"Go" she said,1\n 6" nail ,2\n#x,3', ['"Go" she said', ' 6" nail ', "#x"]),
        ('prompt,n\r\n"a\r\n\r\n b",1\r\nc,2', ["a\n\n b", "c"]),
        ('prompt\tn\n"Go" she said\t1\n"Whole"\t2', ['"Go" she said', '"Whole"']),
        ('prompt\tn\n"Whole"\t1\nplain\t2', ['"Whole"', "plain"]),
        ('prompt\tn\n"open\t1\nb\t2\nnail of 6"\t3', ['"open', "b", 'nail of 6"']),
        ('prompt\tn\n"open\t1\nb\t2', ['"open', "b"]),
        ('prompt\tn\n"a\nb"\t1\n"say ""hi"""\t2\nc\t3', ["a\nb", 'say "hi"', "c"]),
        ('"prompt"\t"n"\n"a"\t1\n"b"\t2', ["a", "b"]),
        ('prompt\tn\n"a, b"\t1\nc\t2\nd\t3', ["a, b", "c", "d"]),
        ('prompt\tn\n"a, b"\t1\nc, d\t2', ['"a, b"', "c, d"]),
        ('note,prompt\n"Go" she said,"a,\nb"\n"c\nd","Go" on', ["a,\nb", '"Go" on']),
        ('note, prompt\n"a\nb" , "c, d"\ne,  f', ["c, d", " f"]),
        ("| prompt |\n| --- |\n| a \\| b |", ["a | b"]),
        ('prompt\n"| a |\n|---|\n| 1 |"', ["| a |\n|---|\n| 1 |"]),
        ("prompt,kind\na,x\nb,x\n\nimage,text", ["a", "b", "image"]),
    ],
)
def test_a_prompt_stays_as_typed(text, prompts):
    assert shown(table(text)) == prompts


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck), derandomize=True)
@given(
    st.lists(st.text('ab ,;"\n\\é', min_size=1, max_size=6).filter(str.strip), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(texts, separator, quoting, first):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        rows = [("prompt", "id"), *((text, n) for n, text in enumerate(texts))]
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        writer.writerows(row if first else row[::-1] for row in rows)
    assert shown("a.csv") == texts


@pytest.mark.parametrize(
    ("text", "message", "hints"),
    [
        ("en,de\nb,a", "'en', 'de'.*--prompt-column", {"prompt_column": "DE"}),
        ("Title\nen;de\nb;a", "'en', 'de'.*--prompt-column", {"prompt_column": "2"}),
        ("question,text\na,b", "--prompt-column", {"prompt_column": "question"}),
        ("a", "--no-header", {"no_header": True}),
        ("1,a", "--no-header", {"no_header": True, "prompt_column": "2"}),
        ("n~prompt\n1~a", "'n~prompt'", {"separator": "~"}),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(text, message, hints):
    with pytest.raises(ConfigError, match=message):
        read(table(text))
    assert shown("a.csv", **hints) == ["a"]


@pytest.mark.parametrize("kinds", [["prompt", "prompt", "reply"], [*"abcdef", "prompt", "g"]])
def test_the_word_prompt_among_the_data_is_not_a_header(kinds):
    name = table("\n".join(["line,kind", *(f"x{n},{kind}" for n, kind in enumerate(kinds))]))
    with pytest.raises(ConfigError, match=r"'line', 'kind'.*--prompt-column"):
        read(name)
    assert len(read(name, prompt_column="line")) == len(kinds)


def test_a_cell_with_tabs_and_line_breaks_is_not_taken_for_several_rows():
    body = '\nx\t"a\nb\tc"\ny\td'
    with pytest.raises(ConfigError, match=r"a\.tsv:2: .* one cell or several rows"):
        read(table(f"id\tprompt{body}", "a.tsv"))
    assert shown("a.tsv", no_quoting=True) == ['"a', 'c"', "d"]
    assert shown(table(f'"id"\t"prompt"{body}', "a.tsv")) == ["a\nb\tc", "d"]
    assert shown(table(f'id\tprompt{body}\nz\t"e\nf"', "a.tsv")) == ["a\nb\tc", "d", "e\nf"]


def test_lists_as_pandas_saves_them():
    chat = [{"role": "user", "content": "it's"}]
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("messages", "modalities"), (chat, ["text"])])
    assert read("a.csv")[0].value == {"messages": chat, "modalities": ["text"]}
    with pytest.raises(ConfigError, match=r"a\.csv:2: modalities is not JSON"):
        read(table("prompt,modalities\na,[exit()]"))


def test_commas_in_a_file_with_no_header():
    assert shown(table("a, b\nc"), no_header=True) == ["a, b", "c"]
    with pytest.raises(ConfigError, match="--separator none"):
        read(table("a, b\nc, d"), no_header=True)
    assert shown("a.csv", no_header=True, separator="none") == ["a, b", "c, d"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('"never closed,1', "a quotation mark opens a cell.*--no-quoting"),
        ('"say \\"hi\\"",1', "a quotation mark opens a cell"),
        ("one, two,1", "it has more cells"),
        (",1", "the prompt is empty"),
        ("a,1.5", "seed must be a whole number"),
        ("a,#N/A", "seed must be a whole number"),
        ('a,"1,000"', "seed 1,000 could be thousands or a fraction. Write 1000 or 1"),
        ("a,1.000", "seed 1.000 could be thousands"),
        ("a,1.23457E+12", "seed .* has lost digits"),
        ("a\0,1", "it has a NUL"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_costs_no_other(row, message):
    name = table(f'prompt,seed\n"a\nb",1\n{row}\nc,2\n"d",3\n')
    with pytest.raises(ConfigError, match=f"a.csv:4: {message}"):
        read(name)
    assert shown(name, skip_invalid=True) == ["a\nb", "c", "d"]


def test_a_row_of_totals_is_not_taken_for_a_prompt():
    with pytest.raises(ConfigError, match=r"^a\.csv:4: this looks like a row of totals"):
        read(table("prompt,votes\nTotal,1\na,2\nTotal,3\n"))


def test_no_quoting():
    assert shown(table('prompt,n\n"open,1\n"a",2'), no_quoting=True) == ['"open', '"a"']


def test_a_column_named_twice():
    with pytest.raises(ConfigError, match="two columns are called 'Prompt'"):
        read(table("prompt,Prompt\na,b"))
    (row,) = read(table("prompt,note,note\na,b,c"))
    assert row.extra == {"note": "b", "note (column 3)": "c"}


def test_columns_take_effect():
    Path("in/style").mkdir(parents=True)
    Path("in/cat.png").touch()
    text = (
        "ID;Prompt;Negative Prompt;Seed;temperature;ignore-eos;stop;modalities;image;lora;Topic\n"
        " q1 ;a;dull;1.2E+03;0,5;TRUE;END;Text, audio;cat.png;style;007\n"
        ';b;;0;;;"[""x"", ""y""]";;;known;\n'
    )
    full, sparse = read(table(text, "in/a.csv"))
    assert (full.id, full.extra) == ("q1", {"Topic": "007"})
    assert (full.value["negative_prompt"], full.value["modalities"]) == ("dull", ["text", "audio"])
    assert full.value["multi_modal_data"] == {"image": str(Path("in/cat.png").absolute())}
    assert full.params.pop("lora_request") == {"path": str(Path("in/style").absolute())}
    assert full.params == {"seed": 1200, "temperature": 0.5, "ignore_eos": True, "stop": "END"}
    assert (sparse.id, sparse.value) == (None, {"prompt": "b", "Topic": ""})
    assert sparse.params == {"seed": 0, "stop": ["x", "y"], "lora_request": "known"}


def test_a_table_of_recordings_or_chats_needs_no_prompt_column():
    Path("a.wav").touch()
    (row,) = read(table("audio_path,speaker\na.wav,Ann"))
    assert row.value["multi_modal_data"] == {"audio": str(Path("a.wav").absolute())}
    (row,) = read(table('messages\n"[{""role"": ""user"", ""content"": ""a""}]"'))
    assert row.value == {"messages": [{"role": "user", "content": "a"}]}


def test_a_workbook_reads_as_its_cells_look():
    cells = ["a_x000D_\nb", 7, 0.1 + 0.2, True, datetime.date(2024, 1, 5), 7, 0.5]
    rows = [[None, cell, 3, "#N/A"] for cell in cells]
    book = workbook(Notes=[["read me"]], Data=[["Title"], [], [None, "Prompt", "seed", "x"], *rows])
    book["Data"]["B9"].number_format, book["Data"]["B10"].number_format = "000", "0%"
    book["Data"]["G4"] = "aside"
    book.save("a.xlsx")
    found = read("a.xlsx")
    assert [row.shown for row in found] == ["a\nb", "7", "0.3", "TRUE", "2024-01-05", "007", "50%"]
    assert (found[0].params, found[0].extra) == ({"seed": 3}, {"x": "#N/A", "column 7": "aside"})
    assert read(Path("a.xlsx").rename("misnamed.csv")) == found


def test_sheets():
    book = workbook(A=[["prompt"], ["a"]], B=[["prompt"], ["b"]], Empty=[])
    with pytest.raises(ConfigError, match=r"'A', 'B'\. Name one with --sheet"):
        read("a.xlsx")
    assert shown("a.xlsx", sheet="b") == ["b"]
    with pytest.raises(ConfigError, match="no sheet 'C', only 'A', 'B', 'Empty'"):
        read("a.xlsx", sheet="C")
    book["B"].sheet_state = "hidden"
    book.save("a.xlsx")
    assert shown("a.xlsx") == ["a"]


def test_a_formula_gives_its_result_and_is_never_lost_for_want_of_one():
    workbook(A=[["prompt"], ["a"], ["=1+1"], ["=2+2"], ["#REF!"], ["b"]])
    repack(lambda xml: xml.replace(b"<f>2+2</f><v />", b"<f>2+2</f><v>4</v>"))
    with pytest.raises(ConfigError, match=r"(?s)xlsx:3: prompt is =1\+1.*xlsx:5: prompt is #REF!"):
        read("a.xlsx")
    assert shown("a.xlsx", skip_invalid=True) == ["a", "4", "b"]


def test_the_zero_that_xlsxwriter_stores_for_a_formula_is_no_result():
    def store_zero():
        repack(lambda xml: xml.replace(b"<v />", b"<v>0</v>"))

    book = workbook(A=[["prompt"], ["=1-1"], [0]])
    store_zero()
    with pytest.raises(ConfigError, match=r"^a\.xlsx:2: prompt is =1-1, with no value[^\n]*\nMend"):
        read("a.xlsx")
    book.calculation.fullCalcOnLoad = None  # As a spreadsheet saves it.
    book.save("a.xlsx")
    store_zero()
    assert shown("a.xlsx") == ["0", "0"]


def test_a_workbook_that_understates_its_size_is_read_whole():
    workbook(A=[["id", "prompt"], [1, "a"], [2, "b"]])
    repack(lambda xml: xml.replace(b'ref="A1:B3"', b'ref="A1:A1"'))
    assert shown("a.xlsx") == ["a", "b"]


def test_damaged_and_inflated_workbooks_are_refused():
    workbook(A=[["prompt"], ["a"]])
    repack(lambda xml: xml[:-40])
    with pytest.raises(ConfigError, match=r"not a readable \.xlsx"):
        read("a.xlsx")
    repack(lambda xml: xml + b" " * 2**25)
    with pytest.raises(ConfigError, match="unpacks to over 32 MiB"):
        read("a.xlsx")
