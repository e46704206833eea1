"""A real Jupyter kernel runs pipelines of its own functions."""

import textwrap

import pytest
from jupyter_client.manager import KernelManager

from support import PATIENCE_S


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def start(self, cell):
        self._cell, self._shown = (
            self.client.execute(textwrap.dedent(cell), stop_on_error=False),
            "",
        )

    def until_shown(self, text):
        """Wait until the latest cell shows this text."""
        while text not in self._shown:
            self._read()

    def finish(self):
        """What the cell has shown, once it has ended."""
        while self._read().get("execution_state") != "idle":
            pass
        return self._shown

    def run(self, cell):
        self.start(cell)
        return self.finish()

    def _read(self):
        message = self.client.get_iopub_msg(timeout=PATIENCE_S)
        if message["parent_header"].get("msg_id") != self._cell:
            return {}
        content = message["content"]
        self._shown += content.get("text", "")
        if message["msg_type"] == "error":
            self._shown += f"{content['ename']}: {content['evalue']}"
        return content


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    (folder / "beside.py").write_text("def twice(text):\n    return text * 2")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(folder / ".settings"))
        manager = KernelManager(ip="127.0.0.1")
        manager.start_kernel(cwd=str(folder))
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(PATIENCE_S)
        notebook = Notebook(manager, client)
        assert notebook.run(FIRST_CELL) == ""
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


FIRST_CELL = """
import dataclasses, enum, os, time
from beside import twice
from orchestrator import AsyncOmni, Omni

class Mood(enum.Enum):
    GLAD = 1

@dataclasses.dataclass
class Answer:
    text: str
    mood: Mood

def answer(text):
    if text == "fail":
        return 1 / len("")  # A line of the notebook.
    if text == "wait":
        print("the stage is waiting")
        while not os.path.exists("go"):
            time.sleep(0.01)
    return Answer(twice(text), Mood.GLAD)

omni = Omni([answer, lambda found: found if isinstance(found, Answer) else None])
def ask(text):
    return omni.generate(text, use_tqdm=False)[0]
"""


def test_values_come_back_as_the_notebooks_own_classes(notebook):
    assert notebook.run("print(ask('a').value == Answer('aa', Mood.GLAD))") == "True\n"


def test_a_traceback_shows_the_cells_line(notebook):
    shown = notebook.run("print(ask('fail').error.traceback)")
    assert 'return 1 / len("")  # A line of the notebook.' in shown


def test_the_running_cell_shows_what_a_stage_prints_and_can_be_interrupted(notebook):
    notebook.start("ask('wait')")
    notebook.until_shown("the stage is waiting")
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.finish()
    cell = """
        open("go", "w").close()
        print(ask("b").value.text, omni.status()["stages"][0]["workers"][0]["restarts"])
    """
    assert notebook.run(cell) == "bb 0\n"


def test_a_new_pipeline_runs_what_was_redefined_and_the_old_one_does_not(notebook):
    cell = """
        import functools, httpx
        from orchestrator import Request

        @functools.cache
        def client():
            reply = httpx.MockTransport(lambda sent: httpx.Response(200, text=sent.url.path))
            return httpx.AsyncClient(transport=reply, base_url="http://127.0.0.1")

        async def answer(text, request: Request):
            return (await client().get(f"/new/{request.prompt['prompt']}")).text

        async with AsyncOmni([answer]) as second:
            print([out.value async for out in second.generate("c")], ask("c").value.text)
    """
    assert notebook.run(cell) == "['/new/c'] cc\n"
