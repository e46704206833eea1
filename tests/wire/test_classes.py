"""Record classes and users' files, across real processes."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.wire.codec import CodecError, decode, encode
from orchestrator.wire.modules import module_from_file

RECORD = """
from dataclasses import dataclass
@dataclass
class Note:
    text: str
    def loud(self): return self.text.upper()
"""
ECHO = """
import sys
from orchestrator.wire.codec import decode, encode
value = decode(sys.stdin.buffer.read(), [])
print(eval(sys.argv[1]), file=sys.stderr)
sys.stdout.buffer.write(encode(value)[0])
"""


@pytest.fixture(autouse=True)
def forget_users_modules(tmp_path):
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__file__")):
            del sys.modules[name]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return str(path)


def there_and_back(value, expression):
    """What another process makes of the value, and the value once that process has returned it."""
    command = [sys.executable, "-c", ECHO, expression]
    done = subprocess.run(command, input=encode(value)[0], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stderr.decode().strip(), decode(done.stdout, [])


def test_a_class_in_a_file_arrives_with_its_methods(tmp_path):
    write(tmp_path / "beside.py", "")
    note = module_from_file(write(tmp_path / "notes.py", "import beside" + RECORD)).Note("hi")
    assert there_and_back(note, "value.loud()") == ("HI", note)


def test_a_class_in_a_package_that_the_reader_has_not_on_its_path(tmp_path, monkeypatch):
    write(tmp_path / "own_package/__init__.py", "")
    write(tmp_path / "own_package/beside.py", "")
    write(tmp_path / "own_package/notes.py", "from . import beside" + RECORD)
    monkeypatch.syspath_prepend(tmp_path)
    from own_package.notes import Note

    assert there_and_back(Note("hi"), "value.loud()") == ("HI", Note("hi"))


def test_local_classes_of_one_name_each_come_home():
    from collections import namedtuple
    from dataclasses import dataclass

    import msgspec

    def make():
        @dataclass(frozen=True)
        class Key:
            n: int

        class Item(msgspec.Struct):
            n: int

        return {Key(1): [Item(2), namedtuple("Row", "n")(3)]}

    sent = [make(), make()]
    seen, home = there_and_back(sent, "[(type(k).__name__, k.n, *v) for k, v in value[0].items()]")
    assert seen == "[('Key', 1, Item(n=2), Row(n=3))]"
    assert home == sent and home[0] != home[1]


def test_the_senders_script_is_never_run_again(tmp_path):
    script = RECORD + textwrap.dedent(f"""
        import subprocess, sys
        from orchestrator.wire.codec import decode, encode
        with open({str(tmp_path / "runs")!r}, "a") as runs:
            runs.write("x")
        if __name__ == "__main__":
            command = [sys.executable, "-c", {ECHO!r}, "value"]
            back = subprocess.check_output(command, input=encode(Note("hi"))[0])
            print(decode(back, []).loud())
    """)
    command = [sys.executable, write(tmp_path / "script.py", script)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("HI\n", "Note(text='hi')\n")
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        ("class Note:\n  def __init__(self, **k): raise SystemExit(9)", "something else here"),
        (RECORD.replace("text: str", "words: str"), "something else here"),
        ("import not_installed_anywhere", "could not be loaded from .*not_installed_anywhere"),
    ],
    ids=["no record", "other fields", "broken"],
)
def test_a_class_that_is_not_what_was_sent_is_refused(tmp_path, edited, message):
    path = write(tmp_path / "notes.py", RECORD)
    script = (
        "import sys, notes; from orchestrator.wire.codec import encode;"
        "sys.stdout.buffer.write(encode(notes.Note('hi'))[0])"
    )
    header = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path)
    with open(path, "w") as file:
        file.write(edited)
    with pytest.raises(CodecError, match=message):
        decode(header, [])


def test_two_files_of_one_name_stay_apart(tmp_path):
    paths = [
        write(tmp_path / name / "own_stages.py", f"{RECORD}Note.home = {name!r}") for name in "ab"
    ]
    first, second = map(module_from_file, paths)
    assert first.__name__ == "own_stages" != second.__name__
    assert [module_from_file(path) for path in paths] == [first, second]
    notes = [second.Note("x"), first.Note("x")]
    assert there_and_back(notes, "[note.home for note in value]") == ("['b', 'a']", notes)


def test_a_file_never_shadows_an_importable_module(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert module_from_file(write(tmp_path / "colorsys.py", "mine = True")).mine
    import colorsys

    assert colorsys.rgb_to_hsv(0, 0, 0) == (0, 0, 0)


def test_a_failed_import_leaves_nothing_behind(tmp_path):
    search_path = list(sys.path)
    with pytest.raises(ZeroDivisionError):
        module_from_file(write(tmp_path / "flawed.py", "1 / 0"))
    assert "flawed" not in sys.modules and sys.path == search_path
    assert module_from_file(write(tmp_path / "flawed.py", "mended = True")).mended


def test_threads_get_one_whole_module(tmp_path):
    path = write(tmp_path / "my slow.file.py", "total = sum(n for n in range(10**6))")
    with ThreadPoolExecutor(4) as pool:
        seen = set(pool.map(lambda _: (m := module_from_file(path), m.total), range(4)))
    assert len(seen) == 1
