"""Prompt files whose columns an `input_template` reads."""

import json
from pathlib import Path

import pytest
from openpyxl import Workbook

from support import STAGE_FOLDER, stage
from support.cli import results, run_here

STAGES = STAGE_FOLDER / "template_stages.py"
NO_PROMPT = "{{ product_name }}: ${{ price }}"


def run_file(name, content, *templates, status=0):
    if content is not None:
        Path(name).write_text(content)
    stages = [stage("same", STAGES, input_template=each) for each in templates]
    Path("p.yaml").write_text(json.dumps({"stage_args": stages}))
    return run_here("p.yaml", name, "-o", "out", "--worker-backend=inline", status=status)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Product Name,Price\ntea,3\n"),
        ("a.csv", "Author;Ann\nProduct Name;Price\ntea;3\n"),
        ("a.csv", "prompt,text,Product Name,Price\n,,tea,3\n"),
        ("a.txt", "product-name\tprice\ntea\t3\n"),
        ("piped", "Product Name,Price\ntea,3\n"),
        ("a.jsonl", '{"product_name": "tea", "price": 3, "items": [1, 2]}\n'),
        ("a.json", '{"product_name": {"0": "tea"}, "price": {"0": 3}}'),
        ("a.json", '{"data": [{"product_name": "tea", "price": 3}]}'),
    ],
)
def test_a_file_needs_no_prompt_column(name, content):
    assert run_file(name, content, NO_PROMPT).stdout == "tea: $3\n"
    [line] = results()
    assert line["prompt"] is None and "tea" in line["extra"].values()


def test_a_workbooks_sheet_is_found_by_the_templates_columns():
    book = Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Product Name", "Price"], ["tea", "#N/A"]):
        sheet.append(row)
    book.save("a.xlsx")
    assert "Price is #N/A" in run_file("a.xlsx", None, NO_PROMPT, status=2).stderr
    sheet["B2"] = 3
    book.save("a.xlsx")
    assert run_file("a.xlsx", None, NO_PROMPT).stdout == "tea: $3\n"


@pytest.mark.parametrize(
    ("content", "templates", "printed"),
    [
        ("question,context\nq,c", ["{{ context }} {{ question }}"], "c q"),
        ("Question,context\nq,c", [None, "{{ input }} {{ question }}"], "q q"),
        ("question,text\nq,t", ["{{ question }} {{ input }}"], "q t"),
        ("instruction,input\ni,x\nj,", ["{{ instruction }}[{{ input }}]"], "i[x]\nj[]"),
        ("instruction,input\ni,x", ["Do: {{ input }}"], "Do: i\n\nx"),
        ("instruction,input\ni,x", [None, "{{ input }} {{ instruction }}"], "i\n\nx i"),
        ("prompt,n,seed\np,3,a text", ["{{ input }} {{ n }} {{ seed }}"], "p 3 a text"),
        ("topic\nt", ["{% if round %}{{ input }}{% else %}{{ topic }}{% endif %}"], "t"),
    ],
)
def test_a_column_that_a_template_names_reaches_it(content, templates, printed):
    assert run_file("a.csv", content, *templates).stdout == f"{printed}\n"


@pytest.mark.parametrize("templates", [["{{ topic }} {{ input }}"], [None, "{{ topic }}"]])
def test_a_first_stage_that_reads_the_prompt_still_needs_its_column(templates):
    said = run_file("a.csv", "topic,body\nt,b", *templates, status=2).stderr
    assert "no column is called 'prompt'" in said


def test_a_row_that_lacks_a_name_fails_alone():
    rows = '{"product_name": "tea", "prize": 3}\n{"product_name": "jam", "price": 4}\n'
    done = run_file("a.jsonl", rows, NO_PROMPT, status=1)
    assert done.stdout == "jam: $4\n"
    assert "(invalid_request)" in done.stderr and "no 'price'. Did you mean 'prize'?" in done.stderr
