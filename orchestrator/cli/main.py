"""The `omni-run` command: its one boundary between errors and exit statuses."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from orchestrator.cli import arguments
from orchestrator.cli.console import Console, open_console
from orchestrator.cli.interrupts import INTERRUPTED, Interrupts
from orchestrator.errors import ConfigError, InvalidRequest, OmniError
from orchestrator.redaction import redact, remember_secrets

OK, FAILED, WRONG_CALL = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    remember_secrets()
    if argv is None:  # The words are taken away, or an inline stage's argparse would read them.
        argv, sys.argv[1:] = sys.argv[1:], []
    with open_console() as console:
        try:
            return _dispatch(argv, console)
        except KeyboardInterrupt:
            console.say("omni-run: interrupted")
            return INTERRUPTED
        except OmniError as error:
            console.say(f"omni-run: {error}")
            return WRONG_CALL if isinstance(error, ConfigError | InvalidRequest) else FAILED
        except OSError as error:
            console.say(f"omni-run: {error}")
            return FAILED


def _dispatch(argv: Sequence[str], console: Console) -> int:
    """Each command imports what it needs, so that `--help` and a typo answer at once."""
    if argv and argv[0] == "serve":  # This and a headless stage have their own answer to SIGTERM.
        from orchestrator.cli import serve

        return serve.main(argv[1:], console)
    if isinstance(call := arguments.parse(argv), str):
        console.result(call)
        return OK
    if call.command == "headless":
        from orchestrator.api.headless import serve_stages

        serve_stages(call.model, call.keywords, call.devices)
        return OK
    with Interrupts() as interrupts:
        if call.command == "run":
            from orchestrator.cli.run import run

            return OK if run(call, console, interrupts) else FAILED
        answer = _answer(call, console)
        console.result(redact(answer) if call.command == "check" else answer)
        return OK


def _answer(call: arguments.Call, console: Console) -> str:
    if call.command == "new":
        from orchestrator.cli.new import new

        assert call.output is not None
        return new(Path(call.output).expanduser())
    from orchestrator.cli import describe

    if call.command == "check":
        return describe.check(call, console)
    return describe.schema() if call.command == "schema" else describe.bundled()
