"""The main command: prompts through a pipeline, and into standard output and a folder."""

from __future__ import annotations

import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.api.batch import BatchOmni, Burst, Dialogue
from orchestrator.api.options import Options
from orchestrator.batch.output.files import MANIFEST, REPORT, RESULTS
from orchestrator.batch.output.folder import OutputFolder
from orchestrator.batch.output.inputs import digest_inputs
from orchestrator.batch.output.manifest import Manifest
from orchestrator.batch.output.results import Result, build_result
from orchestrator.batch.prompts import Prompt, Prompts, check_modalities, read_prompts
from orchestrator.cli.arguments import Call
from orchestrator.cli.console import Console
from orchestrator.cli.interrupts import Interrupts
from orchestrator.cli.printer import Printer
from orchestrator.cli.summary import summary_text
from orchestrator.cli.tailoring import Tailor
from orchestrator.config.graph import Pipeline
from orchestrator.errors import ConfigError, InvalidRequest, OmniError
from orchestrator.media.admission import (
    InputMedia,
    check_media,
    is_for_listening,
    media_in,
    read_by_any,
    stage_input_media,
)
from orchestrator.media.encoding import FORMATS

_FAILURES_SHOWN = 20
_GATHERED = 2**16  # Bytes of lines.


def run(call: Call, console: Console, interrupts: Interrupts) -> bool:
    """Returns whether no prompt failed."""
    options = Options.parse(call.model, call.keywords)
    _check_modalities(call.modalities or [], options.pipeline)
    with read_prompts(
        call.files,
        call.texts,
        call.hints,
        text_files=call.txt_prompts,
        skip_invalid=call.skip_invalid,
    ) as prompts:
        count = min(call.limit or prompts.count, prompts.count)
        _check_media(prompts, count, options.pipeline)
        manifest = Manifest(options.pipeline, call.modalities, prompts, count)
        with closing(OutputFolder(manifest, prompts, keep_results=call.keep_results)) as folder:
            if call.output is not None:
                path = Path(os.path.expanduser(call.output))
                _keep_apart(call, path)
                folder.claim(path, overwrite=call.overwrite)
            batch = _Batch(call, prompts, count, folder, console, interrupts)
            batch.run(replace(options, on_files=manifest.on_files))
            return not batch.failed


def _check_modalities(names: list[str], pipeline: Pipeline) -> None:
    if problem := check_modalities(names):
        raise ConfigError(f"--modalities: {problem}")
    made = {stage.final_output_type for stage in pipeline.stages if stage.final_output}
    if None not in made and (missing := [name for name in names if name not in made]):
        listed = ", ".join(sorted(map(str, made)))
        raise ConfigError(f"--modalities: {pipeline.name} makes no {missing[0]}, only {listed}.")


def _check_media(prompts: Prompts, count: int, pipeline: Pipeline) -> None:
    """If every prompt would be refused for its media, say so before any model loads."""
    read, refusal = read_by_any(map(stage_input_media, pipeline.stages)), None
    for _, prompt in prompts.first(count):
        try:
            check_media(media_in(_for_pipeline(prompt.value, read)), read, pipeline.name)
        except InvalidRequest as error:
            refusal = refusal or ConfigError(str(error))
        else:
            return
    if refusal is not None:
        raise refusal


def _for_pipeline(prompt: Any, read: InputMedia) -> Any:
    """A video file by itself is heard by a pipeline that only listens."""
    if is_for_listening(read):
        match prompt:
            case {"multi_modal_data": {"video": video, **others}}:
                if not others and prompt.keys().isdisjoint(("prompt", "messages")):
                    return {**prompt, "multi_modal_data": {"audio": video}}
    return prompt


def _keep_apart(call: Call, output: Path) -> None:
    ours = {Path(os.path.realpath(output / name)) for name in (RESULTS, MANIFEST, *FORMATS)}
    for name in (*call.files, *call.txt_prompts) if call.overwrite else ():
        path = Path(os.path.realpath(name))
        if path in ours or (path.parent in ours and path.stem[:6].isdigit()):
            raise ConfigError(f"--overwrite could remove the input {name}. Give -o another folder.")


class _Batch:
    """The first `count` prompts. The folder may hold later ones too, from a higher `--limit`."""

    def __init__(
        self,
        call: Call,
        prompts: Prompts,
        count: int,
        folder: OutputFolder,
        console: Console,
        interrupts: Interrupts,
    ) -> None:
        self._call, self._prompts, self._count, self._folder = call, prompts, count, folder
        self._console, self._held = console, interrupts.held
        self._printer = Printer(console, folder, count)
        self._running: dict[int, tuple[int, Prompt]] = {}  # By the engine's index.
        self._inputs: dict[int, str] = {}  # Of the running prompts that name files, by index.
        self._kept = sum(map(folder.journal.has, range(count))) if folder.kept else 0
        self._succeeded = self._reported = 0
        self._begun = False
        self.failed = 0

    def run(self, options: Options) -> None:
        if self._kept:
            done = f"{self._kept} of {self._count} prompts are done"
            self._console.say(f"Resuming {self._folder.path}: {done}.")
        try:
            if self._kept == self._count:
                self._begin()
                self._conclude(*self._folder.manifest.earlier_figures(), ran=False)
            else:
                with BatchOmni.start(options) as omni:
                    self._run_on(omni)
        finally:
            if self._begun and self._folder.path is not None:
                with suppress(OSError), self._held:  # At worst, a resume needs --keep-results.
                    self._folder.note_last_writes()
                self._say_where(self._folder.path)

    def _run_on(self, omni: BatchOmni) -> None:
        call, started = self._call, time.monotonic()
        # This may yet refuse the call, so it comes before anything is overwritten.
        bursts = omni.bursts(self._feed(omni), timeout=call.timeout, modalities=call.modalities)
        self._begin()
        try:
            self._drive(bursts)
        finally:
            elapsed = {"elapsed_s": round(time.monotonic() - started, 3)}
            figures, machine = omni.record()
            self._conclude(elapsed | figures, machine, ran=True)

    def _begin(self) -> None:
        with self._saving():
            self._folder.begin(logging_stats="log_stats" in self._call.keywords)
            self._begun = True

    def _drive(self, bursts: Generator[Burst, None, None]) -> None:
        with closing(bursts), self._console.progress(self._count, self._kept) as bar:
            for burst in bursts:
                while results := self._record(burst):
                    for result in results:
                        self._printer.offer(result)
                        if result.error is not None:
                            self._report(result)
                            bar.set_postfix(failed=self.failed, refresh=False)
                bar.update(self._kept + self._succeeded + self.failed - bar.n)
                self._printer.print_ready()
                if not self._console.listening and self._folder.path is None:
                    break  # Nobody would ever see the rest.

    def _feed(self, omni: BatchOmni) -> Iterator[Any]:
        tailor, read = Tailor(omni), omni._input_media()
        pending = self._prompts.first(self._count, skip=self._folder.journal.has)
        for position, (index, prompt) in enumerate(pending):
            if inputs := digest_inputs(prompt):
                self._inputs[index] = inputs
            prompt = tailor.fit(prompt)
            self._running[position] = index, prompt
            value = _for_pipeline(prompt.value, read)
            yield Dialogue(value, prompt.follow_ups) if prompt.follow_ups else value

    def _record(self, burst: Burst) -> list[Result]:
        """Saves the burst's next results: as many as are small enough to hold at once."""
        results, size = [], 0
        with self._saving():
            for outputs in burst:
                index, prompt = self._running.pop(outputs[0].index)
                result = build_result(index, prompt, outputs, self._inputs.pop(index, None))
                results.append(result)
                if result.files or (size := size + len(result.line)) > _GATHERED:
                    break
            try:
                self._folder.add(results)
            finally:
                self._count_saved(results)
        return results

    def _count_saved(self, results: list[Result]) -> None:
        for result in results:
            if self._folder.journal.has(result.index):
                self._succeeded += result.error is None
                self.failed += result.error is not None

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            with self._held:
                yield
        except OSError as error:
            where = self._folder.path or "a new or temporary folder"
            raise OmniError(
                f"Results cannot be written to {where}: {error.strerror}. "
                f"Mend that, and {self._again()}."
            ) from None

    def _again(self) -> str:
        if self._call.overwrite and self._begun:
            return "run the same command again without --overwrite"
        if self._call.output is None and self._folder.path is not None:
            return f"run the same command again with -o {self._folder.path}"
        return "run the same command again"

    def _report(self, result: Result) -> None:
        assert result.error is not None
        self._reported += 1
        if self._reported <= _FAILURES_SHOWN or self._folder.path is None:
            code, message = result.error["code"], result.error["message"]
            self._console.say(f"Prompt {result.index} failed ({code}): {message}")
        elif self._reported == _FAILURES_SHOWN + 1:
            self._console.say(f"Further failures are only in {self._folder.path / RESULTS}.")
        if self._reported == 1 and result.traceback:
            self._console.say(result.traceback.rstrip())

    def _conclude(self, figures: dict[str, Any], machine: dict[str, Any], *, ran: bool) -> None:
        total, ok = self._folder.manifest.count, self._folder.kept + self._succeeded
        summary = figures | {
            "prompts": total,
            "ok": ok,
            "failed": self.failed,
            "not_run": total - ok - self.failed,
            "skipped_lines": self._prompts.skipped,
        }
        if ran or "resumed" not in summary:
            summary["resumed"] = self._folder.kept
        try:
            with self._saving():
                self._folder.finish(summary, machine)
        finally:
            self._printer.print_ready(skip_gaps=True)
            if self._console.listening or self._folder.path is not None:
                self._console.say(summary_text(summary, with_stages=ran))

    def _say_where(self, path: Path) -> None:
        """The page is made from the folder alone, so the models are unloaded by now."""
        from orchestrator.batch.report import write_report

        self._console.say(f"Results: {path / RESULTS}")
        if self._kept + self._succeeded < self._count:
            self._console.say(f"To resume, {self._again()}.")
        try:
            self._console.say(f"Report: {write_report(path)}")
        except OSError as error:
            self._console.say(f"{path / REPORT} cannot be written: {error.strerror}.")
