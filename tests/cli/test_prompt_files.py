import codecs
import json
import os
import threading

import pytest

from orchestrator import ConfigError
from orchestrator.cli.prompts import read_prompts

TEXTS = ["Crème brûlée, please", '"Quoted" at the start', "# null", "  007 "]


def read(*files, texts=(), column=None):
    with read_prompts([str(file) for file in files], texts, column) as prompts:
        return list(prompts)


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows))
        return path

    return write


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n"], ids=repr)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-32"),
        (b"", "cp1252"),
    ],
)
def test_usual_encodings_and_line_ends_give_the_same_prompts(tmp_path, mark, encoding, end):
    objects = [json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS]
    for name, lines in {"a.TXT": TEXTS, "a.jsonl": objects, "text": TEXTS, "json": objects}.items():
        (tmp_path / name).write_bytes(mark + end.join(lines).encode(encoding))
        assert [prompt.shown for prompt in read(tmp_path / name)] == TEXTS


def test_only_line_ends_end_a_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("one\u2028two\x0cthree\x85\n\ufeffjoined\n\x1a", "utf-8")
    found = [prompt.value for prompt in read(tmp_path / "a.txt", texts=["last"])]
    assert found == ["one\u2028two\x0cthree\x85", "joined", "last"]


def test_a_named_pipe_is_read_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_text, args=("a\nb\n", "utf-16"))
    writer.start()
    assert [prompt.value for prompt in read(pipe)] == ["a", "b"]
    writer.join()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "a.txt holds no prompts"),
        ("a.txt", b"fine\n" + "привет".encode("cp1251"), "a.txt:2: this is not UTF-8"),
        ("a.txt", "é\n".encode() + "é".encode("cp1252"), "a.txt:2: this is not UTF-8"),
        ("a.txt", b"\x89PNG\r\n\0\0\0\0", "a.txt:1: .* UTF-8"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.jsonl", b'[\n{"prompt": "a"}\n]', "one JSON document"),
        ("fenced", b'```\n{"prompt": "a"}\n```', "fenced:1: not JSON"),
        ("a.csv", b"prompt\na", r"\.csv files are not supported yet"),
        ("a.pdf", b"%PDF", r"\.pdf files are not prompt files"),
    ],
)
def test_unreadable_files_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / name)


def test_known_keys_take_effect_and_others_come_along(tmp_path, jsonl):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.wav").touch()
    sound = str(tmp_path / "clips/a.wav")
    first, second, third = read(
        jsonl(
            {"ID": 7, "Prompt": "a", "modalities": "text,audio", "topic": [1], "messages": None},
            {"multi_modal_data": {"audio": "clips\\a.wav"}, "sampling_params": {"seed": 1}},
            '"plain text"',
        )
    )
    assert first.value == {"id": 7, "prompt": "a", "modalities": ["text", "audio"], "topic": [1]}
    assert (first.id, first.extra) == ("7", {"topic": [1]})
    assert second.value == {"multi_modal_data": {"audio": sound}, "sampling_params": {"seed": 1}}
    assert second.shown == {"multi_modal_data": {"audio": sound}}
    assert (third.value, third.id) == ({"prompt": "plain text"}, None)


def test_openai_batch_lines(jsonl, caplog):
    user = {"role": "user", "content": "a"}
    chat = [{"role": "system", "content": "b"}, user]
    bodies = [
        {"model": "m", "messages": [user], "max_completion_tokens": 5, "temperature": 0},
        {"messages": chat, "logprobs": True, "top_logprobs": 2, "frequency_penalty": 1},
    ]
    first, second = read(jsonl(*({"custom_id": "c", "url": "/", "body": body} for body in bodies)))
    assert (first.id, first.shown, first.extra) == ("c", "a", {"model": "m"})
    assert first.value["sampling_params"] == {"max_tokens": 5, "temperature": 0}
    assert "messages" not in first.value
    assert (second.value["messages"], second.value["sampling_params"]) == (chat, {"logprobs": 2})
    assert "frequency_penalty" in caplog.text


def test_the_prompt_column(tmp_path, jsonl):
    assert read(jsonl({"question": "q", "answer": "a"}))[0].value == {"prompt": "q", "answer": "a"}
    (chosen,) = read(jsonl({"prompt": "en", "german": "de"}), column="german")
    assert (chosen.value, chosen.extra) == ({"prompt": "de"}, {"prompt": "en"})
    with pytest.raises(ConfigError, match=r"'instruction', 'input'.*--prompt-column"):
        read(jsonl({"instruction": "a", "input": "b"}))
    with pytest.raises(ConfigError, match="no 'klingon'"):
        read(jsonl({"prompt": "a"}), column="klingon")
    with pytest.raises(ConfigError, match=r"needs a \.jsonl file"):
        read(texts=["a"], column="german")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"prompt": "a"', "not JSON"),
        ("[1]", "expected an object"),
        ({"prompt": " "}, "the prompt is empty"),
        ({"text": "another key than the first line's"}, "there is no 'prompt'"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ({"prompt": "a", "modalities": ["txet"]}, "modalities: .* Did you mean 'text'"),
        ({"prompt_token_ids": "1 2"}, "prompt_token_ids must be a list of whole numbers"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\] needs a role and content"),
        ({"multi_modal_data": {"image": ["gone.png"]}}, "there is no file 'gone.png'"),
        ('{"prompt": ' + "[" * 200 + "]" * 200 + "}", "it is nested"),
        ("[" * 100_000, "a number is too long, or the nesting too deep"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named_by_its_number(jsonl, row, message):
    with pytest.raises(ConfigError, match=f"rows.jsonl:3: {message}"):
        read(jsonl({"prompt": "fine"}, "", row))


def test_many_bad_lines_give_one_short_message(jsonl):
    with pytest.raises(ConfigError, match="and 90 more bad lines") as caught:
        read(jsonl(*["?"] * 100))
    assert len(str(caught.value).splitlines()) == 11


def test_media_files_and_folders(tmp_path, caplog):
    with pytest.raises(ConfigError, match="holds no audio or image files"):
        read(tmp_path)
    for name in ("b.WAV", "a.png", "._a.png", "notes.md"):
        (tmp_path / name).touch()
    assert [prompt.value["multi_modal_data"] for prompt in read(tmp_path, tmp_path / "a.png")] == [
        {"image": str(tmp_path / "a.png")},
        {"audio": str(tmp_path / "b.WAV")},
        {"image": str(tmp_path / "a.png")},
    ]
    assert "notes.md" in caplog.text
