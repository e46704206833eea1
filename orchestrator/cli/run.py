"""The main command: prompts through a pipeline, and into standard output and a folder."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from orchestrator.api.omni import Omni
from orchestrator.api.options import Options
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.cli.arguments import Call
from orchestrator.cli.console import Console
from orchestrator.cli.describe import table
from orchestrator.cli.folder import RESULTS, OutputFolder
from orchestrator.cli.interrupts import Interrupts
from orchestrator.cli.manifest import Manifest
from orchestrator.cli.media import FORMATS
from orchestrator.cli.prompt_objects import Prompt, check_modalities
from orchestrator.cli.prompts import Prompts, read_prompts
from orchestrator.cli.results import Result, build_result
from orchestrator.config.graph import Pipeline
from orchestrator.errors import ConfigError, EngineDeadError, OmniError, RequestFailed

_FAILURES_SHOWN = 20


def run(call: Call, console: Console, interrupts: Interrupts) -> bool:
    """Returns whether no prompt failed."""
    options = Options.parse(call.model, call.keywords)
    _check_modalities(call.modalities or [], options.pipeline)
    with read_prompts(call.files, call.texts, call.prompt_column) as prompts:
        manifest = Manifest(options.pipeline, call.modalities, prompts)
        with closing(OutputFolder(manifest, prompts.count)) as folder:
            if call.output is not None:
                path = Path(os.path.expanduser(call.output))
                _keep_apart(call, path)
                folder.claim(path, overwrite=call.overwrite)
            batch = _Batch(call, prompts, folder, console, interrupts)
            batch.run(options)
            return not batch.failed


def _check_modalities(names: list[str], pipeline: Pipeline) -> None:
    if problem := check_modalities(names):
        raise ConfigError(f"--modalities: {problem}")
    made = {stage.final_output_type for stage in pipeline.stages if stage.final_output}
    if None not in made and (missing := [name for name in names if name not in made]):
        listed = ", ".join(sorted(map(str, made)))
        raise ConfigError(f"--modalities: {pipeline.name} makes no {missing[0]}, only {listed}.")


def _keep_apart(call: Call, output: Path) -> None:
    ours = {Path(os.path.realpath(output / name)) for name in (RESULTS, *FORMATS)}
    for name in call.files if call.overwrite else ():
        path = Path(os.path.realpath(name))
        if path in ours or (path.parent in ours and path.stem[:6].isdigit()):
            raise ConfigError(f"--overwrite could remove the input {name}. Give -o another folder.")


class _Batch:
    def __init__(
        self,
        call: Call,
        prompts: Prompts,
        folder: OutputFolder,
        console: Console,
        interrupts: Interrupts,
    ) -> None:
        self._call, self._prompts, self._folder = call, prompts, folder
        self._console, self._interrupts = console, interrupts
        self._running: dict[int, tuple[int, Prompt]] = {}  # By the engine's index.
        self._printed = 0
        self._ok = folder.kept
        self.failed = 0

    def run(self, options: Options) -> None:
        call, total, kept = self._call, self._prompts.count, self._folder.kept
        if kept:
            self._console.say(f"Resuming {self._folder.path}: {kept} of {total} prompts are done.")
        if kept == total:
            self._conclude(0.0, [])
            return
        with Omni._from_options(options) as omni:
            started = time.monotonic()
            # This may yet refuse the call, so it comes before anything is overwritten.
            ended = omni._by_request(self._feed(), timeout=call.timeout, modalities=call.modalities)
            self._saving(self._folder.begin)
            try:
                self._drive(ended)
            finally:
                self._conclude(time.monotonic() - started, _stage_totals(omni))

    def _drive(self, ended: Generator[list[OmniRequestOutput], None, None]) -> None:
        with closing(ended), self._console.progress(self._prompts.count, self._ok) as bar:
            for outputs in ended:
                result = build_result(*self._running.pop(outputs[0].index), outputs)
                self._saving(self._record, result)
                if result.error is not None:
                    self._report(result, outputs[-1].error)
                    bar.set_postfix(failed=self.failed, refresh=False)
                bar.update()
                self._print_ready()
                if not self._console.listening and self._folder.path is None:
                    break  # Nobody would ever see the rest.

    def _feed(self) -> Iterator[Any]:
        pending = (pair for pair in enumerate(self._prompts) if not self._folder.has(pair[0]))
        for position, (index, prompt) in enumerate(pending):
            self._running[position] = index, prompt
            yield prompt.value

    def _record(self, result: Result) -> None:
        self._folder.add(result)
        self._ok += result.error is None
        self.failed += result.error is not None

    def _saving(self, action: Callable[..., None], *args: Any) -> None:
        try:
            with self._interrupts.held():
                action(*args)
        except OSError as error:
            raise OmniError(
                f"Results cannot be written to {self._folder.path or 'a new folder'}: "
                f"{error.strerror}. Mend that, and run the same command again."
            ) from None

    def _report(self, result: Result, cause: RequestFailed | None) -> None:
        assert result.error is not None
        if self.failed <= _FAILURES_SHOWN or self._folder.path is None:
            code, message = result.error["code"], result.error["message"]
            self._console.say(f"Prompt {result.index} failed ({code}): {message}")
        elif self.failed == _FAILURES_SHOWN + 1:
            self._console.say(f"Further failures are only in {self._folder.path / RESULTS}.")
        if (
            self.failed == 1
            and cause is not None
            and cause.code == "stage_error"
            and cause.traceback
        ):
            self._console.say(cause.traceback.rstrip())

    def _print_ready(self, *, skip_gaps: bool = False) -> None:
        """Prints in prompt order. Results that are ahead of their turn wait on disk."""
        while self._printed < self._prompts.count and self._console.listening:
            index = self._printed
            if not self._folder.has(index) and not skip_gaps:
                return
            self._printed += 1
            if self._folder.has(index):
                for entry in json.loads(self._folder.line(index))["outputs"]:
                    self._print(entry)

    def _print(self, entry: dict[str, Any]) -> None:
        if "path" in entry:
            self._console.result(str(Path(self._folder.path or "", entry["path"])))
        elif isinstance(value := entry["value"], str):
            self._console.result(value)
        else:
            self._console.result(json.dumps(value, ensure_ascii=False))

    def _conclude(self, elapsed_s: float, stages: list[dict[str, Any]]) -> None:
        total, path = self._prompts.count, self._folder.path
        summary = {
            "prompts": total,
            "ok": self._ok,
            "failed": self.failed,
            "not_run": total - self._ok - self.failed,
            "resumed": self._folder.kept,
            "elapsed_s": round(elapsed_s, 3),
            "stages": stages,
        }
        self._saving(self._folder.finish, summary)
        self._print_ready(skip_gaps=True)
        if self._console.listening or path is not None:
            self._console.say(_summary_text(summary))
        if path is not None:
            self._console.say(f"Results: {path / RESULTS}")
            if self._ok < total:
                how = "" if self._call.output else f" with -o {path}"
                self._console.say(f"Run the same command again{how} to do the rest.")


def _stage_totals(omni: Omni) -> list[dict[str, Any]]:
    try:
        return list(omni.metrics()["stages"])
    except EngineDeadError:
        return []


def _summary_text(summary: dict[str, Any]) -> str:
    words = {"ok": "succeeded", "failed": "failed", "not_run": "not run"}
    counts = [f"{summary[key]} {word}" for key, word in words.items() if summary[key]]
    text = f"Prompts: {', '.join(counts)}"
    if not summary["stages"]:
        return f"{text}."
    rows = [["stage", "replicas", "completed", "failed", "busy", "restarts"]]
    for stage in summary["stages"]:
        numbers = [str(stage[key]) for key in ("replicas", "completed", "failed")]
        name = f"{stage['stage_id']} {stage['name']}"
        rows.append([name, *numbers, f"{stage['busy_s']:.1f} s", str(stage["restarts"])])
    return f"{table(rows)}\n{text}, in {summary['elapsed_s']:.1f} s."
