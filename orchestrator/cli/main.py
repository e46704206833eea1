"""The `omni-run` command: its one boundary between errors and exit statuses."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from orchestrator.cli import arguments
from orchestrator.cli.console import Console, open_console
from orchestrator.cli.interrupts import Interrupts
from orchestrator.errors import ConfigError, InvalidRequest, OmniError

OK, FAILED, WRONG_CALL, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    with Interrupts() as interrupts, open_console() as console:
        try:
            return _dispatch(sys.argv[1:] if argv is None else argv, console, interrupts)
        except KeyboardInterrupt:
            console.say("omni-run: interrupted")
            return INTERRUPTED
        except OmniError as error:
            console.say(f"omni-run: {error}")
            return WRONG_CALL if isinstance(error, ConfigError | InvalidRequest) else FAILED
        except OSError as error:
            console.say(f"omni-run: {error}")
            return FAILED


def _dispatch(argv: Sequence[str], console: Console, interrupts: Interrupts) -> int:
    """Each command imports what it needs, so that `--help` and a typo answer at once."""
    call = arguments.parse(argv)
    if isinstance(call, str):
        console.result(call)
    elif call.command == "run":
        from orchestrator.cli.run import run

        return OK if run(call, console, interrupts) else FAILED
    else:
        from orchestrator.cli import describe

        console.result(
            describe.check(call, console) if call.command == "check" else describe.bundled()
        )
    return OK
